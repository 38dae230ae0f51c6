"""Each value that a map's generator yields is a sample."""

import asyncio
from functools import partial

import numpy as np
import pytest
import torch

import streamload as sl
from tests.support import batches, ids, through_json, write

ROWS = [{"id": i, "count": i % 4} for i in range(24)]
PIECES = [10 * row["id"] + number for row in ROWS for number in range(row["count"])]


def pieces(sample, base=10):
    for number in range(sample["count"]):
        yield {"id": base * sample["id"] + number, "count": 2}


async def awaited_pieces(sample):
    for piece in pieces(sample):
        await asyncio.sleep(0)
        yield piece


class Pieces:
    def __call__(self, sample, base=10):
        yield from pieces(sample, base)


def noisy(sample, rng):
    return {**sample, "noise": int(rng.integers(1 << 60))}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("function", [pieces, awaited_pieces, Pieces(), Pieces().__call__, partial(Pieces(), base=10)])
def test_each_yielded_value_is_a_sample(function, late):
    data = sl.wrap(ROWS).map(function, late=late)
    assert [sample["id"] for sample in data] == ids(loader := sl.Loader(data, batch_size=4)) == PIECES
    assert {len(batch["id"]) for batch in loader} == {6 if late else 4}
    assert data.count() == len(PIECES) and loader.count_batches() == (6 if late else 9)
    with pytest.raises(TypeError):
        len(sl.Loader(data, batch_size=4))


