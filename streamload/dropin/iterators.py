"""Torch's two iterators, which here take parcels and note the caller's place, and the iterator for `async for`."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, Self

import anyio
import anyio.lowlevel
import torch
from torch.utils.data import DataLoader, IterableDataset, _DatasetKind
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from streamload.concurrency.loop_bridge import CallerLoop
from streamload.dropin import fetching
from streamload.dropin.draws import Draws
from streamload.dropin.fetching import Fetcher, FetchOptions, Parcel, WorkerStart
from streamload.dropin.place import Place
from streamload.dropin.progress import Progress
from streamload.transfer.routes import Route


class _LoaderView:
    """A loader as torch's iterator is to see it: with some attributes replaced."""

    def __init__(self, loader: "DataLoader[Any]", **replaced: Any) -> None:
        self._loader = loader
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Receiving:
    """What both iterators add to torch's. `restored` is the place to go on from."""

    _restored_seed: int | None = None
    _place: Place

    def _set_up(self, loader: Any, progress: Progress, route: Route, restored: Place | None, **replaced: Any) -> None:
        """Runs torch's constructor, which draws a seed unless the epoch or the workers had begun before."""
        self._progress, self._route = progress, route
        self._draws = Draws(loader, restored)
        keeps_seed = restored and (restored.in_epoch or loader.persistent_workers)
        self._restored_seed = restored.base_seed if restored and keeps_seed else None
        if self._restored_seed is not None:
            replaced["generator"] = torch.Generator()
        super().__init__(_LoaderView(loader, _index_sampler=self._draws, **replaced))  # type: ignore[call-arg]

    @property
    def _base_seed(self) -> int:
        return self._drawn_seed if self._restored_seed is None else self._restored_seed

    @_base_seed.setter
    def _base_seed(self, seed: int) -> None:
        self._drawn_seed = seed

    def take(self) -> Parcel | None:
        """Waits for the next batch. The caller's place does not move until it is received."""
        try:
            parcel: Parcel = super().__next__()  # type: ignore[misc]
        except StopIteration:
            return None
        return parcel

    def _next_data(self) -> Parcel:
        while (parcel := super()._next_data()).empty:  # type: ignore[misc]
            self._progress.note_worker(self._place, parcel)
        return parcel  # type: ignore[no-any-return]

    def receive(self, parcel: Parcel | None, since: float) -> Any:
        """Notes that the caller has a parcel's batch, and returns that. It raises `StopIteration` for None."""
        if parcel is None:
            self._progress.end(self._place, self._draws)
            raise StopIteration
        if parcel.route is not None:
            parcel.send(self._route)
        self._progress.note(self._place, self._draws, parcel, time.perf_counter() - since)
        return parcel.arrival.hand_over(parcel.batch) if parcel.arrival else parcel.batch

    def __next__(self) -> Any:
        since = time.perf_counter()
        if self._progress.caller_is_ahead:
            self._progress.before_last = self._progress.noted()
        return self.receive(self.take(), since)


def _options(loader: Any, route: Route, *, in_worker: bool) -> FetchOptions:
    if moves := route.device is not None or route.dtype is not None:
        fetching.routes[id(route)] = route
    return FetchOptions(
        iterable=isinstance(loader.dataset, IterableDataset),
        in_worker=in_worker,
        every=loader.snapshot_every_n_steps or 0,
        batch_size=(loader.batch_size or 1) if loader._auto_collation else None,
        route=id(route) if moves else None,
    )


class InProcessIterator(_Receiving, _SingleProcessDataLoaderIter):  # type: ignore[misc]
    """Runs the dataset on the thread that asks for a batch, and reads nothing ahead."""

    def __init__(self, loader: Any, progress: Progress, route: Route, restored: Place | None) -> None:
        options, in_epoch = _options(loader, route, in_worker=False), bool(restored and restored.in_epoch)
        kind, arguments = loader._dataset_kind, (loader._auto_collation, loader.collate_fn, loader.drop_last)

        def new_fetcher() -> Fetcher:
            create: Callable[..., Any] = _DatasetKind.create_fetcher
            place = restored.workers[0] if restored else None
            return Fetcher(lambda each: create(kind, each, *arguments), loader.dataset, options, place, in_epoch)

        # A dataset's state may hold a global generator's, so it is loaded before torch draws from that. An iterable
        # is iterated afterwards, as torch does, and only by our fetcher, so torch's is made as if for a map.
        fetcher = None if options.iterable else new_fetcher()
        self._set_up(loader, progress, route, restored, _dataset_kind=_DatasetKind.Map)
        self._dataset_kind = kind
        self._dataset_fetcher: Any = fetcher or new_fetcher()
        self._place = progress.begin(loader, self._draws, self._base_seed, restored, self._dataset_fetcher)

    def leave_the_callers_thread(self) -> None:
        """Lets each parcel bring the dataset's state, which may have moved on by the time that the caller asks."""
        self._dataset_fetcher.tells_every_batch = True
        self._progress.fetcher = None


