"""The file in which `Writer` records a folder's shards, and the marks of writers that have not finished."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any

import orjson
import xxhash

from streamload.errors import ShardError
from streamload.formats.damage import as_damage
from streamload.storage.file import Bytes

MANIFEST = "_streamload.json"
UNFINISHED = "_streamload.unfinished-"
VERSION = 1
SHARD_NAME = re.compile(r"part-(\d{3,})-\d{5,}\.(?:arrow|parquet|jsonl|tar)(?:\.zst|\.gz)?")


@dataclass(frozen=True, slots=True)
class Record:
    """What the manifest tells about one shard."""

    name: str
    rows: int
    spans: list[int]
    """The lengths of the consecutive parts of the file that have a checksum each."""
    checksums: str
    """The checksums of all spans, joined into one string."""
    batches: list[tuple[int, int]] = field(default_factory=list)
    """For Arrow, the rows and decoded bytes of each record batch."""
    types: dict[str, Any] = field(default_factory=dict)
    """For JSON Lines, the fields that hold arrays or bytes, as `FieldType.to_json` gives them."""


def checksum(data: Bytes) -> str:
    """The low half of the XXH3-64, as eight hex digits."""
    return xxhash.xxh3_64_hexdigest(data)[8:]


def parse(name: str, data: bytes) -> list[Record]:
    with as_damage(name, AttributeError):
        stored = orjson.loads(data)
        if stored["version"] != VERSION:
            raise ShardError(
                f"{name} has version {stored['version']!r}, and this streamload reads {VERSION}; upgrade it"
            )
        if stored["checksum"] != checksum(orjson.dumps(stored["shards"])):
            raise ValueError("its own checksum does not match")
        records = [Record(**each) for each in stored["shards"]]
        if not all(SHARD_NAME.fullmatch(record.name) for record in records):
            raise ValueError("it lists a file that is not named as shards are")
        return records


def serialise(records: list[Record]) -> bytes:
    shards = [{key: value for key, value in asdict(record).items() if value} for record in records]
    head = f'{{"version": {VERSION}, "checksum": "{checksum(orjson.dumps(shards))}", "shards": [\n'
    return head.encode() + b",\n".join(map(orjson.dumps, shards)) + b"\n]}\n"
