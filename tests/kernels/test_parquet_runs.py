"""Parquet's runs of levels and indices, against a plain decoder, also when they are damaged."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from streamload.kernels import extension
from tests.support import needs_kernel


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


@st.composite
def runs(draw, widths):
    """A bit width, encoded runs, which may be cut or have a changed byte, and a count of numbers to decode."""
    bits, data, count = draw(widths), b"", 0
    numbers = st.integers(0, min(2**bits - 1, 40))
    for run in draw(st.lists(st.tuples(numbers, st.integers(1, 200)) | st.lists(numbers, min_size=1), max_size=5)):
        if isinstance(run, tuple):
            data, count = data + varint(run[1] << 1) + run[0].to_bytes((bits + 7) // 8, "little"), count + run[1]
        else:
            groups, packed = -(-len(run) // 8), sum(number << bits * place for place, number in enumerate(run))
            data, count = data + varint(groups << 1 | 1) + packed.to_bytes(groups * bits, "little"), count + 8 * groups
    if data and draw(st.booleans()):
        place = draw(st.integers(0, len(data) - 1))
        data = (
            data[:place] + draw(st.binary(max_size=6)) + data[place + 1 : draw(st.none() | st.integers(0, len(data)))]
        )
    return bits, data, max(0, count + draw(st.integers(-9, 1)))


def decoded(data, bits, count):
    """None where the runs are damaged."""
    numbers = []
    while len(numbers) < count:
        size = next((place + 1 for place, byte in enumerate(data[:5]) if byte < 0x80), 0)
        header, data = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data[:size])), data[size:]
        taken = min(count - len(numbers), (header >> 1) * (8 if header & 1 else 1))
        size = -(-taken * bits // 8) if header & 1 else -(-bits // 8)
        if not taken or size > len(data):
            return None
        word, data = int.from_bytes(data[:size], "little"), data[size:]
        numbers += [word >> bits * place & 2**bits - 1 for place in range(taken)] if header & 1 else [word] * taken
    return numbers


def exactly(data):
    """In an allocation of its own size, so that AddressSanitizer sees a read past the end."""
    return np.frombuffer(data, np.uint8).copy()


@needs_kernel
@settings(max_examples=500)
@given(case=runs(st.integers(1, 7)), below=st.integers(0, 5), room=st.sampled_from([0, 3, 2000]))
def test_low_levels_are_found_or_the_damage_is(case, below, room):
    bits, data, count = case
    expected, places, levels = decoded(data, bits, count), np.empty(room, np.int64), np.empty(room, np.int8)
    try:
        found = extension.native.find_levels(exactly(data), bits, count, below, places, levels)
    except ValueError:
        assert expected is None or max(expected) >> bits
        return
    low = [(place, level) for place, level in enumerate(expected) if level < below]
    assert found == len(low)
    assert list(zip(places[:found].tolist(), levels[:found].tolist(), strict=True)) == low[:room]


@needs_kernel
@settings(max_examples=500)
@given(case=runs(st.integers(0, 32)), dtype=st.sampled_from(["u1", "u2", "u4", "u8"]), step=st.integers(1, 300))
def test_indices_are_looked_up_in_any_steps_or_the_damage_is_found(case, dtype, step):
    bits, data, count = case
    expected, dictionary, cursor = decoded(data, bits, count), np.arange(100, 141, dtype=dtype), (0, 0)
    parts = [np.empty(min(step, count - start), dtype) for start in range(0, count, step)]
    try:
        for out in parts:
            cursor = extension.native.look_up_indices(exactly(data), bits, dictionary, out.itemsize, out, cursor)
    except ValueError:
        assert expected is None or max(expected) >= len(dictionary)
        return
    assert [value for out in parts for value in out.tolist()] == [100 + index for index in expected]
