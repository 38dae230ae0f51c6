"""How one file's text is cut into rows, and how those are decoded."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

from streamload.data.columns import Indices
from streamload.errors import ShardError
from streamload.formats.content import Content
from streamload.formats.damage import too_large
from streamload.formats.lines.split import Lines, split_lines, without_blanks
from streamload.formats.reader import ReadOptions, Rows
from streamload.storage.file import Bytes

Where: TypeAlias = Callable[[int], str]
"""Names a row of a chunk in a message, given its place in the chunk."""
_NEWLINE = re.compile(b"\n")
_USUAL_LINES = 1 << 15
"""A chunk's last newline is sought in so many bytes first, since searching a view takes a copy."""


class Syntax(ABC):
    """What a reader has learnt from the start of a file. Unless a subclass says more, a row is a line with text."""

    first_line = 1
    """The number of the line on which the rows begin."""
    by_lines = True
    """Each newline ends a row, so reading can begin after any."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name, self.options = name, options

    def take(self, content: Content, line: int) -> tuple[Lines, int]:
        """Takes the next chunk, which begins on this line. Returns what `split` does."""
        return self.split(content.take(self._whole_lines(content, line)), line)

    def split(self, data: Bytes, line: int) -> tuple[Lines, int]:
        """The rows of a text that begins on this line, and the count of all its lines."""
        lines = split_lines(data, line)
        return without_blanks(lines), len(lines.starts)

    @abstractmethod
    def decode(self, lines: Lines, numbers: Indices, where: Where) -> Rows:
        """Decodes one or more rows, which have these numbers in their file."""

    def too_large(self, line: int) -> ShardError:
        return ShardError(f"{self.name}, line {line}: {too_large(self.options.limits)}")

    def _whole_lines(self, content: Content, line: int) -> int:
        """How many bytes the next chunk has."""
        size = self.options.block_bytes
        if not content.fill(size + 1):
            return len(content)
        for start in (max(0, size - _USUAL_LINES), 0):
            if (stop := content.peek(size)[start:].tobytes().rfind(b"\n")) >= 0:
                return start + stop + 1
        if not (found := _NEWLINE.search(content.peek(len(content)), size)):
            if not content.fill_past(b"\n", int(self.options.limits.sample)):
                raise self.too_large(line)
            found = _NEWLINE.search(content.peek(len(content)), size)
        return found.end() if found else len(content)
