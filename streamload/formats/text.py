"""Plain text: a sample on each line."""

import numpy as np

from streamload.data.columns import Indices, Objects
from streamload.formats.content import Content
from streamload.formats.damage import BadSamples, select, too_large
from streamload.formats.lines.file import LineReader, head_of, refuse_carriage_returns
from streamload.formats.lines.split import Lines, split_lines
from streamload.formats.lines.syntax import Syntax, Where
from streamload.formats.reader import Rows
from streamload.storage.file import Bytes

_FIELD = "text"
_HEAD = 1 << 16


class TextReader(LineReader):
    """Reads each line of a file, blank or not, into the field `text`."""

    tag = "text"

    def _syntax(self, content: Content) -> Syntax:
        select(self._name, [_FIELD], self._options)
        refuse_carriage_returns(self._name, head_of(content, _HEAD)[0])
        return _PlainLines(self._name, self._options)


class _PlainLines(Syntax):
    """Each line is a string, without its line ending."""

    def split(self, data: Bytes, line: int) -> tuple[Lines, int]:
        lines = split_lines(data, line)
        return lines, len(lines.starts)

    def decode(self, lines: Lines, numbers: Indices, where: Where) -> Rows:
        bad, limits = BadSamples(self.name, self.options), self.options.limits
        for row in np.flatnonzero(lines.stops - lines.starts > int(limits.sample)).tolist():
            bad.report(row, where(row), too_large(limits))
        data = lines.text[: lines.stops[-1]].tobytes().replace(b"\r\n", b"\n").removesuffix(b"\r")
        try:
            texts = data.decode().split("\n")
        except UnicodeDecodeError:
            texts = []
            for row, line in enumerate(data.split(b"\n")):
                try:
                    texts.append(line.decode())
                except UnicodeDecodeError as error:
                    bad.report(row, where(row), f"it is not UTF-8 text (byte {error.start + 1})")
                    texts.append("")
        return bad.without({_FIELD: Objects(texts)}, numbers)
