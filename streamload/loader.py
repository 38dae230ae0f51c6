"""`Loader`, which checks its arguments and leaves the work to its engine."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import anyio
import torch

from streamload import arguments
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.collate.collator import Collator
from streamload.collate.rules import check_floating
from streamload.dataset.late_checks import box_fields, check_measured, check_not_renamed_late
from streamload.dataset.wrap import as_dataset
from streamload.distributed.ranks import Ranks
from streamload.engine.config import DEFAULT_POOL, Config, default_workers
from streamload.kernels import extension
from streamload.runtime.engine import Engine
from streamload.runtime.iterators import AsyncBatchIterator, BatchIterator
from streamload.runtime.origins import Origin
from streamload.samplers.balanced import BalancedSampler
from streamload.samplers.batch import BatchSampler, Items
from streamload.samplers.group import GroupSampler
from streamload.samplers.sampler import Needs, Sampler
from streamload.stats import Stats
from streamload.trace import Trace
from streamload.transfer.routes import check_device
from streamload.transforms.kinds import is_random


def _release(method: "weakref.WeakMethod[Callable[[], None]]") -> None:
    if release := method():
        release()


class Loader:
    """Gives a data set's batches to `for` or `async for`. Each pass is a new epoch, unless a state was just loaded.

    Args:
        data: A `Dataset`. A string or path, or a list of shard files, goes to `read`, anything else to `wrap`.
        batch_size: Short for a `BatchSampler`. With neither it nor a sampler, each item is already a batch.
        sampler: A streamload `Sampler`. A torch sampler goes in `wrap(data, order=...)`.
        collate: A dict of output field to rule, a `Collate`, or a function of a list of samples.
        shuffle: Shuffle across shards and within pools, anew in each epoch.
        seed: Seeds shuffling, samplers and random maps. All ranks must have the same.
        pool: The decoded bytes of the rows that are shuffled and bucketed together. By default it is 64 MB, but a pool
            ends once maps have taken about 4 MB of text for it, since a restore must tokenise that again.
        device: Where tensors go: a torch device, or `"auto"`.
        dtype: The dtype of floating fields. A finite value that would become infinite is an error.
        pin_memory: Give pinned host tensors, where there is a GPU. A CUDA `device` pins anyway.
        workers: Threads that decode and collate. By default, this rank's share of the cores, and at least 2.
            If it is given, they also index a wrapped dataset side by side.
        prefetch: Batches made ahead; by default, some MB for each worker. With 0, a live source is read on demand.
        ranks: This process's share of the data. By default from torch.distributed.
        steps: Every pass has exactly this many batches, and the next goes on from there, through any epochs.
        timeout: The seconds to wait for one batch before raising `LoaderTimeoutError`.
    """

    def __init__(
        self,
        data: Any,
        *,
        batch_size: int | None = None,
        sampler: Sampler | None = None,
        collate: Any = None,
        shuffle: bool = False,
        seed: int = 0,
        pool: int | str | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        pin_memory: bool = False,
        workers: int | None = None,
        prefetch: int | None = None,
        ranks: Ranks | None = None,
        steps: int | None = None,
        timeout: float | None = None,
    ) -> None:
        batched_items = sampler is None and batch_size is None
        if sampler is None:
            sampler = Items() if batch_size is None else BatchSampler(batch_size)
        elif not isinstance(sampler, Sampler):
            raise TypeError(
                f"sampler must be a streamload Sampler, not {sampler!r}; torch's go in wrap(data, order=...)"
            )
        elif batch_size is not None:
            raise ValueError("give batch_size or a sampler, not both")
        check_floating(dtype)
        if not isinstance(ranks, Ranks | None):
            raise TypeError(f"ranks must be a Ranks, not {ranks!r}")
        if not isinstance(sampler.needs(), Needs):
            raise TypeError(f"{type(sampler).__name__}.needs must return a Needs, not {sampler.needs()!r}")
        if not isinstance(sampler.samples, Real | None):
            raise TypeError(
                f"{type(sampler).__name__}.samples is the number of draws in an epoch; rename your attribute"
            )
        dataset = sampler.prepare(as_dataset(data))
        if not batched_items and any(getattr(branch.source, "grouped", False) for branch in dataset.branches):
            raise ValueError("wrap(batches=) makes the batches, so give the loader neither batch_size nor a sampler")
        for by in sampler.needs().measures or ():
            check_not_renamed_late(dataset, by, type(sampler).__name__)
            if not isinstance(sampler, GroupSampler | BalancedSampler):  # A path is a sound key for a group.
                check_measured(dataset, by, type(sampler).__name__)
        transforms = [each for branch in dataset.branches for each in branch.transforms]
        random = any(map(is_random, transforms))
        late = any(each.late for each in transforms) or (random and sampler.needs().replacement)
        in_phases = dataset.is_mix and bool(late or dataset.branches[0].schedule)
        config = Config(
            data=dataset,
            sampler=sampler,
            collator=Collator(
                collate,
                sampler,
                dtype,
                late_maps=late,
                batched_items=batched_items,
                in_phases=in_phases,
                boxes=box_fields(dataset),
            ),
            shuffle=arguments.flag("shuffle", shuffle),
            seed=arguments.integer("seed", seed, 0),
            pool_bytes=arguments.byte_size("pool", DEFAULT_POOL if pool is None else pool),
            pool_given=pool is not None,
            device=check_device(device),
            dtype=dtype,
            pin_memory=arguments.flag("pin_memory", pin_memory),
            workers=arguments.optional_integer("workers", workers) or default_workers(),
            workers_given=workers is not None,
            prefetch=arguments.optional_integer("prefetch", prefetch, 0),
            ranks=ranks or Ranks(),
            steps=arguments.optional_integer("steps", steps),
            timeout=None if timeout is None else arguments.number("timeout", timeout),
        )
        extension.warn_once_if_missing()
        self.__setstate__((config, Checkpoint.start_of(0), False))

    def __getstate__(self) -> tuple[Config, Checkpoint, bool]:
        return self._own.config, self._own.with_totals(self._own.checkpoint()), self._own.pass_has_batches

    def __setstate__(self, state: tuple[Config, Checkpoint, bool]) -> None:
        config, start, pass_has_batches = state
        self._own = Engine(replace(config), start)  # A copy of a loader must be able to have other ranks.
        self._own.pass_has_batches = pass_has_batches
        # Weakly, since the engine may lead back to this loader, through a bound method or an error's traceback.
        weakref.finalize(self, _release, weakref.WeakMethod(self._own.release))

    @property
    def _engine(self) -> Engine:
        if self._own.pid != os.getpid():  # A forked child has none of the parent's threads or processes.
            self.__setstate__(self.__getstate__())
        return self._own

    def __iter__(self) -> BatchIterator:
        return BatchIterator(self, self._engine)

    def __aiter__(self) -> AsyncBatchIterator:
        return AsyncBatchIterator(self, self._engine)

    def __len__(self) -> int:
        """The batches of the whole running or next epoch on this rank. Raises `TypeError` unless known exactly."""
        if (length := self._engine.length()) is None:
            raise TypeError("this loader's number of batches is not known before reading; steps= fixes one")
        return length

    def count_batches(self, *, exact: bool = True) -> int:
        """The batches of the whole running or next pass on this rank, for any sampler. The loader's place stays.

        Where `len` does not know them, it reads and plans the epoch without collating, and remembers the result. It
        raises `TypeError` for data that may never end or cannot be read twice.

        Args:
            exact: If false, it estimates them from a part of the data.
        """
        return self._engine.count_batches(exact=arguments.flag("exact", exact))

    @property
    def progress(self) -> float:
        """The share of this pass that was delivered, from 0 to 1. It is an estimate where the length is unknown.

        After the last batch it stays 1 until the next pass starts.
        """
        return self._engine.progress()

    def __bool__(self) -> bool:
        return True

    @property
    def ranks(self) -> Ranks:
        """This process's share of the data. A trainer may set it, which ends the pass and keeps the place."""
        return self._own.config.ranks

    @ranks.setter
    def ranks(self, ranks: Ranks) -> None:
        if not isinstance(ranks, Ranks):
            raise TypeError(f"ranks must be a Ranks, not {ranks!r}")
        self._engine.set_ranks(ranks)

    @property
    def workers(self) -> int:
        """The number of threads that decode and collate, as it was given or found."""
        return self._own.config.workers

    @property
    def epoch(self) -> int:
        """The pass's number. It advances when a pass ends, or when the next starts after `break`."""
        return self._engine.pass_number

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass this epoch, from its start. A restored state of this epoch keeps its place."""
        self._engine.set_epoch(arguments.integer("epoch", epoch, 0))

    def state_dict(self, *, before_last: bool = False) -> dict[str, Any]:
        """The place after the last batch that the caller received, for every rank, as plain JSON.

        Args:
            before_last: Count the pass's last batch as not received, for a caller that reads one ahead.
        """
        return self._engine.state_dict(before_last)

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, strict: bool = True
    ) -> list[str]:
        """Makes the next pass go on from one rank's state, or from a list of every rank's, on any world size.

        It returns sentences that say what differed and what that cost, which are none if nothing did.

        Args:
            strict: If false, the shards, sources, transforms, sampler and sizes may differ from the state's. What is
                left of the epoch is then planned anew, and new data joins it.
        """
        return self._engine.load_state_dict(state, strict=arguments.flag("strict", strict))

    def skip(self, n: int) -> None:
        """Passes over the next `n` batches, in this pass and if need be in later ones. Call it alike on all ranks.

        It returns at once, and a state taken afterwards holds the skip. Batches that are not made yet are not
        collated, and late steps run on them only where they could drop a whole batch.
        """
        self._engine.skip(arguments.integer("n", n, 0))

    def origins(self) -> list[Origin]:
        """`(source, shard, row)` for each sample of the last batch that the caller received, in the batch's order.

        They are the source's name or index, the shard's path or URL, and the stored row, from 0 within the shard and
        before any filter. Wrapped data has the shard None, and the item's index as its row. A packed batch has an
        entry for each segment. Each entry also has `start`, the element of its row at which a packed segment or a
        window along a field begins, and `order`, a key that sorts samples as they are stored, or None. For shuffled
        files of lines, the call reads each file up to the row, once.
        """
        if not (last := self._engine.last_batch):
            raise RuntimeError("origins() describes the last batch, and this loader has not given one yet")
        job, index = last
        return job.of_batch(index)

    def drain(self) -> list[Any]:
        """Returns and forgets the items that were taken from a live source but not delivered, unmapped and in order.

        The pass goes on with new items, and takes none until its next batch is asked for.
        """
        return self._engine.drain()

    def stats(self) -> Stats:
        """Whether the loader is the bottleneck, and where."""
        return self._engine.stats()

    @contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes what each thread, process and copy did inside the `with` block, and each `wait` of the caller.

        The file is in Chrome's trace format, which Perfetto opens. It is written at the block's end, also on an error.
        """
        counters = self._engine.counters
        if counters.trace:
            raise RuntimeError("this loader is being traced already")
        with open(os.fspath(path), "w", encoding="utf-8") as file:
            counters.trace = trace = Trace()
            try:
                yield
            finally:
                counters.trace = None
                trace.write(file)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps the loader's threads from calling CUDA, as capturing a CUDA graph needs. Take no batch inside."""
        with self._engine.router.gate:
            yield

    def close(self) -> None:
        """Ends the pass, its threads and any worker processes. The place is kept, and a new pass may follow."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # Not anyio's worker threads, which stay after their call.
        closing = threading.Thread(target=self.close, name="streamload-close", daemon=True)
        closing.start()
        with anyio.CancelScope(shield=True):
            while closing.is_alive():
                await anyio.sleep(0.002)
            await anyio.sleep(0.002)  # A live source is closed on this loop.
