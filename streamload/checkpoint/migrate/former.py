"""Builds the loader that saved a state again, as far as its identity and today's loader allow."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from streamload.checkpoint.changes import SourceChange
from streamload.checkpoint.identity import Identity, identify_arguments, sampler_class
from streamload.checkpoint.migrate.chain import Chain
from streamload.checkpoint.migrate.items import IterableReader, SequenceReader
from streamload.checkpoint.migrate.parts import STRATA, Reader
from streamload.checkpoint.migrate.records import Address, Cut, Stored, coordinate
from streamload.checkpoint.migrate.shards import REMOVED, ShardReader
from streamload.concurrency.context import PassContext
from streamload.engine.config import Config
from streamload.recipe import Branch
from streamload.samplers.balanced import BalancedSampler
from streamload.samplers.batch import BatchSampler
from streamload.samplers.bucket import BucketSampler
from streamload.samplers.sampler import Sampler
from streamload.sources.iterable import IterableSource
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardSource
from streamload.transforms.documents import Documents
from streamload.transforms.inline import Rename, Select
from streamload.transforms.map import Map
from streamload.transforms.offsets import OffsetWindows
from streamload.transforms.split import Split
from streamload.transforms.weigh import Weigh
from streamload.transforms.windows import Windows


class Former:
    """One epoch of that loader. For functions and data it can only take today's. Close it when it is done.

    With `from_start`, any part of the epoch may be read, and not only what the state's ranks have left.
    """

    def __init__(
        self,
        context: PassContext,
        stored: Stored,
        saved: Identity,
        config: Config,
        changes: Sequence[SourceChange],
        epoch: int,
        *,
        from_start: bool,
    ) -> None:
        self.context, self.saved, self.epoch, self.collator = context, saved, epoch, config.collator
        self.rules = next(version for first, version in reversed(stored.rules) if first <= epoch)
        self.changes = sorted((each for each in changes if each.old is not None), key=lambda each: each.old or 0)
        self.branches = [_branch(config, *each) for each in zip(self.changes, saved["sources"], strict=True)]
        """In the saved order, with None for those whose data is gone."""
        sampler, options = _sampler(saved, config), saved["sampler_options"]
        self.has_own_sampler = sampler is config.sampler
        self.can_replay = sampler is not None and all(self.branches) and not any(c.has_removed for c in self.changes)
        size = options.get("batch_size")
        self.sampler = sampler or BatchSampler(size if isinstance(size, int) else 32)
        if self.rules == 1 and isinstance(self.sampler, BucketSampler):
            self.sampler = copy.copy(self.sampler)
            self.sampler._jitter = 0
        nearest = min(stored.cuts, key=lambda each: abs(each - epoch), default=0)
        is_stored = epoch in stored.cuts or (self.rules > 1 and stored.cuts)
        self.cuts = stored.cuts[nearest] if is_stored else tuple(map(self._first_cut, range(len(self.branches))))
        self.drawn_ahead = self.cuts[0].draws is not None
        is_balanced = saved["sampler"] == "balanced" or type(self.sampler).plans is BalancedSampler.plans
        self.replaces = (is_balanced or self.sampler.needs().replacement) and not self.drawn_ahead
        self.is_balanced, self.balances = is_balanced, self.replaces and self.rules > 1
        self.chains: list[Chain] = []
        for number, branch in enumerate(self.branches):
            places = [place for place in stored.places() if place.epoch == epoch]
            landmarks = [address for place in places for address in place.landmarks(number)]
            if from_start:
                carried = stored.carried[number] if stored.carried and epoch == stored.first_epoch else None
                landmarks = [Address(coordinate(0, 0), carried), *landmarks]
            self.chains.append(self._chain(number, branch or Branch(SequenceSource([], None, False, 0)), landmarks))
        self.sharded = any(chain.reader.sharded for chain in self.chains)

    def _chain(self, number: int, branch: Branch, landmarks: list[Address]) -> Chain:
        source, saved, transforms = branch.source, self.saved, branch.transforms
        cut = self.cuts[number] if self.branches[number] else self.cuts[number]._replace(draws=None)
        lanes, random = max(4, STRATA // len(self.branches)), any(getattr(each, "random", False) for each in transforms)
        settings = self.context, number, self.epoch, self.rules, cut, saved["pool"], lanes
        reader: Reader
        if isinstance(source, ShardSource):
            is_small = sum(shard.entry.size or 0 for shard in source.shards) <= 256_000_000
            numbered = any(isinstance(each, Split) and each.by is None and not each.late for each in transforms)
            numbered |= is_small and (random or self.sampler.needs().measures is None)
            today = self.changes[number].numbers
            gone = {old for old, new in enumerate([] if today is None else today.tolist()) if new == REMOVED}
            reader = ShardReader(source, gone, numbered, *settings)
        elif isinstance(source, IterableSource):
            reader = IterableReader(source, random, landmarks, *settings)
        else:
            assert isinstance(source, SequenceSource)
            reader = SequenceReader(source, random, *settings)
        counts_text = self.rules > 1 and saved.get("pool_given") is False and not self.replaces
        return Chain(reader, transforms, saved["seed"], counts_text=counts_text)

    def _first_cut(self, number: int) -> Cut:
        """A state of version 1 holds none, but it follows from the arguments."""
        branch, pool, splits_at = self.branches[number], self.saved["pool"], self.sampler.needs().splits_at
        early = [each for each in (branch.transforms if branch else ()) if not each.late]
        early = [each for each in early if not isinstance(each, Weigh | Select | Rename)]
        first, ends = early[0] if early else None, None
        slices = (splits_at, 0) if splits_at and not early else None
        if isinstance(first, Windows) and first.along:
            slices = first.stride, max(0, first.span - first.stride)
        elif isinstance(first, Documents):
            slices, ends = (1, 0), (first.eos, not splits_at)
        mapped = any(isinstance(each, Map) and not (each.filters or each.batched) for each in early)
        size = max(pool // 32 // min(len(self.branches), 8), min(pool // 8, 4096))
        size, rows = max(256, min(size, 250_000 if mapped else 2_000_000)), self.sampler.usual_rows() or 32
        windows = any(isinstance(each, Windows) and not each.along for each in early)
        return Cut((self.saved["seed"], number), self.saved["shuffle"], size, rows, bool(early), slices, ends, windows)

    def forget(self) -> None:
        """Lets go of the blocks that were read."""
        for chain in self.chains:
            chain.made.clear()

    async def aclose(self) -> None:
        for chain in self.chains:
            await chain.reader.aclose()


def _branch(config: Config, change: SourceChange, saved: Identity) -> Branch | None:
    """Today's branch, with the saved columns and order of shards. Any shard holds the place of a removed one."""
    if change.new is None or change.other_data:
        return None
    branch = config.data.branches[change.new]
    if not isinstance(source := branch.source, ShardSource):
        return branch

    def in_order(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(values if change.numbers is None or not values else map(values.__getitem__, change.numbers))

    transforms = list(branch.transforms)
    for number, each in enumerate(transforms):
        if isinstance(each, Split):
            transforms[number] = replace(each, shard_names=in_order(each.shard_names))
        elif isinstance(each, OffsetWindows):
            transforms[number] = replace(each, episode_starts=in_order(each.episode_starts))
    options = source.options
    if change.other_columns:
        options = replace(options, columns=None if saved["columns"] == ["all"] else tuple(saved["columns"]))
    return Branch(replace(source, shards=in_order(source.shards), options=options), tuple(transforms))


def _sampler(saved: Identity, config: Config) -> Sampler | None:
    """The state's sampler, if it is today's or a built-in one whose options can be told."""
    current, options = identify_arguments(config), saved["sampler_options"]
    known = current["sampler_options"]
    same = [name for name, value in options.items() if name in known and value in (None, known[name])]
    if saved["sampler"] == current["sampler"] and len(same) == len(options):
        return config.sampler
    if saved["sampler"] in ("items", "sequence", "balanced"):  # Only the sizes of their batches matter here.
        sampler = BatchSampler(options.get("batch_size", 1), last_batch=options.get("last_batch", "normal"))
        sampler.samples = options["samples"] if isinstance(options.get("samples"), int) else None
        return sampler
    arguments = {name: value for name, value in options.items() if value not in ("None", "the default", [])}
    # A function or an array cannot be had from the state.
    arguments |= {name: getattr(config.sampler, name) for name in same if hasattr(config.sampler, name)}
    with suppress(TypeError, ValueError):
        return kind(**arguments) if (kind := sampler_class(saved["sampler"])) else None
    return None
