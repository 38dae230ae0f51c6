"""An iterable is restored only if it repeats itself, and an iterator that rewinds itself serves like any iterable."""

import random

import numpy as np
import pytest

import streamload as sl
from tests.support import ids, through_json

COUNT = 120
ALL = list(range(COUNT))


class Drawing:
    """It augments with the global generator, and shuffles all but its first `fixed` items with it."""

    def __init__(self, fixed=COUNT):
        self.fixed = fixed

    def __iter__(self):
        for number in ALL[: self.fixed] + random.sample(ALL[self.fixed :], COUNT - self.fixed):
            yield {"id": number, "x": np.random.default_rng().random(3)}


def restored_ids(make_items, steps, worlds, strict, **options):
    """What the ranks give before a restore and after it."""

    def loaders(world, size):
        ranks = [sl.Ranks(rank, world, uneven="exact") for rank in range(world)]
        return [sl.Loader(make_items(), batch_size=size, ranks=each, pool=3000, **options) for each in ranks]

    before = loaders(worlds[0], 4)
    given = [i for loader in before for i in ids(loader, steps)]
    states = through_json([loader.state_dict() for loader in before])
    for loader in loaders(worlds[1], 4 if strict else 5):
        loader.load_state_dict(states, strict=strict)
        given += ids(loader)
    return given


@pytest.mark.filterwarnings("ignore:.*state")
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("worlds", "strict"), [((1, 1), True), ((1, 1), False), ((2, 2), True), ((2, 3), True)])
def test_a_restore_refuses_other_items_and_accepts_augmented_ones(worlds, strict, shuffle):
    for steps in (1, 2, 6, 7, 14):
        assert sorted(restored_ids(Drawing, steps, worlds, strict, shuffle=shuffle)) == ALL
        for make in (lambda: Drawing(0), lambda: iter(Drawing(0))):
            with pytest.raises(sl.StateError, match=r"does not repeat itself.*Seed its order"):
                restored_ids(make, steps, worlds, strict, shuffle=shuffle)


def test_also_if_only_later_items_differ():
    with pytest.raises(sl.StateError, match="does not repeat itself"):
        restored_ids(lambda: Drawing(70), 25, (1, 1), True)


@pytest.mark.parametrize("steps", [None, 30])
def test_the_rest_of_the_epoch_can_be_given_up_and_break_is_no_restore(steps):
    loader = sl.Loader(Drawing(0), batch_size=4, steps=steps)
    assert len(ids(loader, 3) + ids(loader, 3)) == 24
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(sl.StateError, match="set_epoch"):
        ids(loader)
    loader.set_epoch(loader.epoch + 1)
    assert sorted(ids(loader)) == ALL


class Plain:
    i = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.i == COUNT:
            self.at_the_end()
            raise StopIteration
        self.i += 1
        return {"id": self.i - 1}

    def at_the_end(self):
        pass

    def once_more(self):
        self.i = 0


class InIter(Plain):
    def __iter__(self):
        self.i = 0
        return self


class ThroughAMethod(Plain):
    def __iter__(self):
        self.once_more()
        return self


class InNext(Plain):
    at_the_end = Plain.once_more


class State:
    def state_dict(self):
        return {"i": self.i}

    def load_state_dict(self, state):
        self.i = state["i"]


REWINDING = [InIter, ThroughAMethod, InNext]
REWINDING += [type(f"{kind.__name__}WithState", (kind, State), {}) for kind in REWINDING]


@pytest.mark.parametrize("kind", REWINDING)
def test_an_iterator_that_rewinds_itself_serves_epochs_and_break(kind):
    loader = sl.Loader(sl.wrap(kind()).map(dict), batch_size=8)
    assert ids(loader) == ids(loader) == ALL
    assert ids(loader, 2) == ALL[:16]
    assert ids(loader) == ALL[16 if kind is InNext else 0 :]
    assert ids(loader) == ALL
    endless = sl.Loader(kind(), batch_size=8, steps=20)
    assert ids(endless) + ids(endless, 3) + ids(endless) == (ALL * 3)[: 43 * 8]
    mixed = sl.Loader(sl.mix([kind(), [{"id": -1}] * 300], weights=[1, 1], stop="all"), batch_size=8)
    for _ in range(2):
        assert [i for i in ids(mixed) if i >= 0][: 2 * COUNT] == ALL * 2


@pytest.mark.parametrize("into", ["the same loader", "the same object", "a new object"])
@pytest.mark.parametrize("kind", REWINDING)
def test_an_iterator_that_rewinds_itself_is_restored(kind, into):
    for epochs, steps, more in [(0, 1, 0), (0, 1, 9), (0, 5, 99), (1, 1, 3), (1, 9, 2), (1, 15, 0)]:
        loader = sl.Loader(sl.wrap(items := kind()).map(dict), batch_size=8)
        assert [ids(loader) for _ in range(epochs)] == [ALL] * epochs
        running = iter(loader)
        given, state = ids(running, steps), through_json(loader.state_dict())
        ids(running, more)
        del running
        if into != "the same loader":
            loader = sl.Loader(sl.wrap(items if into == "the same object" else kind()).map(dict), batch_size=8)
        loader.load_state_dict(state)
        assert given + ids(loader) == ids(loader) == ALL


def test_an_iterator_that_does_not_rewind_goes_on_after_break_and_is_then_used_up():
    loader = sl.Loader(Plain(), batch_size=8)
    assert ids(loader, 2) + ids(loader) == ALL
    with pytest.raises(sl.StreamloadError, match="used up"):
        ids(loader)
