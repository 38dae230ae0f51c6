"""The file in which `Writer` records a folder's shards, and the marks of writers that have not finished."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

import xxhash

from streamload.errors import ShardError
from streamload.formats import json_values
from streamload.formats.damage import as_damage
from streamload.storage.file import Bytes

MANIFEST = "_streamload.json"
UNFINISHED = "_streamload.unfinished-"
STAGED = ".streamload.save-"
"""With a writer's number, the folder in which an unfinished `save` keeps its shards."""
VERSION = 1
SHARD_NAME = re.compile(r"part-(\d{3,})-\d{5,}\.(?:arrow|parquet|jsonl|tar)(?:\.zst|\.gz)?")
_OWNED = re.compile(rf"\.?(?:{SHARD_NAME.pattern}(?:\.tmp)?|(?:{re.escape(UNFINISHED)}|{re.escape(STAGED)})(\d+))")
Inputs: TypeAlias = dict[str, str]
"""Hashes of all that a saved data set was made from, by the words that name each in an error."""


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


@dataclass(frozen=True, slots=True)
class Manifest:
    """What a folder's manifest holds."""

    records: list[Record] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """Shards in the folder that are not its data, while an overwrite moves the new ones in and the old ones out."""
    writers: int = 0
    """No writer had this number or a higher one, which tells a reader that cannot list where to look for marks."""
    inputs: dict[str, Inputs] = field(default_factory=dict)
    """By the number of each writer that was a finished `save`."""


def checksum(data: Bytes) -> str:
    """The low half of the XXH3-64, as eight hex digits."""
    return xxhash.xxh3_64_hexdigest(data)[8:]


def parse(name: str, data: bytes) -> Manifest:
    with as_damage(name, AttributeError):
        stored = json_values.loads(data)
        if stored["version"] != VERSION:
            raise ShardError(
                f"{name} has version {stored['version']!r}, and this streamload reads {VERSION}; upgrade it"
            )
        if stored["checksum"] != checksum(json_values.dumps(stored["shards"])):
            raise ValueError("its own checksum does not match")
        records = [Record(**each) for each in stored["shards"]]
        if not all(SHARD_NAME.fullmatch(record.name) for record in records):
            raise ValueError("it lists a file that is not named as shards are")
        ignored, inputs = list(map(str, stored.get("ignored", ()))), stored.get("inputs", {})
        inputs = {str(int(number)): dict(each) for number, each in inputs.items()}
        return Manifest(records, ignored, int(stored.get("writers", 0)), inputs)


def serialise(manifest: Manifest) -> bytes:
    shards = [{key: value for key, value in asdict(record).items() if value} for record in manifest.records]
    head = {"version": VERSION, "checksum": checksum(json_values.dumps(shards)), "writers": manifest.writers}
    if manifest.ignored:
        head["ignored"] = manifest.ignored
    if manifest.inputs:
        head["inputs"] = manifest.inputs
    return json_values.dumps(head)[:-1] + b', "shards": [\n' + b",\n".join(map(json_values.dumps, shards)) + b"\n]}\n"


def owner(name: str) -> int:
    """The number of the writer that made a shard or a mark, hidden or not. It is -1 for any other file."""
    return int(match[1] or match[2]) if (match := _OWNED.fullmatch(name)) else -1
