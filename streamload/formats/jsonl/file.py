"""JSON files: an object on each line, or one array of objects."""

import re

from streamload.formats import json_values
from streamload.formats.compression import named_codec
from streamload.formats.content import Content
from streamload.formats.jsonl.array import JsonArray
from streamload.formats.jsonl.documents import LoneObject, one_document
from streamload.formats.jsonl.objects import JsonLines
from streamload.formats.lines.file import LineReader, head_of
from streamload.formats.lines.syntax import Syntax

_HEAD = 1 << 14
_ARRAY = re.compile(rb"\[\s*[{\]]|\[[ \t\r]*\n")


class JsonlReader(LineReader):
    """Reads JSON Lines, or the elements of a file that is one array."""

    tag = "jsonl"
    has_schema = False

    def _syntax(self, content: Content) -> Syntax:
        name, options = self._name, self._options
        # The first chunk reads a block anyway. Reading more could meet damage early, and so move the chunks.
        head, _ = head_of(content, min(_HEAD, options.block_bytes))
        text = head.lstrip()
        first, _, rest = text.partition(b"\n")
        named_json = (name.rpartition(".")[0] if named_codec(name) else name).lower().endswith(".json")
        if (_ARRAY.match(text) or (named_json and text.startswith(b"["))) and not (rest.strip() and _is_json(first)):
            opening = bytes(content.take(head.index(b"[") + 1))
            return JsonArray(name, options, 1 + opening.count(b"\n"))
        # Some lines of such a document may be objects, which `on_error="skip"` would take for its samples.
        if (first.strip() == b"{" and rest.lstrip().startswith(b'"')) or (named_json and first.rstrip().endswith(b"[")):
            raise one_document(name, "an object that spans many lines")
        return LoneObject(name, options) if named_json and not rest.strip() else JsonLines(name, options)


def _is_json(line: bytes) -> bool:
    try:
        json_values.loads(line)
    except ValueError:
        return False
    return True
