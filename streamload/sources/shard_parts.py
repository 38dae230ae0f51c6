"""Lists the parts of an intake of shards, in their stored order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamload.sources.catalog import ShardIndex
from streamload.sources.cursor import WHOLE
from streamload.sources.cut import DAMAGED, REMOVED, Intake
from streamload.sources.order import PartOrder
from streamload.sources.source import ReadSettings

NEARLY_NOTHING = 1e-3
"""The extent of an empty, damaged or removed shard, which one rank still has to pass."""


def order_of_shards(intake: Intake) -> PartOrder:
    """Each shard is a part."""
    shards = intake.shards
    extents = np.where(shards == REMOVED, NEARLY_NOTHING, 1.0)
    return PartOrder(shards, np.zeros(len(shards), np.int64), np.full(len(shards), WHOLE), extents)


def with_units(intake: Intake, indexes: Sequence[ShardIndex]) -> Intake:
    """The intake with the units of each shard counted. `indexes` has those of the shards that are not removed."""
    units = np.array(intake.units or [0] * len(intake.shards))
    units[intake.shards != REMOVED] = [DAMAGED if index.damage else len(index.units) for index in indexes]
    return replace(intake, units=tuple(units.tolist()))


def units_in_a_part(units: int, settings: ReadSettings) -> int:
    """Windows read a little before each part, so there parts are longer than one unit if there are enough units."""
    if not settings.row_windows:
        return 1
    return min(8, max(1, units // 32)) if settings.shuffle else max(1, units)


def order_of_units(intake: Intake, indexes: Sequence[ShardIndex], settings: ReadSettings) -> PartOrder:
    """Each unit is a part, or a few are. The intake must be `with_units`."""
    counts, opened = intake.units or (), iter(indexes)
    per_part = units_in_a_part(sum(count for count in counts if count != DAMAGED), settings)
    counted = all(unit.rows is not None for index in indexes for unit in index.units.values())
    parts: list[tuple[int, int, int]] = []
    extents: list[float] = []
    for shard, count in zip(intake.shards.tolist(), counts, strict=True):
        index = None if shard == REMOVED else next(opened)
        units = list(index.units.values()) if index else []
        for first in range(0, 1 if count == DAMAGED else count, per_part):
            own = units[first : first + per_part]
            low, high = (index.bounds[first], index.bounds[first + len(own)]) if index and own else (0, WHOLE)
            parts.append((shard, low, high))
            extents.append(sum(unit.extent(counted) for unit in own) if own else NEARLY_NOTHING)
    shards, lows, highs = np.array(parts, np.int64).reshape(-1, 3).T
    return PartOrder(shards, lows, highs, np.array(extents, np.float64))
