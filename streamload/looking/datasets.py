"""A data set's first samples, with what its recipe tells of their fields: kinds of media, rates and classes."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import ROW, SHARD, SOURCE, Key
from streamload.data.columns import Array
from streamload.dataset.first_samples import FirstSamplesSource
from streamload.formats.reader import DeclaredTypes
from streamload.looking.stored_media import connected
from streamload.looking.values import Value, flat, with_media
from streamload.media.audio import Audio
from streamload.media.decoder import Decoder, Encoded
from streamload.media.draws import Draws
from streamload.media.video import Video
from streamload.recipe import Branch, Recipe
from streamload.runtime.blocking import result_of
from streamload.runtime.samples import blocks
from streamload.sources.catalog import Catalog
from streamload.sources.files import FileSource
from streamload.sources.live import LiveSource
from streamload.sources.shards import ShardSource
from streamload.sources.source import Source
from streamload.storage.store import Store
from streamload.transforms.decode import Decode
from streamload.transforms.inline import Rename
from streamload.transforms.kinds import Transform
from streamload.transforms.weigh import Weigh

_Sample = dict[str, Value]
_Place = tuple[int, int]
"""A row's shard and number."""
_MOST_SEARCHED = 100_000


class _OwnRate(Decoder):
    """Finds the files that an `Audio` would, and gives their sample rates, which its arrays do not show."""

    reads_ranges = True

    def __init__(self, audio: Audio) -> None:
        super().__init__(audio.root)
        self._audio = audio

    def fields_around(self, name: Key) -> tuple[str, ...]:
        return *self._audio.fields, *self._audio.fields_around(name)

    def resolve(self, name: Key, value: Any, fields: dict[Any, Any]) -> Any:
        return self._audio.resolve(name, value, fields)

    def decode(self, encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Array:
        return np.array(self._audio.header(encoded).rate)


def first_samples(data: Recipe, count: int, root: str | None = None) -> list[_Sample]:
    """The first samples, ready to be shown. Relative paths that are not decoded yet lie below `root`."""
    with closing(blocks(data, most=count, peek=True)) as found, ExitStack() as stack:
        rows = [pair for block in found for pair in zip(block.origin.tolist(), block.to_samples(), strict=True)]
        samples: list[_Sample] = [{} for _ in rows]
        for number, branch in enumerate(data.branches):
            own = {index: (at[SHARD], at[ROW]) for index, (at, _) in enumerate(rows) if at[SOURCE] == number}
            if not own:
                continue
            source = branch.source
            opener = stack.enter_context(connected(getattr(source, "store", None) or Store(), root))
            told = _told(branch, set(own.values()), _classes(source, getattr(data, "classes", ())))
            for index, place in own.items():
                sample = {name: _joined(each, told[place].get(name)) for name, each in flat(rows[index][1]).items()}
                shards = getattr(source, "shards", ())
                shard = shards[place[0]].entry if shards else None
                if isinstance(source, FileSource):
                    shard = source.store.entry(source.items[place[1]]["path"])
                samples[index] = with_media(sample, opener, shard)
    return samples


def _joined(value: Value, told: Value | None) -> Value:
    """A class's name holds only if no map has changed the label."""
    if told is None or (told.kind is None and not np.array_equal(told.data, value.data)):
        return value
    return replace(told, data=value.data)


def _told(branch: Branch, places: set[_Place], classes: Mapping[str, Sequence[Any]]) -> dict[_Place, _Sample]:
    """What the source and the decoders know of these rows' fields, under the names that those have in the end."""
    source, told = branch.source, {place: _Sample() for place in places}
    if isinstance(source, FirstSamplesSource):
        inner = first_samples(source.first.data, min(max(places)[1] + 1, 256))
        told |= {
            (0, row): {name: each for name, each in sample.items() if each.kind} for row, sample in enumerate(inner)
        }
    for place, sample in _read_again(source, (), places).items() if classes else ():
        for name in classes.keys() & sample.keys():
            labels, names = np.ravel(sample[name].data)[:16].tolist(), classes[name]
            known = [str(names[each]) if type(each) is int and 0 <= each < len(names) else "?" for each in labels]
            told[place][name] = replace(sample[name], note=", ".join(known))
    for number, step in enumerate(branch.transforms):
        if isinstance(step, Rename):
            new = {str(old): str(new) for old, new in step.names}
            for place, sample in told.items():
                told[place] = {
                    new.get(name, name): replace(each, boxes=tuple(new.get(own, own) for own in each.boxes))
                    for name, each in sample.items()
                    if name in new or name not in new.values()
                }
        for field, decoder in step.decoders if isinstance(step, Decode) else ():
            kind = "sound" if isinstance(decoder, Audio) else "video" if isinstance(decoder, Video) else decoder.role
            rates = {}
            if isinstance(decoder, Audio) and not decoder.rate:
                asking = Decode(decoders=((field, _OwnRate(decoder)),), skip=True)
                rates = _read_again(source, (*branch.transforms[:number], asking), places)
            for place, sample in told.items():
                own = np.unique(rates[place][str(field)].data).tolist() if place in rates else []
                sample[str(field)] = Value(None, kind, own[0] if len(own) == 1 else decoder.rate, decoder.changes)
    return told


def _read_again(source: Source, transforms: Sequence[Transform], places: set[_Place]) -> dict[_Place, _Sample]:
    """These rows as other transforms leave them."""
    found: dict[_Place, _Sample] = {}
    data = Recipe((Branch(source, tuple(each for each in transforms if not isinstance(each, Weigh))),))
    with closing(blocks(data, most=0 if isinstance(source, LiveSource) else _MOST_SEARCHED, peek=True)) as reading:
        for block in reading:
            for (shard, row), sample in zip(block.origin[:, [SHARD, ROW]].tolist(), block.to_samples(), strict=True):
                if (shard, row) in places:
                    found.setdefault((shard, row), flat(sample))
            if len(found) == len(places):
                break
    return found


async def _first_types(source: ShardSource, context: PassContext) -> DeclaredTypes:
    catalog = Catalog(source.shards[:1], source.store, source.options)
    reader = (await catalog.open(context, 0)).reader
    return await context.io.run(reader.types, await catalog.file(context, 0)) if reader else {}


def _classes(source: Source, folders: Sequence[str]) -> Mapping[str, Sequence[Any]]:
    """The names of each label field's classes: folders, or what Hugging Face's or torchvision's data sets state."""
    if isinstance(source, ShardSource):
        types = result_of(partial(_first_types, source), 1) if source.shards[0].reader.indexed else {}
        return {name: names for name, names in types.items() if isinstance(names, tuple)}
    items = getattr(source, "items", None)
    if isinstance(features := getattr(items, "features", None), Mapping):
        return {name: each.names for name, each in features.items() if getattr(each, "names", None)}
    names = folders or getattr(items, "classes", None)
    return dict.fromkeys(["label", "1"], names) if isinstance(names, list | tuple) else {}
