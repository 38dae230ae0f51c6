"""Arrow IPC streams, as Hugging Face datasets saves them, and any Arrow file inside a compressed one."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from streamload.formats.arrow.batches import BatchDecoder
from streamload.formats.arrow.messages import BATCH, MAGIC, SCHEMA, BatchMetadata, Message, metadata_size, parse_message
from streamload.formats.arrow.slices import sliced_chunks
from streamload.formats.content import Content, whole_stream
from streamload.formats.damage import as_damage, check_size
from streamload.formats.reader import Chunk, DeclaredTypes, FormatReader, ReadOptions, Rows, Shard
from streamload.formats.spans import is_single
from streamload.storage.file import Bytes, File

_LARGEST_METADATA = 1 << 28


class ArrowStreamReader(FormatReader):
    """Reads an Arrow IPC stream from start to end, as one unit."""

    tag = "arrow stream"
    decompresses = True

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self._name, self._options = file.name, options
        self.units = [whole_stream(file, options)]
        self._types: DeclaredTypes | None = None

    def types(self, file: File) -> DeclaredTypes:
        if self._types is None:
            with Content(file, self._options) as content, as_damage(self._name, pa.ArrowException):
                return self._begin(content)[0].types
        return self._types

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        with Content(file, self._options) as content, as_damage(self._name, pa.ArrowException):
            decoder, head = self._begin(content)
            yield from self._batches(content, decoder, file, head)

    def _begin(self, content: Content) -> tuple[BatchDecoder, bytes]:
        """Takes the schema. Returns its decoder, and the first few bytes of the content."""
        content.fill(8)
        head = bytes(content.peek(8))
        if head.startswith(MAGIC):
            content.take(8)
        if (first := _peek(content)) is None or first[0].kind != SCHEMA:
            raise ValueError("it does not start with an Arrow schema")
        decoder = BatchDecoder(self._name, _take(content, first[1]), self._options)
        self._types = decoder.types
        return decoder, head

    def _batches(self, content: Content, decoder: BatchDecoder, file: File, head: bytes) -> Iterator[Chunk]:
        """Gathers small record batches into chunks, and cuts a large one into several."""
        dictionaries: list[tuple[int, bytes]] = []
        parts: list[Bytes] = []
        batches: list[tuple[BatchMetadata, Bytes]] = []
        first = rows = decoded = 0
        share = 0.0
        while (ahead := _peek(content)) is not None:
            message, size = ahead
            if (batch := message.batch) is None:
                raise ValueError("a second schema follows the first")
            needed = decoder.needs(batch, message.body)[1] if message.kind == BATCH else 0
            held = max(needed, message.body)
            large = message.kind == BATCH and not is_single(held, batch.rows, self._options)
            if rows and (large or decoded >= self._options.block_bytes):
                share = content.share()
                yield Chunk(share, partial(self._decode, decoder, parts, batches, first), first + rows)
                parts, batches, first, rows, decoded = [], [], first + rows, 0, 0
            if not parts:
                parts = [data for _, data in dictionaries]
            check_size(self._name, "a row", message.body // max(1, batch.rows), self._options.limits)
            if large:
                body = content.taken + size
                # Slices are read from the file itself, so it must not be compressed as a whole.
                if decoder.reads_in_slices(held) and file.read(0, len(head)) == head:
                    content.jump(size + message.body)
                    pieces = sliced_chunks(decoder, batch, file, body, first, needed, self._options)
                else:
                    data = _take(content, size + message.body)
                    decoder.check_claims(batch, data[size:])
                    pieces = decoder.slices(decoder.read([*parts, data]), first, needed)
                if _peek(content) is None:
                    _finish(content, head)
                start, share = share, content.share()
                for chunk in pieces:
                    yield Chunk(
                        share if chunk.end == 1 else start + (share - start) * chunk.end, chunk.decode, chunk.stop
                    )
                parts, batches, first = [], [], first + batch.rows
            elif message.kind == BATCH:
                parts.append(data := _take(content, size + message.body))
                batches.append((batch, data[size:]))
                rows, decoded = rows + batch.rows, decoded + max(needed, len(data))
            else:
                kept = [each for each in dictionaries if message.delta or each[0] != message.dictionary]
                dictionaries = [*kept, (message.dictionary, bytes(_take(content, size + message.body)))]
                parts.append(dictionaries[-1][1])
        if share < 1:
            _finish(content, head)
            yield Chunk(1.0, partial(self._decode, decoder, parts, batches, first), first + rows)

    def _decode(
        self, decoder: BatchDecoder, parts: list[Bytes], batches: list[tuple[BatchMetadata, Bytes]], first: int
    ) -> Rows:
        if not batches:
            return Rows({}, np.arange(0))
        with as_damage(self._name, pa.ArrowException):
            for batch, body in batches:
                decoder.check_claims(batch, body)
            table = decoder.read(parts)
        viewed = len(batches) == 1 and not batches[0][0].codec
        return decoder.rows(table, first, len(batches[0][1]) if viewed else 0)


def _peek(content: Content) -> tuple[Message, int] | None:
    """The next message and the size of its metadata, or None at the end."""
    content.fill(8)
    if not len(content):
        return None
    start, size = metadata_size(content.peek(8))
    if not size:
        return None
    if size > _LARGEST_METADATA:
        raise ValueError("it holds something that is not an Arrow message")
    if not content.fill(start + size):
        raise EOFError("it ends inside a message")
    return parse_message(content.peek(start + size)), start + size


def _take(content: Content, size: int) -> memoryview:
    if not content.fill(size):
        raise EOFError("it ends inside a message")
    return content.take(size)


def _finish(content: Content, head: bytes) -> None:
    """Takes the stream's end marker, and raises unless just a footer or nothing follows, as its start demands."""
    if len(content):
        content.take(metadata_size(content.peek(8))[0])
    if not head.startswith(MAGIC):
        if content.fill(1):
            raise ValueError("more bytes follow the stream's end")
    elif content.fill(_LARGEST_METADATA) or bytes(content.take(len(content))[-len(MAGIC) :]) != MAGIC:
        raise EOFError("it does not end with Arrow's footer")
