"""A user's sampler can do all that a built-in one can."""

import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import streamload as sl
from tests.support import batches, ids, samples, through_json

ROWS = samples(120)


class Around(sl.Sampler):
    """Gives another sampler's plans, and declares nothing."""

    def __init__(self, inner):
        self._inner, self.batch_size = inner, inner.batch_size

    async def plans(self, pool):
        async for plan in self._inner.plans(pool):
            yield plan


class Declaring(Around):
    def needs(self):
        return self._inner.needs()


class Packed(sl.Sampler):
    """Packs the first two rows as it is told, and drops the others."""

    def __init__(self, starts, lengths, slots):
        self._packing = sl.Packing(["tokens"], (2, 4), starts, lengths, slots)

    async def plans(self, pool):
        yield sl.Plan([0, 1], packing=self._packing)


PAIR = [{"tokens": [1, 2, 3]}, {"tokens": [4, 5]}]


@pytest.mark.parametrize("kind", [Around, Declaring])
@pytest.mark.parametrize("split", [False, True])
def test_its_packing_plans_give_the_batches_of_the_pack_sampler_and_resume(kind, split):
    def make(sampler):
        return sl.Loader(ROWS, sampler=sampler, shuffle=True, pool=8000, collate={"tokens": sl.Pad(value=-1)})

    pack = sl.PackSampler("tokens", length=24, batch_size=2, split=split)
    expected, loader, restored = batches(make(pack)), make(kind(pack)), make(kind(pack))
    first = batches(loader, 7)
    restored.load_state_dict(through_json(loader.state_dict()))
    assert first + batches(restored) == expected


def test_it_can_make_a_packing_of_its_own():
    (batch,) = sl.Loader(PAIR, sampler=Packed([1, 0], [2, 2], [0, 4]))
    assert batch["tokens"].tolist() == [[2, 3, 0, 0], [4, 5, 0, 0]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    ("segments", "error", "message"),
    [
        (([2, 0], [2, 2], [0, 4]), sl.FieldError, "item 0 .* runs past its end"),
        (([0, 0], [3, 2], [0, 2]), ValueError, "must follow each other"),
        (([0, 0], [3, 2], [0, 3]), ValueError, "inside one row"),
        (([0, 0], [3, 2], [0, 8]), ValueError, "inside one row"),
        (([-1, 0], [3, 2], [0, 4]), ValueError, "inside one row"),
        (([0], [3], [0]), ValueError, "one slot for each row"),
    ],
)
def test_a_packing_that_does_not_fit_is_refused(segments, error, message):
    with pytest.raises(error, match=message):
        list(sl.Loader(PAIR, sampler=Packed(*segments)))


def test_collation_that_packing_cannot_do_is_refused_at_once_if_declared_and_else_in_the_pass():
    pack, collate = sl.PackSampler("tokens", length=24, batch_size=2), {"tokens": sl.Pad(mask="mask")}
    with pytest.raises(ValueError, match="Declaring makes its own batches"):
        sl.Loader(ROWS, sampler=Declaring(pack), collate=collate)
    with pytest.raises(ValueError, match="Around makes its own batches"):
        list(sl.Loader(ROWS, sampler=Around(pack), collate=collate))


def test_declared_splitting_reads_a_flat_token_file_in_stretches(tmp_path):
    np.arange(20_000, dtype=np.uint16).tofile(tmp_path / "a.bin")
    data, pack = (
        sl.read(tmp_path / "a.bin", format="uint16"),
        sl.PackSampler("tokens", length=16, batch_size=2, split=True),
    )
    own, built_in = (sl.Loader(data, sampler=each, shuffle=True, pool=8000) for each in (Declaring(pack), pack))
    assert batches(own) == batches(built_in)


