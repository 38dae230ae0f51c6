import asyncio
import collections
import os
import threading

import anyio
import pytest
import torch
from torch.utils import data as torch_data

import streamload as sl
from tests import cases
from tests.support import batches, ids, samples

ROWS = samples(50)


def test_a_dataset_a_batch_sampler_and_a_collate_fn_give_what_dataloader_gives():
    dataset = torch_data.TensorDataset(torch.arange(100.0).reshape(50, 2), torch.arange(50))

    def order():
        sampler = torch_data.RandomSampler(dataset, generator=torch.Generator().manual_seed(1))
        return torch_data.BatchSampler(sampler, 8, drop_last=False)

    theirs = torch_data.DataLoader(dataset, batch_sampler=order())
    expected = [batches(theirs), batches(theirs)]
    for collate in (None, torch_data.default_collate):
        ours = sl.Loader(sl.wrap(dataset, order=order()), collate=collate)
        assert len(ours) == len(theirs)
        assert [batches(ours), batches(ours)] == expected


def test_transforms_apply_to_the_samples_of_a_batch_samplers_batches():
    data = sl.wrap(ROWS, order=[[3, 1], [4], [2, 6]]).filter(lambda row: row["id"] != 4).map(lambda row: row["id"] * 2)
    assert [batch.tolist() for batch in sl.Loader(data)] == [[6, 2], [4, 12]]


def test_getitems_is_used_where_there_is_one():
    class Bulk:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            raise NotImplementedError

        def __getitems__(self, indices):
            return [{"id": index} for index in indices]

    assert ids(sl.Loader(Bulk(), batch_size=4)) == list(range(10))


def test_an_endless_order_is_read_as_far_as_needed():
    def forever():
        while True:
            yield from (2, 0)

    assert ids(sl.Loader(sl.wrap(ROWS, order=forever()), batch_size=3), 2) == [2, 0, 2, 0, 2, 0]


def test_a_distributed_sampler_is_told_the_epoch_and_not_cut_again():
    order = torch_data.DistributedSampler(ROWS, num_replicas=2, rank=1)
    loader = sl.Loader(sl.wrap(ROWS, order=order), batch_size=5, ranks=sl.Ranks(1, 2, uneven="exact"))
    first, second = ids(loader), ids(loader)
    assert first != second == list(order)


def test_a_dataset_can_be_indexed_in_processes():
    class Pids:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return {"id": index, "pid": os.getpid()}

    with sl.Loader(sl.wrap(Pids(), processes=2), batch_size=4) as loader:
        got = list(loader)
    assert ids(got) == list(range(20))
    assert os.getpid() not in torch.cat([batch["pid"] for batch in got])


def test_items_that_are_batches_pass_and_lists_are_collated():
    items = [{"x": torch.ones(2), "name": "a"}, [{"x": 1}, {"x": 2}], "text"]
    assert batches(sl.Loader(items, dtype=torch.float16)) == [
        {"x": ("torch.float16", (2,), [1, 1]), "name": "a"},
        {"x": ("torch.int64", (2,), [1, 2])},
        "text",
    ]


def test_an_iterable_with_a_state_resumes_without_reading_from_its_start():
    class Counting(cases.Stateful):
        def __iter__(self):
            self.began = self.start
            return super().__iter__()

    loader, source = sl.Loader(Counting(), batch_size=5), Counting()
    ids(loader, 40)
    restored = sl.Loader(source, batch_size=5)
    restored.load_state_dict(loader.state_dict())
    assert ids(restored) == list(range(200, 230))
    assert source.began > 150


def test_a_generator_resumes_by_skipping_goes_on_after_break_and_is_used_up_once():
    def make():
        return sl.Loader(iter(cases.ROWS), sampler=sl.BucketSampler("tokens", batch_size=4), pool=8000)

    expected, loader, restored = ids(make()), make(), make()
    first = ids(loader, 20)
    restored.load_state_dict(loader.state_dict())
    assert first + ids(loader, 5) + ids(loader) == expected == first + ids(restored)
    with pytest.raises(sl.StreamloadError, match="used up"):
        ids(loader)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_live_source_on_the_callers_loop_feeds_each_batch_at_once_with_back_pressure(backend, prefetch):
    async def main():
        send, receive = anyio.create_memory_object_stream(100)
        with send, receive:
            async with sl.Loader(receive, batch_size=2, prefetch=prefetch) as loader:
                iterator = aiter(loader)
                for row in ROWS[:2]:
                    await send.send(row)
                assert ids([await anext(iterator)]) == [0, 1]
                for row in ROWS[2:21]:
                    await send.send(row)
                await anyio.sleep(0.1)
                assert receive.statistics().current_buffer_used >= 19 - 2 * prefetch
                send.close()
                assert ids([batch async for batch in iterator]) == list(range(2, 21))

    anyio.run(main, backend=backend)


async def live(rows=ROWS):
    for row in rows:
        await asyncio.sleep(0)
        yield row


