"""Runs a generator on a thread of its own, for code that holds something bound to a thread between its items."""

import atexit
import queue
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

from streamload.concurrency.cpu_slots import waiting

T = TypeVar("T")
_PATIENCE, _CLOSE_SECONDS = 0.05, 1.0
_running: set[Callable[[], None]] = set()
"""For each thread, the function that ends it."""


def on_own_thread(
    make: Callable[[threading.Event], Generator[T, None, None]], name: str
) -> Generator[T | None, None, None]:
    """The items of a generator that is made, advanced and closed on one new thread.

    It gives None whenever an item takes a while, so that the caller can give up. Closing it sets the event that
    `make` is given, upon which that generator should end soon.
    """
    results: queue.SimpleQueue[list[T] | BaseException] = queue.SimpleQueue()
    wanted, closed = threading.Semaphore(0), threading.Event()

    def run() -> None:
        try:
            with closing(make(closed)) as items:
                for item in items:
                    results.put([item])
                    wanted.acquire()
                    if closed.is_set():
                        break
            results.put([])
        except BaseException as error:
            results.put(error)

    def end() -> None:
        _running.discard(end)
        closed.set()
        wanted.release()
        if thread is not threading.current_thread():  # The collector may close this on any thread.
            thread.join(_CLOSE_SECONDS)

    thread = threading.Thread(target=run, name=f"streamload-{name}", daemon=True)
    thread.start()
    _running.add(end)
    try:
        while True:
            try:
                with waiting():
                    result = results.get(timeout=_PATIENCE)
            except queue.Empty:
                yield None
                continue
            if isinstance(result, BaseException):
                raise result
            if not result:
                return
            yield result.pop()
            wanted.release()
    finally:
        end()


@atexit.register
def _end_all() -> None:
    # A library such as HDF5 crashes if it shuts down while one of its files is still open on another thread.
    for end in list(_running):
        end()
