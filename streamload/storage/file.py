"""What formats see of a stored object, wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from streamload.errors import StorageError

Range: TypeAlias = tuple[int, int]
"""The bytes from a start up to, but without, a stop."""

Bytes: TypeAlias = bytes | memoryview


@dataclass(frozen=True, slots=True)
class Entry:
    """An object's name, and what a listing told about it."""

    url: str = field(repr=False)
    """A local path or a URL. It may hold secrets, so it is never shown."""
    name: str
    """The path or URL without credentials or query, for messages and for telling the format."""
    size: int | None = None
    version: str | None = None
    remote: bool = False
    decompressed: bool = False
    """Whoever opens it looks at its first bytes, and decompresses it if need be."""

    def check_encoding(self, encoding: str | None) -> None:
        """Raises if the store's `Content-Encoding` tells of a compression that would pass for the content.

        Other values, such as `utf-8` and `aws-chunked`, are left over from uploads and say nothing about the bytes.
        """
        for name in (encoding or "").lower().replace(" ", "").split(","):
            if name in ("br", "deflate", "compress") or (name in ("gzip", "x-gzip", "zstd") and not self.decompressed):
                raise StorageError(
                    f"cannot read {self.name}: it is stored with Content-Encoding: {name}, which hides its size and "
                    "its ranges. Upload it again without that; if it is not compressed, remove that header"
                )


@dataclass(frozen=True, slots=True)
class Listing:
    """The objects that one path stands for, sorted by name, or in the order of its brace pattern."""

    entries: list[Entry]
    kind: Literal["named", "glob", "folder"]
    """A folder's listing holds everything below it, hidden files too."""
    root: str = ""
    """For a folder, the start that its entries' names share."""
    folders: Sequence[Entry] = ()
    """For a folder, those below it that the store lists by themselves, so that an empty one is known."""


class File(ABC):
    """One version of an object. It holds nothing that needs closing, and any thread may read it.

    The plain methods block, so they are for worker threads. The async ones are for the loader's loop.
    """

    name: str
    size: int
    version: str | None
    """Differs between two contents of the object, where the store can tell."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Bytes:
        """Exactly these bytes, or fewer only where `stop` is past the end."""

    def read_many(self, ranges: Sequence[Range]) -> list[Bytes]:
        """Several ranges, fetched at once where the store is remote."""
        return [self.read(start, stop) for start, stop in ranges]

    def stream(self, start: int = 0, stop: int | None = None) -> Generator[Bytes, None, None]:
        """The bytes in order, in pieces of any size. A remote store reads ahead until this is closed."""
        stop = self.size if stop is None else min(stop, self.size)
        step = min(1 << 20, max(1 << 18, (stop - start) // 8))  # A reader that stops early wastes little.
        for offset in range(start, stop, step):
            yield self.read(offset, min(offset + step, stop))

    def wanted_up_to(self, share: float) -> "File":
        """This file for a reader that expects to stop after this share of each stream. It may still read on."""
        return self

    async def fetch(self, ranges: Sequence[Range]) -> "File":
        """This file with the ranges at hand, so that reading inside them does not wait for a network."""
        return self
