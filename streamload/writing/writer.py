"""Writes samples to a folder of shards."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from streamload.arguments import byte_size, choice, flag
from streamload.errors import FieldError, StreamloadError, brief
from streamload.formats.tar.file import KEY
from streamload.formats.written.field_types import NULL, FieldType, frozen, merged
from streamload.formats.written.manifest import Record
from streamload.writing import tar_members
from streamload.writing.folder import WrittenFolder
from streamload.writing.place import place_of
from streamload.writing.shard_writers import DEFAULT, WRITERS, ShardWriter, TarWriter

_BATCH_BYTES = 1_000_000
_LARGEST_SAMPLE = 2**31 - 2 * _BATCH_BYTES


class Layout(NamedTuple):
    """The options of a `Writer` that say how its shards look, after they were checked."""

    format: str
    shard_size: int
    compression: str | None
    suffix: str

    @classmethod
    def of(cls, format: str = "arrow", shard_size: int | str = "256MB", compression: str | None = DEFAULT) -> Self:
        kind = WRITERS[choice("format", format, *WRITERS)]
        size, codec = byte_size("shard_size", shard_size), kind.default if compression == DEFAULT else compression
        if codec not in kind.compressions:
            raise ValueError(f"compression for {format} must be one of {list(kind.compressions)}")
        return cls(format, size, compression, kind.suffix + kind.compressions[codec])


class Folder(Protocol):
    """Where a writer's shards go. `WrittenFolder` describes the methods."""

    records: list[Record]

    @property
    def key_prefix(self) -> str: ...

    def next_shard(self, suffix: str) -> tuple[str, str]: ...

    def publish(self, record: Record, path: str) -> None: ...

    def finish(self) -> None: ...

    def abandon(self) -> None: ...