def test_a_live_source_loses_nothing_to_break_and_has_no_state():
    async def main():
        got = []
        async with sl.Loader(live(), sampler=sl.GroupSampler("group", 3)) as loader:
            for _ in range(4):
                async for batch in loader:
                    got += batch["id"].tolist()
                    break
            with pytest.raises(sl.StateError, match="live"):
                loader.state_dict()
            return got + ids([batch async for batch in loader])

    assert sorted(asyncio.run(main())) == list(range(50))


@pytest.mark.parametrize(
    "sampler", [sl.BucketSampler("tokens", max_tokens=40), sl.PackSampler("tokens", length=30, batch_size=2)]
)
def test_a_live_source_fills_token_budgets_also_in_a_plain_loop(sampler):
    got = [batch["tokens"] for batch in sl.Loader(live(), sampler=sampler)]
    assert sum(int(batch.count_nonzero()) for batch in got) == sum(len(row["tokens"]) for row in ROWS)
    assert len(got) < 25


def test_a_live_sources_error_comes_after_its_batches():
    async def failing():
        yield 1
        raise ConnectionError

    iterator = iter(sl.Loader(failing(), batch_size=1))
    assert next(iterator).tolist() == [1]
    with pytest.raises(ConnectionError):
        next(iterator)


class Counting:
    """Goes on from where it was left, and starts anew once it has ended."""

    def __init__(self):
        self.given = 0

    def __iter__(self):
        while self.given < 500:
            self.given += 1
            yield {"id": self.given - 1}
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def test_an_iterable_with_a_state_loses_nothing_to_reading_ahead():
    loader = sl.Loader(Counting(), batch_size=4, pool=2000)
    assert ids(loader, 1) == [0, 1, 2, 3]
    state = loader.state_dict()
    assert ids(loader) == list(range(500))
    ids(loader, 9)
    loader.load_state_dict(state)
    assert ids(loader) == list(range(4, 500))


def test_an_iterator_with_a_state_that_does_not_start_anew_is_used_up():
    class Once(Counting):
        def __iter__(self):
            return self

        def __next__(self):
            if self.given == 10:
                raise StopIteration
            self.given += 1
            return {"id": self.given - 1}

    loader = sl.Loader(Once(), batch_size=4)
    assert ids(loader) == list(range(10))
    with pytest.raises(sl.StreamloadError, match="used up"):
        ids(loader)


@pytest.mark.parametrize("once", [False, True])
def test_a_pass_waits_for_the_thread_that_an_earlier_one_left_inside_the_iterable(once):
    stalled, go_on = threading.Event(), threading.Event()

    class Stalling:
        def __iter__(self):
            for row in ROWS:
                if row["id"] == 9 and not stalled.is_set():
                    stalled.set()
                    go_on.wait()
                yield row

    loader = sl.Loader(iter(Stalling()) if once else Stalling(), batch_size=4)
    for _ in loader:
        stalled.wait()
        break
    loader.close()
    threading.Timer(0.2, go_on.set).start()
    assert ids(loader) == list(range(4 * once, 50))


@pytest.mark.parametrize("batched", [False, True])
def test_a_random_sampler_without_a_generator_is_shared_among_ranks_and_resumes(batched):
    def make(**options):
        order = torch_data.RandomSampler(ROWS)
        if batched:
            return sl.Loader(sl.wrap(ROWS, order=torch_data.BatchSampler(order, 5, drop_last=False)), **options)
        return sl.Loader(sl.wrap(ROWS, order=order), batch_size=5, **options)

    assert sorted(ids(make(ranks=sl.Ranks(0, 2))) + ids(make(ranks=sl.Ranks(1, 2)))) == list(range(50))
    loader, restored = make(), make()
    begun = ids(loader, 3)
    restored.load_state_dict(loader.state_dict())
    assert begun + ids(restored) == ids(make()) != ids(restored)


def drawn(data, **options):
    data = data.map(lambda _, rng: {"id": rng.integers(1 << 60)}, random=True)
    return ids(sl.Loader(data, batch_size=2, **options))


def test_each_sample_has_its_own_generator_under_any_key_and_on_any_rank():
    assert len(set(drawn(sl.wrap(collections.UserDict(a=1, b=2, c=3), order="a b c".split())))) == 3  # noqa: SIM905
    own = [drawn(sl.wrap(ROWS, sharded=True), ranks=sl.Ranks(rank, 2, uneven="exact")) for rank in (0, 1)]
    assert len({*own[0], *own[1]}) == 100


def test_a_live_source_that_can_start_anew_does_so_after_its_error():
    class Flaky:
        failed = False

        async def __aiter__(self):
            if not self.failed:
                self.failed = True
                raise ConnectionError
            for row in ROWS:
                yield row

    async def main():
        loader = sl.Loader(Flaky(), batch_size=5)
        with pytest.raises(ConnectionError):
            await anext(aiter(loader))
        return ids([batch async for batch in loader])

    assert anyio.run(main) == list(range(50))


def test_samples_may_hold_sparse_tensors():
    rows = list(sl.wrap([{"x": torch.eye(3).to_sparse()}] * 2))
    assert [row["x"].to_dense().tolist() for row in rows] == [torch.eye(3).tolist()] * 2
