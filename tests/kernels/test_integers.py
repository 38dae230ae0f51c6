import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamload.kernels import extension, reference
from streamload.kernels.integers import join_integer_lists, parse_integer_lines, spanned
from tests.support import needs_kernel

LITERALS = [b'{"id": ', b', "tokens": [', b"]}"]
INTEGERS = st.integers(-9, 60_000) | st.integers(-(10**19), 10**19)


def parsed(function, text, lines):
    values, counts = np.zeros(len(text) // 2 + 1, np.int64), np.zeros((lines, 2), np.int64)
    sound = function(np.frombuffer(text, np.uint8).copy(), LITERALS, b", ", values, counts)
    return (values[: counts.sum()].tolist(), counts.tolist()) if sound else None


@needs_kernel
@settings(max_examples=600)
@given(
    rows=st.lists(st.tuples(INTEGERS, st.lists(INTEGERS, max_size=5)), min_size=1, max_size=3),
    edits=st.lists(st.tuples(st.integers(0, 200), st.integers(0, 2), st.text('0-, .e]}\n"1', max_size=2)), max_size=2),
)
def test_lines_are_parsed_as_json_parses_them_or_declined_as_the_reference_does(rows, edits):
    text = "\n".join(json.dumps({"id": number, "tokens": tokens}) for number, tokens in rows)
    for place, removed, added in edits:
        text = text[: place % len(text)] + added + text[place % len(text) + removed :]
    got = parsed(extension.native.parse_integer_lines, text.encode(), len(rows))
    assert got == parsed(reference.parse_integer_lines, text.encode(), len(rows))
    if got and all(ids == 1 for ids, _ in got[1]):  # The reader itself declines several numbers in place of one.
        samples = [json.loads(line) for line in text.split("\n")]
        assert got[0] == [number for sample in samples for number in (sample["id"], *sample["tokens"])]


def test_each_field_becomes_a_column(kernel):
    text = np.frombuffer(b'{"id": 7, "tokens": [1, -20]}\n{"id": 0, "tokens": [999999999999999999]}', np.uint8)
    ids, tokens = parse_integer_lines(text, 2, LITERALS, b", ")
    assert (ids.tolist(), tokens.tolist()) == ([[7], [0]], [[1, -20], [999999999999999999]])


@needs_kernel
def test_the_extension_never_writes_more_integers_than_there_is_room_for():
    values, counts = np.empty(2, np.int64), np.empty(2, np.int64)
    assert not extension.native.parse_integer_lines(b'{"id": 7, "tokens": [1, 2]}', LITERALS, b", ", values, counts)
    assert not extension.native.copy_integer_lists([[1], [2, 3]], values)


@pytest.mark.parametrize("odd", [True, 1.0, None, "1", [1], 2**63, -(2**63) - 1, np.int64(1)])
def test_lists_are_joined_only_if_they_hold_nothing_but_python_integers(kernel, odd):
    lengths = np.array([2, 0, 1])
    assert join_integer_lists([[-(2**63), -1], [], [2**63 - 1]], lengths).tolist() == [-(2**63), -1, 2**63 - 1]
    assert join_integer_lists([[1, 2], [], [odd]], lengths) is None


@needs_kernel
@pytest.mark.parametrize("below", [False, True])
def test_hashes_agree_with_numpy(below):
    numbers = np.append(np.arange(-50, 1000), [-(2**63), 2**63 - 1])
    found = np.zeros((2, len(numbers)), np.int64)
    counts = [
        each.find_hashes(numbers, 2**64 - 5, 2**62, below, out)
        for each, out in zip((extension.native, reference), found, strict=True)
    ]
    assert counts[0] == counts[1] == pytest.approx(263 if below else 789, abs=45) and (found[0] == found[1]).all()
    with pytest.raises(ValueError, match="no room"):
        extension.native.find_hashes(numbers, 0, 0, below, found[0, 1:])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_spans_lie_between_offsets_that_rise(kernel, dtype):
    column = spanned(np.arange(9), np.array([2, 2, 5, 9], dtype), plain=True)
    assert column.tolist() == [[], [2, 3, 4], [5, 6, 7, 8]]
    for offsets in ([-1, 2], [0, 3, 2], [0, 10]):
        assert spanned(np.arange(9), np.array(offsets, dtype), plain=False) is None
