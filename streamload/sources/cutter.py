"""Places the chunks of a unit that is read in order on its shard's line."""

import threading

from streamload.concurrency.context import Run
from streamload.formats.reader import Chunk, FormatReader
from streamload.storage.file import File


class Cutter:
    """Steps through a unit's chunks on any thread, and gives each its range of the shard's fractions."""

    def __init__(self, run: Run, reader: FormatReader, unit: int, file: File, start: int, stop: int) -> None:
        self._run, self._chunks = run, reader.chunks(unit, file)
        self._start, self.position, self.stop = start, start, stop
        self._counted = reader.units[unit].rows is not None
        self._lock = threading.Lock()

    def next_past(self, low: int) -> tuple[int, Chunk | None]:
        """The next chunk that ends after `low`, and where it starts."""
        width = self.stop - self._start
        with self._lock, self._run.tally.timed("decode"):
            while not self._run.stopped.is_set():
                start, chunk = self.position, next(self._chunks, None)
                if chunk is None or chunk.end >= 1:
                    self.position = self.stop
                    return start, chunk
                # Leave room for chunks that a decompressor gives after it has taken all its input.
                end = min(int(chunk.end * width), width - (1 if self._counted else width >> 14))
                self.position = min(max(self._start + end, start + (width >> 30) + 1), self.stop - 1)
                if self.position > low:
                    return start, chunk
        return self.position, None

    def close(self) -> None:
        with self._lock:
            self._chunks.close()
