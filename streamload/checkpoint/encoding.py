"""Checkpoints as the JSON of state version 2, and back.

The keys here are the format, which `docs/state-format.md` describes, and must not follow a renaming in the code. A key
may be added without a new version if states that lack it keep their meaning: read it with a default.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.data.columns import Indices
from streamload.epoch.ledger import Entries, Ledger
from streamload.epoch.position import AGE, BlockRows, MixProgress, OpenPool, Position, StreamCursor, WaitingRows
from streamload.formats.reader import DocumentEnds
from streamload.sources.cursor import Address, Cursor, Lane, Stripe, coordinate, locate
from streamload.sources.cut import Cut, Intake

Record: TypeAlias = dict[str, Any]
_WAITING_COLUMNS = ("block", "index", "packed", "age")
_MOST_SAVED_ENTRIES = 8192
"""A larger ledger is saved as a summary, with a bit for each entry in place of about ten."""
_MOST_POSTED_ENTRIES = 1 << 18
"""With more entries than this on all ranks together, ledgers stay out of the store, which keeps many pools' records."""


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
        "skip": checkpoint.skip,
        "carried": checkpoint.carried,
        "late_layout": checkpoint.late_layout,
        "rules": [{"from_epoch": epoch, "version": version} for epoch, version in checkpoint.rules],
        "cuts": [{"epoch": epoch, "sources": list(map(_dump_cut, cuts))} for epoch, cuts in checkpoint.cuts.items()],
        "ranks": [
            {"rank": rank, "step": step, "position": position and _dump_position(position, step)}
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
        skip=record.get("skip", 0),
        carried=tuple(record.get("carried", ())),
        late_layout=_tuples(record.get("late_layout", ())),
        rules=tuple((each["from_epoch"], each["version"]) for each in record["rules"]),
        cuts={each["epoch"]: tuple(map(_load_cut, each["sources"])) for each in record.get("cuts", ())},
        ranks={
            each["rank"]: (each["step"], each["position"] and load_position(each["position"]))
            for each in record["ranks"]
        },
    )


def dump_posted_position(position: Position, world_size: int) -> Record:
    """A position for other ranks, which may save it at any step of its first pool."""
    rows = sum(pool.ledger.size for pool in position.open_pools if pool.ledger)
    if rows * world_size > _MOST_POSTED_ENTRIES:
        position = position._replace(open_pools=tuple(pool._replace(ledger=None) for pool in position.open_pools))
    return _dump_position(position, None)


def _dump_position(position: Position, step: int | None) -> Record:
    """With the rank's step, large ledgers are summed up for that step."""
    at_step = [None] * len(position.open_pools) if step is None else position.at(step).open_pools
    return {
        "epoch": position.epoch,
        "step": position.step,
        "unread": _dump_stream_cursor(position.cursor),
        "open_pools": list(map(_dump_pool, position.open_pools, at_step)),
        "waiting": _dump_waiting(position.waiting),
        "pools_made": position.pools_made,
        "reads_made": position.reads_made,
        "reshards": position.reshards,
        "layout": position.layout,
        "draws": position.draws,
        "end_step": position.end_step,
        "later_epochs": [_dump_position(each, each.step) for each in position.later_epochs],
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


def _dump_pool(pool: OpenPool, at_step: OpenPool | None) -> Record:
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
        "leftover_rows": pool.leftover_rows and _dump_waiting(pool.leftover_rows),
        "borrowed": pool.borrowed,
        "digest": pool.digest,
        "ledger": pool.ledger and _dump_ledger(pool.ledger, at_step),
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
        leftover_rows=_load_waiting(record["leftover_rows"]) if record.get("leftover_rows") else None,
        borrowed=record["borrowed"],
        digest=record["digest"],
        ledger=_load_ledger(record["ledger"]) if record.get("ledger") else None,
    )


def _dump_ledger(ledger: Ledger, pool: OpenPool | None) -> Record | None:
    rows, plans = ledger.entries
    if any(address.snapshot for _, address in rows.blocks):  # There would be one for each block.
        return None
    if ledger.stored_rows is None:
        columns = zip(_WAITING_COLUMNS[:AGE], np.diff(rows.table, axis=0, prepend=0).T, strict=False)
        ledger.stored_rows = {"blocks": _dump_blocks(rows), **{name: _dump_numbers(each) for name, each in columns}}
    record = {"entries": len(plans), **ledger.stored_rows}
    if ledger.summary_of is not None:
        undelivered, summary_of = plans.astype(bool), ledger.summary_of
    elif pool and len(plans) > _MOST_SAVED_ENTRIES:
        undelivered, summary_of = ledger.undelivered(pool), pool.undelivered
    else:
        return {**record, "plans": _dump_numbers(plans)}
    return {**record, "summary_of": f"{summary_of:x}", "undelivered": b64encode(np.packbits(undelivered).data).decode()}


def _load_ledger(record: Record) -> Ledger:
    summary_of = int(record["summary_of"], 16) if "summary_of" in record else None
    return Ledger(record["entries"], partial(_load_entries, record), summary_of)


