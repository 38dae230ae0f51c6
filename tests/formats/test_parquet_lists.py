"""Lists of numbers are decoded from their pages, with pyarrow as the reference and the fallback."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from streamload.formats.parquet import file as parquet
from streamload.formats.parquet import lists as parquet_lists
from streamload.kernels import extension
from tests.formats.shards import chunks, decoded, exact, shard_at
from tests.support import needs_kernel


def table_of(lengths, widths, dtype, distinct):
    rng = np.random.default_rng(0)
    flat = rng.integers(distinct, size=sum(lengths) * int(np.prod(widths))).astype(dtype)
    flat[100:900] = 3 % distinct
    values = pa.array(flat)
    for width in widths:
        values = pa.FixedSizeListArray.from_arrays(values, width)
    rows = pa.ListArray.from_arrays(np.cumsum([0, *lengths]), values)
    return pa.table({"name": list(map(str, lengths)), "x": rows, "id": range(len(lengths))})


def loaded(path, **options):
    rows = [row for batch in sl.Loader(path, batch_size=4, collate=list, **options) for row in batch]
    return [{**row, "x": None if row["x"] is None else row["x"].tolist()} for row in rows]


@st.composite
def list_columns(draw):
    """Rows of up to three axes, each ragged or of a fixed size, with some empty rows where the first is ragged."""
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    axes = draw(st.lists(st.sampled_from(["list", "large", 1, 2, 13, 80]), min_size=1, max_size=3))
    nullable, longest, counts, offsets = draw(st.booleans()), draw(st.sampled_from([3, 200])), [], []
    for axis, kind in enumerate(axes):
        if not axis:
            inner = np.prod([each if isinstance(each, int) else 2 for each in axes[1:]])
            counts.append(3 + int(1500 / inner / (kind if isinstance(kind, int) else longest / 2)))
        sizes = rng.integers(*((0, longest + 1) if not axis else (1, 4)), counts[-1])
        offsets.append(np.append(0, np.cumsum(np.full(counts[-1], kind) if isinstance(kind, int) else sizes)))
        counts.append(offsets[-1][-1])
    dtype = draw(st.sampled_from(["f2", "f4", "f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]))
    flat = (rng.integers(draw(st.sampled_from([1, 300, 30_000])), size=counts[-1]) - 100).astype(dtype)
    flat[100:300] = flat[:1]
    array = pa.array(flat)
    for kind, bounds in zip(reversed(axes), reversed(offsets), strict=True):
        member = pa.field("item", array.type, nullable)
        if isinstance(kind, int):
            array = pa.FixedSizeListArray.from_arrays(array, type=pa.list_(member, kind))
        elif kind == "list":
            array = pa.ListArray.from_arrays(bounds, array, pa.list_(member))
        else:
            array = pa.LargeListArray.from_arrays(bounds, array, pa.large_list(member))
    return pa.table([array], schema=pa.schema([pa.field("x", array.type, draw(st.booleans()))]))


@needs_kernel
@settings(max_examples=80)
@given(
    table=list_columns(),
    compression=st.sampled_from(["none", "zstd", "snappy", "gzip", "lz4"]),
    version=st.sampled_from(["1.0", "2.0"]),
    dictionary=st.booleans(),
    block_bytes=st.sampled_from([1000, 4_000_000]),
)
def test_rows_equal_pyarrows_without_its_help(tmp_path_factory, table, compression, version, dictionary, block_bytes):
    path = tmp_path_factory.mktemp("lists") / "a.parquet"
    pages = {
        "data_page_size": 500,
        "dictionary_pagesize_limit": 500,
        "write_batch_size": 99,
        "write_page_checksum": True,
    }
    pq.write_table(table, path, compression=compression, data_page_version=version, use_dictionary=dictionary, **pages)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "native", None)
        expected = decoded(shard_at(path), block_bytes=block_bytes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet_lists, "_FEWEST_VALUES", 1)
        patch.delattr(parquet, "islice")
        assert exact(decoded(shard_at(path), block_bytes=block_bytes)) == exact(expected)


@needs_kernel
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", [False, True])
def test_a_huge_row_of_bytes_takes_little_more_memory_than_its_own_size(tmp_path, version, dictionary):
    row = np.resize(np.arange(251, dtype=np.uint8), 20_000_000)
    table = pa.table({"x": pa.ListArray.from_arrays([0, len(row)], row)})
    pq.write_table(
        table, tmp_path / "a.parquet", compression="zstd", data_page_version=version, use_dictionary=dictionary
    )
    tracemalloc.start()
    try:
        (chunk,) = chunks(shard_at(tmp_path / "a.parquet"))
        (got,) = chunk.decode().columns["x"].views()
        assert row.nbytes < tracemalloc.get_traced_memory()[1] < 2.5 * row.nbytes
    finally:
        tracemalloc.stop()
    assert np.array_equal(got, row)


@pytest.mark.parametrize("dictionary", [False, True])
def test_a_changed_byte_in_any_page_gives_pyarrows_rows_or_an_error(tmp_path, monkeypatch, dictionary):
    table, path = table_of([40, 0, 30, 3, 50], (80,), "int32", 5).select(["x"]), tmp_path / "a.parquet"
    pq.write_table(table, path, use_dictionary=dictionary, compression="none", data_page_size=2000)
    data, native, compared = path.read_bytes(), extension.native, 0

    def outcome(kernel):
        monkeypatch.setattr(extension, "native", kernel)
        try:
            return exact(decoded(shard_at(path)))
        except sl.ShardError:
            return None

    for place in range(4, 700, 2):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 7]) + data[place + 1 :])
        if (ours := outcome(native)) is not None and (theirs := outcome(None)) is not None:
            assert ours == theirs
            compared += 1
    assert compared > 50


@needs_kernel
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("widths", [(), (80,), (26,)])
def test_a_file_with_default_settings_needs_no_fallback(tmp_path, monkeypatch, widths, version):
    table = table_of([20_000 // int(np.prod(widths)) + i for i in range(20)], widths, "float32", 10**7)
    pq.write_table(table, tmp_path / "a.parquet", data_page_version=version)
    monkeypatch.delattr(parquet, "islice")
    assert loaded(tmp_path, pool="4MB") == table.to_pylist()


@pytest.mark.parametrize("odd", [None, [], [1.0, None]])
def test_a_null_or_empty_row_far_into_the_group_is_read_too(tmp_path, odd):
    rows = [[float(i)] * 3000 for i in range(30)]
    rows[25] = odd
    pq.write_table(pa.table({"x": rows}), tmp_path / "a.parquet", data_page_size=9000, use_dictionary=False)
    got = [row["x"] for batch in sl.Loader(tmp_path, batch_size=4, collate=list, pool=500_000) for row in batch]
    assert [None if row is None else list(row) for row in got] == rows


@pytest.mark.parametrize("dictionary", [False, True])
def test_a_changed_byte_in_pages_with_checksums_never_changes_a_value(tmp_path, dictionary):
    table, path = table_of([40, 30, 45], (80,), "float32", 300), tmp_path / "a.parquet"
    pq.write_table(table, path, use_dictionary=dictionary, write_page_checksum=True, data_page_size=2000)
    data, start = path.read_bytes(), pq.read_metadata(path).row_group(0).column(0).total_compressed_size
    for place in range(start, start + 4000, 41):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x15]) + data[place + 1 :])
        try:
            assert loaded(path) == table.to_pylist()
        except sl.ShardError as error:
            assert "a.parquet" in str(error)
