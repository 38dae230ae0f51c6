"""What every format gives the pipeline. Formats are blocking code, run in worker threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

from streamload.arguments import byte_size, integer
from streamload.data.columns import Column, Indices
from streamload.formats.lerobot import Robot
from streamload.storage.file import Entry, File, Range
from streamload.storage.store import Store

ColumnType: TypeAlias = str | tuple[str, ...]
"""What a column holds, in a word such as "numbers" or "text". For class labels, it is the names of the classes."""
DeclaredTypes: TypeAlias = Mapping[str, ColumnType | None]
"""What a shard's start says of its columns, by dotted path. None: only the values tell."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a shard may ask of this machine. Past a limit, reading stops with an error that names it.

    Args:
        sample: The size of one sample.
        nesting: The depth of lists and dicts in one sample.
        window: The window of a decompressor, which each open stream holds in memory.
    """

    sample: int | str = "1GiB"
    nesting: int = 128
    window: int | str = "2GiB"

    def __post_init__(self) -> None:
        object.__setattr__(self, "sample", byte_size("sample", self.sample))
        object.__setattr__(self, "window", byte_size("window", self.window))
        integer("nesting", self.nesting)


class DocumentEnds(NamedTuple):
    """Where the slices of a flat token file may end."""

    eos: int
    """The token after which they end."""
    whole: bool
    """Not even a very long document may be cut."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Which columns a format reads, how it cuts them into chunks, and what it allows."""

    columns: tuple[str, ...] | None = None
    block_bytes: int = 4_000_000
    """About how many decoded bytes a chunk should have. It can be as low as 256."""
    least_row_bytes: int = 0
    """Where a format knows how many rows a unit has, each counts for at least so much of a chunk."""
    skip: bool = False
    """Leave out a damaged sample and report it in `Rows.skipped`, where the format can go on after it."""
    allow_pickle: bool = False
    limits: Limits = field(default_factory=Limits)
    conventions: bool = True
    """Add the fields of partition folders, and follow what Parquet's writers mean by their metadata.

    Only the migration of a state of version 1 turns it off, since that release did neither.
    """
    slices: tuple[int, int] | None = None
    """`(multiple, overlap)`: a shard that is one long sequence may come as several rows, a unit each.

    With B a multiple of `multiple`, there are `max(1, (length - overlap) // B)` rows. Row k is elements `k * B` up to
    `(k + 1) * B + overlap`, and the last one runs to the end.
    """
    slices_as_rows: bool = False
    """Each unit of such a shard comes as many rows of `multiple` elements, and the last row has the rest."""
    document_ends: DocumentEnds | None = None
    """Each border between two slices moves on to where a document begins. A slice in which none begins gives no row."""
    split_lines: bool = False
    """A file of lines may come as many units, so that they can be shuffled."""
    number_lines: bool = True
    """Their rows must still have their numbers, which takes reading the file twice."""
    scan_lines: bool = True
    """Opening may read all of such a file, where only that shows on which lines its rows begin."""


@dataclass(slots=True)
class Rows:
    """Decoded rows. A column asked for that none of them has is left out."""

    columns: dict[str, Column]
    numbers: Indices
    """Each row's number in its shard, from 0. Where that is not known, it is `~offset` of the row's first byte."""
    skipped: list[str] = field(default_factory=list)
    """A message for each damaged sample that was left out."""
    offsets: Indices | None = field(default=None, kw_only=True)
    """Where each row begins in the decompressed content, if the reader `has_offsets`. They rise strictly."""


class Chunk(NamedTuple):
    """Some consecutive rows of a unit, cut off but not yet decoded."""

    end: float
    """The share of the unit that lies before the next chunk: of its rows if they are counted, else of its bytes.

    It rises from chunk to chunk about evenly, and is 1.0 for the last alone. Ranks and saved states refer
    to rows by it, so it depends on the shard's bytes and the options, and never on how the bytes arrived.
    """
    decode: Callable[[], Rows]
    """Does the costly work. It may be called on any thread, after later chunks were cut, twice, or never."""
    stop: int | None = None
    """The number of the row after its last, damaged rows counted. The chunk of a `single` unit need not have it."""
    offset_stop: int | None = None
    """If the reader `has_offsets`: its own and earlier rows begin before this offset, and later rows do not."""


