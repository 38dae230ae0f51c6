"""Carries the ranks' shares of one source over to what that source has become."""

from collections.abc import Sequence
from contextlib import aclosing

import numpy as np

from streamload.checkpoint.changes import SourceChange
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import Identity
from streamload.checkpoint.report import Report
from streamload.checkpoint.takes import with_other_indices, with_other_limits
from streamload.concurrency.context import PassContext
from streamload.engine.lanes import read_share
from streamload.engine.remainder import Remainder, Share, merged
from streamload.engine.setup import Setup
from streamload.engine.sharing import share_source
from streamload.formats.tokens.flat_arrays import FlatArrayReader
from streamload.sources import ranges
from streamload.sources.flat_tokens import slice_keys
from streamload.sources.order import spread_order
from streamload.sources.ranges import ANY_PART, OFFSET, PART, STORED, UNCHECKED, HalfUsed, as_table
from streamload.sources.sequence import SequenceSource
from streamload.sources.shard_list import REMOVED
from streamload.sources.shards import ShardReader
from streamload.transforms.map import Map

_CHECKED_BLOCKS = 4


class SourceAdapter:
    """For one of the loader's sources. `other_code` tells that a function was seen to give other rows."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        saved: Identity,
        identity: Identity,
        change: SourceChange,
        setup: Setup,
        context: PassContext,
        report: Report,
        *,
        other_code: bool,
    ) -> None:
        assert change.new is not None
        self.change, self._checkpoint, self._setup, self._context, self._report = (
            change,
            checkpoint,
            setup,
            context,
            report,
        )
        self._saved, self._identity, self._other_code, self._source = saved, identity, other_code, change.new
        self._chain, self._reader = setup.chains[change.new], setup.readers[change.new]
        self._old = {} if change.old is None else saved["sources"][change.old]
        self._new = identity["sources"][change.new]
        self.keeps_its_share = True
        """Each rank has the same samples left as before."""

    async def shares(self, old: Sequence[Remainder], fresh: Sequence[Remainder]) -> list[Share]:
        """What each of these remainders has left of the source, given what it would have in a new epoch."""
        change, reader, context = self.change, self._reader, self._context
        if change.read_before:
            self._report.add_cost(
                f"{change.label} counts {change.read_before} as new, since the size or the source differs. "
                "What this epoch has delivered from there comes again."
            )
        if change.old is None or (reason := self._reason_to_begin_anew()):
            if change.old is not None:
                self._report.add_cost(
                    f"{change.label} begins the epoch anew, since {reason}. Its delivered samples come again."
                )
            self.keeps_its_share = False
            return [left.shares[self._source]._replace(weight=0) for left in fresh]
        shares = await self._with_valid_keys([self._renumbered(left.shares[change.old]) for left in old])
        source = self._setup.config.data.branches[self._source].source
        if isinstance(reader, ShardReader):
            if change.other_take:
                shares = await with_other_limits(shares, self._old, self._new, change.numbers, reader, context)
            if change.added:
                added = await reader.ranges(context, shares[0].order, 0)
                added = added[np.isin(added[:, ranges.SHARD], change.added)]
                shares[-1] = shares[-1]._replace(queue=np.concatenate([shares[-1].queue, added]))
            self.keeps_its_share &= not (change.added or change.has_removed or change.other_take)
        elif isinstance(source, SequenceSource) and (
            change.other_take or shares[0].order.permuted > reader.traits.permutes
        ):
            shares, self.keeps_its_share = with_other_indices(shares, self._old, source, reader), False
        if self.keeps_its_share:
            return shares
        if not reader.traits.sharded:
            self._checkpoint.require_all_ranks()
        if change.added and reader.settings.shuffle:
            table = np.concatenate([each.unread() for each in shares])
            table = table[spread_order(len(table), shares[0].order.rng(len(table)))]
            shares = [
                each._replace(lanes=(), queue=table[: 0 if number else None]) for number, each in enumerate(shares)
            ]
        return await share_source(reader, context, shares, len(shares), range(len(shares)))

    def _reason_to_begin_anew(self) -> str | None:
        """Why the positions have lost their meaning, if they have."""
        if self.change.other_data:
            return f"it differs in its {self.change.other_data}"
        drawn = [
            [each["sampler"], *map(each["sampler_options"].get, ("by", "samples")), _kept_together(each)]
            for each in (self._saved, self._identity)
        ]
        if (
            self._new["kind"] != "shards"
            and (self._setup.drawn_ahead or drawn[0][0] == "balanced")
            and drawn[0] != drawn[1]
        ):
            return "its rows are now read in another kind of order"
        cuts = _cut_of_flat_files(self._saved, self._old), _cut_of_flat_files(self._identity, self._new)
        return "its files are now cut into other rows" if self._is_flat and cuts[0] != cuts[1] else None

    @property
    def _is_flat(self) -> bool:
        return isinstance(self._reader, ShardReader) and self._reader.catalog.shards[0].reader is FlatArrayReader

    def _renumbered(self, share: Share) -> Share:
        """The share with today's numbers of the shards, and without removed ones, or repeats that no longer belong."""
        numbers, data = self.change.numbers, self._setup.config.data
        repeats = data.stop in ("all", "never") or bool(data.branches[self._source].repeats)
        if (numbers is None or np.array_equal(numbers, np.arange(len(numbers)))) and (repeats or share.next_lap == 1):
            return share
        table, count = share.everything().copy(), len(share.half_used)
        if numbers is not None:
            table[:, ranges.SHARD] = numbers[table[:, ranges.SHARD]]
        kept = (table[:, ranges.SHARD] != REMOVED) & (repeats | (table[:, ranges.LAP] == 0))
        halves = tuple(
            half._replace(range=half.range._replace(shard=shard))
            for half, shard, stays in zip(share.half_used, table[:, ranges.SHARD].tolist(), kept, strict=False)
            if stays
        )
        queue = table[count:][kept[count:]]
        return share._replace(half_used=halves, lanes=(), queue=queue, next_lap=share.next_lap if repeats else 1)

    async def _with_valid_keys(self, shares: list[Share]) -> list[Share]:
        """The shares with keys that name the same samples under today's transforms and sampler, as far as can be."""
        halves = [half for share in shares for half in share.half_used]
        old, new = _regrouping(self._old), _regrouping(self._new)
        if halves and ((old and old != new) or await self._is_regrouped_otherwise(shares)):
            self._report.add_cost(
                f"{self.change.label} now makes other rows of its blocks, so the half-used blocks come again whole."
            )
            whole = as_table(dict.fromkeys(half.range._replace(size=0) for half in halves))
            shares[0] = shares[0]._replace(queue=np.concatenate([whole, shares[0].unread()]), lanes=())
            self.keeps_its_share = False
            return [share._replace(half_used=()) for share in shares]
        same_rows = not (self._other_code or self.change.other_transforms)
        keeps_pieces = same_rows and self._setup.config.sampler.needs().splits_at is not None
        if not keeps_pieces and any(half.keys[:, OFFSET].any() for half in halves):
            self._report.add_cost("the samples that were packed in part, about one for each rank, come again whole.")
        lengths = [each["sampler_options"].get("length") for each in (self._saved, self._identity)]
        slicing = self._reader.settings.slicing if self._is_flat and not self._reader.settings.transformed else None

        def renamed(half: HalfUsed) -> HalfUsed:
            keys = half.keys * np.array([1, 1, int(keeps_pieces)])
            if old != new and not half.regrouped:  # The rows that are left now give several samples each.
                keys[:, PART] = ANY_PART
            elif slicing and keys[0, PART] > 0 and lengths[0] != lengths[1]:
                starts, stops = keys[:, STORED] + keys[:, OFFSET], keys[:, STORED] + keys[:, PART]
                apart = starts[1:] != stops[:-1]
                keys = slice_keys(starts[np.append(True, apart)], stops[np.append(apart, True)], slicing)
            return half._replace(keys=keys)

        return [share._replace(half_used=merged(map(renamed, share.half_used))) for share in shares]

    async def _is_regrouped_otherwise(self, shares: Sequence[Share]) -> bool:
        """Whether a batched map makes other rows of the half-used blocks than it did."""
        halves = [half for share in shares for half in share.half_used if half.regrouped != UNCHECKED]
        maps = any(isinstance(each, Map) and each.batched and not each.filters for each in self._chain.transforms)
        was_regrouped = any(half.regrouped for share in shares for half in share.half_used)
        if not maps or not self._reader.traits.seekable:  # To read an iterable may move it on.
            return was_regrouped and (not maps or self.change.other_transforms)
        checked = tuple(halves if self._other_code else halves[:_CHECKED_BLOCKS])
        async with aclosing(
            read_share(self._chain, self._context, Share(shares[0].order, as_table([]), (), checked))
        ) as blocks:
            return [rows.regrouped async for rows, _ in blocks] != [half.regrouped for half in checked]


def _kept_together(loader: Identity) -> object:
    """With `per_group`, the sizes for which an epoch's draws were made."""
    options = loader["sampler_options"]
    return isinstance(options.get("per_group"), int) and (options["per_group"], options["batch_size"])


def _regrouping(source: Identity) -> list[str]:
    """The transforms that make several samples of a row, or one of several."""
    cuts = [each for each in source["transforms"] if each.startswith(("windows(size", "documents(", "map(generator"))]
    return [each for each in cuts if not (each.startswith("map(") and "late" in each)]


def _cut_of_flat_files(loader: Identity, source: Identity) -> object:
    """What decides whether a flat file comes whole, in slices, in windows, or in which documents."""
    first = next((each for each in source["transforms"] if not each.startswith(("select(", "rename(", "mix("))), "")
    if first.startswith("windows(size") and "along=None" not in first:
        return "windows"
    return (
        first
        if first.startswith("documents(")
        else (not first or "late" in first) and loader["sampler_options"].get("split", False)
    )
