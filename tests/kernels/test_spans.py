import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamload.data.columns import BFLOAT16, Ragged
from streamload.kernels import extension, reference
from streamload.kernels.spans import CastError, copy_spans, joined_bytes
from tests.support import needs_kernel

CASTS = [("int32", "int64"), ("uint16", "int32"), ("float32", "float16"), ("float64", BFLOAT16), ("bool", "bool")]
CASTS += [("uint8", "uint8"), ("int64", "float32"), (BFLOAT16, BFLOAT16)]


def spans_of(chunks, rows, step=1):
    return Ragged(chunks, *np.array(rows, np.int64).reshape(-1, 3).T, step)


def outcome(function, spans, slots, steps, dtype, fill):
    out, mask = np.ones((steps, *spans.element_shape), dtype), np.ones(steps, bool)
    try:
        function(spans, np.array(slots, np.int64), out, fill, mask)
    except ValueError as error:
        return str(error)
    return out.tobytes(), mask.tobytes()


def test_spans_are_gathered_cast_padded_and_masked(kernel):
    chunks = [np.arange(10, dtype=np.uint16), np.arange(100, 110, dtype=np.uint16)]
    out, mask = np.empty(9, np.int64), np.empty(9, bool)
    copy_spans(spans_of(chunks, [(1, 2, 3), (0, 0, 0), (0, 5, 2)], step=2), np.array([1, 4, 6]), out, -100, mask)
    assert out.tolist() == [-100, 102, 104, 106, -100, -100, 5, 7, -100]
    assert mask.tolist() == (out != -100).tolist()


def test_an_overflow_names_its_span_and_only_copied_values_count(kernel):
    chunks, out = [np.array([1, 2, 1e9, 4], np.float32)], np.empty(6, np.float16)
    copy_spans(spans_of(chunks, [(0, 0, 2), (0, 3, 1)]), np.array([0, 2]), out, 0)
    with pytest.raises(CastError, match=r"the value 1000000000\.0 overflows float16") as raised:
        copy_spans(spans_of(chunks, [(0, 0, 2), (0, 0, 0), (0, 1, 2)]), np.array([0, 2, 2]), out, 0)
    assert raised.value.index == 2


@settings(max_examples=400)
@given(
    cast=st.sampled_from(CASTS),
    element_shape=st.sampled_from([(), (3,), (2, 9), (0,)]),
    step=st.integers(1, 3),
    rows=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 20), st.integers(0, 20), st.integers(0, 9)), max_size=12),
    fill=st.sampled_from([None, 0, 1]),
    rest=st.integers(0, 40),
)
def test_the_extension_agrees_with_the_reference(cast, element_shape, step, rows, fill, rest):
    rng = np.random.default_rng(0)
    chunks = [(100 * rng.random((size, *element_shape))).astype(cast[0]) for size in (80, 90, 100)]
    spans = spans_of(chunks, [row[:3] for row in rows], step)
    ends = np.cumsum([0, *(length + gap for *_, length, gap in rows)])
    arguments = spans, ends[1:] - spans.lengths, ends[-1] + rest, cast[1], fill
    assert isinstance(expected := outcome(reference.copy_spans, *arguments), tuple)
    assert outcome(copy_spans, *arguments) == expected


WILD = st.integers(-2, 12) | st.sampled_from([2**31, 2**61, 2**62, 2**63 - 1, -(2**63)])


@settings(max_examples=600)
@given(
    rows=st.lists(st.tuples(st.integers(-1, 2) | WILD, WILD, WILD, WILD), min_size=1, max_size=2),
    step=st.sampled_from([1, 2, 2**62]),
)
def test_a_span_is_refused_exactly_if_it_leaves_its_buffers(rows, step):
    chunks, end, sound = [np.ones((8, 4), np.float32), np.ones((3, 4), np.float32)], 0, True
    for chunk, start, length, slot in rows:
        sound &= chunk in (0, 1) and length >= 0 and end <= slot <= 12 - length
        sound = sound and (not length or 0 <= start <= len(chunks[chunk]) - 1 - (length - 1) * step)
        end = slot + length
    got = outcome(copy_spans, spans_of(chunks, [row[:3] for row in rows], step), [row[3] for row in rows], 12, "f2", 0)
    assert isinstance(got, tuple) if sound else "outside its buffer" in got


@needs_kernel
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 5}, "too small"),
        ({"mask": np.empty(3, bool)}, "too small"),
        ({"width": 2**62}, "out of range"),
        ({"stride": 0}, "out of range"),
        ({"fill": b"\0"}, "not one value"),
        ({"slots": np.zeros(2, np.int64)}, "differ in size"),
        ({"source": "complex64"}, "no such cast"),
        ({"chunks": [np.ones(8, np.int32)[::2]]}, "contiguous"),
        ({"out": np.frombuffer(bytes(32), np.int64)}, "read-only"),
    ],
)
def test_the_extension_refuses_buffers_that_do_not_fit(changes, message):
    zero = np.zeros(1, np.int64)
    arguments = {"source": "int32", "target": "int64", "chunks": [np.ones(4, np.int32)], "chunk": zero, "starts": zero}
    arguments |= {"lengths": zero + 4, "slots": zero, "stride": 1, "width": 1, "steps": 4, "out": np.empty(4, np.int64)}
    arguments |= {"fill": None, "mask": None}
    assert extension.native.copy_spans(*arguments.values()) == -1
    with pytest.raises(ValueError, match=message):
        extension.native.copy_spans(*(arguments | changes).values())


def test_python_runs_while_the_extension_copies():
    ones, out, seen_halfway = np.ones(1 << 24, np.float32), np.zeros(1 << 24, np.float16), False
    for _ in range(50):  # On a busy machine, this thread may miss a copy.
        out[:] = 0
        thread = threading.Thread(
            target=copy_spans, args=(spans_of([ones], [(0, 0, len(ones))]), np.zeros(1, int), out)
        )
        thread.start()
        while thread.is_alive():
            seen_halfway |= out[:: len(out) - 1].tolist() == [1, 0]
        if seen_halfway:
            break
    assert seen_halfway


@pytest.mark.parametrize("sizes", [[], [0], [0, 3, 0], [5, 1 << 17, 1]])
def test_joined_bytes_are_the_parts_end_to_end(kernel, sizes):
    parts = [np.random.default_rng(size).bytes(size) for size in sizes]
    joined = joined_bytes([memoryview(part) if place % 2 else part for place, part in enumerate(parts)])
    assert joined.readonly
    assert joined == b"".join(parts)


@pytest.mark.parametrize("part", ["text", memoryview(b"strided")[::2]])
def test_only_contiguous_bytes_are_joined(kernel, part):
    with pytest.raises((TypeError, BufferError)):
        joined_bytes([b"first", part])
