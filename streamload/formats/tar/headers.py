"""Finds the members of a tar archive, and their names."""

from operator import itemgetter
from typing import TypeAlias

from streamload.kernels import extension, reference
from streamload.kernels.reference import NO_SIZE

BLOCK = 512
_REGULAR, _EXTENSIONS = frozenset(b"07\0"), frozenset(b"LKxg")
_LONG_NAME, _PAX, _SPARSE = b"LxS"
_LONGEST_NAME = 4096
_NO_SPARSE = "it holds a sparse file; pack it again without --sparse"

Member: TypeAlias = tuple[int, str, int, int]
"""A regular file's kind, name, start and size."""


class Walk:
    """Goes from header to header. Positions count from where it began, which is at `offset` in the archive."""

    def __init__(self, offset: int) -> None:
        self._offset = offset
        self.members: list[Member] = []
        self.headers = 0
        self.position = 0
        """Where the next header is."""
        self._extensions: list[tuple[int, int, int]] = []
        """The kind, start and size of the GNU and PAX headers that wait for their member."""

    def advance(self, data: memoryview, stop: int) -> int | None:
        """Reads the headers that begin before `stop`. Gives the last one's size, or None if it met no header."""
        size = 0
        while self.position < stop:
            found = (extension.native or reference).tar_headers(data, self.position, stop)
            if not self._extensions and _REGULAR.issuperset(map(itemgetter(0), plain := found[:-1])):
                self.members += plain
                self.headers, found = self.headers + len(plain), found[-1:]
            for kind, name, start, stored in found:
                if (size := stored) < 0:
                    self.position = start - BLOCK
                    if size == NO_SIZE:
                        return None
                    raise ValueError(f"the tar header at byte {self._offset + self.position} has a wrong checksum")
                self.headers += 1
                if kind in _EXTENSIONS:
                    self._extensions.append((kind, start, size))
                    continue
                if self._extensions:
                    name, size = self._extended(data, name, size)
                if kind in _REGULAR:
                    self.members.append((kind, name, start, size))
                elif kind == _SPARSE:
                    raise ValueError(_NO_SPARSE)
                if size != stored:  # The kernel went on from the wrong place.
                    break
            self.position = start + -(-size // BLOCK) * BLOCK
        return size

    def _extended(self, data: memoryview, name: str, size: int) -> tuple[str, int]:
        """A member's name and size, as the headers before it override them."""
        path = None
        for kind, start, length in self._extensions:
            text = data[start : start + length].tobytes()
            if kind == _LONG_NAME:
                path = text.partition(b"\0")[0]
            elif kind == _PAX and (b" path=" in text or b" size=" in text or b" GNU.sparse." in text):
                if b" GNU.sparse." in text:
                    raise ValueError(_NO_SPARSE)
                if (own := _pax_value(text, b"path")) is not None:
                    path = own
                if b" size=" in text and (told := _pax_value(text, b"size")):
                    size = _pax_number(told)
        self._extensions.clear()
        if path and len(path) > _LONGEST_NAME:
            raise ValueError(f"a member's name is longer than {_LONGEST_NAME} bytes")
        return name if path is None else path.decode(errors="surrogateescape"), size


def _pax_value(text: bytes, key: bytes) -> bytes | None:
    value, position = None, 0
    while position < len(text) and text[position]:
        space = text.find(b" ", position)
        length = text[position:space]
        if not length.isdigit() or (stop := position + int(length)) <= space or text[stop - 1 : stop] != b"\n":
            raise ValueError("a PAX header cannot be read")
        if text.startswith(key + b"=", space + 1):
            value = text[space + len(key) + 2 : stop - 1]
        position = stop
    return value


def _pax_number(text: bytes) -> int:
    if not text.isdigit():
        raise ValueError("a PAX header has a size that is no number")
    return min(int(text), 1 << 62)
