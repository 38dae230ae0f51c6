"""The loops that call users' code, in a thread or a worker process.

Worker processes get this module by value, so that they start without importing torch. It must import nothing of ours.
"""

import copy
import io
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np


def call_each(
    function: Callable[..., Any],
    skip: bool,
    samples: Sequence[Any],
    seeds: Sequence[Sequence[int]] | None,
    stopped: Callable[[], bool] = bool,
) -> tuple[list[Any], dict[int, Exception]]:
    """The results, and the errors by position. Unless `skip`, the first error ends the work."""
    results: list[Any] = []
    errors = {}
    for index, sample in enumerate(samples):
        if stopped():
            raise InterruptedError
        try:
            results.append(function(sample) if seeds is None else function(sample, np.random.default_rng(seeds[index])))
        except Exception as error:
            errors[index] = error
            results.append(None)
            if not skip:
                break
    return results, errors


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
    """Ends this process once its parent has gone, even if that was killed."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _bare_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a worker's results, with special care for tensors and exceptions."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        # Torch's own pickling is slow, and sends the whole storage of a view.
        if torch and type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):
                return torch.from_numpy, (value.numpy().copy(),)
        if isinstance(value, BaseException):
            value.add_note("In a worker process:\n" + "".join(traceback.format_tb(value.__traceback__)).rstrip())
            try:
                copy.copy(value)
            except Exception:  # Its constructor takes other arguments than it stores.
                return _bare_error, (type(value), value.args), vars(value)
        return super().reducer_override(value)


def prepare_process(parent: int, pickled_work: bytes) -> None:
    """Runs first in each worker process, and installs the function that `do_work` calls."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    held: dict[int, Callable[[], Any]] = {0: cache(lambda: pickle.loads(pickled_work))}

    def call(pickled_args: bytes, version: int, new_work: bytes | None) -> tuple[bytes, float] | None:
        if version > max(held):
            if new_work is None:
                return None
            held.clear()
            held[version] = cache(lambda: pickle.loads(new_work))
        start, buffer = time.perf_counter(), io.BytesIO()
        outcome: tuple[Any, Exception | None]
        try:
            outcome = held[max(held)]()(*pickle.loads(pickled_args)), None
        except Exception as error:
            outcome = None, error
        _ResultPickler(buffer, protocol=5).dump(outcome)
        return buffer.getvalue(), time.perf_counter() - start

    # Each function that arrives by value has globals of its own, so the work is kept where all can find it.
    sys.modules["streamload_worker"] = SimpleNamespace(call=call)  # type: ignore[assignment]


def do_work(pickled_args: bytes, version: int, new_work: bytes | None) -> Any:
    """The pickled result and error, and the seconds they took. None if it lacks this version of the function."""
    return sys.modules["streamload_worker"].call(pickled_args, version, new_work)
