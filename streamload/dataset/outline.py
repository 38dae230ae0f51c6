"""Shows a sample's fields, for a data set's `repr`."""

from collections.abc import Mapping
from typing import Any

from streamload.errors import brief, printable

_MOST_FIELDS = 40


def outline(sample: Any) -> str:
    """A line for each field, with its type, and its shape or the start of its value."""
    if isinstance(sample, tuple):
        sample = dict(zip(getattr(sample, "_fields", range(len(sample))), sample, strict=True))
    fields = list(sample.items()) if isinstance(sample, Mapping) else [(0, sample)]
    width = max((len(printable(name)) for name, _ in fields), default=0)
    lines = [f"{printable(name):<{width}}  {summary(value)}" for name, value in fields[:_MOST_FIELDS]]
    if len(fields) > _MOST_FIELDS:
        lines.append(f"and {len(fields) - _MOST_FIELDS} more fields")
    return "".join(f"\n  {line}" for line in lines)


def summary(value: Any) -> str:
    """A value's type, with its shape or its start."""
    kind = type(value).__name__
    if getattr(value, "ndim", 0):
        return f"{printable(value.dtype)}{list(value.shape)}"
    if isinstance(value, Mapping):
        return f"dict of {', '.join(map(printable, value)):.80}"
    if isinstance(value, bytes | list | tuple):
        return f"{kind}[{len(value)}]"
    if isinstance(value, str):
        return f"{kind} {brief(value, 60)}"
    return "None" if value is None else f"{kind} {printable(value):.60}"
