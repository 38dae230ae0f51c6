"""Runs a source's early transforms on its old blocks, and names each sample both as a state did and as today."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from streamload.checkpoint.migrate.parts import Found, Reader
from streamload.checkpoint.migrate.records import WHOLE, Address, Cursor, Span, coordinate, locate
from streamload.checkpoint.migrate.windows import LEFT_OUT, ORDINAL, POSITION, Tail, over_rows, rows_back
from streamload.data.block import PART, PARTS, REGROUPED, ROW, SHARD, Block, places_among, times_before
from streamload.data.columns import MISSING, Indices, Objects, Ragged
from streamload.data.groups import Group
from streamload.data.text_size import text_bytes
from streamload.errors import ReplayError
from streamload.sources.ranges import UNCHECKED, HalfUsed
from streamload.transforms.documents import Documents
from streamload.transforms.inline import Inline, Rename
from streamload.transforms.kinds import Transform
from streamload.transforms.map import Map, Mapper
from streamload.transforms.split import Split
from streamload.transforms.weigh import Weigh
from streamload.transforms.windows import Windows

COST = 1024

_REMEMBERED_CARRIES = 64


def describe(origin: Indices) -> str:
    return f"row {origin[ROW]} of shard {origin[SHARD]}"


@dataclass
class Carry:
    """What windows over rows take from one block into the next."""

    tails: dict[int, Tail] = field(default_factory=dict)
    """By the transform's number."""
    stored: int = 0
    left_out: int = 0


class Samples(NamedTuple):
    """All that the transforms make of a block, without the values."""

    today: HalfUsed
    indices: Indices
    """How a state names each."""
    costs: Indices
    regrouped: bool
    hash: str | None
    positions: Indices
    """Those of the rows that ranks counted to split the block."""
    by_stored: bool
    """Those are its stored rows, and not its samples."""

    def between(self, found: Found, span: Span) -> tuple[int, int]:
        """How many of the counted rows have their middle before each of two coordinates."""
        return rows_before(span[0], found, len(self.positions)), rows_before(span[1], found, len(self.positions))


