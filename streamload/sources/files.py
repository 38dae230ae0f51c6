"""A list of files as a source, in which each file's path is a sample."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamload.concurrency.context import PassContext
from streamload.data.columns import Array, Indices
from streamload.sources.sequence import SequenceReader, SequenceSource
from streamload.sources.source import ReadSettings, Term
from streamload.storage.store import Store


@dataclass(frozen=True, eq=False)
class FileList:
    """The samples of `files`. It holds no Python object for a file, so millions of them take little memory."""

    paths: pa.Array
    """As the file system encodes them, since a name need not be valid text."""
    labels: Array | None
    keys: Array
    """A hash of each file's name below the folder that was given, which stays the same when that folder moves."""

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        paths = map(os.fsdecode, self.paths.take(pa.array(indices, pa.int64())).to_pylist())
        if self.labels is None:
            return [{"path": path} for path in paths]
        labels = self.labels[list(indices)].tolist()
        return [{"path": path, "label": label} for path, label in zip(paths, labels, strict=True)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FileSource(SequenceSource):
    """A `FileList`, with the store through which `decode` reads its files."""

    store: Store
    digest: str
    """A hash of the keys and the labels."""

    def __repr__(self) -> str:
        return f"{len(self.indices())} files"

    def reader(self, settings: ReadSettings) -> "FileReader":
        return FileReader(self, settings)

    def identity(self) -> dict[str, Any]:
        return {"kind": "files", "files": len(self.items), "file_names": self.digest, **self._subsets()}


class FileReader(SequenceReader):
    """Reads a `FileSource`, and has the ranks check that they have found the same files."""

    def __init__(self, source: FileSource, settings: ReadSettings) -> None:
        super().__init__(source, settings)
        self._digest, self._files = source.digest, source.items

    def describe(self, shard: int, row: int) -> str:
        return f"file {row} of the list"

    async def stored_at(self, context: PassContext, shard: int, rows: Indices) -> list[tuple[str | None, int, int]]:
        return [(self._files[row]["path"], 0, 0) for row in rows.tolist()]

    def terms(self, epoch: int | None) -> dict[str, Term]:
        remedy = "Give all ranks the same files, and finish copying them before any rank calls files()"
        return {"the hash of the files' names": Term(self._digest, remedy), **super().terms(epoch)}
