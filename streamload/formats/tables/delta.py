"""Asks `deltalake` for a Delta table's live files."""

import re
import tempfile
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from streamload.formats import json_values
from streamload.formats.tables.file import LiveFile

_HINT = "_delta_log/_last_checkpoint"
_LOG_FILE = re.compile(r"_delta_log/(?:(\d{20})|_sidecars/)[\w.-]*\.(json|parquet)")
# Deletion vectors and column mapping are often switched on and not used, so it is their use that is refused.
_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "variantType"}


def live_files(names: Collection[str], read: Callable[[str], bytes]) -> dict[str, LiveFile]:
    """The live files by their paths, from the names of the files below the table's folder and a way to read them."""
    # deltalake gets a copy of the log, so that it needs no credentials and serves every store.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(16) as threads:
        Path(folder, "_delta_log/_sidecars").mkdir(parents=True)
        first = json_values.loads(read(_HINT))["version"] if _HINT in names else 0
        log = [match[0] for match in map(_LOG_FILE.fullmatch, names) if match and int(match[1] or first) >= first]
        list(threads.map(lambda name: Path(folder, name).write_bytes(read(name)), log))
        table = DeltaTable(folder)
        _check_features(table)
        partitioned, added = table.metadata().partition_columns, pa.table(table.get_add_actions())
        schema = pa.schema(each for each in pa.schema(table.schema().to_arrow()) if each.name not in partitioned)
    values = added["partition"].to_pylist() if partitioned else [{}] * len(added)
    return {
        unquote(path): LiveFile(schema, tuple(partition.items()))
        for path, partition in zip(added["path"].to_pylist(), values, strict=True)
    }


def _check_features(table: DeltaTable) -> None:
    if unknown := set(table.protocol().reader_features or ()) - _FEATURES:
        raise ValueError(f"it needs the reader feature {min(unknown)}")
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise ValueError("its column mapping stores columns under other names")
    try:
        if not pa.table(table.deletion_vectors()).num_rows:
            return
    except (DeltaError, pa.ArrowException) as error:
        if "deletion" not in str(error).lower():  # The copy of the log lacks the vectors' own files.
            raise
    raise ValueError("its deletion vectors mark rows as deleted inside its files")
