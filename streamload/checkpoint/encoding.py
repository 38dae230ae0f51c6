"""Checkpoints as the JSON of state version 3, and back.

The keys here are the format, which `docs/state-format.md` describes, and must not follow a renaming in the code. A key
may be added without a new version if states that lack it keep their meaning: read it with a default.
"""

import json
import zlib
from base64 import b64decode, b64encode
from typing import Any, TypeAlias

import numpy as np

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.data.columns import Indices
from streamload.engine.ledger import Ledger, OpenPool, Position
from streamload.engine.planning import PLANNER
from streamload.engine.remainder import Lane, Remainder, Share, Waiting
from streamload.sources.ranges import STORED, HalfUsed, Order, Range, Snapshot, as_table
from streamload.transforms.source_rows import plain_keys

Record: TypeAlias = dict[str, Any]
_FEW_NUMBERS = 8
_SPARSEST_BITMAP = 64
_COUNTS = "epoch", "ended", "draws", "step", "pools", "blocks", "end_step", "cut_to"
_OF_A_SCHEDULE = "earlier", "until", "step_bytes"
_CHECKPOINT = "epoch", "first_epoch", "step", "world_size", "in_step", "changed", "shrunk", "taken", "skip"


def pack(record: Record) -> bytes:
    return zlib.compress(json.dumps(record, separators=(",", ":")).encode(), 3)


def unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


def dump_checkpoint(checkpoint: Checkpoint) -> Record:
    return {
        **{key: getattr(checkpoint, key) for key in (*_CHECKPOINT, "carried", "late_layout")},
        "planner": PLANNER,
        "turns": checkpoint.turns,
        "ahead": sorted(checkpoint.ahead),
        "earlier": sorted(checkpoint.earlier.items()),
        "given": None if checkpoint.given is None else checkpoint.given.tolist(),
        "ranks": [
            {"rank": rank, **(_dump_position(own) if own else {})} for rank, own in sorted(checkpoint.ranks.items())
        ],
        "unbegun": [{"rank": rank, "rest": _dump_remainder(left)} for (_, rank), left in checkpoint.unbegun.items()],
    }


def load_checkpoint(record: Record) -> Checkpoint:
    checkpoint = Checkpoint(
        **{key: record[key] for key in _CHECKPOINT},
        turns=record.get("turns", 1),
        ahead=frozenset(record.get("ahead", ())),
        earlier=dict(record.get("earlier", ())),
        given=np.array(record["given"], np.int64) if record.get("given") else None,
        carried=tuple(record["carried"]),
        late_layout=tuple(map(tuple, record["late_layout"])),
        ranks={each["rank"]: _load_position(each) if "rest" in each else None for each in record["ranks"]},
        unbegun={(each["rest"]["epoch"], each["rank"]): _load_remainder(each["rest"]) for each in record["unbegun"]},
    )
    return checkpoint if record["planner"] == PLANNER or not checkpoint.world_size else checkpoint.closed()


def _dump_position(position: Position) -> Record:
    before, digest = position.before, position.digest
    return {
        "before": before and _dump_remainder(before),
        "digest": digest,
        "rest": _dump_remainder(position.rest, before),
    }


def _load_position(record: Record) -> Position:
    before = record["before"] and _load_remainder(record["before"])
    return Position(_load_remainder(record["rest"], before), before, record["digest"])


def dump_pool(pool: OpenPool) -> Record:
    """An open pool for other ranks, which may save this rank's position at any of its steps."""
    record = {"before": _dump_remainder(pool.before), "after": _dump_remainder(pool.after, pool.before)}
    if pool.make_ledger:
        blocks, batches, pieces, costs, draws = pool.ledger
        numbers = [None if each is None else _dump_numbers(each) for each in (batches, costs, draws)]
        ledger = [[(source, _dump_half(half)) for source, half in blocks], _dump_table(pieces), *numbers]
        return {**record, "digest": pool.digest, "seekable": pool.seekable, "ledger": ledger}
    return record


def load_pool(record: Record) -> OpenPool:
    def load_ledger() -> Ledger:
        blocks, pieces, batches, *others = record["ledger"]
        costs, draws = (None if each is None else _load_numbers(each) for each in others)
        halves = tuple((source, _load_half(half)) for source, half in blocks)
        return Ledger(halves, _load_numbers(batches), _load_table(pieces), costs, draws)

    before = _load_remainder(record["before"])
    after = _load_remainder(record["after"], before)
    return (
        OpenPool(before, after, record["digest"], load_ledger, record["seekable"])
        if "ledger" in record
        else OpenPool(before, after)
    )


def _dump_remainder(left: Remainder, earlier: Remainder | None = None) -> Record:
    """A queue that is the end of the `earlier` remainder's is stored as its length."""
    blocks, order, ages = left.waiting
    queues = [each.queue for each in earlier.shares] if earlier else [as_table([])] * len(left.shares)
    return {
        **{key: getattr(left, key) for key in (*_COUNTS, *_OF_A_SCHEDULE, "layout")},
        "shares": list(map(_dump_share, left.shares, queues)),
        "waiting": [[(source, _dump_half(half)) for source, half in blocks], _dump_numbers(order), _dump_numbers(ages)],
        "later": None if earlier else list(map(_dump_remainder, left.later)),
    }


