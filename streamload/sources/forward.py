"""Reads a source that can only go forwards, such as an iterable. Every rank reads all of it, and keeps its stripes."""

from abc import abstractmethod
from collections import deque
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from streamload.concurrency.context import PassContext
from streamload.data.block import Block, origins
from streamload.data.columns import Indices, counting
from streamload.errors import StreamloadError
from streamload.sources.block_task import BlockTask, LoadedBlock
from streamload.sources.marks import Trail
from streamload.sources.ranges import Order, Range, Snapshot, as_table
from streamload.sources.shares import striped_share
from streamload.sources.source import ReadSettings, SourceReader, Traits


class ForwardReader(SourceReader):
    """The base of such readers. It holds the items that were taken from the source and may still be asked for."""

    def __init__(self, settings: ReadSettings, traits: Traits) -> None:
        super().__init__(settings, traits)
        self.carried: str | None = None
        """What the source itself takes from one epoch into the next, which a state at an epoch's end must hold."""
        self.first = self._next = 0
        """The positions of the iteration's first item, and of the one that it gives next."""
        self._epoch: int | None = None
        """The latest that was begun."""
        self._held: deque[tuple[int, list[Any]]] = deque()
        """Runs of items, each after its position."""
        self._wanted: list[Range] = []
        """What the rank had left when the pass began. A resize may leave that out of order."""
        self._keep_from = 0
        """A source that is read once holds what it has given from here on, for a pass after `break`."""
        self._snapshots: dict[tuple[int, int, int], str] = {}
        """By epoch, lap and position."""
        self.trail = Trail()

    @abstractmethod
    async def _take(self, context: PassContext, epoch: int, lap: int, start: int, stop: int) -> list[Any]:
        """The items between two positions. There are fewer at the end."""

    @abstractmethod
    def begin(self, epoch: int, lap: int) -> None:
        """Is told that a rank takes its share of a new lap. It raises if the source has no more to give."""

    async def ranges(self, context: PassContext, order: Order, lap: int) -> Indices:
        return as_table([Range(0, lap)])

    async def share(self, context: PassContext, order: Order, table: Indices, rank: int, world_size: int) -> Indices:
        return striped_share(table, self._stripe_width, rank, world_size)

    async def lanes(self, context: PassContext) -> int:
        return 1

    @property
    def _stripe_width(self) -> int:
        return self.settings.block_rows

    def _block_stop(self, context: PassContext, start: int, rest: Range) -> int:
        return start + self.settings.block_rows - start % self.settings.block_rows

    async def blocks(self, context: PassContext, order: Order, whole: Range) -> AsyncGenerator[BlockTask, None]:
        rest: Range | None = whole
        while rest:
            start = rest.first_from(0)
            stop = min(self._block_stop(context, start, rest), rest.stop)
            if rest.period:
                stop = min(stop, start - start % rest.period + rest.high)
            items = await self._take(context, order.epoch, rest.lap, start, stop)
            rest = rest.split(stop, 0)[1] if len(items) == stop - start else None
            yield self._task(context, order.epoch, Range(0, whole.lap, start, stop), rest, items)

    def _task(self, context: PassContext, epoch: int, own: Range, rest: Range | None, items: list[Any]) -> BlockTask:
        rows = counting(own.start, own.start + len(items))
        block = Block(origins(self.settings.index, 0, rows, own.lap), samples=items, nested=True)
        return BlockTask(own, rest, partial(LoadedBlock, block, rows))

    def _hold(self, lap: int, first: int, items: list[Any], start: int, stop: int) -> None:
        """Keeps newly taken items if they are among those asked for, from `start` to `stop`, or are wanted later."""
        after = first + len(items)
        if after <= start:
            self._wanted = [each for each in self._wanted if (each.lap, each.stop) > (lap, first)]
        if after > start or any(
            each.lap == lap and each.first_from(first) < min(after, each.stop) for each in self._wanted
        ):
            self._held.append((first, items))

    def _can_give(self, start: int, stop: int) -> bool:
        return start >= self._next or len(self._between(start, stop)) == min(stop, self._next) - start

    def _between(self, start: int, stop: int) -> list[Any]:
        found: list[Any] = []
        for first, items in reversed(self._held):
            if first + len(items) <= start:
                break
            found[:0] = items[max(0, start - first) : max(0, stop - first)]
        return found

    def _give(self, start: int, stop: int) -> list[Any]:
        """The held items between two positions. It lets go of earlier ones that nobody will ask for."""
        for number, each in enumerate(self._wanted):
            if each.start <= start < each.stop and each.first_from(start) == start:
                self._wanted[number] = each._replace(start=stop)
        self._wanted = [each for each in self._wanted if each.start < each.stop]
        # Windows look a little beyond their block, and the next begins before that.
        needed = (
            start - 2 * self.settings.block_rows - self.settings.window_rows if self.settings.window_rows else start
        )
        needed = min([needed, *(each.first_from(0) for each in self._wanted), *[self._keep_from] * self.traits.once])
        while self._held and self._held[0][0] + len(self._held[0][1]) <= needed:
            self._held.popleft()
        return self._between(start, stop)

    def resume(self, epoch: int, left: list[Range], snapshot: Snapshot | None) -> None:
        """Is told all that a rank has left, before it reads any of that."""
        self._epoch, self._wanted = epoch, [] if self.settings.window_rows else left
        self.forget_before(min((each.start for each in left), default=0))
        if snapshot:
            self._snapshots[epoch, snapshot.lap, snapshot.position] = snapshot.state

    def forget_before(self, position: int) -> None:
        """Is told that all items before a position were delivered."""
        self._keep_from = max(self._keep_from, position - position % self.settings.block_rows)

    def snapshot_before(self, epoch: int, lap: int, position: int, *, forget: bool = False) -> Snapshot | None:
        """The latest snapshot of a lap that is not past a position. With `forget`, the earlier ones go."""
        earlier = sorted(key for key in list(self._snapshots) if key <= (epoch, lap, position))
        found = earlier.pop() if earlier and earlier[-1][:2] == (epoch, lap) else None
        for key in earlier if forget else ():
            if key[0] < epoch or key[2]:  # To read the epoch again takes the one at its start.
                del self._snapshots[key]
        return found and Snapshot(lap, found[2], self._snapshots[found])

    def carry(self, carried: str | None) -> None:
        """Sets `carried`, from a state."""

    async def finish(self, context: PassContext, epoch: int) -> None:
        """Is told that this rank's epoch has ended before its share has."""


def used_up() -> StreamloadError:
    """The error for a second epoch of an iterator."""
    return StreamloadError(
        "the wrapped iterator is used up, so it has no other epoch for a new pass, steps= or a mix's repeats; "
        "wrap an object that starts anew each time it is iterated"
    )
