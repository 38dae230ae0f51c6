"""Reads states of versions 1 and 2. Version 1 has the class names of release 0.1.0, with their fields in order."""

import json
import re
import zlib
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from streamload.checkpoint.identity import CUSTOM, Identity
from streamload.checkpoint.migrate.records import (
    AGE,
    Address,
    BlockRows,
    Cursor,
    Cut,
    Ledger,
    Named,
    OpenPool,
    Place,
    Stored,
    Unread,
    coordinate,
    members,
)
from streamload.data.columns import Indices
from streamload.errors import StateError

_SOURCES = {"Shards": "shards", "Indexed": "sequence", "Streamed": "iterable", "Live": "live"}
_SAMPLERS = ("Items", *(f"{name}Sampler" for name in ("Batch", "Bucket", "Group", "Balanced", "Pack", "Sequence")))
_FORMATS = {
    **{f"{name}Reader": name.lower() for name in ("Parquet", "Arrow", "Jsonl", "Tar", "Mds", "Megatron")},
    "PackedMdsReader": "compressed mds",
    "FlatArrayReader": "flat array",
    "CheckedReader": "written stream",
    "CheckedIndexedReader": "written",
    "ArrowStreamReader": "arrow stream",
}
_NUMPY_TYPE = re.compile(r"'(u?int\d+|float\d+|bool_?)'")
"""Of a numpy number among a sampler's options, version 1 has the type and not the value."""
_COLUMNS = ("block", "index", "packed", "age")


@contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, zlib.error) as error:
        raise StateError("the state is damaged") from error


def identity_of(state: Mapping[str, Any], current: Identity) -> Identity:
    """The saved identity in today's keys. `current` tells whether a sampler with a built-in's name was a user's own."""
    with _checked():
        saved: Identity = json.loads(state["loader"])
        saved = _first_identity(saved, current) if state["version"] == 1 else saved
        # "fill" was the default, so it must agree with today's.
        return {**saved, "uneven": None if saved["uneven"] == "fill" else saved["uneven"]}


def _first_identity(old: dict[str, Any], current: Identity) -> Identity:
    sources = [{"kind": _SOURCES[name]} for name in old["the data"]]
    for phrase, value in old.items():
        if found := re.fullmatch(r"the data's (.+?)(?: of source (\d+))?", phrase):
            key = found[1].replace(" ", "_")
            sources[int(found[2] or 0)][key] = _FORMATS[value] if key == "format" else value
    name, prefix = old["sampler"], "the sampler's "
    options = {
        key.removeprefix(prefix): value
        for key, value in old.items()
        if key.startswith(prefix) and not _NUMPY_TYPE.search(repr(value))
    }
    if "too_long" in options:  # A PackSampler, or a subclass of it, had none of these options yet.
        options = {"eos": "None", "align": 1, "max_segments": "None", "keep": [], **options}
    is_own = current["sampler"] == CUSTOM + name or name not in _SAMPLERS
    return {
        **{key: old[key] for key in ("seed", "shuffle", "pool", "uneven")},
        "steps": old["steps"] == "set",
        "sampler": CUSTOM + name if is_own else name.removesuffix("Sampler").lower(),
        "sampler_options": {"axis": 0, **options} if name == "BucketSampler" else options,
        "stop": None if old["the mix's stop"] == "not set" else old["the mix's stop"],
        "sources": sources,
    }


def decode(states: Sequence[Mapping[str, Any]]) -> Stored:
    """The checkpoint in one state, or in every rank's."""
    with _checked():
        everyone = [_stored(each["version"], each["positions"]) for each in states]
    begun = [each for each in everyone if each.world_size]
    first = min(begun or everyone, key=lambda each: each.epoch)
    if any(each.epoch < first.epoch or each.world_size not in (0, first.world_size) for each in everyone):
        raise StateError("the states are of different runs or epochs")
    if first.in_step and len(set(steps := [(each.epoch, each.step) for each in everyone])) > 1:
        raise StateError(f"the ranks' states must be taken at the same step, but their epochs and steps are {steps}")
    entries = [entry for each in begun if each.epoch == first.epoch for entry in each.ranks.items()]
    # A rank's own state has its ledgers, which the others' may lack.
    ranks = dict(sorted(entries, key=lambda entry: _count_ledgers(entry[1][1])))
    for rank, each in enumerate(everyone if len(everyone) == first.world_size else ()):
        if each.epoch > first.epoch and each.world_size:
            raise StateError("the ranks' states are inside different epochs")
        if not each.world_size:
            ranks[rank] = int(each.epoch > first.epoch), None
    cuts = {epoch: cut for each in begun for epoch, cut in each.cuts.items()}
    return first._replace(ranks=dict(sorted(ranks.items())), cuts=cuts, step=max(each.step for each in everyone))


def _count_ledgers(place: Place | None) -> int:
    return sum(pool.ledger is not None for pool in place.open_pools) if place else 0


def _stored(version: int, text: str) -> Stored:
    record = json.loads(zlib.decompress(b64decode(text)))
    if version == 1:
        record |= {"world_size": record["world"], "resharded": record["dealt"]}
    common = [record[key] for key in ("epoch", "first_epoch", "step", "world_size", "in_step", "resharded", "taken")]
    if version == 1:
        return Stored._make([*common, dict(_first(record["ranks"])), *Stored._field_defaults.values()])
    ranks = {each["rank"]: (each["step"], each["position"] and _place(each["position"])) for each in record["ranks"]}
    rules = tuple((each["from_epoch"], each["version"]) for each in record["rules"])
    cuts = {each["epoch"]: tuple(map(_cut, each["sources"])) for each in record.get("cuts", ())}
    carried, layout = tuple(record.get("carried", ())), _first(record.get("late_layout", []))
    return Stored._make([*common, ranks, record.get("skip", 0), carried, layout, rules, cuts])


