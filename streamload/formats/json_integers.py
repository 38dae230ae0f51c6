"""Parses JSON lines that hold only integers and lists of them, as tokenised text does, with numpy alone.

The first line is parsed properly. The others must then equal it in every byte that is not part of a number or
of the comma between two numbers of a list.
"""

import re

import numpy as np
import orjson

from streamload.columns import Array, Column, Fixed, Indices, Ragged

_WORD = 8
_LONGEST = 18
_MINUS = (ord("-") - ord("0")) % 256


def parse_integers(text: Array, starts: Indices, stops: Indices) -> dict[str, Column] | None:
    """Every field, or None where the lines are anything else."""
    line = text[starts[0] : stops[0]].tobytes()
    try:
        sample = orjson.loads(line)
    except orjson.JSONDecodeError:
        return None
    if not isinstance(sample, dict) or not sample or not all(map(_is_integers, sample.values())):
        return None
    comma = b", " if re.search(rb"\d, ", line) else b","
    head, *between, tail = re.split(rb"-?\d+(?:%b-?\d+)*" % comma, line)
    if len(between) + 1 != len(sample):
        return None

    text = text[starts[0] : stops[-1]]
    padded = np.empty(1 + len(text) + _WORD, np.uint8)
    digits = padded[1:]
    np.subtract(text, ord("0"), out=digits[: len(text)])
    padded[0] = digits[len(text) :] = 0xFF
    inside, minus = padded < 10, padded == _MINUS
    if signs := np.count_nonzero(minus):
        inside |= minus
    begins, ends = np.flatnonzero(inside[1:] > inside[:-1]), np.flatnonzero(inside[1:] < inside[:-1])
    if text[ends[-1] :].tobytes() != tail:
        return None

    joined = begins[1:] - ends[:-1] == len(comma)
    for offset, letter in enumerate(comma):
        joined &= text[offset:].take(ends[:-1]) == letter
    firsts = np.append(0, np.flatnonzero(~joined) + 1)
    if len(firsts) != len(starts) * len(sample):
        return None
    for field, expected in enumerate([tail + b"\n" + head, *between]):
        after = firsts[field or len(sample) :: len(sample)]
        if not _all_equal(text, ends[after - 1], begins[after], expected):
            return None
    if (values := _numbers(digits, begins, ends, int(signs))) is None:
        return None

    counts = np.diff(firsts, append=len(values))
    columns: dict[str, Column] = {}
    for field, (name, example) in enumerate(sample.items()):
        own = slice(field, None, len(sample))
        if isinstance(example, list):
            members = values[np.repeat(np.arange(len(counts)) % len(sample) == field, counts)]
            columns[name] = Ragged.from_offsets(members, np.append(0, np.cumsum(counts[own])), plain=True)
        elif (counts[own] == 1).all():
            columns[name] = Fixed(values[firsts[own]], plain=True)
        else:
            return None
    return columns


def _is_integers(value: object) -> bool:
    return type(value) is int or (isinstance(value, list) and set(map(type, value)) == {int})


def _unaligned(data: Array, dtype: str) -> Array:
    """The number that starts at each byte."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


def _all_equal(text: Array, starts: Indices, stops: Indices, expected: bytes) -> bool:
    if (stops - starts != len(expected)).any():
        return False
    return _unaligned(text, f"V{len(expected)}")[starts].tobytes() == expected * len(starts) if len(starts) else True


def _numbers(digits: Array, begins: Indices, ends: Indices, signs: int) -> Indices | None:
    """None if one is not a JSON integer, or may not fit 64 bits."""
    if signs:
        negative = digits[begins] == _MINUS
        if np.count_nonzero(negative) != signs:
            return None
        begins = begins + negative
    lengths = ends - begins
    longest = lengths.max()
    words = _unaligned(digits, "<u8")[begins]
    if lengths.min() < 1 or longest > _LONGEST or (lengths[digits.take(begins) == 0] > 1).any():
        return None
    long = np.flatnonzero(lengths > _WORD) if longest > _WORD else np.arange(0)
    values = _word_values(words, lengths)
    for done in range(_WORD, longest, _WORD):
        long = long[ends[long] - begins[long] > done]
        rest = np.minimum(ends[long] - begins[long] - done, _WORD)
        scale = 10**rest
        values[long] = values[long] * scale + _word_values(_unaligned(digits, "<u8")[begins[long] + done], rest)
    return np.where(negative, -values, values) if signs else values


def _word_values(words: Array, lengths: Indices) -> Indices:
    """The first `lengths` digits of each word as a number, by joining neighbours three times. Overwrites both."""
    np.minimum(lengths, _WORD, out=lengths)
    lengths *= -8
    lengths += 64
    words <<= lengths.view(np.uint64)
    for bits, scale, mask in ((8, 10, 0x00FF00FF00FF00FF), (16, 100, 0x0000FFFF0000FFFF), (32, 10_000, None)):
        words *= np.uint64((scale << bits) + 1)
        words >>= np.uint64(bits)
        if mask:
            words &= np.uint64(mask)
    return words.view("<i8")
