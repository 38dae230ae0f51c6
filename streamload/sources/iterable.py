"""An iterable as a source."""

import base64
import copy
import io
import pickle
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from inspect import isfunction
from itertools import chain, islice, takewhile
from typing import Any

import numpy as np
import torch

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.workers import Workers
from streamload.errors import StateError
from streamload.sources.block_task import BlockTask
from streamload.sources.comparisons import (
    COMPARED_ITEMS,
    ItemComparison,
    compare_indices,
    compare_length,
    enough_to_tell,
)
from streamload.sources.epochs import iterating, tell_epoch, watch_epoch
from streamload.sources.forward import ForwardReader, used_up
from streamload.sources.items import ItemLoader, as_lists
from streamload.sources.marks import Places
from streamload.sources.own_state import (
    StartCheck,
    has_state,
    history_of,
    iterate_from,
    load_for_next,
    only_next,
    stand_in,
)
from streamload.sources.ranges import END, Range
from streamload.sources.reuse import ReuseCheck
from streamload.sources.source import Access, Effort, ReadSettings, Source, Term, Traits

_PROBED_ITEMS = 32
_MOST_ITEMS_TO_AN_END = 1 << 22
"""An iterator that is run to its end, so that it starts anew, may have none."""


@dataclass(frozen=True, eq=False)
class IterableSource(Source):
    """A wrapped iterable of samples, or of indices into a map-style dataset."""

    items: Iterable[Any]
    sharded: bool
    dataset: Any = None
    """If given, the items are indices into it."""
    processes: int = 0
    grouped: bool = False
    """Each item is a batch's indices."""
    peeked: deque[Any] = field(default_factory=deque)
    """What `Dataset.head` has taken from an iterator. These come first when it is read."""
    split_by_place: bool = False
    places: Places = field(default_factory=Places)
    """If so, what every iteration must agree with, for both sides."""

    def __repr__(self) -> str:
        return f"the items of a {type(self.items).__name__}"

    @property
    def is_read_once(self) -> bool:
        return isinstance(self.items, Iterator) and _only_returns_itself(type(self.items).__iter__)

    @property
    def countable(self) -> bool:
        return isinstance(self.items, Sized) and not self.is_read_once and not has_state(self.items)

    @contextmanager
    def looked_at(self, *, briefly: bool) -> Iterator[Source]:
        if has_state(self.items):
            with stand_in(self.items) as items:
                yield replace(self, items=items)
        else:
            yield replace(self, items=self._peek(), peeked=deque()) if briefly and self.is_read_once else self

    def copied(self) -> Source:
        if self.is_read_once and not has_state(self.items):
            return super().copied()
        try:
            return replace(self, items=copy.deepcopy(self.items, {id(self.dataset): self.dataset}))
        except Exception as error:
            raise ValueError(f"each virtual rank needs a copy of the {type(self.items).__name__}: {error}") from error

    def _peek(self) -> Iterator[Any]:
        yield from list(self.peeked)
        for item in self.items:
            self.peeked.append(item)
            yield item

    def reader(self, settings: ReadSettings) -> "IterableReader":
        return IterableReader(self, settings)

    def identity(self) -> dict[str, Any]:
        return {"kind": "iterable", "sharded": self.sharded}


