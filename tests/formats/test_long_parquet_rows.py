"""Long numeric rows are decoded from their pages, with pyarrow as the reference and the fallback."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from streamload.formats import parquet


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


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(1, 4000), max_size=8),
    widths=st.sampled_from([(), (), (80,), (13,), (26,), (2,), (9, 4)]),
    dtype=st.sampled_from(["float32", "float64", "int16", "uint16", "int32", "int64"]),
    distinct=st.sampled_from([1, 300, 30_000]),
    compression=st.sampled_from(["none", "zstd", "snappy", "gzip", "lz4"]),
    version=st.sampled_from(["1.0", "2.0"]),
    dictionary=st.booleans(),
    pool=st.sampled_from([100_000, "64MB"]),
)
def test_rows_equal_pyarrows(tmp_path_factory, sizes, widths, dtype, distinct, compression, version, dictionary, pool):
    table = table_of([-(-size // int(np.prod(widths))) for size in [12_000, *sizes]], widths, dtype, distinct)
    path = tmp_path_factory.mktemp("long") / "a.parquet"
    pages = {"data_page_size": 9000, "dictionary_pagesize_limit": 9000, "write_page_checksum": True}
    pq.write_table(table, path, compression=compression, data_page_version=version, use_dictionary=dictionary, **pages)
    assert loaded(path, pool=pool) == table.to_pylist()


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
    table, path = table_of([30, 20, 25], (80,), "float32", 300), tmp_path / "a.parquet"
    pq.write_table(table, path, use_dictionary=dictionary, write_page_checksum=True, data_page_size=2000)
    data, start = path.read_bytes(), pq.read_metadata(path).row_group(0).column(0).total_compressed_size
    for place in range(start, start + 4000, 41):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x15]) + data[place + 1 :])
        try:
            assert loaded(path) == table.to_pylist()
        except sl.ShardError as error:
            assert "a.parquet" in str(error)