class Writer:
    """Writes samples to shards in an open format, which `read(folder)` gives back in the same order.

    Several writers, in any processes, may share a folder with `overwrite=False`: each adds its own shards. Until all
    have closed without an error, the folder is unfinished and `read` refuses it.

    Args:
        folder: A local folder, made if it is missing.
        format: "arrow", "parquet", "jsonl" or "tar".
        shard_size: The size of a shard's samples before compression.
        compression: "zstd", another that the format has, or None. By default tar is not compressed, JSONL has zstd,
            and Arrow and Parquet have zstd where it saves at least a fifth.
        overwrite: By default, a folder that has shards or an open writer is refused. `True` replaces the shards on
            closing, and until then they are read as before. `False` adds to them.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        format: str = "arrow",
        shard_size: int | str = "256MB",
        compression: str | None = "default",
        overwrite: bool | None = None,
    ) -> None:
        layout, place = Layout.of(format, shard_size, compression), place_of(folder)
        overwrite = None if overwrite is None else flag("overwrite", overwrite)
        self._path = Path(place.root)
        self._begin(WrittenFolder(place, overwrite), layout)

    def _begin(self, folder: Folder, layout: Layout) -> None:
        self._folder, self._format = folder, WRITERS[layout.format]
        self._shard_size, self._compression, self._suffix = layout.shard_size, layout.compression, layout.suffix
        self.rows = 0
        """The samples taken so far."""
        self._types: dict[str, FieldType] = {}
        self._batch: list[Any] = []
        self._batch_bytes = self._shard_bytes = 0
        self._shard: tuple[str, ShardWriter] | None = None
        self._last_key: str | None = None
        self._fields_by_key: dict[str, int] = {}
        self._closed = self._failed = False

    @property
    def shards(self) -> list[Path]:
        """The shards that this writer has finished."""
        return [self._path / record.name for record in self._folder.records]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif not self._closed:
            self._abandon()

    def write(self, sample: Mapping[str, Any]) -> None:
        """Takes a copy of a dict of arrays, tensors, bytes and JSON's values.

        A sample that cannot be stored is a `FieldError`, after which the writer goes on as if it had not been given.
        """
        if self._closed:
            raise ValueError("this Writer is closed")
        if not isinstance(sample, Mapping) or not all(isinstance(name, str) for name in sample):
            raise TypeError(f"a sample is a dict with strings as keys, not {brief(sample)}")
        if not sample:
            raise FieldError(f"row {self.rows} has no fields")
        stored, size = self._packed(sample) if self._format is TarWriter else self._typed(sample)
        self._batch.append(stored)
        self.rows += 1
        self._batch_bytes += size
        self._shard_bytes += size
        if self._shard_bytes >= self._shard_size:
            with self._writing():
                self._flush()
                self._publish()
        elif self._batch_bytes >= _BATCH_BYTES:
            with self._writing():
                self._flush()

    def next_shard(self) -> None:
        """Ends the current shard. The samples after it may have other fields and types."""
        with self._writing():
            self._flush()
            self._publish()
        self._types = {}

    def close(self) -> None:
        """Writes what is left and the manifest."""
        if self._failed:
            raise StreamloadError("this Writer failed earlier, so it cannot finish its folder")
        if not self._closed:
            self.next_shard()
            with self._writing():
                self._folder.finish()
            self._closed = True

    def _refusal(self, name: str, cause: object) -> FieldError:
        return FieldError(f"cannot write the field {name!r} of row {self.rows}: {cause}")

    def _typed(self, sample: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """A copy of the sample and about its size. It widens the shard's types to hold the sample."""
        values, types, total = {}, dict(self._types), 0
        for name, value in sample.items():
            try:
                values[name], kind, size = frozen(value)
                types[name] = merged(types.get(name, NULL), kind)
                if size > _LARGEST_SAMPLE:
                    raise ValueError("it is larger than 2 GB; split it, or write tar")
            except (TypeError, ValueError, RecursionError) as error:
                raise self._refusal(name, error) from None
            total += size
        self._types = types
        return values, total

    def _packed(self, sample: Mapping[str, Any]) -> tuple[bytes, int]:
        """The sample as the members of a tar, and their size."""
        members: dict[str, bytes] = {}
        name = KEY
        try:
            key = tar_members.check_key(sample.get(KEY, f"{self._folder.key_prefix}-{self.rows:09d}"))
            if key == self._last_key:
                raise ValueError("the row before it has the same key, and the two would be read as one")
            fields = {name: value for name, value in sample.items() if name != KEY}
            # A sample needs a member to exist, so nulls are written where it has nothing else.
            for name in [name for name, value in fields.items() if value is not None] or fields:
                for field, member in tar_members.pack(key, name, fields[name]):
                    if members.setdefault(field, member) is not member:
                        raise ValueError(f"another field is also stored as {field!r}")
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise self._refusal(name, error) from None
        if not members:
            raise FieldError(f"row {self.rows} has nothing but its key, and a tar has no way to store that")
        # Readers take a key that comes again with other fields for one sample whose files lie apart.
        if self._fields_by_key.get(key, spelling := hash(frozenset(members))) != spelling:
            self.next_shard()
        self._last_key, self._fields_by_key[key] = key, spelling
        packed = b"".join(members.values())
        return packed, len(packed)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Abandons the folder on any failure, such as a full disk: samples are lost, so it must not look finished."""
        try:
            yield
        except BaseException:
            self._failed = True
            self._abandon()
            raise

    def _flush(self) -> None:
        """Writes the waiting samples, to a new shard if they do not fit the open one's schema."""
        while self._batch:
            if self._shard is None:
                name, path = self._folder.next_shard(self._suffix)
                self._shard = name, self._format(path, self._compression)
            if self._shard[1].write(self._batch, self._types):
                self._batch, self._batch_bytes = [], 0
            else:
                self._publish()

    def _publish(self) -> None:
        """Closes the open shard, if there is one, and gives it its name in the folder."""
        if self._shard is not None:
            name, shard = self._shard
            shard.close()
            self._folder.publish(shard.record(name), shard.path)
            self._shard, self._shard_bytes, self._fields_by_key = None, self._batch_bytes, {}

    def _abandon(self) -> None:
        """Deletes the open shard, and gives up the folder."""
        self._closed = True
        with suppress(OSError, StreamloadError):  # the error that brought us here matters more
            if self._shard is not None:
                try:
                    self._shard[1].close()
                finally:
                    Path(self._shard[1].path).unlink(missing_ok=True)
        with suppress(OSError, StreamloadError):
            self._folder.abandon()


class FolderWriter(Writer):
    """A writer into a folder that `save` has claimed."""

    def __init__(self, folder: Folder, layout: Layout) -> None:
        self._begin(folder, layout)
