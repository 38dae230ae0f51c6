"""Tells a JSON object that holds a whole data set from one that is a sample."""

from typing import Any

from streamload.errors import ShardError
from streamload.formats import json_values
from streamload.formats.content import Content
from streamload.formats.jsonl.objects import JsonLines
from streamload.formats.lines.split import Lines

_KEYS_OF_SAMPLES = ("data", "rows", "records", "examples", "samples", "instances", "train")


def one_document(name: str, what: str) -> ShardError:
    return ShardError(
        f"{name} is one JSON document: {what}. Save the samples as one array, or as an object on each line, "
        "as `jq -c '.data[]'` or pandas' `to_json(orient=\"records\")` does"
    )


class LoneObject(JsonLines):
    """A `.json` file that may have just one line. That line is a sample, unless it is plainly a table of them."""

    by_lines = False

    def take(self, content: Content, line: int) -> tuple[Lines, int]:
        lines, count = super().take(content, line)
        if line == 1 and len(lines.starts) == 1 and not content.fill(1):
            try:
                value = json_values.parse(lines.text.data, self.options.limits)
            except ValueError:  # Decoding reports it.
                return lines, count
            if isinstance(value, dict) and (what := _table(value)):
                raise one_document(self.name, f"{what} (if it is one sample, name the file .jsonl)")
        return lines, count


def _table(document: dict[str, Any]) -> str | None:
    """How the object holds many samples, if it does."""
    for key in _KEYS_OF_SAMPLES:
        rows = document.get(key)
        if isinstance(rows, list) and rows and (isinstance(rows[0], dict) or "columns" in document):
            return f"an object with its rows under {key!r}"
    members = list(document.values())
    if members and all(isinstance(each, dict) and each and each.keys() == members[0].keys() for each in members):
        numbered = all(map(str.isdigit, document)) or all(map(str.isdigit, members[0]))
        if numbered or len(members) * len(members[0]) > 8:
            return "a table by columns or by index, as pandas writes by default"
    return None
