"""One side of `Dataset.split`. Users' validation sets depend on these hashes, so they must never change."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
import xxhash

from streamload.data import measure
from streamload.data.block import PART, ROW, SHARD, Block, Describe, before_yield, places_among
from streamload.data.columns import Array, Fixed, Indices
from streamload.errors import FieldError
from streamload.kernels.integers import places_by_hash
from streamload.kernels.spans import compact
from streamload.transforms.inline import Inline
from streamload.transforms.overlaps import Overlaps

_BITS = 64
_NUMBER, _TEXT = "as a number", "as text or a decimal"


@dataclass(frozen=True, kw_only=True)
class Split(Inline):
    """Keeps the rows whose hash lies below a fraction, or the others."""

    fraction: float
    by: measure.By | None
    seed: int
    depth: int
    """How often the data was split before. It enters the hash, or a second split would find one side empty."""
    is_part: bool
    shard_names: tuple[str, ...] = field(default=(), repr=False)
    """By the shard's number. Without them, the number is the name."""
    is_wrapped: bool = field(default=False, repr=False)
    """The source is a sequence, whose origins have the number of a batch in place of a shard's."""
    partial_of: int | None = field(default=None, repr=False)
    """With `by`, after windows over rows that may be partial: the size of a whole one."""
    overlaps: Overlaps | None = field(default=None, repr=False)
    """For one block of windows that overlap: where they lie."""
    spellings: set[str] = field(default_factory=set, repr=False, compare=False)
    """How the whole numbers among the keys were given, in any source and on either side."""
    keeps_rows = False

    def identity(self) -> str:
        by = "a function" if callable(self.by) else self.by
        return f"split({self.fraction}, by={by}, seed={self.seed})[{int(self.is_part)}]"

    def places(self, numbers: Array, shard_name: str = "") -> Indices:
        """The places of those stored rows of a shard, or those hashed values, that are on this side."""
        salt = xxhash.xxh3_64_intdigest(f"{self.seed}/{self.depth}/{shard_name}".encode(errors="surrogatepass"))
        return places_by_hash(numbers, salt, int(self.fraction * 2**_BITS), below=self.is_part)

    def apply(self, block: Block, describe: Describe) -> Block:
        rows = self.rows(block, describe)
        # A few rows must not keep all of their block's memory, or a pool would hold only a few.
        return block.take(rows).with_columns(compact) if 2 * len(rows) < len(block) else block.take(rows)

    def rows(self, block: Block, describe: Describe) -> Indices:
        """The places of a block's rows that are on this side."""
        if self.by is None:
            shard = 0 if self.is_wrapped else block.origin.item(0, SHARD)
            return self.places(block.origin[:, ROW], self.shard_names[shard] if self.shard_names else str(shard or ""))
        keys = self.hashed_keys(block, describe)
        if len(self.spellings) > 1:
            raise FieldError(
                f"split has met whole numbers both {_NUMBER} and {_TEXT}, near {describe(block.origin[0])}, so 7 and "
                "'7' would be on different sides. Give by= a function that makes them one type"
            )
        if self.overlaps and self.overlaps.run_across(block, keys):
            raise FieldError(
                f"windows that overlap near {describe(block.origin[0])} have different values of split's by=, so what "
                "they share could be on both sides. Split before windows, or go by a value that all windows of a "
                "sequence have, such as its id"
            )
        return self.places(keys)

    def hashed_keys(self, block: Block, describe: Describe) -> Array:
        """A number for each row's value of `by`."""
        assert self.by is not None
        if not callable(self.by):
            column = block.column(self.by, describe)
            if isinstance(column, Fixed) and column.values.ndim == 1 and column.dtype.kind in "biu":
                self.spellings.add(_NUMBER)
                return column.values
        codes, keys = measure.groups(block, self.by, describe)
        self.spellings.update(filter(None, map(_spelling, keys)))
        if (size := self.partial_of) and not callable(self.by):  # A partial window goes with the whole ones.
            keys = [key[:1] * size if isinstance(key, tuple) and len(set(key)) == 1 else key for key in keys]
        try:
            return np.fromiter(map(_number, keys), np.uint64, len(keys))[codes]
        except TypeError as error:
            raise FieldError(f"split cannot go by {error}, near {describe(block.origin[0])}") from None


def gaps_in(block: Block, splits: list[tuple[Indices, Indices]]) -> Array:
    """Whether splits have left out rows before each row of a block, and after its last. See `LoadedBlock.splits`."""
    gaps = np.zeros(len(block) + 1, bool)
    for seen, kept in splits:
        places = kept if np.array_equal(seen[kept], block.origin) else _places_of_makers(seen, block.origin)
        if places is not None:  # Else a map has made new rows.
            left_out = places - np.searchsorted(kept, places)
            gaps |= np.diff(left_out, prepend=0, append=len(seen) - len(kept)) > 0
    return gaps


def _places_of_makers(seen: Indices, origin: Indices) -> Indices | None:
    """See `places_among`. What generators have yielded since has the place of the row that they were given."""
    while (places := places_among(seen, origin)) is None:
        if np.array_equal(parts := before_yield(origin[:, PART]), origin[:, PART]):
            return None
        origin = origin.copy()
        origin[:, PART] = parts
    return places


def _spelling(key: Any) -> str | None:
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        return _NUMBER
    return _TEXT if isinstance(key, str | Decimal) and str(key).isdecimal() else None


def _number(key: Any) -> int:
    """64 bits for a value. They are the same in every process, and for a whole number in every type."""
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        return int(key) % (1 << _BITS)
    if isinstance(key, tuple):
        key = repr(list(map(_number, key)))
    elif not isinstance(key, str) and str(key) == object.__repr__(key):
        raise TypeError(f"a {type(key).__name__}, which has no text or number that stays the same")
    return xxhash.xxh3_64_intdigest(key if isinstance(key, bytes) else str(key).encode(errors="surrogatepass"))
