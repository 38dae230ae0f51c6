"""What built-in samplers and users' own are made of: the pool that they see, and the class that they extend."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from streamload.concurrency.context import Judge, PassContext
from streamload.data import measure
from streamload.data.block import ROW, Block, Describe, Key
from streamload.data.columns import Array, Indices, Ragged
from streamload.errors import FieldError
from streamload.media.duration import Duration
from streamload.recipe import Recipe
from streamload.samplers.plan import Plan, Plans

T = TypeVar("T")
_ROWS_MAPPED_AT_ONCE = 256


class Padding(Protocol):
    """What the rules of collation will make of a field's lengths."""

    def axis(self, by: Key) -> int:
        """The one axis along which the field is padded, or else 0."""

    def widths(self, block: Block, by: Key, describe: Describe, axis: int | None) -> Array:
        """For each row, the most steps that it takes in a padded field that holds `by`, or 0 if no rule says.

        Without an `axis`, that is along any padded axis on which the rows differ.
        """


class ExtraRows(NamedTuple):
    """Rows from elsewhere in the data, which come last in a pool so that draws from it reach the groups' weights."""

    block: Block
    chances: Array
    """Each one's share of the draws."""
    own_share: float
    """That of the pool's own rows together."""
    groups: dict[Any, float]
    """The share that each group of the data then gets."""
    codes: Indices | None = None
    """With `per_group`: each one's group."""


@dataclass(frozen=True, kw_only=True)
class PoolFacts:
    """What the built-in samplers know of a pool's loader. It is no part of the public interface."""

    describe: Describe
    costly_to_reload: bool
    """The rows are shuffled, and a restore must tokenise the whole block of each that is left to wait."""
    drawn_ahead: bool
    """The rows are the sampler's draws already."""
    sliced_sources: list[int]
    """The sources whose rows are slices of a flat token file."""
    after_maps: Callable[[Block], Awaitable[Block]] | None
    """Runs the maps that were put off until after the draw. What is measured must be their result."""
    seconds: Callable[[Block, Key], Awaitable[Array]]
    """Reads the durations of the recordings in a field."""
    padding: Padding | None
    measured: list[measure.By]
    """It gets all that lengths are taken of before the late steps."""
    notes: dict[str, Any]
    """What a sampler keeps from pool to pool, for its warnings. Plans must not depend on it."""
    compare: Callable[[str, Any, Judge], None]
    """See `PassContext.compare`."""
    extra: ExtraRows | None = None
    step: int = 0
    """How many batches the rank has had before the pool."""
    ages: Indices = field(default_factory=lambda: np.zeros(1, np.int64))
    """How many pools each of the first rows in the block has waited, and then a 0 for all others."""
    held: list[Indices] = field(default_factory=list)
    """If it gets some rows, exactly those wait for the next pool, however old they are, and also if plans have them."""


@contextmanager
def _before_late_steps() -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        error.add_note("a sampler runs before any decode or late map, so it sees no field made or renamed after those")
        raise


