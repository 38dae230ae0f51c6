"""An iterable as a source."""

import base64
import copy
import io
import pickle
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import torch

from streamload.concurrency.context import Run
from streamload.errors import StateError
from streamload.sources.sequence import Loading, tell_epoch
from streamload.sources.source import ONE, Cursor, Piece, Settings, Source, coordinate, locate
from streamload.sources.unsized import StripedSupply, Taken


@dataclass(frozen=True, eq=False)
class Streamed(Source):
    items: Iterable[Any]
    sharded: bool
    dataset: Any = None
    """If given, the items are indices into it."""
    processes: int = 0

    def __repr__(self) -> str:
        return f"the items of a {type(self.items).__name__}"

    def supply(self, settings: Settings) -> "IterableSupply":
        return IterableSupply(self, settings)

    def identity(self) -> dict[str, Any]:
        return {"iterable": True, "sharded": self.sharded}


class IterableSupply(StripedSupply):
    def __init__(self, source: Streamed, settings: Settings) -> None:
        super().__init__(settings)
        self._items, self.sharded, self.processes = source.items, source.sharded, source.processes
        self._loading = None if source.dataset is None else Loading(source.dataset, source.processes, settings)
        self.once = isinstance(source.items, Iterator) and not self._has_state()
        self._stateful = self._has_state() and not settings.sequential
        self._iterator: Iterator[Any] | None = None
        self._reading: tuple[Any, ...] = ()
        self._ended = False
        self._failure: Exception | None = None
        self._mark: str | None = None
        self._checked = False
        self._first_state: Any = None
        self._begun = self._gave = False
        self._turn = threading.Lock()
        self.own_numbers = source.sharded and source.dataset is None

    def _has_state(self) -> bool:
        return hasattr(self._items, "state_dict") and hasattr(self._items, "load_state_dict")

    def describe(self, shard: int, row: int) -> str:
        return f"item {row} of the wrapped {'dataset' if self._loading else type(self._items).__name__}"

    def piece(self, run: Run, x: int, taken: Taken | None) -> Piece:
        if self._loading is None or taken is None:
            return super().piece(run, x, taken)
        return self._loading.piece(run, x, x + ONE, taken.items, locate(x)[0])

    def _continues(self, run: Run, epoch: int, x: int) -> bool:
        return self._reading == (run.stopped, epoch, locate(x)[0]) and (x >= self._next or x in self.held)

    def next_unseen(self, run: Run, epoch: int, x: int) -> int:
        return min(x, self._next) if self.once or self._continues(run, epoch, x) else coordinate(locate(x)[0], 0)

    def mark_after(self, x: int) -> tuple[int, str] | None:
        return (self._next, self._mark) if self._mark and self._next == x + ONE else None

    async def start(self, run: Run, epoch: int, rank: int, world: int, lap: int = 0) -> Cursor:
        if self.once and self._next and (lap or self._ended):
            raise self.used_up()
        return await super().start(run, epoch, rank, world, lap)

    async def take(self, run: Run, epoch: int, x: int, mark: tuple[int, str] | None) -> Taken | None:
        # One thread for every call, since an iterator may hold things that belong to a thread.
        return await run.thread(self, "iterator").run(self._take, run, epoch, x, mark)

    def _take(self, run: Run, epoch: int, x: int, mark: tuple[int, str] | None) -> Taken | None:
        # An earlier pass's thread may still be inside the iterator.
        while not self._turn.acquire(timeout=0.05):
            if run.stopped.is_set():
                raise InterruptedError
        try:
            if self.once:
                self._iterator = iter(self._items)
                if x < self._next and x not in self.held:
                    raise StateError("the wrapped iterator is past this state's place; restore into a new one")
            elif not self._continues(run, epoch, x) and not run.stopped.is_set():
                self._restart(run, epoch, x, mark)
            while x not in self.held and not self._ended and not run.stopped.is_set():
                with run.tally.timed("load"):
                    self._advance(keep=x == self._next)
            return self.held.get(x)
        finally:
            self._turn.release()

    def _restart(self, run: Run, epoch: int, x: int, mark: tuple[int, str] | None) -> None:
        lap, items = locate(x)[0], cast(Any, self._items)
        if mark and not coordinate(lap, 0) <= mark[0] <= x:
            mark = None
        # An object with a state may go on from where reading ahead left it, unless it is told to go back.
        if self._has_state() and not self._begun:
            with suppress(AttributeError):  # Its state exists only once it is iterated.
                self._first_state = copy.deepcopy(items.state_dict())
        elif self._first_state is not None and not mark and not self._ended:
            items.load_state_dict(copy.deepcopy(self._first_state))
        self._reading, self._ended, self._begun = (run.stopped, epoch, lap), False, True
        self._next, self._mark = mark or (coordinate(lap, 0), None)
        self.held.clear()
        tell_epoch(items, epoch, lap)
        if mark:
            items.load_state_dict(_unpack(mark[1]))
        self._iterator = iter(items)

    def _advance(self, keep: bool) -> None:
        assert self._iterator is not None
        size = self.settings.block_rows
        if self._failure:
            raise self._failure
        try:
            items = list(islice(self._iterator, size))
        except Exception as error:
            error.add_note(f"while reading the wrapped iterable, from item {locate(self._next)[1] * size} on")
            # A generator that has raised would look finished from now on.
            self._failure = error if self.once else None
            raise
        if not self.once:
            self.held.clear()
        if not items:
            if self._gave and not locate(self._next)[1] and isinstance(self._items, Iterator):
                raise self.used_up()
            self._ended = True
            return
        self._gave = True
        if keep:
            self.held[self._next] = Taken(items, locate(self._next)[1] * size, self._mark)
        self._next += ONE
        self._ended = len(items) < size
        self._mark = self._snapshot() if self._stateful and not self._ended else None

    def _snapshot(self) -> str | None:
        buffer = io.BytesIO()
        torch.save(self._items.state_dict(), buffer)  # type: ignore[attr-defined]
        mark = base64.b64encode(buffer.getvalue()).decode()
        if not self._checked:
            self._checked = True
            try:
                _unpack(mark)
            except pickle.UnpicklingError:  # Loading it would mean running code from a checkpoint, so skip instead.
                self._stateful = False
                return None
        return mark

    def close(self) -> None:
        if self._loading:
            self._loading.close()
        if not self.once:
            self._iterator, self._reading = None, ()


def _unpack(mark: str) -> Any:
    return torch.load(io.BytesIO(base64.b64decode(mark)), weights_only=True)
