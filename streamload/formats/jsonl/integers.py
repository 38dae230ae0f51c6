"""Parses JSON lines that hold only integers and lists of them, as tokenised text does.

The first line is parsed properly. The others must then equal it in every byte that is not part of a number or
of the comma between two numbers of a list.
"""

import re

from streamload.data.columns import Array, Column, Fixed, Indices
from streamload.formats import json_values
from streamload.kernels.integers import parse_integer_lines


def parse_integers(text: Array, starts: Indices, stops: Indices) -> dict[str, Column] | None:
    """Every field, or None where the lines are anything else."""
    line = text[starts[0] : stops[0]].tobytes()
    try:
        sample = json_values.loads(line)
    except ValueError:
        return None
    if not isinstance(sample, dict) or not sample or not all(map(_is_integers, sample.values())):
        return None
    comma = b", " if re.search(rb"\d, ", line) else b","
    literals = re.split(rb"-?\d+(?:%b-?\d+)*" % comma, line)
    if len(literals) != len(sample) + 1 or any(b"-" in literal for literal in literals):
        return None
    if (parsed := parse_integer_lines(text[starts[0] : stops[-1]], len(starts), literals, comma)) is None:
        return None
    columns: dict[str, Column] = {}
    for (name, example), field in zip(sample.items(), parsed, strict=True):
        if isinstance(example, list):
            columns[name] = field
        elif (field.lengths == 1).all():
            columns[name] = Fixed(field.chunks[0], plain=True)
        else:
            return None
    return columns


def _is_integers(value: object) -> bool:
    return type(value) is int or (isinstance(value, list) and set(map(type, value)) == {int})
