"""Works out how each source is to be read, from the loader's arguments, its sampler and the order rules."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from streamload.data.columns import Indices
from streamload.data.order_rules import OrderRules
from streamload.epoch.config import Config
from streamload.formats.reader import DocumentEnds
from streamload.samplers.balanced import BalancedSampler
from streamload.sources.block_task import LoadedBlock
from streamload.sources.sequence import SequenceSource
from streamload.sources.source import ReadSettings
from streamload.transforms.documents import Documents
from streamload.transforms.inline import Inline, Rename, Select
from streamload.transforms.kinds import Transform, is_early_map, is_random
from streamload.transforms.map import Map
from streamload.transforms.split import Split
from streamload.transforms.weigh import Weigh
from streamload.transforms.windows import Windows


def _drawing_ahead(config: Config, rules: OrderRules) -> BalancedSampler | None:
    """The sampler, if it can draw a whole epoch's indices before any item is loaded."""
    sampler, branch = config.sampler, config.data.branches[0]
    if not (rules.balances_whole and isinstance(sampler, BalancedSampler) and sampler.can_draw_ahead()):
        return None
    plain = isinstance(branch.source, SequenceSource) and branch.source.order is None and not branch.source.subsets
    plain = plain and not any(isinstance(each, Windows) for each in branch.transforms)
    return sampler if plain and all(each.keeps_rows or each.late for each in branch.transforms) else None


def run_transforms(config: Config, rules: OrderRules, index: int) -> list[Transform]:
    """A source's transforms. Before draws from a pool, the last random maps become late, to run for each draw."""
    transforms = list(config.data.branches[index].transforms)
    if not (rules.seeds_repeats and config.sampler.needs().replacement) or config.data.is_mix:
        return transforms
    if _drawing_ahead(config, rules):
        return transforms
    first = len(transforms)
    for number, transform in reversed(list(enumerate(transforms))):
        if not (transform.late or (isinstance(transform, Map | Inline) and transform.keeps_rows)):
            break
        first = number if isinstance(transform, Map) and transform.random else first
    put_off = [replace(each, late=True) if isinstance(each, Map | Inline) else each for each in transforms[first:]]
    return [*transforms[:first], *put_off]


def limits_text(config: Config, rules: OrderRules) -> bool:
    """Whether pools also end by the text that maps take for them. A pool to draw from should hold all that it can."""
    draws_from_pools = config.sampler.needs().replacement and not _drawing_ahead(config, rules)
    return bool(rules.most_mapped_text) and not config.pool_given and not draws_from_pools


def _split_keys(transforms: list[Transform]) -> tuple[str, ...]:
    on_stored = takewhile(lambda each: not (is_early_map(each) or isinstance(each, Rename)), transforms)
    return tuple(each.by for each in on_stored if isinstance(each, Split) and isinstance(each.by, str))


def _name_in_mix(config: Config, index: int, path: str) -> str | None:
    """See `ReadSettings.name_in_mix`. A map that the other sources lack may be there to make this one fit them."""
    name, dot, member = path.partition(".")
    for each in config.data.branches[index].transforms:
        maps = isinstance(each, Map) and not each.filters
        if maps and not all(each in branch.transforms for branch in config.data.branches):
            return None
        if isinstance(each, Select) and not {name, name + dot + member} & set(each.fields):
            return None
        if isinstance(each, Rename):
            name = str(dict(each.names).get(name, name))
    return name + dot + member


def read_settings(config: Config, rules: OrderRules, index: int, cast: Callable[[LoadedBlock], None]) -> ReadSettings:
    """How the source with this number is to be cut into blocks."""
    sources = len(config.data.branches)
    every, needs = run_transforms(config, rules, index), config.sampler.needs()
    early, random = (
        [each for each in every if not each.late],
        any(map(is_random, every)),
    )
    transforms = [each for each in early if not isinstance(each, Weigh | Select | Rename)]
    maps = list(filter(is_early_map, transforms))
    counts_text = bool(maps) and limits_text(config, rules)
    keeps_rows = all(each.keeps_rows for each in transforms)
    slices, slices_as_rows, document_ends = None, False, None
    if transforms and isinstance(first := transforms[0], Windows) and first.along:
        slices = first.stride, max(0, first.span - first.stride)
    elif transforms and isinstance(first, Documents):
        slices, document_ends = (1, 0), DocumentEnds(first.eos, whole=not needs.splits_at)
    elif not transforms and needs.splits_at:
        slices = needs.splits_at, 0
        slices_as_rows = rules.packs_slices_whole and (config.shuffle or config.data.is_mix)
    # What is cut into slices is an array of numbers, and never text.
    mapped = (counts_text and not slices) or not all(each.batched for each in maps)
    drawing, sharded = _drawing_ahead(config, rules), config.data.branches[index].source.sharded

    def draws() -> int:
        assert drawing
        return drawing.count_ahead(config.ranks.team().world_size if sharded else 1)

    def draw(rng: np.random.Generator) -> Indices:
        assert drawing
        return drawing.draw_ahead(draws(), rng)

    return ReadSettings(
        index=index,
        seed=config.seed,
        order_seed=(config.seed, index),
        shuffle=config.shuffle,
        rules=rules,
        pool_bytes=config.pool_bytes,
        block_bytes=rules.block_bytes(config.pool_bytes, sources, mapped=mapped),
        counts_text=counts_text,
        block_rows=config.sampler.usual_rows() or rules.usual_block_rows,
        parallel_items=config.workers_given and config.workers > 1,
        most_lanes=max(4, rules.strata // sources),
        transformed=bool(transforms),
        keeps_rows=keeps_rows,
        lag=sum(each.lag for each in transforms if isinstance(each, Windows)) if keeps_rows else 0,
        with_replacement=needs.replacement,
        seeds_repeats=rules.seeds_repeats and random,
        needs_row_numbers=random or needs.measures is None,
        splits_by_row=any(isinstance(each, Split) and each.by is None for each in early),
        split_keys=_split_keys(early),
        name_in_mix=partial(_name_in_mix, config, index) if config.data.is_mix else None,
        draw=draw if drawing else None,
        draws=draws if drawing else None,
        slices_as_rows=slices_as_rows,
        row_windows=any(isinstance(each, Windows) and not each.along for each in transforms),
        slices=slices,
        document_ends=document_ends,
        cast_at_once=None if early else cast,
    )
