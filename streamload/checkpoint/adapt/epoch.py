"""Turns the ranks' positions in one epoch into positions of a loader with other data or arguments.

The open pools are closed, and their undelivered rows are returned to the stream. Each source keeps its cut, so its
cursor and the addresses of its rows keep their meaning. Added shards get coordinates after all the old ones.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamload.checkpoint.adapt.changes import SourceChange
from streamload.checkpoint.adapt.former import FormerLoader
from streamload.checkpoint.adapt.report import Report
from streamload.checkpoint.adapt.source import SourceAdapter, SourcePlace, kept_cut
from streamload.checkpoint.adapt.undelivered import close_pools
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.reshard import finished
from streamload.epoch.closing import mixed_anew, returned, with_each_piece_once
from streamload.epoch.config import Config
from streamload.epoch.length import count_steps
from streamload.epoch.mixing import new_stream
from streamload.epoch.pools import Epoch
from streamload.epoch.position import MixProgress, Position, StreamCursor, WaitingRows, merged
from streamload.sources.cut import Cut


class EpochAdapter:
    """Carries one epoch over. `old` is that epoch of the former loader. Close it when it is done."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        former: FormerLoader,
        old: Epoch,
        config: Config,
        changes: Sequence[SourceChange],
        report: Report,
    ) -> None:
        self._checkpoint, self._former, self._old, self._config, self._report = checkpoint, former, old, config, report
        self._changes = [change for change in changes if change.new is not None]
        own, saved = new_stream(config, old.stream.rules), former.cuts(old.number)
        # The share of a rank that has not begun the epoch was never stored, and it depended on every shard's size.
        all_begun = all(
            step if position is None else old.number <= max(each.epoch for each in (position, *position.later_epochs))
            for step, position in checkpoint.ranks.values()
        )
        cuts = [
            kept_cut(change, saved, reader, report, all_begun=all_begun)
            for change, reader in zip(self._changes, own.readers, strict=True)
        ]
        self._new = replace(old, stream=new_stream(config, old.stream.rules, cuts))

    async def positions(self, old: dict[int, Position], *, other_code: bool) -> dict[int, Position]:
        """Each known rank's new position. `other_code` tells that a function was seen to give other rows."""
        checkpoint, stream, ranks = self._checkpoint, self._new.stream, self._config.ranks.team()
        fresh = {rank: await self._new.start(rank, checkpoint.world_size) for rank in checkpoint.ranks}
        for rank in fresh.keys() - old.keys():
            old[rank] = finished(await self._old.start(rank, checkpoint.world_size))
        old = dict(sorted(old.items()))
        can_replay = self._former.can_replay and not stream.traits.once
        replayed = [rank for rank in old if can_replay and (rank == ranks.rank or not stream.traits.sharded)]
        if self._is_drawn(old):
            new = self._draws_left(old, fresh)
        else:
            closed = await close_pools(old, self._old, self._report, replayed_ranks=replayed)
            new = await self._rows_left(closed, fresh, other_code)
        pools_made, reshards = (
            max(each.pools_made for each in old.values()),
            max(each.reshards for each in old.values()),
        )
        everyone_known = len(new) == checkpoint.world_size
        for rank, position in new.items():
            step = checkpoint.step if everyone_known else old[rank].step
            new[rank] = position._replace(step=step, pools_made=pools_made, reshards=reshards + 1)
        team = replace(ranks, world_size=checkpoint.world_size)
        if team.equal_steps and everyone_known and self._config.steps is None and stream.traits.seekable:
            steps = await count_steps(self._new, team, list(new.values()), cheaply=ranks.group is not None)
            end = None if steps is None else checkpoint.step + steps
            new = {rank: position._replace(end_step=end) for rank, position in new.items()}
        return new

    def _is_drawn(self, old: dict[int, Position]) -> bool:
        """Whether what is left of the epoch is a number of draws from all the data, and not certain rows."""
        whole = self._old.stream.balances and all(each.cursor.exhausted for each in old.values())
        return whole or any(each.draws is not None for each in old.values())

    def _draws_left(self, old: dict[int, Position], fresh: dict[int, Position]) -> dict[int, Position]:
        if not self._new.stream.balances and self._config.sampler.samples is None:
            self._report.add_cost("the former sampler drew with replacement, so this epoch begins anew.")
            return fresh
        draws = sum(each.draws or 0 for each in old.values())
        for pool in (pool for each in old.values() for pool in each.open_pools if not pool.borrowed):
            if pool.ledger and pool.ledger.is_exact_for(pool):
                draws += int(pool.ledger.undelivered(pool).sum())
            else:
                draws += pool.undelivered.bit_count() * self._old.stream.config.sampler.least_rows()
        return {
            rank: position._replace(draws=self._new.share_of_draws(draws, number, len(fresh)))
            for number, (rank, position) in enumerate(fresh.items())
        }

    async def _rows_left(
        self, closed: dict[int, Position], fresh: dict[int, Position], other_code: bool
    ) -> dict[int, Position]:
        splits = self._config.sampler.needs().splits_at is not None
        same_rows = not other_code and not any(each.other_transforms or each.other_columns for each in self._changes)
        old = with_each_piece_once([returned(each, keeps_pieces=True) for each in closed.values()])
        if not (splits and same_rows) and any(len(each.waiting.table) for each in old):
            self._report.add_cost("the samples that were packed in part, about one for each rank, come again whole.")
            old = [returned(each, keeps_pieces=False) for each in old]
        places = []
        for source, change in enumerate(self._changes):
            adapter = SourceAdapter(self._checkpoint, self._old, self._new, source, change, self._report)
            is_kept = self._new.stream.kept_cuts[source] is not None
            places.append(
                await (adapter.places(old, other_code=other_code) if is_kept else adapter.starts(list(closed)))
            )
        return {
            rank: fresh[rank]._replace(
                cursor=self._cursor(position.cursor, [each[number] for each in places]),
                waiting=_joined([each[number].pieces for each in places]),
                reads_made=position.reads_made,
            )
            for number, (rank, position) in enumerate(zip(closed, old, strict=True))
        }

    def _cursor(self, old: StreamCursor, places: list[SourcePlace]) -> StreamCursor:
        cursors, data = tuple(each.cursor for each in places), self._config.data
        if not data.is_mix:
            blocks = merged([*places[0].returned, *places[0].pending])
            return StreamCursor(cursors, cursors[0].exhausted, returned=(blocks,) if blocks else ())
        weights = [branch.weight for branch in data.branches]
        # Rows that the old weights chose may only come as they are if the sources that are left keep their proportions.
        before = [
            old.shares[change.old] if old.shares and change.old is not None and cut else MixProgress(0)
            for change, cut in zip(self._changes, self._new.stream.kept_cuts, strict=True)
        ]
        total = sum(share.weight for share in before)
        shares = (
            MixProgress(weight, share.served, place.pending)
            for weight, share, place in zip(weights, before, places, strict=True)
        )
        cursor = StreamCursor(cursors, False, tuple(shares), tuple(each.returned for each in places))
        if not total or not np.allclose([share.weight / total for share in before], weights, rtol=1e-9, atol=0):
            return mixed_anew(cursor, weights)
        same_end = len(old.sources) == len(places) and data.stop == self._old.stream.config.data.stop
        ended = old.ended and same_end and not any(each.is_shared_anew for each in places)
        return cursor._replace(ended=ended, returned=cursor.returned if any(cursor.returned) else ())

    def cuts(self) -> tuple[Cut, ...]:
        return self._new.stream.cuts()

    def close(self) -> None:
        self._new.stream.close()


def _joined(pieces: Sequence[WaitingRows]) -> WaitingRows:
    joined = WaitingRows()
    for each in pieces:
        joined = joined.followed_by(each)
    return joined