class Pool:
    """The rows that a sampler may batch, numbered from 0. Rows that waited come first.

    Attributes:
        rng: A generator seeded for this pool. Use no other randomness, or a resume would give other batches.
        last: No more rows will join these, so those left in no plan are dropped. It is true at the end of an epoch,
            and for rows that have waited too long.
        shuffled: The loader has `shuffle=True`, and the rows are in a random order already.
        live: The rows come from a live source, a few at a time.
        world_size: How many ranks there are.
        offsets: For each row, how many of its elements were packed before.
        draws: This pool's part of `Sampler.samples`, if that is set.
    """

    def __init__(
        self,
        context: PassContext,
        block: Block,
        order: Indices,
        facts: PoolFacts,
        *,
        rng: np.random.Generator,
        last: bool,
        shuffled: bool,
        live: bool,
        world_size: int,
        offsets: Indices,
        draws: int | None,
    ) -> None:
        self._context, self._block, self._order, self._describe = context, block, order, facts.describe
        self.facts = facts
        self.rng, self.last, self.shuffled, self.live = rng, last, shuffled, live
        self.world_size, self.offsets, self.draws = world_size, offsets, draws

    def __len__(self) -> int:
        return len(self._order)

    async def lengths(self, by: measure.By, *aligned: str | int, axis: int = 0) -> Array:
        """Each row's length along an axis, by a field, a dotted path or a function. `aligned` fields must match."""
        if isinstance(by, Duration):
            with _before_late_steps():
                return (await self.facts.seconds(self._block, by.field)).take(self._order)
        if not self.facts.after_maps:
            self.facts.measured.append(by)
        found = await self._measure(partial(measure.aligned_lengths, axis=axis), [by, *aligned])
        return (found[0] if len(found) == 1 else np.concatenate(found)).take(self._order)

    async def _padded(self, by: measure.By, axis: int | None, lengths: Array) -> Array:
        """These lengths, or more where the rules of collation make more of them."""
        if callable(by) or not self.facts.padding:
            return lengths
        found = await self._measure(partial(self.facts.padding.widths, axis=axis), by)
        return np.maximum(lengths, np.concatenate(found).take(self._order))  # type: ignore[no-any-return]

    async def _group_lengths(self, fields: Sequence[Key]) -> Ragged:
        """For each row, the lengths of the sequences that it has in each of these fields."""
        (found,) = await self._measure(measure.group_lengths, fields)
        return found.take(self._order)

    async def keys(self, by: measure.By) -> tuple[Indices, list[Any]]:
        """A small integer for each row's group, and the key that each integer stands for."""
        if len(found := await self._measure(measure.groups, by)) == 1:
            return found[0][0][self._order], found[0][1]
        known: dict[Any, int] = {}
        codes = [np.array([known.setdefault(key, len(known)) for key in keys])[codes] for codes, keys in found]
        return np.concatenate(codes)[self._order], list(known)

    async def _measure(self, function: Callable[[Block, Any, Describe], T], by: Any) -> list[T]:
        """The function's result for all rows, or for one piece after another where maps must run on them first."""
        if (after_maps := self.facts.after_maps) is None:
            with _before_late_steps():
                return [await self.run(function, self._block, by, self._describe)]

        async def of_piece(start: int) -> T:
            piece = self._block.take(np.arange(start, min(start + _ROWS_MAPPED_AT_ONCE, len(self._block))))
            return await self.run(function, await after_maps(piece), by, self._describe)

        return await self._context.tasks.gather(map(of_piece, range(0, len(self._block), _ROWS_MAPPED_AT_ONCE)), 2)

    def origins(self, column: int) -> Indices:
        origins: Indices = self._block.origin[self._order, column]
        return origins

    def latest(self, rows: Indices, count: int) -> Indices:
        """The places, among `rows`, of those read last. If these are left to wait, a restore reads the least again."""
        return np.argpartition(self._order[rows], len(rows) - count)[len(rows) - count :] if count else rows[:0]

    def latest_last(self, rows: Indices, sizes: Indices | int, left: int) -> Indices:
        """These rows in the order to use them up, for a sampler that leaves up to `left` of their `sizes` at the end.

        Where waiting rows are costly to reload, those read last go to the end. They are neighbours in storage, so the
        next pool shuffles them in with its own, apart from one that is partly packed.
        """
        if not self.facts.costly_to_reload:
            return rows
        newest_first = np.argsort(-self._order[rows])
        totals = np.cumsum(np.broadcast_to(sizes, len(rows))[newest_first])
        count = 0 if self.last or not left else np.searchsorted(totals, left) + 1
        keys = self.rng.random(len(rows))
        keys[newest_first[:count]] += 1
        keys[self.offsets[rows] > 0] = -1
        return rows[np.argsort(keys, kind="stable")]

    def numbers(self) -> Indices:
        """Each row's number in its shard, or its index in a wrapped sequence."""
        return self.origins(ROW)

    def describe(self, row: int) -> str:
        """Names a row's shard and number, for an error."""
        return self._describe(self._block.origin[self._order[row]])

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Calls a function in a worker thread. Heavy work belongs there, not on the loader's loop."""

        def timed() -> T:
            with self._context.counters.timed("sample"):
                return function(*args)

        return await self._context.workers.call(timed)


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a sampler declares about its plans, so that the loader can prepare for them. All of it is optional.

    Args:
        measures: All that `plans` gives to `Pool.lengths` and `Pool.keys`. If that is fields alone, rows are typed and
            cast as they are read, and a pool of float16 takes half the memory. With None, they stay as they are.
        packs: The fields of its plans' `Packing`, so that `collate=` is checked when the loader is made.
        keeps: Other fields that its packed batches have, with a value for each segment.
        splits_at: It packs one stream of elements and cuts it after every so many. A flat token file is then read in
            stretches, and not as one sample.
        replacement: It draws rows with replacement. Data that fits one pool is then shown to it whole, on every rank
            with that rank's `Pool.draws`, and random maps give a row new augmentation each time that it is drawn.
    """

    measures: Sequence[measure.By] | None = None
    packs: Sequence[Key] | None = None
    keeps: Sequence[Key] = ()
    splits_at: int | None = None
    replacement: bool = False


class Sampler(ABC):
    """Turns a pool of rows into plans for batches. Subclass it and write `plans`.

    A sampler keeps no state between pools. That is what lets the loader resume it, on any number of ranks. The other
    methods tell the loader about it. By default they go by its `batch_size` and `last_batch`, if it has those, but it
    is `plans` that must drop or fill a short batch.

    Attributes:
        samples: If set, an epoch has this many draws over all ranks, and `Pool.draws` is a pool's part of them.
    """

    samples: int | None = None

    @abstractmethod
    def plans(self, pool: Pool) -> AsyncGenerator[Plan, None]:
        """An async generator of the pool's batches, in the order that they should come."""

    def _in_bulk(self, pool: Pool) -> AsyncGenerator[Plan | Plans, None]:
        """The same plans, as the loader takes them."""
        return self.plans(pool)

    def count(self, rows: int) -> int | None:
        """How many batches so many rows give, if that follows from the number alone. `len(loader)` needs it."""
        return None

    def needs(self) -> Needs:
        """What its plans measure and pack."""
        return Needs()

    def usual_rows(self) -> int | None:
        """How many rows a batch usually has. Items of a torch `Dataset` or an iterable are loaded so many at a time."""
        size = getattr(self, "batch_size", None)
        return size.item() if isinstance(size, np.generic) else size

    def least_rows(self) -> int:
        """The fewest rows that can make a full batch. A pool has at least so many, unless it is the last."""
        size = self.usual_rows()
        return size if isinstance(size, int) else 1

    def fills(self) -> bool:
        """Whether a short last batch is completed with repeats, which then come last in it."""
        return getattr(self, "last_batch", None) == "fill"

    def needs_pool(self) -> bool:
        """False if the batches are the same however the rows are cut into pools, so that small ones will do."""
        return True

    def prepare(self, data: Recipe) -> Recipe:
        """Checks or changes the data set, when the loader is made."""
        return data

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with: by default, the public attributes that were set at construction."""
        return {name: _plain(value) for name, value in vars(self).items() if not name.startswith("_")}


def plans_like(sampler: Sampler, kind: type[Sampler]) -> bool:
    """Whether a sampler still has the plans of this class. What the class declares may not hold for other plans."""
    return type(sampler).plans is kind.plans


def _plain(value: Any) -> Any:
    """An option as JSON that is the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        return hashlib.blake2b(repr(value.tolist()).encode(), digest_size=6).hexdigest()
    if isinstance(value, dict):
        return sorted([str(key), _plain(member)] for key, member in value.items())
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    if value is None:
        return "None"
    return value if isinstance(value, str | int | float) else "a function" if callable(value) else type(value).__name__
