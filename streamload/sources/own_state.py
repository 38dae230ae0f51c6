"""Uses the `state_dict` and `load_state_dict` of a user's dataset, iterator or sampler."""

import copy
import inspect
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice, repeat
from typing import Any

from streamload.errors import StateError

_DEEPEST = 64


def has_state(value: Any) -> bool:
    """Whether it has both methods, and its state is not known to lose samples."""
    methods = callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
    return methods and not _has_shuffle_buffer(value, _DEEPEST)


def _has_shuffle_buffer(value: Any, depth: int) -> bool:
    """Whether it is, or holds, a shuffled Hugging Face `IterableDataset`, whose state leaves out the buffered rows."""
    if type(value).__name__ == "BufferShuffledExamplesIterable":
        return True
    members = [each for member in getattr(value, "__dict__", {}).values() for each in _first_members(member)]
    theirs = (each for each in members if type(each).__module__ == "datasets.iterable_dataset")
    return depth > 0 and any(_has_shuffle_buffer(each, depth - 1) for each in theirs)


def _first_members(value: Any) -> list[Any]:
    return list(value[:_DEEPEST]) if type(value) in (list, tuple) else [value]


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
            items.load_state_dict(state)


def iterate_from(items: Any, state: Any) -> Any:
    """An iterator that goes on from a state of the iterable.

    Most iterables want their state before they are iterated. One whose `__iter__` makes its state, or resets it, wants
    it afterwards.
    """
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
    """Finds out if an iterable has gone back to its start in spite of a loaded state, as `self.i = 0` makes it do.

    Args:
        mark: A hash of the iterable's state after the first item of this iteration, if that is known.
    """

    def __init__(self, items: Any, mark: int | None = None) -> None:
        self._items, self.mark = items, mark

    def from_start(self, iterator: Any) -> Iterator[Any]:
        """The items of a new iteration, of which it notes the mark."""
        for item in islice(iterator := only_next(iterator), 1):
            self.mark = _hash(self._items.state_dict())
            yield item
            yield from iterator

    def from_state(self, iterator: Any, state: Any) -> Iterator[Any]:
        """The items of an iterator from `iterate_from`. If it starts anew, they are passed over up to the state."""
        iterator, wanted = only_next(iterator), _hash(state)
        for item in islice(iterator, 1):
            # A state that the first item leaves as it is tells nothing.
            if self.mark in (None, wanted) or _hash(self._items.state_dict()) != self.mark:
                yield item
            elif not any(_hash(self._items.state_dict()) == wanted for _ in iterator):
                raise StateError(
                    f"the {type(self._items).__name__} starts anew after load_state_dict, and never gets to that state"
                )
            yield from iterator


def _hash(state: Any) -> int:
    return zlib.crc32(ascii(state).encode())
