"""Tells a split which windows have a row or an element in common, since those must be on one side."""

from dataclasses import dataclass, field

import numpy as np

from streamload.data.block import Block, places_among
from streamload.data.columns import Array, Indices

_MOST_NOTED = 1 << 16


@dataclass
class Overlaps:
    """Where a block's windows lie among the rows or elements that they were cut from, in rising order."""

    origin: Indices | None
    """That of the windows. None once other samples have been made of them."""
    firsts: Indices
    lasts: Indices
    rows: Indices | None = None
    """For windows over rows: the origins of those rows, of which other blocks' windows have some too."""
    noted: dict[bytes, int] = field(default_factory=dict)
    """The keys of the rows at which blocks' windows begin and end. The blocks of an epoch share it."""

    def run_across(self, block: Block, keys: Array) -> bool:
        """Whether windows that overlap have different keys. The block has those that maps and filters have left."""
        changes = keys[1:] != keys[:-1]
        if self.origin is None or (places := places_among(self.origin, block.origin)) is None:
            return bool(changes.sum() > (self.firsts[1:] > self.lasts[:-1]).sum())
        firsts, lasts = self.firsts[places], self.lasts[places]
        if (changes & (firsts[1:] <= lasts[:-1])).any():
            return True
        if self.rows is None:
            return False
        if len(self.noted) > _MOST_NOTED:
            self.noted.clear()
        for end, place in ((0, firsts[0]), (-1, lasts[-1])):
            key = keys.item(end) % 2**64  # Whole numbers are signed in some blocks.
            self.noted.setdefault(self.rows[place].tobytes(), key)
            covered = map(np.ndarray.tobytes, self.rows[firsts[end] : lasts[end] + 1])
            if any(self.noted.get(row, key) != key for row in covered):
                return True
        return False
