import itertools
import shutil
import sysconfig

import numpy as np
import pytest
import torch

from streamload.data.columns import BFLOAT16
from streamload.kernels import extension, reference
from streamload.kernels.spans import CastError, cast
from tests.kernels.floats import by_torch, hard_float32, same_bits

COMPILER = (sysconfig.get_config_var("CC") or "cl").split()[0]
HALVES = [np.dtype(np.float16), BFLOAT16]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [*INTEGERS, *HALVES, *map(np.dtype, ["float32", "float64", "bool", "complex64"])]


@pytest.mark.skipif(not shutil.which(COMPILER), reason=f"needs {COMPILER}")
def test_the_native_kernel_is_built():
    assert extension.available(), "pytest imports the checkout, so build the extension there: pip install -e ."


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_narrowing_and_widening_give_torchs_bits(kernel, dtype):
    values = hard_float32(dtype)
    assert same_bits(cast(values, dtype), by_torch(values, dtype))
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    assert same_bits(cast(every, np.dtype(np.float32)), by_torch(every, np.float32))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs torch's AVX")
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_even_a_nan_has_torchs_bits_on_x86(kernel, dtype):
    nans = np.resize(np.array([0x7FC00000, 0xFFC00000, 0x7FC12345, 0x7F812345], np.uint32), 64).view(np.float32)
    assert cast(nans, dtype).tobytes() == by_torch(nans, dtype).tobytes()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_float64_is_rounded_twice_as_in_torch(kernel, dtype):
    values = np.repeat([1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 1e-300, -np.inf], 9)
    assert same_bits(cast(values, dtype), by_torch(values, dtype))


@pytest.mark.parametrize(
    ("dtype", "largest"), [(HALVES[0], 0x477FEFFF), (HALVES[1], 0x7F7F7FFF)], ids=["float16", "bfloat16"]
)
@pytest.mark.parametrize("sign", [0, 1 << 31])
def test_overflow_is_found_at_every_place_and_only_past_the_largest_value(kernel, dtype, largest, sign):
    for place in range(21):
        values = np.resize(np.array([1, np.inf, -np.inf, np.nan], np.float32), 21)
        values.view(np.uint32)[place] = sign | largest
        assert np.isfinite(cast(values, dtype)[place])
        values.view(np.uint32)[place] += 1
        with pytest.raises(CastError, match=f"overflows {dtype.name}") as raised:
            cast(values, dtype)
        assert raised.value.index == place


def outcome(function, values, dtype):
    try:
        return function(values, dtype).tobytes()
    except CastError as error:
        return error.index, str(error)


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_pair_of_dtypes_agrees_with_the_reference_at_the_edges_of_both(source):
    edges = sorted(
        {
            sign * 2**bits + step
            for bits in (0, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)
            for sign in (1, -1)
            for step in (-1, 0, 1)
        }
    )
    if source in INTEGERS:
        values = np.array([edge for edge in edges if np.iinfo(source).min <= edge <= np.iinfo(source).max], source)
    else:
        with np.errstate(over="ignore"):
            values = np.array([*map(float, edges), 0.5, -0.0, 1e-7, 65519.9, 3.4e38, 1e39, np.inf]).astype(source)
    for target, value in itertools.product(DTYPES, values):
        many = np.append(np.zeros(600, source), np.full(11, value))  # More than one round of a cast in two loops.
        assert outcome(cast, many, target) == outcome(reference.cast, many, target), (target, value)


def test_unaligned_read_only_and_strided_values_are_cast(kernel):
    values = np.arange(100, dtype=np.float32)
    unaligned = np.frombuffer(b"\0" + values.tobytes(), np.float32, offset=1)
    assert cast(unaligned, HALVES[0]).tolist() == values.tolist()
    assert cast(values.reshape(10, 10).T, HALVES[0]).tolist() == values.reshape(10, 10).T.tolist()