def _cut(record: Any) -> Cut:
    intakes = [
        ([shard for first, count in each["shards"] for shard in range(first, first + count)], each["units"])
        for each in record["intakes"]
    ]
    return Cut(**{key: record[key] for key in Cut._fields})._replace(intakes=intakes)


def _place(record: Any) -> Place:
    return Place(
        **{key: _first(record[key]) for key in ("epoch", "step", "reshards", "layout", "draws", "end_step")},
        unread=_unread(record["unread"]),
        open_pools=tuple(map(_pool, record["open_pools"])),
        waiting=_named(record["waiting"]),
        later=tuple(map(_place, record["later_epochs"])),
    )


def _pool(record: Any) -> OpenPool:
    plain = "reads", "last", "seed", "world_size", "draws", "batches", "phase", "leftover", "borrowed", "digest"
    return OpenPool(
        **{key: _first(record[key]) for key in plain},
        waiting=_named(record["waiting"]),
        unread=_unread(record["from"]),
        undelivered=frozenset(_set(record["undelivered"]).tolist()),
        leftover_rows=_named(record["leftover_rows"]) if record.get("leftover_rows") else None,
        ledger=_ledger(record["ledger"]) if record.get("ledger") else None,
    )


def _ledger(record: Any) -> Ledger:
    def numbers(name: str) -> Indices:
        planes = np.frombuffer(zlib.decompress(b64decode(record[name])), np.uint8).reshape(4, -1)
        return planes.T.copy().view("<i4")[:, 0].astype(np.int64)

    table = np.zeros((record["entries"], len(_COLUMNS)), np.int64)
    table[:, :AGE] = np.transpose([numbers(name).cumsum() for name in _COLUMNS[:AGE]])
    if "plans" in record:
        return Ledger(_named(record, table), numbers("plans"))
    flags = np.unpackbits(np.frombuffer(b64decode(record["undelivered"]), np.uint8), count=len(table))
    return Ledger(_named(record, table), flags.astype(np.int64), frozenset(_set(record["summary_of"]).tolist()))


def _named(record: Any, table: Indices | None = None) -> Named:
    table = np.array([record[name] for name in _COLUMNS], np.int64).T if table is None else table
    return Named(tuple((each["source"], _address(each)) for each in record["blocks"]), table)


def _unread(record: Any) -> Unread:
    return Unread(tuple(map(_cursor, record["sources"])), record["exhausted"])


def _cursor(record: Any) -> Cursor:
    plain, mix = ("rank", "world_size", "most_lanes", "end_together", "next_lap", "stripes"), record.get("mix", {})
    spans, lanes = ([[coordinate(*at) for at in each] for each in record[key]] for key in ("spans", "lanes"))
    return Cursor(
        **{key: _first(record[key]) for key in plain},
        spans=_first(spans),
        lanes=_first(lanes),
        snapshot=record["snapshot"] and _address(record["snapshot"]),
        weight=mix.get("weight", 1.0),
        served=mix.get("served", 0),
        pending=_block_rows(mix.get("pending", ())),
        returned=_block_rows(record.get("returned", ())),
    )


def _block_rows(records: Any) -> BlockRows:
    return tuple((_address(each), _set(each["rows"])) for each in records)


def _address(record: Any) -> Address:
    return Address(coordinate(*record["start"]), record["snapshot"], record.get("regrouped"))


def _set(text: str) -> Indices:
    return members(int(text, 16))


def _first(value: Any) -> Any:
    """A value of version 1. Plain JSON only gets tuples for its lists."""
    if isinstance(value, list):
        return tuple(map(_first, value))
    if not isinstance(value, dict):
        return value
    ((name, content),) = value.items()
    if name == "table":
        return np.array(content, np.int64).T
    return int(content, 16) if name == "hex" else _FIRST_RECORDS[name](*_first(content))


def _first_unread(cursor: Cursor | Unread) -> Unread:
    return Unread((cursor,), not cursor.next_coordinates()) if isinstance(cursor, Cursor) else cursor


_FIRST_RECORDS: dict[str, Callable[..., Any]] = {
    "Address": Address,
    "Cursor": lambda *fields: Cursor(*fields)._replace(snapshot=fields[8] and Address(*fields[8])),
    "Head": lambda address, rows: (address, members(rows)),
    "Track": lambda weight, cursor, pending, served: cursor._replace(weight=weight, pending=pending, served=served),
    "MixCursor": Unread,
    "Waiting": Named,
    "Recipe": lambda waiting, cursor, reads, last, seed, world_size, _layout, draws: OpenPool(
        waiting, _first_unread(cursor), reads, last, seed, world_size, draws
    ),
    "Begun": lambda pool, batches, left, phase, leftover, borrowed: pool._replace(
        batches=batches,
        undelivered=frozenset(members(left).tolist()),
        phase=phase,
        leftover=leftover,
        borrowed=borrowed,
    ),
    "Position": lambda epoch, step, cursor, pools, waiting, _pools, _reads, reshards, layout, draws, end, later: Place(
        epoch, step, _first_unread(cursor), pools, waiting, reshards, layout, draws, end, later
    ),
}
