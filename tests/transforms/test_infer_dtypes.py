import math

import numpy as np
import pytest
import torch

from streamload.data.columns import Objects
from streamload.data.dtypes import as_array
from streamload.transforms.infer_dtypes import infer


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        ([[], [1, -(2**63)], [2**63 - 1]], np.int64),
        ([[1, 2], [2.5]], np.float64),
        ([[1, 2], [2.0]], np.float64),
        ([[1], [True, np.int32(7)]], np.int64),
        ([[1], [torch.tensor(2.5)]], np.float64),
        ([[True], [False, True]], np.bool_),
        ([np.arange(2, dtype=np.int16), np.arange(3, dtype=np.int16)], np.int16),
        ([np.arange(2, dtype=np.int16), np.full(3, 2**20, np.int32)], np.int32),
        ([np.arange(2, dtype=">i4"), np.arange(3, dtype=">i4")], np.int32),
    ],
)
def test_rows_of_numbers_keep_their_values_in_a_dtype_that_holds_them_all(rows, dtype):
    column = infer(Objects(rows))
    assert column.dtype == dtype
    assert [view.tolist() for view in column.views()] == [list(row) for row in rows]
    assert column.chunks[0].flags.writeable


@pytest.mark.parametrize(
    "rows",
    [[[1], [2**63]], [[1], [None]], [[1], ["2"]], [[1], [[2], [3, 4]]], [[], []], [np.array(["a"]), np.array(["b"])]],
)
def test_other_rows_stay_as_they_are(rows):
    column = Objects(rows)
    assert infer(column) is column


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("shapes", [[(), ()], [(3,), (0,), (1,)], [(2, 4), (1, 4)], [(2, 4), (2, 3)], [(2,), ()]])
def test_small_tensors_are_typed_as_their_arrays_would_be(dtype, shapes):
    tensors = [torch.arange(math.prod(shape)).reshape(shape).to(dtype) for shape in shapes]
    fast, plain = infer(Objects(tensors)), infer(Objects(list(map(as_array, tensors))))
    assert type(fast) is type(plain)
    for ours, expected in zip(fast.tolist(), plain.tolist(), strict=True):
        np.testing.assert_array_equal(as_array(ours), as_array(expected), strict=True)
