"""Estimates how much text a block holds, with the same result on every machine."""

from collections.abc import Sequence
from typing import Any

from streamload.data.block import Block
from streamload.data.columns import OBJECT_BYTES, Objects

_PROBED_ROWS, _PROBED_MEMBERS = 32, 4
_LONGEST_NAME, _DEEPEST = 128, 6
_PROBED_BYTES = 256


def text_bytes(block: Block) -> int:
    """About the UTF-8 bytes of its strings, nested ones too, and a little more for each. Names and ids do not count."""
    if block.columns is None:
        return _of_many(block.to_samples(), _PROBED_ROWS)
    return sum([_of_many(each.values, _PROBED_ROWS) for each in block.columns.values() if isinstance(each, Objects)])


def _of_many(values: Sequence[Any], most_probes: int, depth: int = 0) -> int:
    # An odd step meets both sides where two kinds of value take turns, as questions and answers do.
    probes = values[:: -(-len(values) // most_probes) | 1]
    return sum([_of_one(each, depth) for each in probes]) * len(values) // max(1, len(probes))


def _of_one(value: Any, depth: int) -> int:
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, bytes):
        is_name = len(value) <= _LONGEST_NAME and value.isascii() and b" " not in value
        # Images, sounds and arrays all have a zero byte near their start.
        return 0 if is_name or b"\0" in value[:_PROBED_BYTES] else OBJECT_BYTES + len(value)
    if depth == _DEEPEST:  # A sample may even hold itself.
        return 0
    if isinstance(value, dict):
        return sum([_of_one(each, depth + 1) for each in value.values()])
    if isinstance(value, tuple):
        return _of_many(value, _PROBED_ROWS, depth + 1)
    return _of_many(value, _PROBED_MEMBERS, depth + 1) if isinstance(value, list) else 0
