"""Files that are one array: flat token files (nanoGPT, llm.c) and `.npy`."""

import math
import struct
from collections.abc import Generator, Sequence
from functools import partial

import numpy as np

from streamload.data.columns import Array, Column, Fixed, Objects, Ragged, is_numeric
from streamload.errors import FieldError, ShardError
from streamload.formats import npy_arrays
from streamload.formats.compression import named_codec
from streamload.formats.damage import as_damage, check_size, damaged, refuse_pointer, select, too_large
from streamload.formats.npy_arrays import Header, native
from streamload.formats.reader import Chunk, DocumentEnds, FormatReader, ReadOptions, Rows, Shard, Unit
from streamload.stats import log
from streamload.storage.file import File, Range

TOKENS = "tokens"
_LLMC_HEADER = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_FIRST_LOOK = 1 << 12
"""The tokens that are read at first to find the end of a document. Each further look takes twice as many."""
_LONGEST_LOOK = 1 << 20
_UNLIKELY_DOCUMENT = 200_000
_FARTHEST_MOVE = 1 << 16
"""Where documents may be cut, a border moves by no more tokens than this. Saved states depend on it."""


def _header(file: File, dtype: str | None) -> Header:
    """Reads a `.npy` or llm.c header, or makes one up for bare tokens of this dtype."""
    head = bytes(file.read(0, _LLMC_HEADER))
    refuse_pointer(file.name, head)
    if codec := named_codec(file.name):
        raise ShardError(f"{file.name} is compressed with {codec}, and a flat array is read in place; unpack it")
    if head.startswith(npy_arrays.MAGIC):
        size = npy_arrays.header_size(head)
        return npy_arrays.parse_header(head if size <= len(head) else file.read(0, size))
    magic, version, count = struct.unpack_from("<iiI", head.ljust(12, b"\0"))
    if stored := _LLMC_DTYPES.get((magic, version)):
        return Header(np.dtype(stored), (count,), False, _LLMC_HEADER)
    if dtype is None:
        raise ShardError(
            f"{file.name} has no header of .npy or llm.c, and no Megatron .idx lies beside it. "
            "If it is bare tokens, give their type: format='uint16' or the like"
        )
    if file.size % (width := np.dtype(dtype).itemsize):
        raise damaged(file.name, f"its {file.size} bytes are not a whole number of {dtype} tokens")
    return Header(np.dtype(dtype).newbyteorder("<"), (file.size // width,), False, 0)


class FlatArrayReader(FormatReader):
    """Reads one array. With one axis it is one sequence; with more, or named fields, the first counts rows.

    `Shard.info` is the dtype of a file that has no header.
    """

    tag = "flat array"
    indexed = True

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        with as_damage(file.name):
            self._header = header = _header(file, shard.info)
        if header.dtype.hasobject or not header.shape or not header.dtype.itemsize:
            raise ShardError(
                f"{file.name} holds {'a single value' if not header.shape else 'pickled objects'}, not rows"
            )
        if file.size != header.size + header.nbytes:
            raise damaged(file.name, f"it has {file.size} bytes, and its header says {header.size + header.nbytes}")
        self._names = select(file.name, header.dtype.names or [TOKENS], options)
        self._sequence = len(header.shape) == 1 and is_numeric(header.dtype)
        self.entry_bytes = math.prod(header.shape[1:]) * header.dtype.itemsize
        length = header.shape[0]
        self._row_length = options.slices[0] if options.slices and options.slices_as_rows else None
        self.sequence_length = length if self._sequence else None
        self._ends = options.document_ends if self._sequence and options.slices else None
        self._name, self._limits = file.name, options.limits
        if self._ends and header.dtype.kind in "iu" and self._ends.eos > np.iinfo(header.dtype).max:
            raise FieldError(f"eos is {self._ends.eos}, but the tokens of {file.name} are {header.dtype.name}")
        if self._sequence:
            self._spans = _slices(length, self.entry_bytes, options)
            largest = max((stop - start for start, stop in self._spans), default=0) * self.entry_bytes
            check_size(
                file.name,
                "its one sequence (windows, and packing with split or eos, read it in parts)",
                largest,
                options.limits,
            )
        else:
            check_size(file.name, "a row", self.entry_bytes, options.limits)
            if length and not self.entry_bytes:
                raise ShardError(f"{file.name} has the shape {header.shape}, so its rows hold nothing")
            rows = max(1, options.block_bytes // max(1, self.entry_bytes))
            self._spans = [(start, min(start + rows, length)) for start in range(0, length, rows)]
        self.units = [self._unit(start, stop) for start, stop in self._spans]

    def _unit(self, start: int, stop: int) -> Unit:
        rows = len(self._row_starts(start, stop)) if self._sequence else stop - start
        return Unit(rows, (stop - start) * self.entry_bytes, self.bytes_for(start, stop), single=True)

    def bytes_for(self, start: int, stop: int) -> Sequence[Range]:
        """The bytes to fetch before reading these tokens or rows."""
        fetched = (max(0, start - 1), min(stop + _FIRST_LOOK, self._header.shape[0])) if self._ends else (start, stop)
        return () if self._header.fortran else self._ranges(*fetched)

    def tokens(self, file: File, start: int, stop: int) -> tuple[int, dict[str, Array]]:
        """Where a stretch of the one sequence begins, once its ends have moved to those of documents, and its field."""
        if self._ends:
            start, stop = self._whole_documents(file, self._ends, start, stop)
        if start >= stop:
            return start, {}
        values = self._read(file, start, stop)
        if self._ends and not start and len(values) >= min(_UNLIKELY_DOCUMENT, self._header.shape[0]):
            self._check_eos(values, self._ends.eos)
        return start, dict.fromkeys(self._names, native(values))

    def _row_starts(self, start: int, stop: int) -> range:
        """Where the rows begin that a stretch of the one sequence is cut into."""
        return range(start, stop, self._row_length or stop - start)

    def _ranges(self, start: int, stop: int) -> list[Range]:
        header, item = self._header, self._header.dtype.itemsize
        if not header.fortran:
            return [(header.size + start * self.entry_bytes, header.size + stop * self.entry_bytes)]
        columns = range(header.size, header.size + header.nbytes, header.shape[0] * item)
        return [(column + start * item, column + stop * item) for column in columns]

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        yield Chunk(1.0, partial(self._decode, unit, file))

    def _decode(self, unit: int, file: File) -> Rows:
        (start, stop), header = self._spans[unit], self._header
        if self._sequence:
            start, fields = self.tokens(file, start, stop)
            if not fields:
                return Rows({}, np.full(0 if self._names else 1, unit))
            stop = start + len(values := next(iter(fields.values())))
            starts = np.array(self._row_starts(start, stop))
            tokens = Ragged.from_offsets(values, np.append(starts, stop) - start)
            numbers = starts // self._row_length if self._row_length else np.array([start if self._ends else unit])
            return Rows(dict.fromkeys(fields, tokens), numbers)
        values = self._read(file, start, stop)
        with as_damage(file.name):
            columns = {name: _column(values[name] if header.dtype.names else values) for name in self._names}
        return Rows(columns, np.arange(start, stop))

    def _check_eos(self, values: Array, eos: int) -> None:
        if not (values == eos).any():
            log.warning(
                "the first %s tokens of %s hold no eos=%d; is that the right one?", f"{len(values):,}", self._name, eos
            )

    def _read(self, file: File, start: int, stop: int) -> Array:
        header, pieces = self._header, file.read_many(self._ranges(start, stop))
        values = np.frombuffer(pieces[0] if len(pieces) == 1 else b"".join(pieces), header.dtype)
        return values.reshape((stop - start, *header.shape[1:]), order="F" if header.fortran else "C")

    def _whole_documents(self, file: File, ends: DocumentEnds, start: int, stop: int) -> Range:
        """The stretch of the documents that begin in a slice. Neighbours find the same border, each by itself."""
        find = partial(self._next_document, file, ends.eos)
        if not ends.whole:
            first, last = (find(border, border + _FARTHEST_MOVE) for border in (start, stop))
            return start if first is None else first, stop if last is None else last
        if (first := find(start, stop)) is None:
            return start, start
        if (last := find(stop, stop + int(self._limits.sample) // self.entry_bytes)) is None:
            raise ShardError(
                f"{file.name}, the document at token {stop:,}: {too_large(self._limits)}. "
                f"Is eos={ends.eos} the token that ends its documents?"
            )
        return first, last

    def _next_document(self, file: File, eos: int, start: int, stop: int) -> int | None:
        """The first place from `start` on, and before `stop`, where a document begins or the file ends."""
        if not start:
            return 0
        length, look = self._header.shape[0], _FIRST_LOOK
        while start < min(stop, length):
            until = min(start + look, stop, length)
            if (found := self._read(file, start - 1, until - 1) == eos).any():
                return start + int(found.argmax())
            start, look = until, min(2 * look, _LONGEST_LOOK)
        return length if length < stop else None


def _column(values: Array) -> Column:
    return Fixed(native(values)) if is_numeric(values.dtype) else Objects(values.tolist())


def _slices(length: int, width: int, options: ReadOptions) -> list[Range]:
    """The ranges of elements into which `ReadOptions.slices` cuts one long sequence."""
    if options.slices is None or not length:
        return [(0, length)] if length else []
    multiple, overlap = options.slices
    step = max(1, options.block_bytes // width // multiple) * multiple
    last = max(1, (length - overlap) // step) - 1
    return [*((row * step, (row + 1) * step + overlap) for row in range(last)), (last * step, length)]