class Unit(NamedTuple):
    """A part of a shard that can be read without the rest: a row group, a record batch or a whole stream."""

    rows: int | None
    size: int
    """Its stored bytes, whichever columns are read."""
    ranges: Sequence[Range] = ()
    """The bytes to fetch before reading it. Empty where it is too large for that, and streams."""
    single: bool = False
    """It comes as exactly one chunk."""
    held: int = 0
    """About how many bytes stay in memory while its chunks are read."""
    offsets: Range | None = None
    """For a stretch of lines: it has the rows that begin in this range. The stretches tile their file."""

    def extent(self, by_rows: bool) -> int:
        """Its size beside other units: its rows where all of them are counted, and else its bytes."""
        return (self.rows or 0) if by_rows else max(1, self.size)


@dataclass(frozen=True, slots=True)
class Shard:
    """A stored file that has been found but not opened, with the class that reads it."""

    entry: Entry
    reader: "type[FormatReader]"
    rows: int | None = None
    """Known without opening the shard, from a manifest or an index."""
    sidecars: tuple[Entry, ...] = ()
    """Other objects that the reader needs."""
    info: Any = None
    """What discovery has to tell the reader."""
    checksums: str | None = None
    """What a manifest records of its content."""
    name: str = ""
    """Its path below the folder that was read, with forward slashes. It stays the same when that folder moves."""
    partition: tuple[tuple[str, Any], ...] = ()
    """The fields that its folders' names give to all its rows, as `label=0/` does, with their typed values."""
    lerobot: Robot | None = None
    """The metadata of the LeRobot folder whose steps it holds. Discovery admits only version 3."""
    members: "tuple[Member, ...]" = ()
    """The parallel shards that `zip` has joined into this one."""

    @property
    def label(self) -> str:
        """How a message names its files."""
        return " + ".join(member.shard.entry.name for member in self.members) or self.entry.name


class Member(NamedTuple):
    """One of the shards that `zip` joins, with what its own `read` was given."""

    shard: Shard
    store: Store
    options: ReadOptions


class FormatReader(ABC):
    """An opened shard. It keeps no file, so it serves many passes and several threads at once.

    Damage is a `ShardError` that names the shard. A column that the shard's schema lacks is a `FieldError`
    that lists those it has. Errors of the store pass through as they are.
    """

    tag: ClassVar[str]
    """Its name in saved states, which must never change."""
    indexed: ClassVar[bool] = False
    """Opening counts the rows of every unit. Otherwise opening reads nothing, or only a few bytes.

    One exception: an `.arrow` shard that turns out to be a stream has a single unit whose rows are None.
    """
    decompresses: ClassVar[bool] = False
    """It reads a compressed file whatever that is named."""
    has_schema: ClassVar[bool] = True
    """It refuses a column that the shard lacks. Without a schema, each row has fields of its own."""

    units: Sequence[Unit]
    has_offsets: bool = False
    """Its rows and chunks have offsets, which depend on the content alone. Ask the opened reader, not its class."""

    @abstractmethod
    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None: ...

    @abstractmethod
    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        """Cuts a unit into chunks as cheaply as the format allows: a resume passes over them undecoded.

        A cut or damaged end raises before the chunk that ends at 1.0 is given.
        """

    def types(self, file: File) -> DeclaredTypes:
        """The types of its columns, where a schema or a header tells them. It reads nothing once a chunk was cut."""
        return {}

    def row_at(self, offset: int, file: File) -> int | None:
        """The number of the row that begins at this byte, for a format that gave offsets in place of numbers."""
        return None

    def read_single(self, unit: int, file: File) -> Rows:
        """Decodes a unit that is `single`."""
        with closing(self.chunks(unit, file)) as chunks:
            return next(chunks).decode()
