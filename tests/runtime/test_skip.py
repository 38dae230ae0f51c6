"""`Loader.skip(n)`: what follows is what would have followed."""

import asyncio

import pytest

import streamload as sl
from tests.support import through_json


def loader_of(data=range(20), **options):
    return sl.Loader(data, batch_size=2, shuffle=True, **options)


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("steps", [None, 7])
def test_a_skip_goes_on_into_later_passes(steps):
    plain, skipping = loader_of(steps=steps), loader_of(steps=steps)
    passes = [lists(plain) for _ in range(4)]
    skipping.skip(2 * len(passes[0]) + 1)
    assert [lists(skipping) for _ in range(4)] == [[], [], passes[2][1:], passes[3]]
    assert skipping.stats().batches == 2 * len(passes[0]) - 1


def test_skips_add_up_and_a_state_holds_them():
    expected, batches = lists(loader_of()), iter(loader := loader_of())
    next(batches)
    loader.skip(1)
    loader.skip(2)
    (restored := loader_of()).load_state_dict(through_json(loader.state_dict()))
    assert lists(restored) == lists(batches) == expected[4:]


def test_a_restore_forgets_an_earlier_skip():
    state = (loader := loader_of()).state_dict()
    loader.skip(3)
    loader.load_state_dict(state)
    assert lists(loader) == lists(loader_of())


def test_with_async_for():
    async def rest():
        seen = []
        async for batch in (loader := loader_of()):
            seen.append(batch.tolist())
            loader.skip(2)
        return seen

    assert asyncio.run(rest()) == lists(loader_of())[::3]


def test_skipped_batches_are_neither_collated_nor_mapped_late():
    mapped, collated = [], []
    data = sl.wrap(range(20)).map(lambda each: mapped.append(each) or each, late=True)
    loader = sl.Loader(data, batch_size=2, collate=lambda rows: collated.extend(rows) or rows)
    loader.skip(8)
    assert list(loader) == [[16, 17], [18, 19]]
    assert sorted(mapped) == sorted(collated) == [16, 17, 18, 19]


def test_a_batch_that_a_late_filter_empties_is_not_one_of_those_skipped():
    loader = sl.Loader(sl.wrap(range(10)).filter(lambda each: each > 3, late=True), batch_size=2)
    loader.skip(1)
    assert lists(loader) == [[6, 7], [8, 9]]


@pytest.mark.parametrize("n", [-1, 1.5, None])
def test_it_takes_a_count(n):
    with pytest.raises((TypeError, ValueError), match="n must"):
        loader_of().skip(n)
