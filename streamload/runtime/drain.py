"""Gives back the items that were taken from a live source and are in no delivered batch."""

from typing import Any

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.data.block import ROW, SOURCE
from streamload.distributed.ranks import RankInfo
from streamload.engine.setup import Setup
from streamload.runtime.origins import JobOrigins
from streamload.sources.live import LiveReader
from streamload.sources.ranges import OFFSET, STORED, as_ranges


def live_readers(setup: Setup) -> dict[int, LiveReader]:
    return {source: each for source, each in setup.forward.items() if isinstance(each, LiveReader)}


def check_can_drain(setup: Setup) -> None:
    if not setup.traits.live:
        raise TypeError("drain() is for a live source, which is an async iterable; this loader has a state_dict()")
    if any(reader.settings.window_rows for reader in live_readers(setup).values()):
        raise TypeError("windows over rows share their items, so those cannot be drained")


def note_batch(setup: Setup, step: int, origins: JobOrigins) -> None:
    """Notes which items have a sample in the batch of a step."""
    origin = origins.origin[origins.rows]
    for source, reader in live_readers(setup).items():
        for row in origin[origin[:, SOURCE] == source, ROW].tolist():
            reader.first_steps.setdefault(row, step)


def drain(setup: Setup, checkpoint: Checkpoint, ranks: RankInfo) -> list[Any]:
    """The items that a rank has left whole. One of which a part was delivered stays, and its rest comes next."""
    position, items = checkpoint.ranks.get(ranks.rank), []
    for source, reader in live_readers(setup).items():
        if position is None:
            items += reader.give_back([], reader.unbegun(checkpoint.first_epoch, ranks.rank, ranks.world_size))
            continue
        share, step, rows = position.rest.shares[source], position.rest.step, list[int]()
        for half in share.half_used:
            own = range(half.range.start, half.range.stop)
            begun = {row for row in own if reader.first_steps.get(row, step) < step}
            begun |= {own[key[STORED]] for key in half.keys.tolist() if key[OFFSET]}
            if half.regrouped:  # A batched map has made these samples of the whole block.
                rows += [] if begun else own
            else:
                rows += {own[stored] for stored in half.keys[:, STORED].tolist()} - begun
        items += reader.give_back(rows, as_ranges(share.unread()))
    return items
