"""The samples of a transformed block, and the keys by which a remainder names them."""

from dataclasses import dataclass, replace

import numpy as np
import xxhash

from streamload.data import block as origin
from streamload.data.block import Block, places_of, times_before
from streamload.data.columns import Array, Indices
from streamload.sources.ranges import ANY_PART, OFFSET, PART, STORED, UNCHECKED, HalfUsed, Range


@dataclass(slots=True)
class SourceRows:
    """Samples of one transformed block."""

    block: Block
    source: int
    range: Range
    own_keys: Indices | None
    """See `HalfUsed.keys`. None stands for one sample from each stored row."""
    regrouped: int
    row_bytes: float
    """The size of an average row, before it was cast."""
    fingerprint: str
    row_text: float = 0.0
    """The bytes of text that maps have taken for an average row, where those limit the pools."""
    mix_costs: Indices | None = None
    tokens: Array | None = None
    """In a mix with `by`, what each row measures."""

    def __len__(self) -> int:
        return len(self.block.origin)

    @property
    def keys(self) -> Indices:
        return plain_keys(np.arange(len(self))) if self.own_keys is None else self.own_keys

    def half_used(self) -> HalfUsed:
        return HalfUsed(self.range, self.keys, self.regrouped)

    def take(self, rows: Indices, block: Block | None = None, count: int = 0) -> "SourceRows":
        """Some of the samples. `block` may have their values, if they were taken from `count` that have none."""
        costs, tokens = (None if each is None else each[rows] for each in (self.mix_costs, self.tokens))
        keys = plain_keys(rows) if self.own_keys is None else self.own_keys[rows]
        block = self.block.take(rows).trimmed() if block is None else block
        own = self.range._replace(size=self.range.size * len(rows) // max(1, count or len(self)))
        return replace(self, block=block, range=own, own_keys=keys, mix_costs=costs, tokens=tokens)

    def only(self, left: HalfUsed) -> "SourceRows":
        """The samples that a half-used block has left. If a map regroups it differently now, that is all of them."""
        if left.regrouped not in (UNCHECKED, self.regrouped) or not len(self):
            return self
        own, wanted = self.keys, left.keys
        places = places_of(wanted[:, :OFFSET], own[:, :OFFSET])
        if (wanted[:, PART] == ANY_PART).any():
            whole = np.column_stack([own[:, STORED], np.full(len(own), ANY_PART)])
            places = np.maximum(places, places_of(wanted[:, :OFFSET], whole))
        rows = self.take(kept := np.flatnonzero(places >= 0))
        rows.keys[:, OFFSET], rows.range = wanted[places[kept], OFFSET], self.range
        return rows


def plain_keys(stored: Indices) -> Indices:
    """The keys of samples that are whole stored rows."""
    keys = np.zeros((len(stored), 3), np.int64)
    keys[:, STORED] = stored
    return keys


def keys_of(block: Block, stored: Indices, *, regrouped: bool) -> Indices | None:
    """The keys of a transformed block, whose stored rows had these numbers."""
    parts = block.origin[:, origin.PART]
    if len(block) == len(stored) and not parts.any() and np.array_equal(block.origin[:, origin.ROW], stored):
        return None
    keys = plain_keys(np.zeros(len(block), np.int64) if regrouped else stored_places(block, stored))
    keys[:, PART] = parts
    return keys


def stored_places(block: Block, stored: Indices) -> Indices:
    """For each row of a transformed block, the place of its stored row among those with these numbers."""
    numbers = block.origin[:, origin.ROW]
    if not len(numbers) or (np.diff(stored) == 1).all():
        return numbers - (stored[0] if len(stored) else 0)
    # A wrapped sequence is read in any order, and may give one item several times.
    order, samples = np.argsort(stored, kind="stable"), block.origin[:, [origin.ROW, origin.PART]]
    again = times_before(places_of(samples, samples)) if len(np.unique(stored)) < len(stored) else 0
    return order.take(np.searchsorted(stored[order], numbers) + again, mode="clip")


def hash_of_regrouping(earlier: int, taken: Block, stored: Indices, given: int) -> int:
    """See `HalfUsed.regrouped`. A batched map has made `given` rows of these."""
    numbers = np.append(stored_places(taken, stored), [earlier, given])
    return 1 + xxhash.xxh32_intdigest(numbers.astype("<i8").tobytes())
