"""An epoch is finished under the order rules that it was begun with, and the next takes the newest."""

import dataclasses
import json
from pathlib import Path

import pytest

import streamload as sl
from streamload.data import order_rules
from tests.support import ids, samples, through_json, write

ROWS = samples(240)


@pytest.fixture
def new_release(monkeypatch):
    """Calling it adds rules that cut blocks and pools differently, as a later release might."""
    newer = dataclasses.replace(order_rules.newest(), strata=5, fewest_blocks=18, first_pool_bytes=1500)
    return lambda: monkeypatch.setitem(order_rules.VERSIONS, order_rules.newest_version() + 1, newer)


@pytest.fixture
def make(tmp_path):
    write(tmp_path, ROWS, shards=2, group=60)

    def make(state=None, **options):
        loader = sl.Loader(tmp_path, batch_size=8, shuffle=True, pool=12_000, **options)
        if state:
            loader.load_state_dict(through_json(state))
        return loader

    return make


def epoch(loader, number):
    loader.set_epoch(number)
    return ids(loader)


def test_a_state_finishes_its_epoch_under_its_rules_also_when_it_is_saved_again(make, new_release):
    old, loader = [epoch(make(), number) for number in (0, 1)], make()
    given = ids(loader, 5)
    state = loader.state_dict()
    new_release()
    new = [epoch(make(), number) for number in (0, 1)]
    assert new[0] != old[0] and new[1] != old[1]
    for steps in (0, 9, None):
        given += ids(loader := make(state), steps)
        state = loader.state_dict()
    assert given == old[0]
    assert ids(loader) == ids(make(state)) == new[1]


def test_a_state_of_version_1_does_so_too(new_release):
    saved = json.loads((Path(__file__).parent / "released" / "state-version-1.json").read_text())
    rows = [{"id": i, "tokens": [i] * (1 + i * 7 % 11)} for i in range(150)]

    def make():
        data = sl.mix([rows[:100], rows[100:]], weights=[2, 1])
        return sl.Loader(data, sampler=sl.BucketSampler("tokens", batch_size=4), shuffle=True, pool=6000)

    following = saved["state"]["epoch"] + 1
    old = epoch(make(), following)
    new_release()
    first, second = make(), make()
    first.load_state_dict(saved["state"])
    given = ids(first, 2)
    state = first.state_dict()
    assert state["version"] == 2
    second.load_state_dict(state)
    assert given + ids(second) == saved["rest"]
    assert ids(second) == epoch(make(), following) != old


def test_with_steps_the_rules_change_after_the_pass_with_the_next_epoch_of_the_data(make, new_release):
    old, loader = [epoch(make(), number) for number in (0, 1)], make(steps=45)
    given = ids(loader, 5)
    state = loader.state_dict()
    new_release()
    for steps in (10, 20, None):
        given += ids(loader := make(state, steps=45), steps)
        state = loader.state_dict()
    assert ids(make(state, steps=45)) == (following := ids(loader))
    assert given + following == old[0] + old[1] + epoch(make(), 2)


def test_resharding_keeps_the_rules(make, new_release):
    loaders = [make(ranks=sl.Ranks(rank, 2, uneven="exact")) for rank in range(2)]
    given = [i for loader in loaders for i in ids(loader, 4)]
    states = [loader.state_dict() for loader in loaders]
    new_release()
    given += [i for rank in range(3) for i in ids(make(states, ranks=sl.Ranks(rank, 3, uneven="exact")))]
    assert sorted(given) == list(range(len(ROWS)))


def test_with_steps_ranks_that_cannot_know_each_others_epochs_keep_the_rules(make, new_release):
    def rank_1(state=None):
        return make(state, steps=40, ranks=sl.Ranks(1, 2))

    expected, loader = ids(rank_1()), make(steps=40, ranks=sl.Ranks(0, 2))
    ids(loader, 5)
    state = loader.state_dict()
    new_release()
    assert ids(rank_1(state)) == expected[40:]


def test_a_used_up_generator_is_still_an_error_after_the_rules_have_changed(new_release):
    loader = sl.Loader(iter(ROWS), batch_size=8)
    given = ids(loader, 5)
    state = loader.state_dict()
    new_release()
    (loader := sl.Loader(iter(ROWS), batch_size=8)).load_state_dict(state)
    assert given + ids(loader) == list(range(len(ROWS)))
    with pytest.raises(sl.StreamloadError, match="used up"):
        list(loader)


def test_rules_of_a_later_release_are_refused(make, new_release, monkeypatch):
    new_release()
    ids(loader := make(), 5)
    state = loader.state_dict()
    monkeypatch.undo()
    with pytest.raises(sl.StateError, match="later release"):
        make(state)