def rows_before(at: int, found: Found, rows: int) -> int:
    width = found.stop - found.start
    return min(rows, max(0, -((width - 2 * rows * (at - found.start)) // (2 * width))))


class Rows(NamedTuple):
    """Samples of one block."""

    source: int
    address: Address
    block: Block
    indices: Indices
    costs: Indices
    row_bytes: float
    row_text: float
    fingerprint: str

    def take(self, rows: Indices) -> "Rows":
        return self._replace(block=self.block.take(rows), indices=self.indices[rows], costs=self.costs[rows])


class Made(NamedTuple):
    rows: Rows
    samples: Samples
    stored: int
    windowed: int
    """How many stored rows it had, and how many went into windows over rows."""


class Chain:
    """With `counts_text`, the text that maps take has limited the pools."""

    def __init__(self, reader: Reader, transforms: Sequence[Transform], seed: int, *, counts_text: bool) -> None:
        self.reader, self._seed, self._counts_text = reader, seed, counts_text
        self.transforms = [each for each in transforms if not each.late]
        self.windows = {
            number: each for number, each in enumerate(self.transforms) if isinstance(each, Windows) and not each.along
        }
        self._carries: dict[int, Carry] = {}
        self.made: dict[int, Made] = {}
        """By their coordinate, the blocks that were read for the latest pool."""

    async def blocks(self, cursor: Cursor) -> AsyncGenerator[tuple[Rows, Span, Cursor], None]:
        """The rank's rows of each block, with their coordinates and the cursor after them."""
        while True:
            async with aclosing(self.reader.blocks(cursor)) as blocks:
                async for found, span, cursor in blocks:
                    made, lap = await self.make(found), found.range.lap
                    if is_end := not (self.reader.seekable or made.stored):
                        spans = tuple(each for each in cursor.spans if locate(each[0])[0] != lap)
                        cursor = cursor._replace(spans=spans, stripes=tuple(s for s in cursor.stripes if s[0] != lap))
                    is_whole = span == (found.start, found.stop)
                    yield made.rows if is_whole else made.rows.take(self.own(made, found, span)), span, cursor
                    if is_end:
                        break
                else:
                    return

    def own(self, made: Made, found: Found, span: Span) -> Indices:
        """The places of the samples that lie in a span, where ranks share their block."""
        (low, high), indices = made.samples.between(found, span), made.samples.indices
        if made.samples.by_stored:
            return np.flatnonzero((low <= indices) & (indices < high))
        lag = sum(map(rows_back, self.windows.values()))
        if lag and all(each.keeps_rows for each in self.transforms):
            later = (made.windowed - rows_before(at, found, made.windowed) + lag * found.ends for at in span)
            low, high = (max(0, len(indices) - n * (at != found.stop)) for n, at in zip(later, span, strict=True))
        return np.arange(low, high)

    async def made_at(self, address: Address, indices: Indices) -> tuple[Made, Indices]:
        """A block, with the place of the sample for each index, or -1. It must be grouped as it was."""
        made = self.made.get(address.start) or await self.make(await self.reader.block_at(address.start))
        own = made.samples.indices
        places = np.full(max(own.max(initial=0), indices.max(initial=0)) + 1, -1)
        places[own] = np.arange(len(own))
        if made.samples.hash != address.regrouped or (self.reader.rules == 1 and (places[indices] < 0).any()):
            raise ReplayError
        return made._replace(rows=made.rows._replace(address=address)), places[indices]

    async def carry_before(self, at: int) -> Carry:
        """It transforms as many of the blocks before a coordinate as it takes to be sure."""
        lap, part, _ = locate(at - 1)
        origin = coordinate(lap, part * self.reader.seekable)
        low = at - 1 if len(self.windows) == 1 else origin
        if not self.reader.seekable:
            low = max((known for known in self._carries if origin < known <= at), default=origin)
        while at not in self._carries:
            first, carry = at, Carry(dict.fromkeys(self.windows, Tail(sure=False)))
            carry = self._carries.get(low, carry)
            async with aclosing(self.reader.find(low, at)) as blocks:
                async for found in blocks:
                    first, carry = min(first, found.start), (await self._transform(found, carry))[1]
            if all(tail.sure for tail in carry.tails.values()):
                self._remember(at, carry)
            low = max(origin, at - 4 * (at - first))
        return self._carries[at]

    def _remember(self, at: int, carry: Carry) -> None:
        self._carries = {**dict(list(self._carries.items())[-_REMEMBERED_CARRIES:]), at: carry}

    async def make(self, found: Found) -> Made:
        carry = await self.carry_before(found.start) if self.windows and not found.begins else Carry()
        self.made[found.start], carry = await self._transform(found, carry)
        if self.windows and not (self.reader.seekable and found.stop % WHOLE == 0):
            self._remember(found.stop, carry)
        return self.made[found.start]

    async def _transform(self, found: Found, before: Carry) -> tuple[Made, Carry]:
        (block, positions, fingerprint), reader = await found.load(), self.reader
        before, stored = Carry() if found.begins else before, len(block)
        final = found.ends or not (reader.seekable or stored)
        ordinals = positions - found.range.start if reader.grouped else np.arange(stored)
        tags = positions, before.stored + ordinals, np.full(stored, before.left_out)
        block = replace(block, origin=np.column_stack([block.origin, *tags]))
        carry = Carry({}, before.stored + stored, before.left_out)
        own, first, windowed = found.range, before.stored, stored
        costs, text, regrouped, mark, by_map = None, 0, reader.grouped, 0, False
        for number, each in enumerate(self.transforms):
            count = len(block)
            if number in self.windows:
                consecutive = reader.consecutive and all(earlier.keeps_rows for earlier in self.transforms[:number])
                tail, windowed = before.tails.get(number, Tail()), count
                block, carry.tails[number] = await reader.context.io.run(
                    partial(
                        over_rows, self.windows[number], block, tail, describe, final=final, consecutive=consecutive
                    )
                )
                if len(block) and not by_map:  # Today's range has the rows in which they begin.
                    (start, first), last = block.origin[0, [POSITION, ORDINAL]].tolist(), block.origin[-1, POSITION]
                    own = own._replace(start=start, stop=int(last) + 1)
            elif count and isinstance(each, Weigh):
                costs = each.costs(block, describe)
            elif count and isinstance(each, Map):
                text = max(text, text_bytes(block)) if self._counts_text and not each.filters else text
                block, is_new = await self._map(number, each, block)
                mark, by_map = REGROUPED if is_new else mark, by_map or is_new
            elif count and isinstance(each, Split):
                kept = each.rows(block, describe)
                block, carry.left_out = block.take(kept), carry.left_out + count - len(kept)
                block.origin[:, LEFT_OUT] += kept - np.arange(len(kept))
            elif count and isinstance(each, Inline | Windows):
                block = await reader.context.io.run(_apply, each, block)
                mark = mark % PARTS * PARTS if isinstance(each, Documents | Windows) else mark
            regrouped |= by_map or isinstance(each, Windows) or (isinstance(each, Documents) and len(block) != count)
        origin = block.origin if len(block) else np.zeros((0, LEFT_OUT + 1), np.int64)
        block = replace(block, origin=origin[:, :POSITION].copy())
        if reader.grouped and len(block):
            firsts, items = np.flatnonzero(np.diff(origin[:, SHARD], prepend=-1)), block.to_samples()
            groups = [Group(items[a:b], block.origin[a:b]) for a, b in pairwise([*firsts, len(block)])]
            block, origin = Block(block.origin[firsts], samples=groups, nested=True), origin[firsts]
        count = len(block)
        if costs is None or len(costs) != count:  # After a filter behind the mix, the rows left bear all the cost.
            costs = np.full(count, COST if costs is None else max(1, int(costs.sum()) // max(1, count)))
        keys = np.column_stack(
            [(origin[:, ORDINAL] - first) * (not by_map), origin[:, PART] + mark, np.zeros_like(costs)]
        )
        names_stored = reader.rules > 1 and not regrouped
        indices, by_stored = keys[:, 0] if names_stored else np.arange(count), names_stored and not found.is_all
        digest = xxhash.xxh32_hexdigest(np.ascontiguousarray(origin[:, [ROW, PART]], "<i8").tobytes())
        address = Address(found.start, None, digest if regrouped and reader.rules > 1 else None)
        today, counted = HalfUsed(own, keys, UNCHECKED * by_map), positions if by_stored else origin[:, POSITION]
        samples = Samples(today, indices, costs, regrouped, address.regrouped, counted, by_stored)
        rows = Rows(
            reader.number, address, block, indices, costs, block.nbytes / (count or 1), text / (count or 1), fingerprint
        )
        return Made(rows, samples, stored, windowed), Carry() if final else carry

    async def _map(self, number: int, transform: Map, block: Block) -> tuple[Block, bool]:
        """The new rows, and whether they are regrouped. The function sees plain origins, as those seed it."""
        reader, tagged = self.reader, block.origin
        block = replace(block, origin=tagged[:, :POSITION].copy())
        if reader.rules == 1 and transform.batched and block.columns:  # Such a map got windows as a list.
            listed = {key: replace(own, windows=False) for key, own in block.columns.items() if isinstance(own, Ragged)}
            block.columns = {**block.columns, **listed}
        mapper = Mapper(
            replace(transform, processes=0),
            (self._seed, number),
            describe,
            len(block),
            by_rank=reader.local_numbers,
            shared=True,
        )
        mapped, skipped, filtered = await mapper.apply(reader.context, reader.epoch, block)
        if len(mapped) + len(skipped) + filtered != len(block):
            origin = tagged[:1].repeat(len(mapped), axis=0)
            origin[:, PART] = np.arange(len(mapped))
            return replace(mapped, origin=origin), True
        if len(mapped) == len(block):
            return replace(mapped, origin=tagged), False
        # A sequence may give one item several times.
        every, kept = (np.asarray(places_among(block.origin, each.origin)) for each in (block, mapped))
        order = np.argsort(every, kind="stable")
        return replace(mapped, origin=tagged[order[np.searchsorted(every[order], kept) + times_before(kept)]]), False


def _apply(transform: Inline | Windows, block: Block) -> Block:
    if isinstance(transform, Windows):
        return transform.inside(block, describe)[0]
    if isinstance(transform, Rename) and block.columns is not None and block.form is dict:
        # A stored field may be in other blocks alone.
        absent = {old: Objects([MISSING] * len(block)) for old, _ in transform.names if "." not in str(old)}
        block = replace(block, columns={**block.columns, **absent, **block.columns})
    return transform.apply(block, describe)
