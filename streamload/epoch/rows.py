"""The rows of a pool as one block, each with the address that a saved position needs."""

import copy
from collections.abc import Sequence

import numpy as np

from streamload.data.block import Block, join
from streamload.data.columns import Array, Indices
from streamload.epoch.position import AGE, BLOCK, INDEX, PACKED, WaitingRows
from streamload.sources.cursor import Address
from streamload.transforms.source_rows import SourceRows


class PoolRows:
    """Rows that have waited since an earlier pool, followed by newly read ones.

    Args:
        waited: The rows that have waited.
        waiting: Their addresses.
        waited_bytes: The size of each of them.
        new: The newly read rows. Only their addresses are kept beside the joined block.
        waited_tokens: In a mix by tokens, those of each row that has waited.
    """

    def __init__(
        self,
        waited: Block,
        waiting: WaitingRows,
        waited_bytes: Array,
        new: Sequence[SourceRows] = (),
        waited_tokens: Array | None = None,
    ) -> None:
        self.block = join([waited, *(rows.block for rows in new)])
        self.waiting_addresses, self.first_new, self._waited_bytes = waiting, len(waited), waited_bytes
        self._blocks = [*waiting.blocks, *((rows.source, rows.address) for rows in new)]
        self._stops = np.cumsum([len(waited), *map(len, new)])
        self._indices = np.concatenate([waiting.table[:, INDEX], *(rows.indices for rows in new)])
        self._new_bytes = np.array([0.0, *(rows.row_bytes for rows in new)])
        self.tokens = _joined([waited_tokens, *(rows.tokens for rows in new)])
        """In a mix by tokens, those of each row."""

    @classmethod
    def empty(cls) -> "PoolRows":
        return cls(join([]), WaitingRows(), np.empty(0))

    @classmethod
    def reloaded(cls, waiting: WaitingRows, blocks: Sequence[SourceRows]) -> "PoolRows":
        """Waiting rows that were read again. `blocks` has those of each of `waiting.blocks`."""
        order = np.argsort(np.argsort(waiting.table[:, BLOCK], kind="stable"))
        row_bytes = np.array([rows.row_bytes for rows in blocks])[waiting.table[:, BLOCK]]
        tokens = _joined([rows.tokens for rows in blocks])
        tokens = None if tokens is None else tokens[order]
        return cls(join([rows.block for rows in blocks]).take(order), waiting, row_bytes, (), tokens)

    def __len__(self) -> int:
        return len(self.block)

    def with_waiting(self, other: "PoolRows") -> "PoolRows":
        """These waiting rows and then the other's. Neither may have new rows."""
        if not len(self) or not len(other):
            return self if len(self) else other
        row_bytes = np.concatenate([self._waited_bytes, other._waited_bytes])
        addresses = self.waiting_addresses.followed_by(other.waiting_addresses)
        return PoolRows(join([self.block, other.block]), addresses, row_bytes, (), _joined([self.tokens, other.tokens]))

    def with_new(self, new: Sequence[SourceRows]) -> "PoolRows":
        """A pool of these waiting rows and newly read ones."""
        return PoolRows(self.block, self.waiting_addresses, self._waited_bytes, new, self.tokens)

    def packed(self) -> Indices:
        """For each row, how many of its elements earlier pools have packed."""
        packed = np.zeros(len(self), np.int64)
        packed[: self.first_new] = self.waiting_addresses.table[:, PACKED]
        return packed

    def ages(self, rows: Indices) -> Indices:
        """How many pools each of these rows has waited."""
        return self._look_up(rows, self.waiting_addresses.table[:, AGE], np.zeros(len(rows), np.int64))

    def row_bytes(self, rows: Indices) -> Array:
        return self._look_up(rows, self._waited_bytes, self._new_bytes[np.searchsorted(self._stops, rows, "right")])

    def _look_up(self, rows: Indices, of_waited: Array, if_new: Array) -> Array:
        """A value for each row: its own in `of_waited` if it has waited, and else the one at its place in `if_new`."""
        waited = rows < self.first_new
        if_new[waited] = of_waited[rows[waited]]
        return if_new

    def addresses(self, rows: Indices, packed: Indices) -> WaitingRows:
        """The addresses of these rows as the next pool takes them over, with so many elements of each packed."""
        new_numbers = np.searchsorted(self._stops, rows, "right") - 1 + len(self.waiting_addresses.blocks)
        used, inverse = np.unique(
            self._look_up(rows, self.waiting_addresses.table[:, BLOCK], new_numbers), return_inverse=True
        )
        blocks: dict[tuple[int, Address], int] = {}  # A mix may bring one block in several reads.
        numbers = np.array([blocks.setdefault(self._blocks[number], len(blocks)) for number in used], np.int64)
        table = np.stack([numbers[inverse], self._indices[rows], packed, self.ages(rows) + 1], 1)
        return WaitingRows(tuple(blocks), table)

    def without_values(self) -> "PoolRows":
        """A copy that can only tell addresses, and so keeps no block in memory."""
        bare = copy.copy(self)
        bare.block = join([])
        return bare

    def left_to_wait(self, rows: Indices, packed: Indices) -> "PoolRows":
        """A copy of these rows for the next pool, which lets this pool's memory go."""
        block, tokens = self.block.take(rows).compacted(), None if self.tokens is None else self.tokens[rows]
        return PoolRows(block, self.addresses(rows, packed), self.row_bytes(rows), (), tokens)


def _joined(tokens: list[Array | None]) -> Array | None:
    known = [each for each in tokens if each is not None]
    return np.concatenate(known) if known else None
