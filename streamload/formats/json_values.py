"""JSON text to Python values, exactly as written."""

import json
from typing import Any

import msgspec

from streamload.formats.damage import check_nesting, too_deep
from streamload.formats.reader import Limits
from streamload.storage.file import Bytes

dumps = msgspec.json.encode


def loads(data: Bytes) -> Any:
    """Parses strict JSON, and raises a `ValueError` for all else."""
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parse_exactly(text: str, limits: Limits) -> Any:
    """Parses with Python's `json`, which unlike `loads` keeps NaN, Infinity and lone surrogates."""
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep(limits) from None
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 10) : error.pos + 20]
        raise ValueError(f"it is not JSON ({error.msg}: character {error.pos + 1}, near {near!r})") from None


def parse(data: Bytes, limits: Limits) -> Any:
    """Parses with `loads` where that can, and checks the depth of nesting."""
    data = bytes(data)
    try:
        value = loads(data)
    except ValueError:
        value = parse_exactly(data.decode("utf-8-sig"), limits)
    if len(data) > 2 * limits.nesting and data.count(b"[") + data.count(b"{") > limits.nesting:
        check_nesting(value, limits)
    return value
