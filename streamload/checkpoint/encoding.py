"""Checkpoints as the JSON of state version 2, and back.

The keys here are the format, which `docs/state-format.md` describes, and must not follow a renaming in the code. A key
may be added without a new version if states that lack it keep their meaning: read it with a default.
"""

import json
import zlib
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.epoch.position import MixProgress, OpenPool, Position, StreamCursor, WaitingRows
from streamload.sources.cursor import Address, Cursor, Lane, Stripe, coordinate, locate

Record: TypeAlias = dict[str, Any]
_WAITING_COLUMNS = ("block", "index", "packed", "age")


def pack(record: Record) -> bytes:
    return zlib.compress(json.dumps(record, separators=(",", ":")).encode())


def unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


def dump_checkpoint(checkpoint: Checkpoint) -> Record:
    return {
        "epoch": checkpoint.epoch,
        "first_epoch": checkpoint.first_epoch,
        "step": checkpoint.step,
        "world_size": checkpoint.world_size,
        "in_step": checkpoint.in_step,
        "resharded": checkpoint.resharded,
        "taken": checkpoint.taken,
        "carried": checkpoint.carried,
        "late_layout": checkpoint.late_layout,
        "rules": [{"from_epoch": epoch, "version": version} for epoch, version in checkpoint.rules],
        "ranks": [
            {"rank": rank, "step": step, "position": position and dump_position(position)}
            for rank, (step, position) in sorted(checkpoint.ranks.items())
        ],
    }


def load_checkpoint(record: Record) -> Checkpoint:
    return Checkpoint(
        epoch=record["epoch"],
        first_epoch=record["first_epoch"],
        step=record["step"],
        world_size=record["world_size"],
        in_step=record["in_step"],
        resharded=record["resharded"],
        taken=record["taken"],
        carried=tuple(record.get("carried", ())),
        late_layout=_tuples(record.get("late_layout", ())),
        rules=tuple((each["from_epoch"], each["version"]) for each in record["rules"]),
        ranks={
            each["rank"]: (each["step"], each["position"] and load_position(each["position"]))
            for each in record["ranks"]
        },
    )


def dump_position(position: Position) -> Record:
    return {
        "epoch": position.epoch,
        "step": position.step,
        "unread": _dump_stream_cursor(position.cursor),
        "open_pools": list(map(_dump_pool, position.open_pools)),
        "waiting": _dump_waiting(position.waiting),
        "pools_made": position.pools_made,
        "reads_made": position.reads_made,
        "reshards": position.reshards,
        "layout": position.layout,
        "draws": position.draws,
        "end_step": position.end_step,
        "later_epochs": list(map(dump_position, position.later_epochs)),
    }


def load_position(record: Record) -> Position:
    return Position(
        epoch=record["epoch"],
        step=record["step"],
        cursor=_load_stream_cursor(record["unread"]),
        open_pools=tuple(map(_load_pool, record["open_pools"])),
        waiting=_load_waiting(record["waiting"]),
        pools_made=record["pools_made"],
        reads_made=record["reads_made"],
        reshards=record["reshards"],
        layout=_tuples(record["layout"]),
        draws=record["draws"],
        end_step=record["end_step"],
        later_epochs=tuple(map(load_position, record["later_epochs"])),
    )


def _dump_pool(pool: OpenPool) -> Record:
    return {
        "waiting": _dump_waiting(pool.waiting),
        "from": _dump_stream_cursor(pool.cursor),
        "reads": pool.reads,
        "last": pool.last,
        "seed": pool.seed,
        "world_size": pool.world_size,
        "layout": pool.layout,
        "draws": pool.draws,
        "batches": pool.batches,
        "undelivered": f"{pool.undelivered:x}",
        "phase": pool.phase,
        "leftover": pool.leftover,
        "borrowed": pool.borrowed,
        "digest": pool.digest,
    }


def _load_pool(record: Record) -> OpenPool:
    return OpenPool(
        waiting=_load_waiting(record["waiting"]),
        cursor=_load_stream_cursor(record["from"]),
        reads=record["reads"],
        last=record["last"],
        seed=tuple(record["seed"]),
        world_size=record["world_size"],
        layout=_tuples(record["layout"]),
        draws=record["draws"],
        batches=record["batches"],
        undelivered=int(record["undelivered"], 16),
        phase=record["phase"],
        leftover=record["leftover"],
        borrowed=record["borrowed"],
        digest=record["digest"],
    )


def _dump_waiting(waiting: WaitingRows) -> Record:
    blocks = [{"source": source, **_dump_address(address)} for source, address in waiting.blocks]
    return {"blocks": blocks, **dict(zip(_WAITING_COLUMNS, waiting.table.T.tolist(), strict=True))}


def _load_waiting(record: Record) -> WaitingRows:
    blocks = tuple((each["source"], _load_address(each)) for each in record["blocks"])
    return WaitingRows(blocks, np.array([record[column] for column in _WAITING_COLUMNS], np.int64).T)


def _dump_stream_cursor(cursor: StreamCursor) -> Record:
    sources = list(map(_dump_cursor, cursor.sources))
    for source, share in zip(sources, cursor.shares, strict=False):
        pending = [{**_dump_address(address), "rows": f"{rows:x}"} for address, rows in share.pending]
        source["mix"] = {"weight": share.weight, "served": share.served, "pending": pending}
    return {"sources": sources, "exhausted": cursor.exhausted}


def _load_stream_cursor(record: Record) -> StreamCursor:
    shares = []
    for share in (source["mix"] for source in record["sources"] if "mix" in source):
        pending = tuple((_load_address(each), int(each["rows"], 16)) for each in share["pending"])
        shares.append(MixProgress(share["weight"], share["served"], pending))
    return StreamCursor(tuple(map(_load_cursor, record["sources"])), record["exhausted"], tuple(shares))


def _dump_cursor(cursor: Cursor) -> Record:
    return {
        "rank": cursor.rank,
        "world_size": cursor.world_size,
        "spans": [list(map(locate, span)) for span in cursor.spans],
        "next_lap": cursor.next_lap,
        "lanes": [list(map(locate, lane)) for lane in cursor.lanes],
        "most_lanes": cursor.most_lanes,
        "end_together": cursor.end_together,
        "stripes": cursor.stripes,
        "snapshot": cursor.resume_at and _dump_address(cursor.resume_at),
    }


def _load_cursor(record: Record) -> Cursor:
    return Cursor(
        rank=record["rank"],
        world_size=record["world_size"],
        spans=_tuples([coordinate(*at) for at in span] for span in record["spans"]),
        next_lap=record["next_lap"],
        lanes=tuple(Lane(*(coordinate(*at) for at in lane)) for lane in record["lanes"]),
        most_lanes=record["most_lanes"],
        end_together=record["end_together"],
        stripes=tuple(Stripe(*stripe) for stripe in record["stripes"]),
        resume_at=record["snapshot"] and _load_address(record["snapshot"]),
    )


def _dump_address(address: Address) -> Record:
    return {"start": locate(address.start), "snapshot": address.snapshot}


def _load_address(record: Record) -> Address:
    return Address(coordinate(*record["start"]), record["snapshot"])


def _tuples(lists: Iterable[list[Any]]) -> Any:
    return tuple(map(tuple, lists))