def _load_entries(record: Record) -> Entries:
    table = np.zeros((record["entries"], len(_WAITING_COLUMNS)), np.int64)
    table[:, :AGE] = np.transpose([_load_numbers(record[name]).cumsum() for name in _WAITING_COLUMNS[:AGE]])
    if "plans" in record:
        plans = _load_numbers(record["plans"])
    else:
        plans = np.unpackbits(np.frombuffer(b64decode(record["undelivered"]), np.uint8), count=len(table)).astype(
            np.int64
        )
    return Entries(WaitingRows(_load_blocks(record), table), plans)


def _dump_numbers(numbers: Indices) -> str:
    # With each byte of a number beside the same byte of the others, small numbers compress to little.
    return b64encode(zlib.compress(numbers.astype("<i4").view(np.uint8).reshape(-1, 4).T.tobytes())).decode()


def _load_numbers(text: str) -> Indices:
    planes = np.frombuffer(zlib.decompress(b64decode(text)), np.uint8).reshape(4, -1)
    return planes.T.copy().view("<i4")[:, 0].astype(np.int64)


def _dump_waiting(waiting: WaitingRows) -> Record:
    return {"blocks": _dump_blocks(waiting), **dict(zip(_WAITING_COLUMNS, waiting.table.T.tolist(), strict=True))}


def _load_waiting(record: Record) -> WaitingRows:
    return WaitingRows(_load_blocks(record), np.array([record[column] for column in _WAITING_COLUMNS], np.int64).T)


def _dump_blocks(waiting: WaitingRows) -> list[Record]:
    return [{"source": source, **_dump_address(address)} for source, address in waiting.blocks]


def _load_blocks(record: Record) -> tuple[tuple[int, Address], ...]:
    return tuple((each["source"], _load_address(each)) for each in record["blocks"])


def _dump_stream_cursor(cursor: StreamCursor) -> Record:
    sources = list(map(_dump_cursor, cursor.sources))
    for source, share in zip(sources, cursor.shares, strict=False):
        source["mix"] = {"weight": share.weight, "served": share.served, "pending": _dump_block_rows(share.pending)}
    for source, blocks in zip(sources, cursor.returned, strict=False):
        source["returned"] = _dump_block_rows(blocks)
    return {"sources": sources, "exhausted": cursor.ended}


def _load_stream_cursor(record: Record) -> StreamCursor:
    sources = record["sources"]
    mixes = (source["mix"] for source in sources if "mix" in source)
    return StreamCursor(
        tuple(map(_load_cursor, sources)),
        record["exhausted"],
        tuple(MixProgress(each["weight"], each["served"], _load_block_rows(each["pending"])) for each in mixes),
        tuple(_load_block_rows(source["returned"]) for source in sources if "returned" in source),
    )


def _dump_block_rows(blocks: BlockRows) -> list[Record]:
    return [{**_dump_address(address), "rows": f"{rows:x}"} for address, rows in blocks]


def _load_block_rows(records: list[Record]) -> BlockRows:
    return tuple((_load_address(each), int(each["rows"], 16)) for each in records)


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
    regrouped = {"regrouped": address.regrouped} if address.regrouped else {}
    return {"start": locate(address.start), "snapshot": address.snapshot, **regrouped}


def _load_address(record: Record) -> Address:
    return Address(coordinate(*record["start"]), record["snapshot"], record.get("regrouped"))


def _dump_cut(cut: Cut) -> Record:
    return {
        "seed": cut.order_seed,
        "shuffle": cut.shuffle,
        "block_bytes": cut.block_bytes,
        "block_rows": cut.block_rows,
        "transformed": cut.transformed,
        "slices": cut.slices,
        "slices_as_rows": cut.slices_as_rows,
        "document_ends": cut.document_ends,
        "row_windows": cut.row_windows,
        "draws": cut.draws,
        "split_lines": cut.split_lines,
        "scan_lines": cut.scan_lines,
        "intakes": [{"shards": each.runs, "units": each.units} for each in cut.intakes],
    }


def _load_cut(record: Record) -> Cut:
    intakes = (Intake(_tuples(each["shards"]), each["units"] and tuple(each["units"])) for each in record["intakes"])
    return Cut(
        order_seed=tuple(record["seed"]),
        shuffle=record["shuffle"],
        block_bytes=record["block_bytes"],
        block_rows=record["block_rows"],
        transformed=record["transformed"],
        slices=record["slices"] and tuple(record["slices"]),
        slices_as_rows=record["slices_as_rows"],
        document_ends=record["document_ends"] and DocumentEnds(*record["document_ends"]),
        row_windows=record["row_windows"],
        draws=record["draws"],
        split_lines=record["split_lines"],
        scan_lines=record["scan_lines"],
        intakes=tuple(intakes),
    )


def _tuples(lists: Iterable[list[Any]]) -> Any:
    return tuple(map(tuple, lists))
