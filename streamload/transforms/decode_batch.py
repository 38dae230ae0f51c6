"""What the `decode` steps of one batch must agree on: the crops of images and their masks, and the sample rate."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from streamload.data.block import SOURCE, Describe, Key
from streamload.data.columns import Array, Indices
from streamload.errors import FieldError
from streamload.media.audio import Audio
from streamload.media.decoder import Encoded
from streamload.media.image import Image
from streamload.media.masks import Pairing


class DecodeBatch:
    """Worker threads decode through it, each its own rows."""

    def __init__(self) -> None:
        self._pairings: dict[tuple[int, ...], Pairing] = {}
        self.lost: set[int] = set()
        """The sources whose rows a map has regrouped since their images or masks were decoded."""
        self.rates: dict[tuple[int, Key, Audio], dict[int, Indices]] = {}
        """For each source and field: its sample rates, each with the origin of a row that has it."""

    def audio(self, name: Key, decoder: Audio, encoded: Encoded, fields: Mapping[Any, Any], origin: Indices) -> Array:
        samples, rate = decoder.decode_with_rate(encoded, fields)
        self.rates.setdefault((int(origin[SOURCE]), name, decoder), {}).setdefault(rate, origin)
        return samples

    def image(self, decoder: Image, encoded: Encoded, rng: np.random.Generator | None, origin: Indices) -> Array:
        return decoder.decode_paired(encoded, rng, self._pairings.setdefault(tuple(origin.tolist()), Pairing()))

    def lose_track(self, source: int) -> None:
        """After a batched map that changed the number of rows, their origins no longer tell which they were."""
        self.lost |= {source} & {origin[SOURCE] for origin in self._pairings}
        self._pairings.clear()

    def check_rates(self, describe: Describe) -> None:
        """Raises unless the recordings of a field have one rate, in all sources of a mix, or each was given its own."""
        groups = [(name, rates) for (_, name, _), rates in self.rates.items()]
        sources: dict[int, dict[int, Indices]] = defaultdict(dict)
        for (source, _, _), rates in self.rates.items():
            sources[source] |= rates
        if unset := [name for _, name, decoder in self.rates if decoder.rate is None]:
            # Sources may name their fields differently until a later step.
            groups += [(unset[0], a | b) for a, b in combinations(sources.values(), 2) if a.keys().isdisjoint(b)]
        for name, rates in groups:
            if len(rates) > 1:
                low, high = min(rates), max(rates)
                raise FieldError(
                    f"field {name!r} would have sample rates of {low} and {high} Hz in one batch, from "
                    f"{describe(rates[low])} and {describe(rates[high])}; Audio(rate=) resamples them to one"
                )
