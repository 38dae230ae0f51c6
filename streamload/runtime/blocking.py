"""Runs a part of the pipeline for a caller that waits for it, outside any pass."""

import asyncio
import queue
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing, closing
from typing import Any, TypeVar

from streamload.concurrency.context import PassContext
from streamload.concurrency.loop_bridge import CallerLoop
from streamload.errors import LoaderTimeoutError
from streamload.runtime.loop_thread import LoopThread
from streamload.stats import Counters

T = TypeVar("T")

_SECONDS_BETWEEN_WAKES = 0.2
"""Ctrl-C may land on another thread, and is then noticed only when the caller's wakes."""


def items_of(
    stage: Callable[[PassContext], AsyncGenerator[T, None]],
    workers: int,
    timeout: float | None = None,
    counters: Counters | None = None,
) -> Generator[T, None, None]:
    """The items of an async generator that runs on a loop thread. It goes on only when the next is asked for."""
    news: queue.SimpleQueue[Any] = queue.SimpleQueue()

    async def main(context: PassContext) -> None:
        loop = CallerLoop()
        async with aclosing(stage(context)) as items:
            async for item in items:
                asked = asyncio.Event()
                news.put((item, loop, asked))
                await asked.wait()

    def wait() -> Any:
        began = time.monotonic()
        while timeout is None or time.monotonic() - began < timeout:
            try:
                return news.get(timeout=min(timeout or 1, _SECONDS_BETWEEN_WAKES))
            except queue.Empty:
                continue
        raise LoaderTimeoutError(f"the data was not read within timeout={timeout:g} s")

    thread = LoopThread(main, news.put, workers=workers, counters=counters or Counters())
    try:
        while isinstance(found := wait(), tuple):
            item, loop, asked = found
            yield item
            loop.soon(asked.set)
        if found is not None:
            raise found
    finally:
        thread.stop()
        thread.join()


def result_of(work: Callable[[PassContext], Awaitable[T]], workers: int, timeout: float | None = None) -> T:
    """The result of an async function that runs on a loop thread."""

    async def stage(context: PassContext) -> AsyncGenerator[T, None]:
        yield await work(context)

    with closing(items_of(stage, workers, timeout)) as results:
        return next(results)
