"""The order in which a shuffle reads a source's ranges."""

import numpy as np

from streamload.data.columns import Indices

PLACES = 16
"""From how many places in a source each pool should draw."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def spread_order(count: int, rng: np.random.Generator) -> Indices:
    """A random order in which any stretch comes from all over, since data is often stored sorted."""
    if count <= PLACES:
        return rng.permutation(count)
    # Steps of the golden ratio cover the data evenly over any stretch. The noise gives each range new neighbours.
    places = (rng.random() + np.arange(count) * _GOLDEN_RATIO) % 1
    nearly_sorted = np.argsort(np.arange(count) + rng.random(count) * max(4, count / (4 * PLACES)), kind="stable")
    return nearly_sorted[np.argsort(np.argsort(places, kind="stable"), kind="stable")]
