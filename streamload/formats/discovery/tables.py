"""Tables whose folders keep the files of deleted or unfinished writes. They are read only if every file is live."""

import os
import re
import sys
from bisect import bisect_left
from collections.abc import Iterable
from typing import NoReturn
from urllib.parse import unquote

import orjson

from streamload.errors import DeniedError, NotFoundError, StreamloadError
from streamload.formats.discovery.partitions import innermost
from streamload.formats.discovery.roots import Files, is_hidden, parts, some
from streamload.storage.file import Entry
from streamload.storage.store import Store
from streamload.storage.urls import Url

_MARK = re.compile(
    r"/(?:(?P<Delta>_delta_log/)|(?P<Iceberg>metadata/[^/]*\.metadata\.json(\.gz)?$)|(?P<Hudi>\.hoodie/)"
    r"|(?P<Lance>_versions/[^/]*\.manifest$)|(?P<Paimon>snapshot/snapshot-\d+$)"
    r"|(?P<DuckLake>ducklake-[^/]*-delete\.parquet$)|(?P<Spark>_temporary/\d+/))"
)
_LIVE_FILES = {
    "Delta": "deltalake.DeltaTable(folder).file_uris()",
    "Iceberg": "[task.file.file_path for task in table.scan().plan_files()], from pyiceberg",
}
_A = {"Delta": "a Delta", "Iceberg": "an Iceberg"}
_COMMIT = re.compile(r"\d{20}\.json")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}.*\.parquet$")
_MOST_REMOTE_COMMITS = 100


def check_folder(files: Files, store: Store) -> list[str]:
    """Raises if a table in the folder has files that are not its rows. Returns the folders of Iceberg tables."""
    marks: dict[tuple[str, str], list[Entry]] = {}
    for name, entry in files.items():
        if (match := _MARK.search("/" + name)) and not is_hidden(table := name[: match.start()]):
            marks.setdefault((table, str(match.lastgroup)), []).append(entry)
    ordered = sorted(files) if marks else []
    for (table, tool), entries in marks.items():
        below = ordered[bisect_left(ordered, table) : bisect_left(ordered, table + chr(sys.maxunicode))]
        inside = [name[len(table) :] for name in below]
        data = [name for name in inside if name.endswith(".parquet") and not is_hidden(name)]
        folder = _above(files[table + inside[0]].name, inside[0].count("/") + 1)
        if tool == "Delta":
            _check_delta(folder, entries, data, store)
        elif tool == "Iceberg":
            _check_iceberg(folder, entries, data, store)
        elif tool != "Spark":
            raise StreamloadError(
                f"{folder} is a {tool} table, as {entries[0].name} shows, and its files are not just its rows. "
                f"Export it to Parquet with {tool}, or give its live files by name"
            )
        elif "_SUCCESS" not in inside:
            raise StreamloadError(
                f"{folder} is unfinished: it has _temporary and no _SUCCESS, so the Spark job is still running, or "
                "failed. Write it again, or delete _temporary to read what is there"
            )
    return [table for table, tool in marks if tool == "Iceberg"]


def check_parts(entries: Iterable[Entry], store: Store) -> None:
    """Does the same for files of a glob or a partition, whose Delta log lies outside their listing."""
    tables: dict[str, Files] = {}
    for entry in entries:
        if _UUID.search(entry.name):  # Delta names its files so, which saves most folders the request.
            place = entry.name if entry.remote else entry.url
            path = parts(place)
            levels = len(innermost(path[:-1])) + 1
            folder = _above(place, levels)
            tables.setdefault(folder, {})["/".join(path[-levels:])] = entry
    for folder, data in tables.items():
        if log := delta_log(next(iter(data.values())), store):
            _check_delta(folder, log, list(data), store)


def delta_log(entry: Entry, store: Store) -> list[Entry]:
    """The log of the Delta table that a file belongs to, or nothing."""
    if not _UUID.search(entry.name) or Url.parse(entry.name).is_web:
        return []
    try:
        path = _above(entry.url, len(innermost(parts(entry.url)[:-1])) + 1) + "/_delta_log/"
        return [each for listing in store.list(path) for each in listing.entries]
    except (NotFoundError, DeniedError):
        return []


def _above(path: str, levels: int) -> str:
    for _ in range(levels):
        path = os.path.dirname(path)
    return path


def _check_delta(folder: str, log: list[Entry], data: list[str], store: Store) -> None:
    commits = [entry for entry in log if _COMMIT.fullmatch(os.path.basename(entry.name))]
    numbers = [int(os.path.basename(entry.name)[:20]) for entry in commits]
    if not commits or numbers != list(range(len(commits))) or (log[0].remote and len(commits) > _MOST_REMOTE_COMMITS):
        _refuse("Delta", folder, "its _delta_log does not readily tell which files are live")
    live = set()
    try:
        for commit in commits:
            for action in map(orjson.loads, store.read(commit).splitlines()):
                if added := action.get("add"):
                    live.add(unquote(added["path"]))
                    if added.get("deletionVector"):
                        _refuse_files("Delta", folder, "marks rows as deleted inside its files")
                elif removed := action.get("remove"):
                    live.discard(unquote(removed["path"]))
                settings = (action.get("metaData") or {}).get("configuration") or {}
                if settings.get("delta.columnMapping.mode", "none") != "none":
                    _refuse_files("Delta", folder, "stores its columns under other names")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        _refuse("Delta", folder, f"its _delta_log cannot be read ({error})")
    if dead := [name for name in data if name not in live]:
        _refuse("Delta", folder, f"its _delta_log does not count {some(dead, 1)} among the live files")


def _check_iceberg(folder: str, versions: list[Entry], data: list[str], store: Store) -> None:
    try:
        latest = max(versions, key=lambda entry: int(re.split(r"[-.]", os.path.basename(entry.name))[0].lstrip("v")))
        table = orjson.loads(store.read(latest))
        [summary] = [
            each["summary"] for each in table["snapshots"] if each["snapshot-id"] == table["current-snapshot-id"]
        ]
        live, deletions = int(summary["total-data-files"]), int(summary.get("total-delete-files", 0))
    except (ValueError, LookupError, TypeError):
        _refuse("Iceberg", folder, "its metadata does not readily tell which files are live")
    if deletions:
        _refuse_files("Iceberg", folder, "keeps deleted rows in its files")
    if live != len(data):
        _refuse("Iceberg", folder, f"its metadata counts {live} live files where there are {len(data)}")


def _refuse(tool: str, folder: str, why: str) -> NoReturn:
    raise StreamloadError(
        f"{folder} is {_A[tool]} table, and {why}, so deleted rows could come back. "
        f"Give read() the list of live files: {_LIVE_FILES[tool]}"
    )


def _refuse_files(tool: str, folder: str, why: str) -> NoReturn:
    raise StreamloadError(f"{folder} is {_A[tool]} table that {why}. Export it to Parquet with {tool}, and read that")
