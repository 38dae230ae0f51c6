"""The file in which `Writer` records a folder's shards, and the marks of writers that have not finished."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any

import orjson

from streamload.errors import ShardError
from streamload.formats.damage import as_damage
from streamload.formats.field_types import FieldType

MANIFEST = "_streamload.json"
UNFINISHED = "_streamload.unfinished-"
VERSION = 1
SHARD_NAME = re.compile(r"part-(\d{3,})-\d{5,}\.(?:arrow|parquet|jsonl|tar)(?:\.zst|\.gz)?")


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    rows: int
    spans: list[int]
    """The lengths of the consecutive parts of the file that have a checksum each."""
    checksums: str
    """Eight hex digits for each span: the low half of its XXH3-64."""
    batches: list[tuple[int, int]] = field(default_factory=list)
    """For Arrow, the rows and decoded bytes of each record batch."""
    types: dict[str, Any] = field(default_factory=dict)
    """For JSON Lines, the fields that hold arrays or bytes, as `FieldType.to_json` gives them."""


def parse(name: str, data: bytes) -> list[Record]:
    with as_damage(name, AttributeError):
        stored = orjson.loads(data)
        if stored["version"] != VERSION:
            raise ShardError(
                f"{name} has version {stored['version']!r}, and this streamload reads {VERSION}; upgrade it"
            )
        records = [Record(**each) for each in stored["shards"]]
        for record in records:
            counts = [record.rows, *record.spans, *(count for rows, size in record.batches for count in (rows, size))]
            sound = set(map(type, counts)) == {int} and min(counts) >= 0 and SHARD_NAME.fullmatch(record.name)
            if not sound or len(bytes.fromhex(record.checksums)) != 4 * len(record.spans):
                raise ValueError(f"its entry for {record.name!r} makes no sense")
            for kind in record.types.values():
                FieldType.from_json(kind)
        return records


def serialise(records: list[Record]) -> bytes:
    lines = (orjson.dumps({key: value for key, value in asdict(record).items() if value}) for record in records)
    return b'{"version": %d, "shards": [\n%b\n]}\n' % (VERSION, b",\n".join(lines))
