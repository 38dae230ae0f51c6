"""Works out how each source is to be read, from the loader's arguments and its sampler."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile

from streamload.engine.config import Config
from streamload.formats.reader import DocumentEnds
from streamload.samplers.balanced import BalancedSampler
from streamload.samplers.pack import PackSampler
from streamload.samplers.sampler import Sampler
from streamload.sources.block_task import LoadedBlock
from streamload.sources.files import FileSource
from streamload.sources.order import PLACES
from streamload.sources.sequence import SequenceSource
from streamload.sources.source import ReadSettings, Slicing
from streamload.transforms.documents import Documents
from streamload.transforms.inline import Inline, Rename, Select
from streamload.transforms.kinds import Transform, is_early_map, is_random
from streamload.transforms.map import Map
from streamload.transforms.probe import Probe
from streamload.transforms.split import Split
from streamload.transforms.weigh import Weigh
from streamload.transforms.windows import Windows

_FILES_IN_A_PROBE = 256
_BLOCKS_IN_A_POOL, _FEWEST_BLOCKS, _MOST_SOURCES_COUNTED = 32, 8, 8
_LARGE_POOL = 64_000_000
"""From this size on, one block from each lane fills a pool. Python's cost for each block sets the speed there."""
_SMALLEST_BLOCK, _SMALL_BLOCK, _LARGEST_BLOCK = 256, 4096, 4_000_000
"""Below the second, a block costs more in calls than it gains for the shuffle."""
_LARGEST_MAPPED_BLOCK = 250_000
"""A map often decodes its samples into something many times larger, and a restore maps whole blocks again."""
USUAL_BLOCK_ROWS = 32
_MOST_NUMBERED_BYTES = 256_000_000


def _drawing_ahead(config: Config) -> BalancedSampler | None:
    """The sampler, if it can draw a whole epoch's indices before any item is loaded."""
    sampler, branch = config.sampler, config.data.branches[0]
    if not (isinstance(sampler, BalancedSampler) and sampler.can_draw_ahead()):
        return None
    plain = isinstance(branch.source, SequenceSource) and branch.source.order is None and not branch.source.subsets
    plain = plain and not any(isinstance(each, Windows) for each in branch.transforms)
    return sampler if plain and all(each.keeps_rows or each.late for each in branch.transforms) else None


def _as_packed(transform: Transform, sampler: Sampler) -> Transform:
    """A mix by tokens must not count those that packing then cuts off."""
    if isinstance(transform, Weigh) and isinstance(sampler, PackSampler) and transform.by in sampler.by:
        return replace(transform, packed=sampler.packed_lengths)
    return transform


def run_transforms(config: Config, index: int) -> list[Transform]:
    """A source's transforms. Before draws from a pool, the last random maps become late, to run for each draw."""
    transforms = [_as_packed(each, config.sampler) for each in config.data.branches[index].transforms]
    if not config.sampler.needs().replacement or config.data.is_mix:
        return transforms
    if _drawing_ahead(config):
        return transforms
    first = len(transforms)
    for number, transform in reversed(list(enumerate(transforms))):
        if not (transform.late or (isinstance(transform, Map | Inline) and transform.keeps_rows)):
            break
        first = number if isinstance(transform, Map) and transform.random else first
    put_off = [replace(each, late=True) if isinstance(each, Map | Inline) else each for each in transforms[first:]]
    return [*transforms[:first], *put_off]


def limits_text(config: Config) -> bool:
    """Whether pools also end by the text that maps take for them. A pool to draw from should hold all that it can."""
    draws_from_pools = config.sampler.needs().replacement and not _drawing_ahead(config)
    return not config.pool_given and not draws_from_pools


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


def _block_bytes(pool_bytes: int, sources: int, *, mapped: bool) -> int:
    # A block of each source is in memory at any time.
    blocks = PLACES if pool_bytes >= _LARGE_POOL and sources == 1 else _BLOCKS_IN_A_POOL
    share = min(pool_bytes // blocks // min(sources, _MOST_SOURCES_COUNTED), pool_bytes // 4 // sources)
    size = max(share, min(pool_bytes // _FEWEST_BLOCKS, _SMALL_BLOCK))
    return max(_SMALLEST_BLOCK, min(size, _LARGEST_MAPPED_BLOCK if mapped else _LARGEST_BLOCK))


def _slicing(config: Config, transforms: list[Transform]) -> Slicing | None:
    first, splits_at = next(iter(transforms), None), config.sampler.needs().splits_at
    if isinstance(first, Windows) and first.along:
        return Slicing(first.stride, max(0, first.span - first.stride))
    if isinstance(first, Documents):
        return Slicing(1, ends=DocumentEnds(first.eos, whole=not splits_at))
    return Slicing(splits_at, as_rows=config.shuffle or config.data.is_mix) if splits_at and not first else None


def read_settings(config: Config, index: int, cast: Callable[[LoadedBlock], None]) -> ReadSettings:
    """How the source with this number is to be cut into blocks."""
    sources, every, needs = len(config.data.branches), run_transforms(config, index), config.sampler.needs()
    early, random = [each for each in every if not each.late], any(map(is_random, every))
    transforms: list[Transform] = [each for each in early if not isinstance(each, Weigh | Select | Rename)]
    maps, slicing = list(filter(is_early_map, transforms)), _slicing(config, transforms)
    # What is cut into slices is an array of numbers, and never text.
    mapped = (bool(maps) and limits_text(config) and not slicing) or not all(each.batched for each in maps)
    splits_by_row = any(isinstance(each, Split) and each.by is None for each in early)
    # A block costs as much as 30 headers, and a path takes no room, so `probe` gets many files at once.
    probes_files = isinstance(config.data.branches[index].source, FileSource) and Probe in map(type, maps)
    return ReadSettings(
        index=index,
        sources=sources,
        seed=config.seed,
        shuffle=config.shuffle,
        pool_bytes=config.pool_bytes,
        block_bytes=config.block_bytes or _block_bytes(config.pool_bytes, sources, mapped=mapped),
        block_rows=max(config.sampler.usual_rows() or USUAL_BLOCK_ROWS, _FILES_IN_A_PROBE * probes_files),
        lanes=max(4, PLACES // sources),
        parallel_items=config.workers_given and config.workers > 1,
        transformed=bool(transforms),
        window_rows=sum(each.span for each in transforms if isinstance(each, Windows) and not each.along),
        with_replacement=needs.replacement,
        random=random,
        numbered_bytes=math.inf if splits_by_row else _MOST_NUMBERED_BYTES if random or needs.measures is None else -1,
        split_keys=_split_keys(early),
        name_in_mix=partial(_name_in_mix, config, index) if config.data.is_mix else None,
        draws=_drawing_ahead(config),
        slicing=slicing,
        cast_at_once=None if early else cast,
    )