class WorkersIterator(_Receiving, _MultiProcessingDataLoaderIter):  # type: ignore[misc]
    """Runs the dataset in torch's worker processes."""

    def __init__(self, loader: Any, progress: Progress, route: Route, restored: Place | None) -> None:
        in_epoch = bool(restored and restored.in_epoch)
        self._restored, self._turns_to_skip = restored, restored.next_worker if restored and in_epoch else 0
        workers = restored.workers if restored and (in_epoch or loader.persistent_workers) else None
        start = WorkerStart(loader.worker_init_fn, _options(loader, route, in_worker=True), workers, in_epoch)
        # Torch's pinning thread is where the copies to a GPU are started.
        pins = loader.pin_memory or (route.cuda is not None and torch.cuda.is_available())
        self._set_up(loader, progress, route, restored, worker_init_fn=start, pin_memory=pins)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            self._draws.forget_restored()
            self._restored = None
        super()._reset(loader, first_iter)
        earlier = None if first_iter else self._place
        self._place = self._progress.begin(loader, self._draws, self._base_seed, self._restored, None, earlier)

    def _try_put_index(self) -> None:
        # Workers take turns, and a restored epoch goes on with the one whose turn it was.
        for _ in range(self._turns_to_skip):
            next(self._worker_queue_idx_cycle)
        self._turns_to_skip = 0
        super()._try_put_index()


class AsyncIterator:
    """One pass for an `async for` loop, under asyncio or trio. One thread does all of its waiting and loading."""

    def __init__(self, loader: "DataLoader[Any]", progress: Progress) -> None:
        self._loader, self._progress = loader, progress
        self._iterator: Any = None
        self._thread = ThreadPoolExecutor(1, "streamload-dataloader")
        self._coming: Future[Any] | None = None
        self._ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        await anyio.lowlevel.checkpoint()
        since = time.perf_counter()
        if self._ended:
            raise StopAsyncIteration
        if self._iterator is None and self._coming is None:
            if unfinished := self._progress.unfinished(self._loader):
                await _finished(unfinished)
            self._progress.call = None
        if self._iterator is None and self._loader.num_workers:  # Torch watches its workers from the main thread.
            self._iterator = iter(self._loader)
        elif self._iterator is None:
            self._iterator = await self._result(self._begin)
        if isinstance(self._iterator, _Receiving):
            parcel = await self._result(self._iterator.take)
            with suppress(StopIteration):
                return self._iterator.receive(parcel, since)
        elif batches := await self._result(lambda: list(islice(self._iterator, 1))):  # A subclass has its own.
            return batches[0]
        await self.aclose()
        raise StopAsyncIteration

    def _begin(self) -> Any:
        if isinstance(iterator := iter(self._loader), InProcessIterator):
            iterator.leave_the_callers_thread()
        return iterator

    async def _result(self, function: Callable[[], Any]) -> Any:
        """Makes a call on the thread. If the wait is cancelled, the next one takes the same result."""
        if self._coming is None:
            call = self._progress.new_call(self._loader)

            def run() -> Any:
                call.thread = threading.current_thread()
                return function()

            self._coming = call.future = self._thread.submit(run)
        await _finished(coming := self._coming)
        self._coming = self._progress.call = None
        return coming.result()

    async def aclose(self) -> None:
        """Leaves the pass, as `break` does."""
        self._ended, self._iterator = True, None
        self._thread.shutdown(wait=False)


async def _finished(future: Future[Any]) -> None:
    loop, done = CallerLoop(), anyio.Event()
    future.add_done_callback(lambda _: loop.soon(done.set))
    await done.wait()