@pytest.mark.parametrize("kind", ["thread", "process", "async"])
def test_a_reused_dict_and_buffers_give_the_values_that_they_had(kind):
    def reusing(sample, rng):
        out = {"array": np.zeros(3), "tensor": torch.zeros(2), "list": []}
        for number in range(3):
            out["array"][:], out["id"] = number, int(rng.integers(1 << 60))
            out["tensor"] += 1
            out["list"].append(number)
            yield out

    async def awaited(sample, rng):
        for out in reusing(sample, rng):
            yield out

    data = sl.wrap(ROWS[:2]).map(awaited if kind == "async" else reusing, random=True, processes=int(kind == "process"))
    found = list(data)
    expected = [(0, 1, [0]), (1, 2, [0, 1]), (2, 3, [0, 1, 2])]
    assert [(each["array"][0], each["tensor"][0], each["list"]) for each in found] == expected * 2
    assert len({each["id"] for each in found}) == 6


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_each_sample_has_its_own_seed_and_origin_whether_late_or_not(tmp_path, depth):
    found, stored = [], sl.read(write(tmp_path, ROWS, shards=1))
    for late in (False, True):
        data = stored
        for _ in range(depth):
            data = data.map(pieces, late=late)
        loader = sl.Loader(data.map(noisy, random=True), batch_size=5, shuffle=True)
        found.append({})
        for batch in loader:
            assert [origin.row for origin in loader.origins()] == (batch["id"] // 10**depth).tolist()
            found[-1] |= zip(batch["id"].tolist(), batch["noise"].tolist(), strict=True)
    assert found[0] == found[1] and len(set(found[0].values())) == len(PIECES) << (depth - 1)


def test_origins_tell_the_window_and_the_order():
    def twice(sample):
        yield from (sample, sample)

    loader = sl.Loader(sl.wrap([{"x": np.arange(6)}]).windows(3, stride=3, along="x").map(twice), batch_size=4)
    next(iter(loader))
    assert [origin.start for origin in loader.origins()] == [0, 0, 3, 3]
    assert (orders := [origin.order for origin in loader.origins()]) == sorted(set(orders))


@pytest.mark.parametrize("late", [False, True])
def test_an_error_midway_names_the_row_or_skips_all_of_it(late):
    def fragile(sample):
        yield from pieces(sample)
        if sample["id"] == 7:
            raise KeyError("broken")

    with pytest.raises(KeyError, match=r"map\(fragile\), on item 7"):
        list(sl.wrap(ROWS).map(fragile, late=late))
    loader = sl.Loader(sl.wrap(ROWS).map(fragile, late=late, on_error="skip"), batch_size=4)
    assert ids(loader) == [each for each in PIECES if each // 10 != 7]
    assert loader.stats().skipped == 1


def test_it_resumes_in_the_middle_of_a_row_also_on_other_ranks():
    data = sl.wrap([{"id": i, "count": 9} for i in range(3)]).map(pieces).map(pieces).map(pieces)
    everything, first = [sample["id"] for sample in data], sl.Loader(data, batch_size=5)
    given, state = ids(first, 3), through_json(first.state_dict())
    for world in (1, 4):
        loaders = [sl.Loader(data, batch_size=5, ranks=sl.Ranks(rank, world, uneven="exact")) for rank in range(world)]
        for loader in loaders:
            loader.load_state_dict(state, strict=False)
        assert sorted(given + [each for loader in loaders for each in ids(loader)]) == everything


def test_without_its_generator_a_changed_run_loses_no_row():
    batches(first := sl.Loader(sl.wrap(ROWS).map(pieces), batch_size=5), 1)
    (changed := sl.Loader(ROWS, batch_size=5)).load_state_dict(first.state_dict(), strict=False)
    assert set(ids(changed)) >= set(range(3, 24))


@pytest.mark.parametrize("stored", [False, True])
def test_take_cuts_inside_a_row_and_split_keeps_rows_whole(tmp_path, stored):
    data = (sl.read(write(tmp_path, ROWS)) if stored else sl.wrap(ROWS[2:])).map(pieces)
    everything = [sample["id"] for sample in data]
    for count in (1, 2, 4):
        assert (
            [each["id"] for each in data.take(count)] == [each["id"] for each in data.head(count)] == everything[:count]
        )
    rest, part = ([sample["id"] for sample in side] for side in data.split(0.5))
    assert sorted(rest + part) == everything and not {each // 10 for each in rest} & {each // 10 for each in part}
    with pytest.raises(sl.StreamloadError, match="a generator, which may have made several of one row"):
        list(data.take(20).split(0.5)[0])


def test_windows_do_not_run_across_what_a_split_has_left_out():
    side = sl.wrap([{"id": i, "count": 2} for i in range(40)]).split(0.5, by="id")[0]
    steps = [sample["id"][1] // 10 - sample["id"][0] // 10 for sample in side.map(pieces).windows(2)]
    assert set(steps) == {0, 1}


@pytest.mark.parametrize("late", [False, True])
def test_a_mix_has_generators_before_and_after_it(late):
    others = [{"id": 1000 + i, "count": 1} for i in range(len(PIECES))]
    data = sl.mix([sl.wrap(ROWS).map(pieces), others], weights=[1, 1], stop="all").map(pieces, late=late)
    expected = {10 * each + number for each in PIECES for number in (0, 1)} | {10 * row["id"] for row in others}
    assert set(ids(sl.Loader(data, batch_size=5, shuffle=True))) == expected


@pytest.mark.parametrize("method", ["map", "filter"])
@pytest.mark.parametrize("function", [lambda row: (row for _ in range(2)), lambda row: awaited_pieces(row)])
def test_a_function_that_returns_a_generator_is_refused(method, function):
    with pytest.raises(TypeError, match="returned a generator"):
        list(getattr(sl.wrap(ROWS), method)(function, on_error="skip"))


def test_other_misuses_are_refused():
    def nothing(sample):
        yield

    data = sl.wrap(ROWS)
    with pytest.raises(TypeError, match="filter takes no generator"):
        data.filter(pieces)
    with pytest.raises(TypeError, match=r"map\(batched=True\) takes no generator"):
        data.map(awaited_pieces, batched=True)
    with pytest.raises(sl.FieldError, match=r"on item 0 .* yielded None"):
        list(data.map(nothing))
    for sampler in (None, sl.PackSampler("tokens", length=4, batch_size=1)):
        with pytest.raises(ValueError, match="a late generator changes a batch's size"):
            sl.Loader(data.map(pieces, late=True), sampler=sampler)


def eight_pieces(sample):
    yield from ({"id": 8 * sample["id"] + number} for number in range(8))


def eight_of_each(columns):
    return {"id": (8 * columns["id"][:, None] + np.arange(8)).ravel()}


@pytest.mark.parametrize("function", [eight_pieces, eight_of_each])
def test_the_pieces_of_a_wrapped_row_are_shuffled_apart(function):
    data = sl.wrap([{"id": i} for i in range(100)]).map(function, batched=function is eight_of_each)
    order = np.array(ids(sl.Loader(data, batch_size=8, shuffle=True)))
    assert sorted(order) == list(range(800))
    assert (np.diff(order // 8) == 0).mean() < 0.1
