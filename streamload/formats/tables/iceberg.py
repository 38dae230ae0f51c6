"""Asks `pyiceberg` for an Iceberg table's live files."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from types import SimpleNamespace
from typing import Any

from pyiceberg.io.pyarrow import pyarrow_to_schema
from pyiceberg.manifest import FileFormat
from pyiceberg.schema import index_by_id
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan
from pyiceberg.transforms import IdentityTransform

from streamload.formats.tables.file import FIELD_ID, LiveFile

_VERSION = re.compile(r"metadata/v?(\d*)[^/]*\.metadata\.json(\.gz)?")
_SCHEME = re.compile(r"^[\w+]+:/+|^/+")


def live_files(names: Collection[str], read: Callable[[str], bytes]) -> dict[str, LiveFile]:
    """The live files by their paths, from the names of the files below the table's folder and a way to read them."""

    def opened(name: str) -> Any:
        return SimpleNamespace(location=name, open=lambda: io.BytesIO(read(name)))

    def relative(path: str) -> str:
        """The table may have been copied from where it was written."""
        bare, home = _SCHEME.sub("", path), _SCHEME.sub("", table.location).rstrip("/") + "/"
        return bare.removeprefix(home) if bare.startswith(home) else path

    table = _current(names, lambda name: FromInputFile.table_metadata(opened(name)))
    schema, specs = table.schema(), table.specs()
    defaults = {each.name: each.initial_default for each in schema.fields}
    if any(each.initial_default is not None for each in index_by_id(schema).values() if each not in schema.fields):
        raise ValueError("a member of one of its structs has a default value")
    arrow, with_ids = schema.as_arrow(), partial(_with_ids, table.name_mapping())
    storage: Any = SimpleNamespace(new_input=lambda path: opened(relative(path)))
    live = {}
    for task in DataScan(table, storage).plan_files():
        if task.delete_files:
            raise ValueError("its delete files mark rows as deleted inside its data files")
        if task.file.file_format != FileFormat.PARQUET:
            raise ValueError(f"it has {task.file.file_format.value} files")
        values = {
            schema.find_column_name(each.source_id) or "": task.file.partition[place]
            for place, each in enumerate(specs[task.file.spec_id].fields)
            if isinstance(each.transform, IdentityTransform)
        }
        live[relative(task.file.file_path)] = LiveFile(arrow, (), defaults | values, with_ids)
    return live


def _current(names: Collection[str], load: Callable[[str], Any]) -> Any:
    """The newest metadata. A failed commit, or a table that was made again in one folder, repeats a number."""
    versions = defaultdict(list)
    for match in filter(None, map(_VERSION.fullmatch, names)):
        versions[int(match[1] or 0)].append(match[0])
    rivals = max(((number, own) for number, own in versions.items() if len(own) > 1), default=None)
    if rivals and (rivals[0] == max(versions) or len({load(name).table_uuid for name in rivals[1]}) > 1):
        raise LookupError(
            f"only its catalog knows whether {rivals[1][0]} or {rivals[1][1]} belongs to it. "
            "Give read() the table's metadata_location"
        )
    return load(versions[max(versions)][0])


def _with_ids(name_mapping: Any, stored: Any) -> Any:
    """A file that was written by another tool and then added has no ids, so the table maps its names."""
    if all(FIELD_ID in (each.metadata or {}) for each in stored):
        return stored
    return pyarrow_to_schema(stored, name_mapping, downcast_ns_timestamp_to_us=True).as_arrow()
