"""Plain numbers are cut from a record batch's buffers, with pyarrow as the reference and the fallback."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from streamload.formats.arrow.batches import BatchDecoder
from tests.formats.shards import MemoryFile, arrow, chunks, exact, saved, shard_at
from tests.formats.test_damage import mutations


def columns_of(shard, file=None, *, without, **options):
    """All that can be seen of each chunk, when one way of decoding is taken away."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BatchDecoder, without, lambda *_: None)
        decoded = [chunk.decode() for chunk in chunks(shard, file, **options)]
    return [
        (rows.numbers.tolist(), name, type(each), each.nbytes, each.plain, exact(each.tolist()))
        for rows in decoded
        for name, each in rows.columns.items()
    ]


def numbers(rows, ragged, shape, dtype, seed):
    rng = np.random.default_rng(seed)
    offsets = np.append(0, np.cumsum(rng.integers(seed % 9 + 1, size=rows)))
    array = pa.array(rng.integers(100, size=(offsets[-1] if ragged else rows) * int(np.prod(shape))).astype(dtype))
    for size in reversed(shape):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return ragged.from_arrays(offsets, array) if ragged else array


@settings(max_examples=100)
@given(
    layouts=st.lists(
        st.tuples(
            st.sampled_from([None, pa.ListArray, pa.LargeListArray]),
            st.lists(st.integers(1, 4), max_size=2),
            st.sampled_from(["u1", "i2", "u2", "i4", "i8", "f2", "f4", "f8"]),
            st.integers(0, 99),
        ),
        min_size=1,
        max_size=3,
    ),
    hint=st.sampled_from(["", "plain"]),
    compression=st.sampled_from([None, "zstd", "lz4"]),
    rows=st.integers(1, 40),
    data=st.data(),
)
def test_columns_equal_pyarrows_without_its_help(tmp_path_factory, layouts, hint, compression, rows, data):
    arrays = {f"x{place}": numbers(40, *layout) for place, layout in enumerate(layouts)}
    table = pa.table({"text": ["some words" * 9] * 40})
    for name, array in arrays.items():
        table = table.append_column(pa.field(name, array.type, metadata={"streamload": hint}), array)
    shard = shard_at(saved(tmp_path_factory.mktemp("numbers"), "a.arrow", arrow(table, rows, compression=compression)))
    columns = tuple(data.draw(st.lists(st.sampled_from(list(arrays)), min_size=1, unique=True)))
    expected = columns_of(shard, without="number_rows", columns=columns)
    assert columns_of(shard, without="read", columns=columns) == expected


def test_a_written_folder_needs_no_fallback(tmp_path):
    with sl.Writer(tmp_path, format="arrow") as writer:
        for row in range(9):
            writer.write({"id": row, "list": [row] * row, "mel": np.full((row + 1, 3), row, "bfloat16")})
    assert columns_of(shard_at(tmp_path), without="read") == columns_of(shard_at(tmp_path), without="number_rows")


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
def test_changed_bytes_give_pyarrows_rows_or_an_error(tmp_path, compression):
    table = pa.table({"x": numbers(12, pa.ListArray, [2], "f4", 5), "id": range(12)})
    shard, compared = shard_at(saved(tmp_path, "a.arrow", data := arrow(table, 6, compression=compression))), 0

    def outcome(changed, without):
        try:
            return columns_of(shard, MemoryFile(shard.entry, changed), without=without)
        except sl.ShardError as error:
            assert "a.arrow" in str(error)
            return None

    for changed in mutations(data, 0):
        if (theirs := outcome(changed, "number_rows")) is not None:
            assert outcome(changed, "slices") == theirs
            compared += 1
        else:
            outcome(changed, "slices")
    assert compared > 30
