"""One side of `Dataset.split`. Users' validation sets depend on these hashes, so they must never change."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from streamload.data import measure
from streamload.data.block import ROW, SHARD, Block, Describe
from streamload.data.columns import Array, Fixed, Indices
from streamload.errors import FieldError
from streamload.kernels.integers import places_by_hash
from streamload.transforms.inline import Inline

_BITS = 64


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
    """By the shard's number. Wrapped data has none."""
    keeps_rows = False

    def identity(self) -> str:
        by = "a function" if callable(self.by) else self.by
        return f"split({self.fraction}, by={by}, seed={self.seed})[{int(self.is_part)}]"

    def places(self, numbers: Array, shard_name: str = "") -> Indices:
        """The places of those stored rows of a shard, or those hashed values, that are on this side."""
        salt = xxhash.xxh3_64_intdigest(f"{self.seed}/{self.depth}/{shard_name}".encode(errors="surrogatepass"))
        return places_by_hash(numbers, salt, int(self.fraction * 2**_BITS), below=self.is_part)

    def apply(self, block: Block, describe: Describe) -> Block:
        if self.by is not None:
            rows = self.places(self._hashed_values(block, self.by, describe))
        else:
            name = self.shard_names[block.origin.item(0, SHARD)] if self.shard_names else ""
            rows = self.places(block.origin[:, ROW], name)
        # A few rows must not keep all of their block's memory, or a pool would hold only a few.
        return block.take(rows).compacted() if 2 * len(rows) < len(block) else block.take(rows)

    @staticmethod
    def _hashed_values(block: Block, by: measure.By, describe: Describe) -> Array:
        if not callable(by):
            column = block.column(by, describe)
            if isinstance(column, Fixed) and column.values.ndim == 1 and column.dtype.kind in "biu":
                return column.values
        codes, keys = measure.groups(block, by, describe)
        try:
            return np.fromiter(map(_number, keys), np.uint64, len(keys))[codes]
        except TypeError as error:
            raise FieldError(f"split cannot go by {error}, near {describe(block.origin[0])}") from None


def _number(key: Any) -> int:
    """64 bits for a value. They are the same in every process, and for a whole number in every type."""
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        return int(key) % (1 << _BITS)
    if isinstance(key, tuple):
        key = repr(list(map(_number, key)))
    elif not isinstance(key, str) and str(key) == object.__repr__(key):
        raise TypeError(f"a {type(key).__name__}, which has no text or number that stays the same")
    return xxhash.xxh3_64_intdigest(key if isinstance(key, bytes) else str(key).encode(errors="surrogatepass"))
