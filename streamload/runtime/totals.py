"""What each source of a mix has given in the whole run: to this process, and for a state, to all ranks.

Totals are arrays whose last two axes are the sources, and their samples, repeats and tokens.
"""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.data.columns import Array
from streamload.distributed.ranks import RankInfo, Ranks
from streamload.distributed.sync import RankSync
from streamload.engine.sharing import equal_part
from streamload.errors import RankError
from streamload.recipe import Recipe

_KEPT_STEPS = 256
"""A rank that saves may be so far behind the others."""
_PATIENCE = 5.0
"""Seconds. Statistics must not stop a save, so a rank that lags for longer is saved with older totals."""


class Totals:
    """Adds what the caller has received to the totals that were `restored`, which are by rank."""

    def __init__(self, data: Recipe, restored: Array | None) -> None:
        self._data, self._restored = data, restored
        self._received = np.zeros((1, len(data.branches), 3))
        self.last: Array | None = None
        """What the last batch has added."""
        self._left_at, self._was_finished = [0], False

    def leave_epoch(self, steps: list[int], *, finished: bool) -> None:
        """Notes the steps at which this process's ranks have left an epoch, as the others will."""
        self._left_at, self._was_finished, self.last = steps, finished, None

    def counters(self, turns: int) -> list[Array]:
        """For each rank that this process serves, the array to which its batches are to be added."""
        if len(self._received) != turns:
            total, self._received = self._received.sum(axis=0), np.zeros((turns, *self._received.shape[1:]))
            self._received[0] = total
        return list(self._received)

    def _before(self, ranks: range, world_size: int) -> Array:
        """These ranks' part of the restored totals."""
        if self._restored is None:
            return np.zeros((len(ranks), *self._received.shape[1:]))
        if len(self._restored) == world_size:
            return self._restored[ranks.start : ranks.stop].astype(float)
        total = self._restored.sum(axis=0)
        return np.array([equal_part(total, rank, world_size) for rank in ranks], float)

    def own(self, ranks: RankInfo) -> Array:
        """Those of each rank that this process serves."""
        totals = self._before(ranks.served, ranks.world_size)
        totals += self.counters(ranks.turns)
        return totals

    def of_all(self, ranks: RankInfo | None, known: Mapping[int, Array], without_last_of: int | None) -> Array | None:
        """For a state. `ranks` have had the batches, if any were had. Of others, only what is `known` is up to date."""
        if ranks is None or not self._data.is_mix:
            return self._restored
        totals = self._before(range(ranks.world_size), ranks.world_size)
        totals[ranks.served] = self.own(ranks)
        for rank, own in known.items():
            totals[rank] = own
        if without_last_of is not None and self.last is not None:
            totals[ranks.rank + without_last_of] -= self.last
        return totals.round().astype(np.int64)

    def of_others(self, board: RankSync, at: Checkpoint | None) -> dict[int, Array]:
        """Those that other processes have posted for a checkpoint, or else for the end of the last epoch."""
        ranks, found = board.ranks, {}
        others = [rank for rank in range(ranks.world_size) if rank not in ranks.served]
        steps = {rank: at.step_of(rank) if at else self._left_at[rank % len(self._left_at)] for rank in others}
        with suppress(RankError):
            # After a look at a few batches, the others may never have begun that pass.
            board.behind(steps, _PATIENCE * (at.step > 0 if at else self._was_finished))
            for rank, record in board.records_at(steps).items():
                first, _, packed = record.partition(b" ")
                counts = np.frombuffer(zlib.decompress(packed), "<f8").reshape(-1, *self._received.shape[1:])
                found[rank] = counts[: 1 + max(0, steps[rank] - int(first))].sum(axis=0)
        return found

    def by_source(self, ranks: Ranks) -> dict[str | int, dict[str, Any]]:
        """See `Stats.by_source`. Sources that share a name are counted together."""
        if not self._data.is_mix:
            return {}
        own = (self._received if self._restored is None else self.own(ranks.team())).sum(axis=0)
        totals, has_tokens = dict.fromkeys(self._data.labels, np.zeros(3)), self._data.counts_tokens
        for name, counts in zip(self._data.labels, own, strict=True):
            totals[name] = totals[name] + counts
        return {
            name: {"samples": int(samples), "repeated": int(repeated), "tokens": round(tokens) if has_tokens else None}
            for name, (samples, repeated, tokens) in totals.items()
        }


def post_totals(board: RankSync, before: Array, added: Array, step: int, delivered: int) -> None:
    """Posts a rank's totals before a step, and what the batches that it has made from there on add."""
    record = b"%d " % step + zlib.compress(np.concatenate([before[None], added]).astype("<f8").tobytes(), 1)
    board.post(record, step, step + len(added), delivered - _KEPT_STEPS)
