"""The loops that call users' code, in a thread or a worker process.

Worker processes get this module by value, so that they start without importing torch. Of ours, it may only take
functions from `messages`, which they get in the same way.
"""

import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import takewhile
from types import AsyncGeneratorType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from streamload.concurrency.messages import read, write

_MOST_KEPT, _MOST_KEPT_BYTES = 64, 1 << 30
"""So many functions stay loaded in an executor's worker, beside the one in use."""


def call_each(
    function: Callable[..., Any],
    skip: bool,
    copy: Callable[[Any], Any] | None,
    samples: Sequence[Any],
    seeds: Sequence[Sequence[int]] | None,
    stopped: Callable[[], bool] = bool,
) -> tuple[list[Any], dict[int, Exception]]:
    """The results, and the errors by position. Unless `skip`, the first error ends the work.

    With `copy`, the function is a generator, and a result is a list of copies of what it yields.
    """
    results: list[Any] = []
    errors = {}
    for index, sample in enumerate(samples):
        if stopped():
            raise InterruptedError
        try:
            result = function(sample) if seeds is None else function(sample, np.random.default_rng(seeds[index]))
            results.append([copy(value) for value in takewhile(lambda _: not stopped(), result)] if copy else result)
        except Exception as error:
            errors[index] = error
            results.append(None)
            if not skip:
                break
    if stopped():
        raise InterruptedError
    refuse_generators(results)
    return results, errors


def refuse_generators(results: list[Any]) -> None:
    """The loader must know before it reads that a map changes the number of samples, so it goes by the function."""
    if not {GeneratorType, AsyncGeneratorType}.isdisjoint(map(type, results)):
        raise TypeError(
            "the function of a map or filter returned a generator. To make several samples of one, give map a "
            "function that yields them itself, as by `yield from`, or a functools.partial of one"
        )


def pickled_copy(value: Any) -> Any:
    """A copy as the loader's process would get it."""
    return read(write(value, None), None)


def load_items(
    items: Any, keys: Sequence[Any], stopped: Callable[[], bool] = bool, check: Callable[[Any], Any] | None = None
) -> list[Any]:
    """Indexes a map-style dataset with each key, or with all at once if it has `__getitems__`. `check` sees each."""
    key: Any = None
    try:
        if callable(getattr(items, "__getitems__", None)):
            key = f"{keys[0]}, or one loaded with it," if keys else None
            samples = list(items.__getitems__(list(keys)))
            if len(samples) != len(keys):
                raise ValueError(f"__getitems__ must return one sample for each of its {len(keys)} indices")
            return samples
        samples = []
        for key in keys:
            if stopped():
                raise InterruptedError
            samples.append(items[key] if check is None else check(items[key]))
    except Exception as error:
        error.add_note(f"while loading item {key} of the wrapped {type(items).__name__}")
        raise
    return samples


def _exit_with(parent: int) -> None:
    """Ends this process and its children once its parent has gone, even if a fork of it holds the lifeline."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def serve(connection: Any, parent: int, authkey: bytes) -> None:
    """The life of a worker process: it answers each request with the result or the error, and the time it took."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    multiprocessing.current_process().authkey = authkey  # The proxies of a `Manager` need it.
    if sys.platform != "win32":
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    work: Callable[[], Any] = bool
    with suppress(EOFError, ConnectionError):
        while True:
            new_work, place, envelope = connection.recv()
            work = cache(partial(_loaded, new_work)) if new_work else work
            start = time.perf_counter()
            try:
                function, start = work(), time.perf_counter()
                envelope = _written_result(function(*read(envelope, place)), place)
            except BaseException as error:
                envelope = write((None, error), place)
            for stream in filter(None, (sys.stdout, sys.stderr)):  # It will end by being killed.
                with suppress(OSError, ValueError):
                    stream.flush()
            connection.send((envelope, start, time.perf_counter() - start))


def run_trip(key: str, work: bytes | None, envelope: bytes) -> Any:
    """What an executor's worker runs. It gives None if the function is neither loaded nor sent along."""
    # This function comes anew with each call, and so would any global of its module.
    kept = vars(sys.modules.setdefault("_streamload_functions", ModuleType("kept"))).setdefault("by_key", {})
    if found := kept.get(key):
        kept[key] = kept.pop(key, found)
    elif work:
        while len(kept) > _MOST_KEPT or sum(size for _, size in list(kept.values())) > _MOST_KEPT_BYTES:
            kept.pop(next(iter(kept)), None)
        found = kept[key] = _loaded(work), len(work)
    return found and found[0](envelope)


def answer_trip(function: Callable[..., Any], envelope: bytes) -> tuple[Any, int, float]:
    """The results of a trip's calls or their error, this process's number, and the seconds that they took."""
    calls, start = read(envelope, None), time.perf_counter()
    try:
        answer = _written_result([function(*args) for args in calls], None)
    except BaseException as error:
        answer = write((None, error), None)
    return answer, os.getpid(), time.perf_counter() - start


def _loaded(work: bytes) -> Any:
    """The function, after giving torch the parent's default dtype. The usual one is no reason to import it."""
    function, dtype = pickle.loads(work)
    if dtype != "float32" or "torch" in sys.modules:
        torch = importlib.import_module("torch")
        torch.set_default_dtype(getattr(torch, dtype))
    return function


def _written_result(result: Any, place: Any) -> Any:
    try:
        return write((result, None), place)
    except Exception as error:
        error.add_note("With processes= or executor=, the results must be picklable.")
        raise
