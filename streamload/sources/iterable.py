"""An iterable as a source."""

import base64
import copy
import dis
import io
import pickle
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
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
from streamload.sources.cursor import WHOLE, Address, Cursor, coordinate, lap_of, locate
from streamload.sources.epochs import iterating, tell_epoch, watch_epoch
from streamload.sources.items import ItemLoader, as_lists
from streamload.sources.marks import Places
from streamload.sources.own_state import StartCheck, has_state, iterate_from, load_for_next, only_next, stand_in
from streamload.sources.reuse import ReuseCheck
from streamload.sources.source import Access, Effort, ReadSettings, Source, Term, Traits
from streamload.sources.unsized import HeldItems, UnsizedReader, used_up

_RESETS = ("reset", "_reset", "seek", "rewind", "restart")
_PROBED_ITEMS = 32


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
        return _is_read_once(self.items)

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

    def _peek(self) -> Iterator[Any]:
        yield from list(self.peeked)
        for item in self.items:
            self.peeked.append(item)
            yield item

    def reader(self, settings: ReadSettings) -> "IterableReader":
        return IterableReader(self, settings)

    def identity(self) -> dict[str, Any]:
        return {"kind": "iterable", "sharded": self.sharded}


class IterableReader(UnsizedReader):
    """Iterates the source on a thread of its own, and starts it anew whenever an earlier block is wanted."""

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
        self._in_use = threading.Lock()

        # The current iteration.
        self._iterator: Iterator[Any] | None = None
        self._iteration: tuple[threading.Event, int, int] | None = None
        """The pass that began it, by that pass's `stopped` event, and its epoch and lap."""
        self._ended = False
        self._snapshot: str | None = None
        """The iterable's state before the next block."""
        self._first_items: list[Any] | None = None
        """Those that it has given so far, until there are enough to compare with the other ranks'."""
        self._comparison: ItemComparison | None = None

        # What earlier iterations have shown.
        self._ever_begun = self._ever_gave_items = False
        self._initial_state: Any = None
        self._takes_snapshots = self._has_state and not settings.row_windows
        self._snapshot_checked, self._start_check = False, StartCheck(source.items)
        self._failure: Exception | None = None

    def describe(self, shard: int, row: int) -> str:
        return f"item {row} of the wrapped {'dataset' if self._dataset else type(self._items).__name__}"

    def terms(self, epoch: int | None) -> dict[str, Term]:
        remedy = "Ranks take turns with an iterable's batches, so give all the same batch size"
        return {"the batch size": Term(self.settings.block_rows, remedy)}

    def _new_task(self, context: PassContext, epoch: int, at: int, held: HeldItems) -> BlockTask:
        if self._dataset is None or not held.items:
            return super()._new_task(context, epoch, at, held)
        # Which indices have come before is not known here, so the place of each stands in for that.
        places = held.first_row + np.arange(len(held.items)) if self.settings.seeds_repeats else None
        return self._dataset.task(context, epoch, at, at + WHOLE, held.items, lap_of(at), places)

    def _can_reach(self, context: PassContext, epoch: int, at: int) -> bool:
        """Whether the current iteration can give the block at a coordinate."""
        return self._iteration == (context.stopped, epoch, lap_of(at)) and (at >= self._next or at in self._held)

    def _snapshot_after(self, at: int) -> Address | None:
        return Address(self._next, self._snapshot) if self._snapshot and self._next == at + WHOLE else None

    async def start(self, context: PassContext, epoch: int, rank: int, world_size: int, lap: int = 0) -> Cursor:
        if self.traits.once and self._next and (lap or self._ended):
            raise used_up()
        cursor = await super().start(context, epoch, rank, world_size, lap)
        return cursor._replace(resume_at=Address(coordinate(lap, 0), self.carried)) if self.carried else cursor

    def carry(self, carried: str | None) -> None:
        self.carried, self._ended = carried, False

    async def finish(self, context: PassContext, epoch: int) -> None:
        # An iterable may count its epochs as they end, and must then have the same count on all ranks.
        if not self.traits.once and not self.traits.sharded and self._iteration == (context.stopped, epoch, 0):
            await self._take(context, epoch, coordinate(1, 0) - WHOLE, None)

    async def _take(self, context: PassContext, epoch: int, at: int, snapshot: Address | None) -> HeldItems | None:
        # One thread makes every call, since an iterator may hold things that belong to a thread.
        thread = self._thread.get(context, lambda: context.own_thread("iterator"))
        return await thread.run(self._read_up_to, context, epoch, at, snapshot)

    def _read_up_to(self, context: PassContext, epoch: int, at: int, snapshot: Address | None) -> HeldItems | None:
        # An earlier pass's thread may still be inside the iterator.
        while not self._in_use.acquire(timeout=0.05):
            if context.stopped.is_set():
                raise InterruptedError
        try:
            if self.traits.once:
                peeked = (self._peeked.popleft() for _ in range(len(self._peeked)))
                self._iterator = chain(peeked, only_next(iter(self._items)))
                if at < self._next and at not in self._held:
                    raise StateError("the wrapped iterator is past this state's place; restore into a new one")
            elif not self._can_reach(context, epoch, at) and not context.stopped.is_set():
                self._restart(context, epoch, at, snapshot)
            while at not in self._held and not self._ended and not context.stopped.is_set():
                with context.counters.timed("load"):
                    from_start, first_row = self._next == 0, locate(self._next)[1] * self.settings.block_rows
                    items = self._read_block(keep=at == self._next)
                if context.compare and not self.traits.sharded:
                    self._compare(context, epoch, items, from_start=from_start)
                    if self._ended and not lap_of(at):
                        compare_length(
                            context, f"length-{self.settings.index}", epoch, self._what, first_row + len(items)
                        )
            return self._held.get(at)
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

    def _restart(self, context: PassContext, epoch: int, at: int, snapshot: Address | None) -> None:
        """Begins a new iteration: at the snapshot if that lies before the coordinate, and else at the lap's start."""
        lap = lap_of(at)
        if snapshot and not (self._has_state and coordinate(lap, 0) <= snapshot.start <= at):
            snapshot = None
        # At a lap's start, a snapshot is the last one of the iteration before.
        at_start = snapshot is not None and snapshot.start == coordinate(lap, 0)
        is_there = at_start and self._ended and snapshot == Address(coordinate(lap, 0), self.carried)
        if self._places is not None and not self._places:  # The other side may be read by another script.
            with stand_in(self._items) if self._has_state else nullcontext(self._items) as items:
                self._places.check(list(islice(only_next(iter(items)), _PROBED_ITEMS)), 0, self._what)
        # An object with a state may go on from where reading ahead left it, unless it is told to go back.
        if self._has_state and not self._ever_begun:
            with suppress(AttributeError):  # Its state exists only once it is iterated.
                self._initial_state = copy.deepcopy(self._items.state_dict())
        elif self._initial_state is not None and not snapshot and not self._ended:
            load_for_next(self._items, self._initial_state)
        self._iteration, self._ended, self._ever_begun = (context.stopped, epoch, lap), False, True
        self._next, self._snapshot, _ = snapshot or Address(coordinate(lap, 0))
        self._held.clear()
        self._first_items = None
        tell_epoch(self._items, epoch, lap)
        if self._snapshot and not is_there:
            _, _, mark = self._snapshot.partition(" ")
            self._start_check.mark = int(mark) if mark else None
            state = _unpack(self._snapshot)
            self._iterator = self._start_check.from_state(iterate_from(self._items, state), state)
            if not at_start:
                return
            # Running to its end leaves the object as that iteration did, in whatever way it counts its epochs.
            deque(only_next(self._iterator), maxlen=0)
        self._iterator = self._start_check.from_start(iter(self._items)) if self._takes_snapshots else iter(self._items)

    def _read_block(self, keep: bool) -> list[Any]:
        """Takes the next block's items from the iterator, and holds them unless they are only passed over."""
        assert self._iterator is not None
        size = self.settings.block_rows
        first_row = locate(self._next)[1] * size
        if self._failure:
            raise self._failure
        try:
            with iterating(self._items):
                coming, check = islice(only_next(self._iterator), size), self._reuse.next_check()
                items = as_lists(coming) if self._grouped else list(map(check, coming) if check else coming)
        except Exception as error:
            error.add_note(f"while reading the wrapped iterable, from item {first_row} on")
            # A generator that has raised would look finished from now on.
            self._failure = error if self.traits.once else None
            raise
        if self._places is not None:
            self._places.check(items, first_row, self._what)
        if not self.traits.once:
            self._held.clear()
        if not items:
            if self._ever_gave_items and not first_row and isinstance(self._items, Iterator):
                raise used_up()
            self._end()
            return items
        self._ever_gave_items = True
        if keep:
            self._held[self._next] = HeldItems(items, first_row, self._snapshot)
        self._next += WHOLE
        if len(items) < size:
            self._end()
        else:
            self._snapshot = self._take_snapshot() if self._takes_snapshots else None
        return items

    def _end(self) -> None:
        """Notes the end of an iteration. An iterable that is not told its epoch may count it in its state."""
        carries = locate(self._next)[1] > 1 and not watch_epoch(self._items)
        self._ended, self.carried, self._snapshot = True, self._snapshot if carries else None, None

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


def _is_read_once(items: Any) -> bool:
    """Whether it is an iterator, and not one whose `__iter__` sets it back to its start before it returns itself."""
    if not isinstance(items, Iterator) or not hasattr(method := type(items).__iter__, "__code__"):
        return isinstance(items, Iterator)
    # To call it and see would lose items, so its code is looked at: does it set an attribute, or call a reset?
    return not any(
        each.opname.startswith(("STORE_ATTR", "STORE_SUBSCR")) or each.argval in _RESETS
        for each in dis.get_instructions(method)
    )


def _unpack(snapshot: str) -> Any:
    return torch.load(io.BytesIO(base64.b64decode(snapshot.partition(" ")[0])), weights_only=True)
