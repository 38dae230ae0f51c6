"""Decompresses a file in bounded bursts, and knows where in the file each burst came from."""

import bz2
import lzma
import re
import threading
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain
from typing import Any, TypeAlias

import lz4.frame
import numpy as np
import zstandard

from streamload.errors import ShardError
from streamload.formats.damage import as_damage, damaged, refuse_pointer
from streamload.formats.reader import ReadOptions
from streamload.kernels import recycler
from streamload.storage.file import Bytes, File

Burst: TypeAlias = tuple[Bytes, float]
"""Decompressed bytes, and the position in the stored file at which they end."""

SUFFIXES = {
    "zst": "zstd", "zstd": "zstd", "tzst": "zstd",
    "gz": "gzip", "gzip": "gzip", "tgz": "gzip",
    "xz": "xz", "txz": "xz",
    "bz2": "bz2", "tbz2": "bz2", "tbz": "bz2",
    "lz4": "lz4",
}  # fmt: skip
_SKIPPABLE = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_MAGIC = {
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
}
BEST_RATIO = 1 << 15
"""The most that zstd, and so any codec of Arrow's, can compress."""
_ZSTD_BLOCK = 1 << 17
_HELD_OUTPUTS = 4
_NOTHING = memoryview(b"")
_BYTE = np.dtype(np.uint8)


class _Kept(threading.local):
    """A decompressor for each thread, since making one holds the GIL for longer than using it does."""

    def __init__(self) -> None:
        self.zstd = zstandard.ZstdDecompressor()


_kept = _Kept()


def decompressed(data: Bytes, size: int, codec: str) -> memoryview:
    """The content of frames of "zstd" or "lz4". It is a ValueError unless that has exactly this size."""
    try:
        if codec == "zstd":
            out = recycler.empty((size + 1,), _BYTE, recycler.DECOMPRESSED).data
            out = out[: _kept.zstd.stream_reader(data, read_across_frames=True).readinto(out)]
        else:
            out = memoryview(lz4.frame.LZ4FrameDecompressor().decompress(data, size + 1))
    except (zstandard.ZstdError, RuntimeError) as error:
        raise ValueError(error) from None
    if len(out) != size:
        raise ValueError("a compressed buffer has another size than it claims")
    return out.toreadonly()


def named_codec(name: str) -> str | None:
    """The compression that a file's suffix stands for, if any."""
    return SUFFIXES.get(name.rpartition(".")[2].lower())


def may_be_compressed(head: bytes) -> bool:
    """Whether a file's first 32 bytes are those of a compressed one."""
    return any(magic.match(head) for magic in (_SKIPPABLE, *_MAGIC.values()))


class _StoredBytes:
    """Gives a file's stored bytes in the amounts asked for, whatever the sizes in which they arrive."""

    def __init__(self, pieces: Iterator[Bytes], position: int = 0) -> None:
        self._pieces, self._held, self.position = pieces, _NOTHING, position
        self._later = _NOTHING
        """The rest of the piece in which `_held` ends."""

    def peek(self, size: int) -> memoryview:
        if (have := len(self._held)) < size:
            parts: list[Bytes] = [self._held] if have else []
            while have < size and (piece := self._later or self._next_piece()):
                # Only what is needed is joined to the bytes before it, since that is a copy.
                wanted = size - have if parts else len(piece)
                parts.append(piece[:wanted])
                self._later, have = piece[wanted:] or _NOTHING, have + len(parts[-1])
            self._held = memoryview(parts[0] if len(parts) == 1 else b"".join(parts))
        return self._held[:size]

    def _next_piece(self) -> memoryview:
        return memoryview(next(filter(len, self._pieces), b""))

    def take(self, size: int) -> memoryview:
        data = self.peek(size)
        self._held = self._held[len(data) :]
        self.position += len(data)
        return data

    def exactly(self, size: int) -> memoryview:
        if len(data := self.take(size)) < size:
            raise EOFError("it ends inside a compressed frame")
        return data

    def pass_skippable_frames(self) -> None:
        while _SKIPPABLE.match(self.peek(4)):
            size = int.from_bytes(self.exactly(8)[4:], "little")
            while size:
                size -= len(self.exactly(min(size, 1 << 18)))

    def pass_padding(self) -> None:
        while zeros := len(ahead := bytes(self.peek(512))) - len(ahead.lstrip(b"\0")):
            self.take(zeros)


def bursts(file: File, options: ReadOptions) -> Generator[Burst, None, None]:
    """The file's content, decompressed if it starts as a compressed file does. A cut or damaged frame raises."""
    step = _step(options)
    with closing(file.stream()) as pieces, as_damage(file.name, zstandard.ZstdError, zlib.error, lzma.LZMAError):
        stored = _StoredBytes(pieces)
        stored.pass_skippable_frames()
        refuse_pointer(file.name, head := stored.peek(32))
        codec = next((codec for codec, magic in _MAGIC.items() if magic.match(head)), None)
        if codec == "zstd":
            yield from _zstd(stored, file.name, options)
        elif codec:
            for number, burst in enumerate(_frames(stored, codec, step, file.name, options)):
                if not number and codec == "gzip" and _MAGIC[codec].match(burst[0]):
                    raise damaged(file.name, "it is gzipped twice, as an upload with Content-Encoding: gzip may do")
                yield burst
        elif expected := named_codec(file.name):
            raise damaged(file.name, f"it does not start as {expected} does. If it is not compressed, rename it")
        else:
            yield from _plain(stored, step)


