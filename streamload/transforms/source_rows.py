"""The rows of a transformed block, and the indices by which a saved position names them."""

from dataclasses import dataclass, replace

import numpy as np
import xxhash

from streamload.data.block import PART, ROW, Block, times_before
from streamload.data.columns import Array, Indices, counting
from streamload.sources.cursor import Address


@dataclass(slots=True)
class SourceRows:
    """Rows of one transformed block, and how to find them again."""

    block: Block
    source: int
    address: Address
    indices: Indices
    """Their places in the stored block, which another filter would not change.

    Rows that were regrouped, or are read under the first order rules, have their places in the transformed block.
    """
    row_bytes: float
    """The size of an average row, before it was cast."""
    mix_costs: Indices | None
    fingerprint: str
    row_text: float = 0.0
    """The bytes of text that maps have taken for an average row, where those limit the pools."""
    tokens: Array | None = None
    """In a mix with `by`, what each row measures."""

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: Indices) -> "SourceRows":
        costs, tokens = (None if each is None else each[rows] for each in (self.mix_costs, self.tokens))
        block = self.block.take(rows).trimmed()
        return replace(self, block=block, indices=self.indices[rows], mix_costs=costs, tokens=tokens)

    def with_indices(self, indices: Indices) -> "SourceRows":
        """The rows that have these indices, in their order. Those that are not here are left out."""
        places = np.full(max(self.indices.max(initial=0), indices.max(initial=0)) + 1, -1)
        places[self.indices] = np.arange(len(self))
        found = places[indices]
        return self.take(found[found >= 0])


def stored_places(block: Block, stored: Indices) -> Indices:
    """The place of each row of a filtered block among the stored rows, which have these numbers."""
    numbers = block.origin[:, ROW]
    if len(numbers) in (0, len(stored)):
        return counting(0, len(numbers))
    if (np.diff(stored) == 1).all():
        return numbers - int(stored[0])
    # A wrapped sequence is read in any order, and may give one item several times.
    order = np.argsort(stored, kind="stable")
    return order.take(np.searchsorted(stored[order], numbers) + times_before(numbers))


def hash_of_origins(block: Block) -> str:
    """It leaves out the numbers of the source and the shard, which change when others are added."""
    return xxhash.xxh32_hexdigest(np.ascontiguousarray(block.origin[:, [ROW, PART]], "<i8").tobytes())
