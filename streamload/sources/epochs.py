"""Tells a user's sampler or iterable the epoch, until the user takes that over."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_EPOCHS_BETWEEN_LAPS = 10_007
"""A mix's repeats of a source are told to it as epochs that no run is likely to reach. States depend on it."""
_MOST_EPOCHS = 1 << 31
"""Epochs become seeds, and numpy takes none that is much larger."""
_tellers: dict[int, "EpochTeller"] = {}


class EpochTeller:
    """Calls `set_epoch` on one object. It sees a call of the user's by what has changed in the object's attributes."""

    def __init__(self, target: Any) -> None:
        self._seen = _numbers(target)
        self._watched = {name for name in self._seen if name.strip("_") in ("epoch", "current_epoch")}
        """The attributes that hold the epoch."""
        self._users = any(self._seen[name] > 0 for name in self._watched)
        self._told = False

    def tell(self, target: Any, epoch: int) -> None:
        before = _numbers(target)
        changed = {name for name in before if before[name] != self._seen.get(name)}
        self._users |= bool(changed & self._watched if self._told or self._watched else changed)
        if not self._users:
            target.set_epoch(epoch)
            self._seen, self._told = _numbers(target), True
            self._watched |= {name for name in self._seen if self._seen[name] != before.get(name)}

    def note(self, changes: dict[str, int]) -> None:
        """Notes changes that were the object's own doing."""
        self._seen |= changes


def _numbers(target: Any) -> dict[str, int]:
    """Its attributes that are integers, and its `epoch` if that is a property."""
    numbers = {name: value for name, value in getattr(target, "__dict__", {}).items() if type(value) is int}
    with suppress(AttributeError, TypeError, ValueError):
        numbers["epoch"] = int(target.epoch)
    return numbers


def _teller(source: Any) -> tuple[EpochTeller | None, Any]:
    """The one teller for the object that has `set_epoch`, which may be the sampler inside a batch sampler."""
    candidates = source, getattr(source, "sampler", None)
    target = next((each for each in candidates if callable(getattr(each, "set_epoch", None))), None)
    if target is not None and id(target) not in _tellers:
        with suppress(TypeError):  # Without a weak reference, nothing can be remembered of it.
            weakref.finalize(target, _tellers.pop, id(target), None)
            _tellers[id(target)] = EpochTeller(target)
    return _tellers.get(id(target)), target


def watch_epoch(source: Any) -> bool:
    """Begins to look out for the user's own `set_epoch`, and tells whether there is such a method."""
    return _teller(source)[1] is not None


def tell_epoch(source: Any, epoch: int, lap: int) -> None:
    """Calls `set_epoch`, unless the user has done so."""
    (teller, target), number = _teller(source), epoch + lap * _EPOCHS_BETWEEN_LAPS % _MOST_EPOCHS
    if teller:
        teller.tell(target, number)
    elif target is not None:
        target.set_epoch(number)


@contextmanager
def iterating(source: Any) -> Iterator[None]:
    """Marks a stretch in which the object runs, and may count its epoch on by itself."""
    teller, target = _teller(source)
    before = _numbers(target) if teller else {}
    try:
        yield
    finally:
        if teller:
            teller.note({name: value for name, value in _numbers(target).items() if value != before.get(name)})
