"""JSON text to Python values, exactly as written."""

import json
import re
from typing import Any

import orjson

from streamload.formats.damage import check_nesting, too_deep
from streamload.formats.reader import Limits
from streamload.storage.file import Bytes

# orjson silently turns an integer past 64 bits into a float.
LONG_INTEGER = 19
_LONG_INTEGER = re.compile(rb"(?<![\d.])\d{%d}" % LONG_INTEGER)


def parse_exactly(text: str, limits: Limits) -> Any:
    """Parses with Python's `json`, which unlike orjson keeps NaN, Infinity, long integers and lone surrogates."""
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep(limits) from None
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 10) : error.pos + 20]
        raise ValueError(f"it is not JSON ({error.msg}: character {error.pos + 1}, near {near!r})") from None


def parse(data: Bytes, limits: Limits) -> Any:
    """Parses with orjson where that is exact, and checks the depth of nesting."""
    data = bytes(data)
    try:
        value = parse_exactly(data.decode("utf-8-sig"), limits) if _LONG_INTEGER.search(data) else orjson.loads(data)
    except orjson.JSONDecodeError:
        value = parse_exactly(data.decode("utf-8-sig"), limits)
    if len(data) > 2 * limits.nesting and data.count(b"[") + data.count(b"{") > limits.nesting:
        check_nesting(value, limits)
    return value