def test_declared_fields_let_its_pool_be_cast_as_it_is_read(tmp_path):
    with sl.Writer(tmp_path, compression=None) as writer:
        for row in range(600):
            writer.write({"x": np.full((100 + row % 7, 100), row, np.float32)})

    def held_after_the_first_batch(sampler):
        tracemalloc.start()
        try:
            with sl.Loader(tmp_path, sampler=sampler, dtype=torch.float16, prefetch=0, workers=1) as loader:
                next(running := iter(loader))
                return tracemalloc.get_traced_memory()[0], running
        finally:
            tracemalloc.stop()

    bucket = sl.BucketSampler("x", batch_size=4)
    built_in, declaring, silent = (
        held_after_the_first_batch(each)[0] for each in (bucket, Declaring(bucket), Around(bucket))
    )
    assert declaring < 1.1 * built_in < 0.75 * silent


@pytest.mark.parametrize("base", [sl.Sampler, sl.BatchSampler, sl.BucketSampler])
def test_plans_that_declare_nothing_see_the_samples_as_they_are(base):
    seen = []

    class Looking(base):
        def __init__(self):
            self.by, self.batch_size, self.max_tokens, self.boundaries = "x", 2, None, []

        async def plans(self, pool):
            await pool.lengths(lambda sample: seen.append(sample["x"]) or 1)
            yield sl.Plan(range(len(pool)))

    rows = [{"x": torch.tensor([1.0001, 2.0])}, {"x": torch.tensor([3.0])}]
    (batch,) = sl.Loader(rows, sampler=Looking(), dtype=torch.float16)
    assert batch["x"].dtype == torch.float16
    assert [id(value) for value in seen] == [id(row["x"]) for row in rows]


def test_a_dataclass_with_the_released_attributes_is_still_understood():
    @dataclass
    class Fixed(sl.Sampler):
        batch_size: int
        last_batch: str

        async def plans(self, pool):
            yield sl.Plan(range(len(pool)))

    sampler = Fixed(5, "fill")
    assert (sampler.least_rows(), sampler.usual_rows(), sampler.fills()) == (5, 5, True)
    assert min(len(batch["id"]) for batch in list(sl.Loader(ROWS, sampler=sampler, pool=300))[:-1]) >= 5


def test_a_sampler_may_fill_one_array_again_for_each_plan():
    class Reusing(sl.Sampler):
        async def plans(self, pool):
            rows = np.zeros(8, np.int64)
            for start in range(0, len(pool), 8):
                rows[:] = range(start, start + 8)
                yield sl.Plan(rows)

    assert ids(sl.Loader(ROWS, sampler=Reusing())) == list(range(120))


def test_numpy_numbers_among_a_samplers_options_count_as_their_values():
    class Draws(sl.Sampler):
        def __init__(self, batch_size):
            self.batch_size, self.samples = batch_size, np.int64(40)

        async def plans(self, pool):
            for rows in pool.rng.integers(len(pool), size=pool.draws).reshape(-1, self.batch_size):
                yield sl.Plan(rows)

    loader = sl.Loader(ROWS, sampler=Draws(np.int64(8)))
    expected, given = ids(sl.Loader(ROWS, sampler=Draws(8))), ids(loader, 2)
    (restored := sl.Loader(ROWS, sampler=Draws(8))).load_state_dict(through_json(loader.state_dict()))
    assert given + ids(restored) == expected
    with pytest.raises(sl.StateError, match="batch_size was 8 and is 4"):
        sl.Loader(ROWS, sampler=Draws(np.int64(4))).load_state_dict(loader.state_dict())


def test_an_unfinished_sample_waits_whichever_plan_has_left_it():
    class Halting(sl.Sampler):
        async def plans(self, pool):
            yield sl.Plan([0], packing=sl.Packing("tokens", (1, 2), [0], [2], [0], unfinished=2))
            yield sl.Plan([1], packing=sl.Packing("tokens", (1, 2), [0], [2], [0]))

    loader = sl.Loader([{"tokens": [1, 2, 3]}, {"tokens": [4, 5]}], sampler=Halting())
    assert [batch["tokens"].tolist() for batch in loader] == [[[1, 2]], [[4, 5]]]
    assert loader.stats().dropped == 1


def test_plans_that_is_no_async_generator_is_named():
    class Plain(sl.Sampler):
        def plans(self, pool):
            yield sl.Plan([0])

    with pytest.raises(TypeError, match="must be an `async def` that yields"):
        list(sl.Loader(ROWS, sampler=Plain()))
