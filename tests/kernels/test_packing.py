import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamload.kernels import extension, reference
from tests.support import needs_kernel

pytestmark = needs_kernel


def placed(kernel, sizes, length, lines, spare):
    order, slots = np.zeros((2, len(sizes)), np.int64)
    kernel.fit_whole(np.array(sizes), length, lines, spare, order, slots)
    return order, slots


def described(kernel, slots, lengths, counts, shape, align):
    counts, (positions, ids) = np.array(counts), np.full((2, len(counts) * shape[0] * shape[1]), -1)
    totals, longest = np.zeros(2 * len(slots) + len(counts) * (shape[0] + 1), np.int32), np.zeros_like(counts)
    used = kernel.describe_segments(
        np.array(slots), np.array(lengths), counts, shape, align, positions, ids, totals, longest
    )
    return [each.tolist() for each in (counts, positions, ids, totals[:used], longest)]


@settings(max_examples=150)
@given(
    lengths=st.lists(st.integers(1, 140) | st.integers(1, 9), min_size=1, max_size=50),
    lines=st.integers(1, 3),
    spare=st.sampled_from([1, 3, 100]),
    align=st.sampled_from([1, 4]),
    gaps=st.booleans(),
)
def test_samples_are_placed_and_described_as_by_the_reference(lengths, lines, spare, align, gaps):
    sizes = -(-np.array(lengths) // align) * align
    order, slots = placed(extension.native, sizes, 140, lines, spare)
    assert np.array_equal((order, slots), placed(reference, sizes, 140, lines, spare))
    kept = slice(None, None, 1 + gaps)
    batches, slots = np.divmod(slots[kept], 140 * lines)
    arguments = slots, np.array(lengths)[order][kept], np.bincount(batches), (lines, 140), align
    assert described(extension.native, *arguments) == described(reference, *arguments)


@pytest.mark.parametrize("size", [0, -1, 9])
def test_a_sample_that_fits_no_line_is_refused(size):
    with pytest.raises(ValueError, match="does not fit a line"):
        placed(extension.native, [3, size], 8, 2, 5)


@pytest.mark.parametrize(
    ("slots", "lengths", "counts"),
    [([6], [3], [1]), ([0, 1], [2, 2], [2]), ([16], [1], [1]), ([-1], [1], [1]), ([0], [-1], [1]), ([0], [1], [2])],
)
def test_a_misplaced_segment_is_refused(slots, lengths, counts):
    with pytest.raises(ValueError, match="outside its row, or overlaps"):
        described(extension.native, slots, lengths, counts, (2, 8), 1)
