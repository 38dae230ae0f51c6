"""The random numbers for one sample's crop, flip and clip."""

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from streamload.data.columns import Indices

DOWN, ACROSS, FLIP, START, FIRST_ATTEMPT = range(5)
"""Each choice has its own number, so that an image, its mask and a clip agree on those that they share."""
SHIFT = -2
"""That of a stretch's start in seconds. The numbers from `FIRST_ATTEMPT` on all belong to crops."""
_WORD = (1 << 64) - 1


class Draws(NamedTuple):
    """Numbers from 0 up to 1 that follow from a key, by SplitMix64. Seeding a generator would cost more than a crop."""

    key: int

    def number(self, place: int) -> float:
        bits = self.key + (place + 1) * 0x9E3779B97F4A7C15 & _WORD
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _WORD
        return ((bits ^ bits >> 31) >> 11) / (1 << 53)


def keys(seed: Sequence[int], origins: Indices) -> list[int]:
    """A key for each row, from a block's origins."""
    lines = origins.astype("<i8", order="C").view(f"V{8 * origins.shape[1]}").ravel().tolist()
    return list(map(xxh3_64_intdigest, lines, repeat(xxh3_64_intdigest(",".join(map(str, seed)).encode()))))