def _load_remainder(record: Record, earlier: Remainder | None = None) -> Remainder:
    blocks, order, ages = record["waiting"]
    queues = [each.queue for each in earlier.shares] if earlier else [as_table([])] * len(record["shares"])
    return Remainder(
        **{key: record[key] for key in _COUNTS},
        **{key: record[key] for key in _OF_A_SCHEDULE if key in record},
        layout=tuple(map(tuple, record["layout"])),
        shares=tuple(map(_load_share, record["shares"], queues)),
        waiting=Waiting(
            tuple((source, _load_half(half)) for source, half in blocks), *map(_load_numbers, (order, ages))
        ),
        later=earlier.later if earlier else tuple(map(_load_remainder, record["later"])),
    )


def _dump_share(share: Share, earlier: Indices) -> Record:
    is_end = np.array_equal(earlier[len(earlier) - len(share.queue) :], share.queue)
    return {
        **{key: getattr(share, key) for key in ("order", "size", "snapshot", "weight", "served", "next_lap")},
        **({"is_paused": True} if share.is_paused else {}),
        **({"repeats": share.repeats, "extra": share.extra} if share.repeats else {}),
        **({"marks": [(*place, list(marks.items())) for *place, marks in share.marks]} if share.marks else {}),
        "half_used": list(map(_dump_half, share.half_used)),
        "lanes": [(lane.size, list(map(_dump_range, lane.ranges))) for lane in share.lanes],
        "queue": len(share.queue) if is_end else _dump_table(share.queue),
    }


def _load_share(record: Record, earlier: Indices) -> Share:
    queue = record["queue"]
    return Share(
        **{key: record[key] for key in ("size", "weight", "served", "next_lap")},
        is_paused=record.get("is_paused", False),
        repeats=record.get("repeats"),
        extra=record.get("extra", 0),
        order=Order(*record["order"]),
        snapshot=record["snapshot"] and Snapshot(*record["snapshot"]),
        marks=tuple((lap, position, dict(marks)) for lap, position, marks in record.get("marks", ())),
        half_used=tuple(map(_load_half, record["half_used"])),
        lanes=tuple(Lane(tuple(Range(*each) for each in ranges), size) for size, ranges in record["lanes"]),
        queue=earlier[len(earlier) - queue :] if isinstance(queue, int) else _load_table(queue),
    )


def _dump_range(own: Range) -> tuple[int, ...]:
    return own if own.period else own[:5]


def _dump_half(half: HalfUsed) -> list[Any]:
    """Whole stored rows are a bitmap, and other keys a table."""
    rows = half.keys[:, STORED]
    if half.keys[:, STORED + 1 :].any() or rows[-1] > _SPARSEST_BITMAP * len(rows) or (rows[1:] <= rows[:-1]).any():
        return [_dump_range(half.range), _dump_table(half.keys), half.regrouped]
    flags = np.zeros(rows[-1] + 1, bool)
    flags[rows] = True
    return [_dump_range(half.range), b64encode(np.packbits(flags).data).decode(), half.regrouped]


def _load_half(record: list[Any]) -> HalfUsed:
    own, keys, regrouped = record
    if isinstance(keys, str):
        return HalfUsed(
            Range(*own), plain_keys(np.unpackbits(np.frombuffer(b64decode(keys), np.uint8)).nonzero()[0]), regrouped
        )
    return HalfUsed(Range(*own), _load_table(keys), regrouped)


def _dump_table(table: Indices) -> list[Any]:
    return [
        len(table),
        *(
            column.item(0) if len(table) and (column == column[0]).all() else _dump_numbers(column)
            for column in table.T
        ),
    ]


def _load_table(record: list[Any]) -> Indices:
    table = np.empty((record[0], len(record) - 1), np.int64)
    for number, column in enumerate(record[1:]):
        table[:, number] = column if isinstance(column, int) else _load_numbers(column)
    return table


def _dump_numbers(numbers: Indices) -> list[int] | str:
    """Many are stored as a letter that tells whether they are differences, their width, and their bytes compressed."""
    if len(numbers) <= _FEW_NUMBERS:
        return numbers.tolist()  # type: ignore[no-any-return]
    steps = np.diff(numbers, prepend=0)
    kind, values = ("d", steps) if (steps >= 0).mean() > 0.9 else ("n", numbers)
    width = np.min_scalar_type(-1 - max(values.max(), -values.min())).itemsize
    # With each byte of a number beside the same byte of the others, small numbers compress to little.
    planes = values.astype(f"<i{width}").view(np.uint8).reshape(-1, width).T.tobytes()
    return f"{kind}{width}{b64encode(zlib.compress(planes, 3)).decode()}"


def _load_numbers(record: list[int] | str) -> Indices:
    if isinstance(record, list):
        return np.array(record, np.int64)
    planes = np.frombuffer(zlib.decompress(b64decode(record[2:])), np.uint8).reshape(int(record[1]), -1)
    values = planes.T.copy().view(f"<i{record[1]}")[:, 0].astype(np.int64)
    return values.cumsum() if record[0] == "d" else values
