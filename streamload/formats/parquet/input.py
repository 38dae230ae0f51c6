"""A Parquet shard's bytes, as pyarrow asks for them."""

from collections.abc import Sequence

from streamload.errors import StreamloadError
from streamload.storage.file import Bytes, File, Range

REREAD = 512
"""How far a read may reach back into the one before it, for a reader that has looked ahead at a page header."""


class _StreamedColumn:
    """A remote column chunk that pyarrow reads in order. A read for each page would wait a round trip for each."""

    def __init__(self, file: File, start: int, stop: int) -> None:
        self.position, self.stop = start, stop
        self._pieces, self._piece = file.stream(start, stop), memoryview(b"")
        self._last = b""

    def has(self, start: int, size: int) -> bool:
        """Whether a read goes on from the last one, or reaches back only into the bytes kept from it."""
        return self.position - len(self._last) <= start <= self.position and start + size <= self.stop

    def read(self, start: int, size: int) -> Bytes:
        again = self._last[len(self._last) - (self.position - start) :][:size]
        parts: list[Bytes] = [again] if again else []
        if not (size := size - len(again)):
            return again
        self.position += size
        while size:
            self._piece = self._piece or memoryview(next(self._pieces))
            parts.append(self._piece[:size])
            self._piece, size = self._piece[size:], size - len(parts[-1])
        data = parts[0] if len(parts) == 1 else b"".join(parts)
        self._last = bytes(data[-REREAD:])
        return data

    def close(self) -> None:
        self._pieces.close()


class ParquetInput:
    """A `File` as pyarrow reads it, with some ranges read ahead and others streamed."""

    closed = False

    def __init__(self, file: File, ranges: Sequence[Range], streamed: Sequence[Range]) -> None:
        self._file, self._position = file, 0
        self._streams = [_StreamedColumn(file, *span) for span in streamed]
        self._ready = list(zip(ranges, file.read_many(ranges), strict=True))
        self.error: StreamloadError | None = None

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> Bytes:
        self._position += size
        return self.read_at(self._position - size, size)

    def read_at(self, start: int, size: int) -> Bytes:
        for (first, last), data in self._ready:
            if first <= start and start + size <= last:
                return memoryview(data)[start - first : start - first + size]
        try:
            for pages in self._streams:
                if pages.has(start, size):
                    return pages.read(start, size)
            return self._file.read(start, start + size)
        except StreamloadError as error:  # pyarrow may wrap it in an error of its own
            self.error = error
            raise

    def close(self) -> None:
        self._ready = []
        for pages in self._streams:
            pages.close()
