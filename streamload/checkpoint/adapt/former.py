"""Builds the loader that saved a state again, as far as its identity and today's loader allow."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from streamload.checkpoint.adapt.changes import SourceChange
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import Identity, identify_arguments, sampler_class
from streamload.collate.collator import Collator
from streamload.data import order_rules
from streamload.epoch.config import Config
from streamload.epoch.mixing import new_stream
from streamload.epoch.stream import RankStream
from streamload.recipe import Branch, Recipe
from streamload.samplers.batch import BatchSampler
from streamload.samplers.sampler import Sampler
from streamload.sources.cut import REMOVED, Cut
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardSource
from streamload.transforms.weigh import Weigh


class FormerLoader:
    """It has the state's arguments and order of shards. For functions and data, it can only take today's."""

    def __init__(
        self, checkpoint: Checkpoint, saved: Identity, config: Config, changes: Sequence[SourceChange]
    ) -> None:
        self._checkpoint = checkpoint
        self._changes = sorted((each for each in changes if each.old is not None), key=lambda each: each.old or 0)
        sampler = _sampler(saved, config)
        self.can_replay = sampler is not None and all(self._has_data(each) for each in self._changes)
        """Whether its pools may come out as they did."""
        if sampler is None:  # This one has the same blocks.
            size = saved["sampler_options"].get("batch_size")
            sampler = BatchSampler(size if isinstance(size, int) else order_rules.newest().usual_block_rows)
        shares = next((each.cursor.shares for _, each in checkpoint.ranks.values() if each), ())
        branches = [
            self._branch(config, change, source, shares[number].weight if shares else 1.0, mixed=bool(saved["stop"]))
            for number, (change, source) in enumerate(zip(self._changes, saved["sources"], strict=True))
        ]
        self._config = replace(
            config,
            data=Recipe(tuple(branches), saved["stop"]),
            sampler=sampler,
            collator=config.collator if sampler is config.sampler else _plain_collator(sampler),
            shuffle=saved["shuffle"],
            seed=saved["seed"],
            pool_bytes=saved["pool"],
            pool_given=saved.get("pool_given") is not False,
        )
        self._streams: dict[int, RankStream] = {}

    @staticmethod
    def _has_data(change: SourceChange) -> bool:
        return change.new is not None and not change.other_data

    def _branch(self, config: Config, change: SourceChange, saved: Identity, weight: float, *, mixed: bool) -> Branch:
        if change.new is None or change.other_data:
            return Branch(SequenceSource([], None, False, 0), (Weigh(None),), weight)
        source, transforms = config.data.branches[change.new].source, config.data.branches[change.new].transforms
        if isinstance(source, ShardSource):
            # A removed shard is never read, so any other can hold its place.
            shards = source.shards if change.numbers is None else tuple(source.shards[each] for each in change.numbers)
            options = source.options
            if change.other_columns:
                options = replace(options, columns=None if saved["columns"] == ["all"] else tuple(saved["columns"]))
            source = replace(source, shards=shards, options=options)
        return Branch(source, (*transforms, Weigh(None)) if mixed and not config.data.is_mix else transforms, weight)

    def stream(self, epoch: int) -> RankStream:
        if epoch not in self._streams:
            saved = zip(self._changes, self._checkpoint.cuts.get(epoch, ()), strict=False)
            cuts = [_without_removed(cut, change) if self._has_data(change) else None for change, cut in saved]
            rules = order_rules.VERSIONS[self._checkpoint.rules_of(epoch)]
            self._streams[epoch] = new_stream(self._config, rules, cuts)
        return self._streams[epoch]

    def cuts(self, epoch: int) -> Sequence[Cut]:
        """A state of version 1 holds none, but they follow from its arguments."""
        return self._checkpoint.cuts.get(epoch) or self.stream(epoch).cuts()

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()


def _plain_collator(sampler: Sampler) -> Collator:
    """One that takes any rows, since no batch is made. A sampler that packs takes no function."""
    return Collator(None if sampler.needs().packs else list, sampler, None, late_maps=False, batched_items=False)


def _without_removed(cut: Cut, change: SourceChange) -> Cut:
    if change.numbers is None:
        return cut
    return cut.renumbered(np.where(change.numbers == REMOVED, REMOVED, np.arange(len(change.numbers))))


def _sampler(saved: Identity, config: Config) -> Sampler | None:
    """The state's sampler, if it is today's or a built-in one whose options can be told."""
    current, options = identify_arguments(config), saved["sampler_options"]
    known = current["sampler_options"]
    same = [name for name, value in options.items() if name in known and value in (None, known[name])]
    if saved["sampler"] == current["sampler"] and len(same) == len(options):
        return config.sampler
    # The windows of a `SequenceSampler` are among the transforms, and its plans are those of a `BatchSampler`.
    kind = BatchSampler if saved["sampler"] == "sequence" else sampler_class(saved["sampler"])
    if kind is None:
        return None
    arguments = {}
    for name in inspect.signature(kind).parameters.keys() & options.keys():
        if name in same and hasattr(config.sampler, name):  # A function or an array cannot be had from the state.
            arguments[name] = getattr(config.sampler, name)
        elif options[name] not in ("None", "the default", []):
            arguments[name] = options[name]
    with suppress(TypeError, ValueError):
        sampler: Sampler = kind(**arguments)
        return sampler
    return None
