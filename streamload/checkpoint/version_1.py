"""Reads states of version 1, which release 0.1.0 wrote.

They hold that release's Python names: each record is `{class name: [its fields in order]}`, and the identity is keyed
by the phrases of an error message. The strings in this file are those names, and never change.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import CUSTOM, Identity
from streamload.epoch.position import MixProgress, OpenPool, Position, StreamCursor, WaitingRows
from streamload.sources.cursor import Address, Cursor, Lane, Stripe

_SOURCES = {"Shards": "shards", "Indexed": "sequence", "Streamed": "iterable", "Live": "live"}
_SAMPLERS = {
    "Items": "items",
    "BatchSampler": "batch",
    "BucketSampler": "bucket",
    "GroupSampler": "group",
    "BalancedSampler": "balanced",
    "PackSampler": "pack",
    "SequenceSampler": "sequence",
}
_FORMATS = {
    "ParquetReader": "parquet",
    "ArrowReader": "arrow",
    "JsonlReader": "jsonl",
    "TarReader": "tar",
    "MdsReader": "mds",
    "PackedMdsReader": "compressed mds",
    "MegatronReader": "megatron",
    "FlatArrayReader": "flat array",
    "CheckedReader": "written stream",
    "CheckedIndexedReader": "written",
    "ArrowStreamReader": "arrow stream",
}
_NUMPY_TYPE = re.compile(r"'(u?int\d+|float\d+|bool_?)'")
"""Of a numpy number among a sampler's options, that release stored the type and not the value."""


def load_identity(old: dict[str, Any], current: Identity) -> Identity:
    """Today's form of an old identity. `current` tells whether a sampler with a built-in's name was a user's own."""
    sources = [{"kind": _SOURCES[name]} for name in old["the data"]]
    for phrase, value in old.items():
        if found := re.fullmatch(r"the data's (.+?)(?: of source (\d+))?", phrase):
            key = found[1].replace(" ", "_")
            sources[int(found[2] or 0)][key] = _FORMATS[value] if key == "format" else value
    custom, prefix = CUSTOM + old["sampler"], "the sampler's "
    options = {
        key.removeprefix(prefix): value
        for key, value in old.items()
        if key.startswith(prefix) and not _NUMPY_TYPE.search(repr(value))
    }
    if "too_long" in options:  # A PackSampler, or a subclass of it, had none of these options yet.
        options = {"eos": "None", "align": 1, "max_segments": "None", "keep": [], **options}
    return {
        **{key: old[key] for key in ("seed", "shuffle", "pool", "uneven")},
        "steps": old["steps"] == "set",
        "sampler": custom if current["sampler"] == custom else _SAMPLERS.get(old["sampler"], custom),
        "sampler_options": {"axis": 0, **options} if old["sampler"] == "BucketSampler" else options,
        "stop": None if old["the mix's stop"] == "not set" else old["the mix's stop"],
        "sources": sources,
    }


def load_checkpoint(old: dict[str, Any]) -> Checkpoint:
    """Today's form of an old checkpoint. All of them were made under version 1 of the order rules."""
    return Checkpoint(
        epoch=old["epoch"],
        first_epoch=old["first_epoch"],
        step=old["step"],
        world_size=old["world"],
        in_step=old["in_step"],
        resharded=old["dealt"],
        taken=old["taken"],
        ranks=dict(_load(old["ranks"])),
        rules=((0, 1),),
    )


def _load(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_load, value))
    if not isinstance(value, dict):
        return value
    ((name, content),) = value.items()
    if name == "table":
        return np.array(content, np.int64).T
    if name == "hex":
        return int(content, 16)
    fields, convert = _RECORDS[name]
    return convert(**dict(zip(fields.split(), _load(content), strict=True)))


def _cursor(lanes: Any, stripes: Any, snapshot: Any, **fields: Any) -> Cursor:
    lanes, stripes = tuple(map(Lane._make, lanes)), tuple(map(Stripe._make, stripes))
    return Cursor(lanes=lanes, stripes=stripes, resume_at=snapshot and Address(*snapshot), **fields)


def _stream_cursor(cursor: Cursor | StreamCursor) -> StreamCursor:
    return StreamCursor((cursor,), cursor.exhausted) if isinstance(cursor, Cursor) else cursor


def _mix_cursor(tracks: Any, exhausted: bool) -> StreamCursor:
    return StreamCursor(tuple(cursor for cursor, _ in tracks), exhausted, tuple(share for _, share in tracks))


_RECORDS: dict[str, tuple[str, Callable[..., Any]]] = {
    "Address": ("start snapshot", Address),
    "Cursor": (
        "rank world_size spans lanes most_lanes end_together next_lap stripes snapshot",
        _cursor,
    ),
    "Head": ("address rows", lambda address, rows: (address, rows)),
    "Track": ("weight cursor pending served", lambda cursor, **fields: (cursor, MixProgress(**fields))),
    "MixCursor": ("tracks exhausted", _mix_cursor),
    "Waiting": ("blocks table", WaitingRows),
    "Recipe": (
        "waiting cursor reads last seed world_size layout draws",
        lambda cursor, **fields: OpenPool(cursor=_stream_cursor(cursor), **fields),
    ),
    "Begun": ("recipe batches undelivered phase leftover borrowed", lambda recipe, **fields: recipe._replace(**fields)),
    "Position": (
        "epoch step cursor open_pools waiting pools_made reads_made reshards layout draws end_step later_epochs",
        lambda cursor, **fields: Position(cursor=_stream_cursor(cursor), **fields),
    ),
}
"""For each old class: its fields in their stored order, under today's names, and what makes today's value of them."""
