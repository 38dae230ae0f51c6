"""The one thread that indexes a user's dataset, which may hold a file or a connection that must not be shared."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from torch.utils.data import ConcatDataset, Subset

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.workers import Workers, use_gpu

T = TypeVar("T")
_PATIENCE = 1.0
_by_dataset: "weakref.WeakValueDictionary[tuple[int, int], DatasetThread]" = weakref.WeakValueDictionary()
"""By the process too, since a forked child has none of its parent's threads."""
_finding = threading.Lock()


class DatasetThread:
    """Serves every pass of every loader on one dataset, and ends when the last of those loaders lets go of it."""

    def __init__(self) -> None:
        self._workers, self._starting = Workers(1, "dataset"), threading.Lock()
        self._joined: PerPass[object] = PerPass()
        weakref.finalize(self, _end, self._workers)

    @staticmethod
    def of(dataset: Any) -> "DatasetThread":
        """The dataset's thread. Subsets of one dataset, as for training and validation, have the same."""
        while isinstance(dataset, Subset | ConcatDataset):
            dataset = dataset.dataset if isinstance(dataset, Subset) else dataset.datasets[0]
        with _finding:
            return _by_dataset.setdefault((os.getpid(), id(dataset)), DatasetThread())

    def run(self, context: PassContext, function: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
        """Starts a job of this pass."""
        with self._starting:  # Other loaders' loops call it too.
            self._joined.get(context, lambda: self._join(context))
            return self._workers.run(function, *args)

    def _join(self, context: PassContext) -> None:
        self._workers.run(use_gpu, context.gpu)
        context.cleanup.push_async_callback(_wait_until_idle, self._workers)


async def _wait_until_idle(workers: Workers) -> None:
    """A pass that has ended should be out of the dataset, which its user may now change or close."""
    with suppress(TimeoutError):
        await asyncio.wait_for(workers.run(bool), _PATIENCE)


def _end(workers: Workers) -> None:
    workers.stop()
    if not threading.current_thread().name.startswith("streamload"):
        workers.join(time.monotonic() + 0.05)