def plain_bursts(file: File, start: int, options: ReadOptions) -> Generator[Burst, None, None]:
    """The bytes of a file that is not compressed, from `start` on."""
    # The first burst is read alone, because the reader may jump on at once, and a stream would have read far ahead.
    step = _step(options)
    with closing(file.stream(start + step)) as rest:
        yield from _plain(_StoredBytes(chain([file.read(start, start + step)], rest), start), step)


def _step(options: ReadOptions) -> int:
    """How many stored bytes to take at a time."""
    return min(max(options.block_bytes // 16, 1 << 14), 1 << 18)


def _plain(stored: _StoredBytes, step: int) -> Iterator[Burst]:
    while data := stored.take(step):
        yield data, stored.position


def _window_error(name: str, options: ReadOptions) -> ShardError:
    return ShardError(
        f"{name} needs a decompression window of more than {options.limits.window:,} bytes; "
        "allow more with limits=Limits(window=...)"
    )


def _zstd(stored: _StoredBytes, name: str, options: ReadOptions) -> Iterator[Burst]:
    # zstandard cannot cap a call's output, but a block gives at most 128 KiB, so it is fed a few blocks at a time.
    blocks = min(max(options.block_bytes // (4 * _ZSTD_BLOCK), 1), 8)
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    while stored.peek(1):
        header = bytes(stored.peek(18))
        frame = zstandard.get_frame_parameters(header)
        if frame.window_size > int(options.limits.window):
            raise _window_error(name, options)
        stream = decompressor.decompressobj(write_size=min(blocks * _ZSTD_BLOCK, frame.content_size) + 1)
        parts, last = [stored.exactly(zstandard.frame_header_size(header))], False
        while not last:
            for _ in range(blocks):
                fields = int.from_bytes(stored.peek(3), "little")
                last, repeated = bool(fields & 1), fields & 6 == 2
                parts.append(stored.exactly(3 + (1 if repeated else fields >> 3) + 4 * (last and frame.has_checksum)))
                if last:
                    break
            data = stream.decompress(b"".join(parts))
            parts.clear()
            yield data, stored.position
        if not stream.eof:
            raise EOFError("it ends inside a compressed frame")
        stored.pass_skippable_frames()


class _Gzip:
    """zlib's decompressor, with the interface of the others."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(wbits=31)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._stream.decompress(data or self._stream.unconsumed_tail, max_length)
        self.needs_input = len(output) < max_length
        self.eof, self.unused_data = self._stream.eof, self._stream.unused_data
        return output


def _frames(stored: _StoredBytes, codec: str, step: int, name: str, options: ReadOptions) -> Iterator[Burst]:
    """Decompresses one frame after another, for every codec but zstd."""
    decompressors: dict[str, Callable[[], Any]] = {
        "gzip": _Gzip,
        "bz2": bz2.BZ2Decompressor,
        "xz": lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=int(options.limits.window) + (1 << 20)),
        "lz4": lz4.frame.LZ4FrameDecompressor,
    }
    cap, reached = max(8 * step, 1 << 20), 0.0
    while stored.peek(1):
        stream = decompressors[codec]()
        while not stream.eof:
            if not (piece := bytes(stored.peek(step))):
                raise EOFError("it ends inside a compressed frame")
            outputs = [_decompress(stream, piece, cap, name, options)]
            while not (stream.eof or stream.needs_input):
                outputs.append(_decompress(stream, b"", cap, name, options))
                if len(outputs) > _HELD_OUTPUTS:
                    # How much more this piece holds is unknown, so the position creeps on without passing it.
                    reached += (stored.position + 1 - reached) / 4096
                    yield outputs.pop(0), reached
            stored.take(len(piece) - len(stream.unused_data or b""))
            start, total, done = reached, sum(map(len, outputs)), 0
            while total and outputs:
                done += len(outputs[0])
                reached = start + (stored.position - start) * done / total
                yield outputs.pop(0), reached
        stored.pass_padding()
        stored.pass_skippable_frames()


def _decompress(stream: Any, data: bytes, cap: int, name: str, options: ReadOptions) -> bytes:
    try:
        return stream.decompress(data, cap)  # type: ignore[no-any-return]
    except RuntimeError as error:  # lz4 has no error of its own
        raise damaged(name, error) from None
    except lzma.LZMAError as error:
        if "Memory usage limit" in str(error):
            raise _window_error(name, options) from None
        raise
