"""Rows gathered for a pool, each with the address that a saved position needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamload.data.block import Block, join
from streamload.data.columns import Array, Indices
from streamload.epoch.position import AGE, BLOCK, OFFSET, PLACE, Waiting
from streamload.sources.source import Address
from streamload.transforms.chain import Portion


@dataclass(frozen=True, slots=True)
class Carry:
    """Waiting rows, with their data."""

    waiting: Waiting
    block: Block
    row_bytes: Array

    def __len__(self) -> int:
        return len(self.block)

    @classmethod
    def empty(cls) -> "Carry":
        return cls(Waiting(), join([]), np.empty(0))

    @classmethod
    def found(cls, waiting: Waiting, parts: Sequence[Portion]) -> "Carry":
        """From the waiting rows of each of the blocks."""
        order = np.argsort(np.argsort(waiting.table[:, BLOCK], kind="stable"))
        row_bytes = np.array([part.row_bytes for part in parts])[waiting.table[:, BLOCK]]
        return cls(waiting, join([part.block for part in parts]).take(order), row_bytes)

    def __add__(self, other: "Carry") -> "Carry":
        if not len(self) or not len(other):
            return self if len(self) else other
        row_bytes = np.concatenate([self.row_bytes, other.row_bytes])
        return Carry(both(self.waiting, other.waiting), join([self.block, other.block]), row_bytes)


def both(first: Waiting, second: Waiting) -> Waiting:
    shifted = second.table.copy()
    shifted[:, BLOCK] += len(first.blocks)
    return Waiting(first.blocks + second.blocks, np.concatenate([first.table, shifted]))


class PoolRows:
    """The carried rows and then the portions' rows, as one block."""

    def __init__(self, carry: Carry, portions: Sequence[Portion]) -> None:
        self.block = join([carry.block, *(portion.block for portion in portions)])
        self.carried = len(carry)
        self._waiting, self._carried_bytes = carry.waiting, carry.row_bytes
        self._blocks: list[tuple[int, Address]] = [*carry.waiting.blocks, *((p.source, p.address) for p in portions)]
        self._stops = np.cumsum([self.carried, *(len(portion.rows) for portion in portions)])
        self._places = np.concatenate([carry.waiting.table[:, PLACE], *(portion.rows for portion in portions)])
        self._portion_bytes = np.array([0.0, *(portion.row_bytes for portion in portions)])

    def __len__(self) -> int:
        return len(self.block)

    def offsets(self) -> Indices:
        offsets = np.zeros(len(self), np.int64)
        offsets[: self.carried] = self._waiting.table[:, OFFSET]
        return offsets

    def ages(self, rows: Indices) -> Indices:
        return self._of_carried(self._waiting.table[:, AGE], rows, np.zeros(len(rows), np.int64))

    def row_bytes(self, rows: Indices) -> Array:
        fresh = self._portion_bytes[np.searchsorted(self._stops, rows, side="right")]
        return self._of_carried(self._carried_bytes, rows, fresh)

    def _of_carried(self, values: Array, rows: Indices, others: Array) -> Array:
        carried = rows < self.carried
        others[carried] = values[rows[carried]]
        return others

    def waiting(self, rows: Indices, offsets: Indices) -> Waiting:
        fresh = np.searchsorted(self._stops, rows, side="right") - 1 + len(self._waiting.blocks)
        numbers = self._of_carried(self._waiting.table[:, BLOCK], rows, fresh)
        used, inverse = np.unique(numbers, return_inverse=True)
        blocks: dict[tuple[int, Address], int] = {}  # A mix may bring one block in several portions.
        renumbered = np.array([blocks.setdefault(self._blocks[number], len(blocks)) for number in used], np.int64)
        return Waiting(
            tuple(blocks), np.stack([renumbered[inverse], self._places[rows], offsets, self.ages(rows) + 1], 1)
        )

    def carry(self, rows: Indices, offsets: Indices) -> Carry:
        if not len(rows):
            return Carry.empty()
        return Carry(self.waiting(rows, offsets), self.block.take(rows).compacted(), self.row_bytes(rows))
