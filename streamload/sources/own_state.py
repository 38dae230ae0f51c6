"""Uses the `state_dict` and `load_state_dict` of a user's dataset, iterator or sampler."""

import copy
import inspect
import threading
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Any

from streamload.errors import StateError

_DEEPEST = 64
_HUGGING_FACE = "datasets.iterable_dataset"
_EMPTY = -1
"""The mark of an iteration without any item."""


def has_state(value: Any) -> bool:
    """Whether it has both methods, and is no shuffled Hugging Face dataset, whose state lacks the buffered rows."""
    methods = callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
    return methods and not any(type(each).__name__ == "BufferShuffledExamplesIterable" for each in _parts(value))


def _parts(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """The value, and the Hugging Face objects that it holds."""
    yield value
    for member in getattr(value, "__dict__", {}).values():
        for each in member[:_DEEPEST] if type(member) in (list, tuple) else [member]:
            if depth and type(each).__module__ == _HUGGING_FACE:
                yield from _parts(each, depth - 1)


def _is_hugging_faces(value: Any) -> bool:
    return any((kind.__module__, kind.__name__) == (_HUGGING_FACE, "IterableDataset") for kind in type(value).__mro__)


def load_for_next(items: Any, state: Any) -> None:
    """Loads the state with which an iterable is to begin a new iteration.

    A Hugging Face dataset carries nothing from one to the next, and would begin each at the state's place.
    """
    if not _is_hugging_faces(items):
        history_of(items).loaded = True
        items.load_state_dict(copy.deepcopy(state))
    for each in filter(_is_hugging_faces, _parts(items)):
        each.load_state_dict(None)


@dataclass
class History:
    """What is known of an iterable, whichever loader has it."""

    first_state: Any = None
    midway: bool | None = None
    """Its latest iteration has not ended. It is None before the first."""
    in_use: threading.Lock = field(default_factory=threading.Lock)
    loaded: bool = False
    """It has not been iterated since `load_for_next`."""
    resumed: int | None = None
    """The mark of its latest iteration, if that went on from a state."""
    start: int | None = None
    """The mark of the iteration in which that state was taken."""


_histories: dict[int, History] = {}


def history_of(items: Any) -> History:
    if (history := _histories.get(id(items))) is None:
        history = History()
        with suppress(Exception):  # Its state may exist only once it is iterated.
            history.first_state = copy.deepcopy(items.state_dict())
        with suppress(TypeError):  # Without a weak reference, nothing can be remembered of it.
            weakref.finalize(items, _histories.pop, id(items), None)
            _histories[id(items)] = history
    return history


@contextmanager
def stand_in(items: Any) -> Iterator[Any]:
    """What to iterate in place of an iterable that has a state, so that its own is the same afterwards."""
    state, other = None, items
    with suppress(AttributeError):  # Its state exists only once it is iterated.
        state = copy.deepcopy(items.state_dict())
    with suppress(TypeError):
        other = copy.copy(items)
    try:
        yield other
    finally:
        if state is not None and repr(items.state_dict()) != repr(state):  # The copy shares its members.
            load_for_next(items, state)


def iterate_from(items: Any, state: Any) -> Any:
    """An iterator that goes on from a state of the iterable.

    Most iterables want their state before they are iterated. One whose `__iter__` makes its state, or resets it, wants
    it afterwards.
    """
    if _is_hugging_faces(items) and state.get("epoch", items.epoch) != items.epoch:  # It would pass over the state.
        raise StateError(f"the state is of the dataset's epoch {state['epoch']}, so call its set_epoch with that")
    if inspect.isgeneratorfunction(type(items).__iter__):  # None of it runs before the first item.
        items.load_state_dict(copy.deepcopy(state))
        return iter(items)
    loaded = None
    with suppress(AttributeError):
        items.load_state_dict(copy.deepcopy(state))
        loaded = repr(items.state_dict())
    iterator = iter(items)
    if repr(items.state_dict()) not in (loaded, repr(state)):
        items.load_state_dict(copy.deepcopy(state))
    return iterator


def only_next(iterator: Any) -> Iterator[Any]:
    """The iterator's items. `islice` and its like would call its `__iter__`, which may start it anew."""
    return iterator if inspect.isgenerator(iterator) else map(next, repeat(iterator))


class StartCheck:
    """Mends an iterable that goes back to its start in spite of a loaded state, or to that state in every epoch.

    `self.i = 0` in `__iter__` does the first, and `range(self.loaded, n)` the second.

    Args:
        mark: A hash of the iterable's state after the first item of this iteration, if that is known.
    """

    def __init__(self, items: Any, mark: int | None = None) -> None:
        self._items, self.mark, self._history = items, mark, history_of(items)

    def _begin(self, iterator: Any) -> tuple[list[Any], Iterator[Any], int]:
        """An iteration's first item, its others, and its mark."""
        first = list(islice(iterator := only_next(iterator), 1))
        return first, iterator, _hash(self._items.state_dict()) if first else _EMPTY

    def from_start(self, iterator: Any) -> Iterator[Any]:
        """The items of a new iteration, of which it notes the mark."""
        history, (first, iterator, mark) = self._history, self._begin(iterator)
        if mark == history.resumed:
            first, iterator, mark = self._from_first_state(mark)
        # A loaded state may be that of an epoch's end, which one empty iteration is allowed to finish.
        history.resumed, history.loaded = _EMPTY if history.loaded and not first else None, False
        if first:
            self.mark = mark
            yield first.pop()
            yield from iterator

    def _from_first_state(self, stuck: int) -> tuple[list[Any], Iterator[Any], int]:
        """Begins again, in the state in which the iterable was first seen."""
        items, history, mark = self._items, self._history, stuck
        latest = copy.deepcopy(items.state_dict())
        if history.first_state is not None:
            load_for_next(items, history.first_state)
            mark = self._begin(iter(items))[2]
            first, iterator, again = self._begin(iter(items))
            history.loaded = False
            if again == mark != stuck and history.start in (None, mark):
                return first, iterator, mark
        if stuck != _EMPTY:
            raise StateError(
                f"the {type(items).__name__} begins this epoch too at the state that was loaded for the last one; let "
                "its __iter__ use a loaded state only once"
            )
        items.load_state_dict(latest)  # It never starts anew, and has simply run out.
        return [], iter(()), _EMPTY

    def from_state(self, iterator: Any, state: Any) -> Iterator[Any]:
        """The items of an iterator from `iterate_from`. If it starts anew, they are passed over up to the state."""
        (first, iterator, mark), wanted = self._begin(iterator), _hash(state)
        if _is_hugging_faces(self._items):
            load_for_next(self._items, None)
        elif mark == _EMPTY or self.mark not in (None, mark):
            self._history.resumed, self._history.start = mark, self.mark
        if not first:
            return
        # A state that the first item leaves as it is tells nothing.
        if self.mark in (None, wanted) or mark != self.mark:
            yield first.pop()
        elif not any(_hash(self._items.state_dict()) == wanted for _ in iterator):
            raise StateError(
                f"the {type(self._items).__name__} starts anew after load_state_dict, and never gets to that state"
            )
        yield from iterator


def _hash(state: Any) -> int:
    return zlib.crc32(ascii(state).encode())