class IterableReader(ForwardReader):
    """Iterates the source on a thread of its own, and starts it anew whenever an earlier item is wanted."""

    def __init__(self, source: IterableSource, settings: ReadSettings) -> None:
        self._items: Any = source.items
        self._peeked = source.peeked
        self._places = source.places if source.split_by_place else None
        self._has_state = has_state(source.items)
        self._grouped, self._what = source.grouped, f"the wrapped {type(source.items).__name__}"
        self._reuse = ReuseCheck(self._what)
        traits = Traits(
            access=Access.ONCE if source.is_read_once and not self._has_state else Access.FROM_START,
            effort=Effort.HIGH,
            sharded=source.sharded,
            local_row_numbers=source.sharded and source.dataset is None,
            blocks_at_once=2 * source.processes + 1,
        )
        super().__init__(settings, traits)
        self._dataset = None if source.dataset is None else ItemLoader(source.dataset, source.processes, settings)
        self._dataset_size = len(source.dataset) if isinstance(source.dataset, Sized) else None
        self._thread: PerPass[Workers] = PerPass()
        self._history = history_of(source.items)
        self._in_use = self._history.in_use if isinstance(source.items, Iterator) else threading.Lock()

        # The current iteration.
        self._iterator: Iterator[Any] | None = None
        self._iteration: tuple[threading.Event, int, int] | None = None
        """The pass that began it, by that pass's `stopped` event, and its epoch and lap."""
        self._ended = False
        self._state: str | None = None
        """The iterable's state before the next block."""
        self._first_items: list[Any] | None = None
        """Those that it has given so far, until there are enough to compare with the other ranks'."""
        self._comparison: ItemComparison | None = None

        # What earlier iterations have shown.
        self._ever_begun = self._ever_gave_items = False
        self._initial_state: Any = None
        self._takes_snapshots = self._has_state and not settings.window_rows
        self._snapshot_checked, self._start_check = False, StartCheck(source.items)
        self._failure: Exception | None = None

    def describe(self, shard: int, row: int) -> str:
        return f"item {row} of the wrapped {'dataset' if self._dataset else type(self._items).__name__}"

    def terms(self, epoch: int | None) -> dict[str, Term]:
        remedy = "Ranks take turns with an iterable's batches, so give all the same batch size"
        return {"the batch size": Term(self.settings.block_rows, remedy)}

    def _task(self, context: PassContext, epoch: int, own: Range, rest: Range | None, items: list[Any]) -> BlockTask:
        if self._dataset is None or not items:
            return super()._task(context, epoch, own, rest, items)
        # Which indices have come before is not known here, so the place of each stands in for that.
        places = own.start + np.arange(len(items)) if self.settings.random else None
        return self._dataset.task(context, epoch, own, rest, items, places)

    def begin(self, epoch: int, lap: int) -> None:
        if self.carried:
            self._snapshots.setdefault((epoch, lap, 0), self.carried)

    def carry(self, carried: str | None) -> None:
        self.carried, self._ended = carried, False
        self._snapshots.clear()

    async def finish(self, context: PassContext, epoch: int) -> None:
        # An iterable may count its epochs as they end, and must then have the same count on all ranks.
        if not self.traits.once and not self.traits.sharded and self._iteration == (context.stopped, epoch, 0):
            self._wanted = []
            await self._take(context, epoch, 0, END - 1, END)

    async def _take(self, context: PassContext, epoch: int, lap: int, start: int, stop: int) -> list[Any]:
        # One thread makes every call, since an iterator may hold things that belong to a thread.
        thread = self._thread.get(context, lambda: context.new_threads("iterator"))
        return await thread.run(self._read, context, epoch, lap, start, stop)

    def _read(self, context: PassContext, epoch: int, lap: int, start: int, stop: int) -> list[Any]:
        # An earlier pass's thread may still be inside the iterator.
        while not self._in_use.acquire(timeout=0.05):
            if context.stopped.is_set():
                raise InterruptedError
        try:
            if self.traits.once:
                is_elsewhere = self._iteration[1:] != (epoch, lap) if self._iteration else bool(self.trail.expected)
                if (is_elsewhere and self._history.midway is not None) or not self._can_give(start, stop):
                    self._run_out(context, is_restore=bool(self.trail.expected) or not is_elsewhere)
                peeked = (self._peeked.popleft() for _ in range(len(self._peeked)))
                self._iterator, self._iteration = chain(peeked, only_next(self._items)), (context.stopped, epoch, lap)
            elif self._iteration != (context.stopped, epoch, lap) or not self._can_give(start, stop):
                if context.stopped.is_set():
                    raise InterruptedError
                self._restart(context, epoch, lap, start)
            while self._next < stop and not self._ended:
                if context.stopped.is_set():
                    raise InterruptedError
                with context.counters.timed("load"):
                    first, items = self._next, self._read_block(epoch, lap)
                self._hold(lap, first, items, start, stop)
                if context.compare and not self.traits.sharded:
                    self._compare(context, epoch, items, from_start=not first and not lap)
                    if self._ended and not lap:
                        compare_length(context, f"length-{self.settings.index}", epoch, self._what, self._next)
            return self._give(start, stop)
        finally:
            self._in_use.release()

    def _compare(self, context: PassContext, epoch: int, items: list[Any], *, from_start: bool) -> None:
        """Checks with the other ranks that the iterable begins with the same items or indices."""
        size, topic = self._dataset_size, f"iterable-{self.settings.index}"
        if from_start:
            self._first_items, self._comparison = [], ItemComparison(context, topic, epoch, self._what)
        if (first := self._first_items) is None:
            return
        if self._dataset:
            first += items
            if len(first) >= (enough := max(COMPARED_ITEMS, enough_to_tell(size or 0))) or self._ended:
                self._first_items = None
                compare_indices(context, f"order-{topic}", epoch, "order=", first[:enough], size, self._items)
        elif self._comparison:
            again = None if self._has_state or isinstance(self._items, Iterator) else self._items
            self._comparison.of_iterable(items, again, ended=self._ended)

    def _run_out(self, context: PassContext, *, is_restore: bool) -> None:
        """Takes an iterator to its end, where one of the user's own class may go back to its start."""
        if may_rewind := isfunction(type(self._items).__next__):
            rest = islice(only_next(self._items), _MOST_ITEMS_TO_AN_END if self._history.midway else 0)
            may_rewind = sum(1 for _ in takewhile(lambda _: not context.stopped.is_set(), rest)) < _MOST_ITEMS_TO_AN_END
        if context.stopped.is_set():
            raise InterruptedError
        if not may_rewind:
            raise (
                StateError("the wrapped iterator is past this state's place; restore into a new one")
                if is_restore
                else used_up()
            )
        self._next, self._keep_from, self._ended, self._history.midway = 0, 0, False, False
        self._held.clear()

    def _restart(self, context: PassContext, epoch: int, lap: int, start: int) -> None:
        """Begins a new iteration: at the latest snapshot before a position, or else at the lap's start."""
        snapshot = self.snapshot_before(epoch, lap, start) if self._has_state else None
        # At a lap's start, a snapshot is the last one of the iteration before.
        is_there = self._ended and snapshot == (lap, 0, self.carried)
        if self._places is not None and not self._places:  # The other side may be read by another script.
            with stand_in(self._items) if self._has_state else nullcontext(self._items) as items:
                self._places.check(list(islice(only_next(iter(items)), _PROBED_ITEMS)), 0, self._what)
        # An object with a state may go on from where reading ahead left it, unless it is told to go back.
        has_moved = self._history.midway or (self._history.midway is not None and not watch_epoch(self._items))
        if self._has_state and has_moved and not snapshot and (epoch, lap, 0) in self.trail.expected:
            self._initial_state, self._ended = self._initial_state or self._history.first_state, False
        if self._has_state and not self._ever_begun and self._initial_state is None:
            with suppress(AttributeError):  # Its state exists only once it is iterated.
                self._initial_state = copy.deepcopy(self._items.state_dict())
        elif self._initial_state is not None and not snapshot and not self._ended:
            load_for_next(self._items, self._initial_state)
        self._iteration, self._ended, self._ever_begun = (context.stopped, epoch, lap), False, True
        self._next, self._state = snapshot[1:] if snapshot else (0, None)
        self._held.clear()
        self._first_items = None
        tell_epoch(self._items, epoch, lap)
        if self._state and not is_there:
            _, _, mark = self._state.partition(" ")
            self._start_check.mark = int(mark) if mark else None
            state = _unpack(self._state)
            self._iterator = self._start_check.from_state(iterate_from(self._items, state), state)
            if self._next:
                return
            # Running to its end leaves the object as that iteration did, in whatever way it counts its epochs.
            deque(only_next(self._iterator), maxlen=0)
        self._iterator = self._start_check.from_start(iter(self._items)) if self._takes_snapshots else iter(self._items)

    def _read_block(self, epoch: int, lap: int) -> list[Any]:
        """Takes the items up to the next multiple of a block's size from the iterator."""
        assert self._iterator is not None
        first, size = self._next, self.settings.block_rows - self._next % self.settings.block_rows
        if self._failure:
            raise self._failure
        try:
            with iterating(self._items):
                coming, check = islice(only_next(self._iterator), size), self._reuse.next_check()
                items = as_lists(coming) if self._grouped else list(map(check, coming) if check else coming)
        except Exception as error:
            error.add_note(f"while reading the wrapped iterable, from item {first} on")
            # A generator that has raised would look finished from now on.
            self._failure = error if self.traits.once else None
            raise
        self._history.midway = len(items) == size
        if self._places is not None:
            self._places.check(items, first, self._what)
        self.trail.note(epoch, lap, first, items, self._what)
        if (
            not items
            and (self._ever_gave_items or self.trail.expected)
            and not first
            and isinstance(self._items, Iterator)
        ):
            raise used_up()
        self._ever_gave_items |= bool(items)
        self._next += len(items)
        if len(items) < size:
            # An iterable that is not told its epoch may count it in its state.
            carries = self._next > self.settings.block_rows and not watch_epoch(self._items)
            self._ended, self.carried, self._state = True, self._state if carries else None, None
        elif self._takes_snapshots and (state := self._take_snapshot()):
            self._state = self._snapshots[epoch, lap, self._next] = state
        return items

    def _take_snapshot(self) -> str | None:
        buffer = io.BytesIO()
        torch.save(self._items.state_dict(), buffer)
        snapshot = base64.b64encode(buffer.getvalue()).decode()
        if not self._snapshot_checked:
            self._snapshot_checked = True
            try:
                _unpack(snapshot)
            except pickle.UnpicklingError:  # Loading it would run code from a checkpoint, so a restore skips instead.
                self._takes_snapshots = False
                return None
        return snapshot if self._start_check.mark is None else f"{snapshot} {self._start_check.mark}"

    def close(self) -> None:
        if self._dataset:
            self._dataset.close()
        if not self.traits.once:
            self._iterator = self._iteration = None


@cache
def _only_returns_itself(method: Any) -> bool:
    """Whether an iterator's `__iter__` leaves it as it is. To try that on the iterator itself could lose items."""
    try:
        return method(blank := object()) is blank
    except Exception:
        return not isfunction(method)


def _unpack(snapshot: str) -> Any:
    return torch.load(io.BytesIO(base64.b64decode(snapshot.partition(" ")[0])), weights_only=True)
