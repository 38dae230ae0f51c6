"""The layouts in which Ray Data, Polars, Spark, pandas and DuckDB store their values."""

import datetime
import json
import pickle
import struct
import uuid

import numpy as np
import pyarrow as pa
import pytest

from tests.formats.shards import arrow, decoded, exact, parquet, saved, shard_at

WRITERS = {"a.parquet": parquet, "a.arrow": arrow}


def values(folder, name, data, field="x", **options):
    return [sample[field] for sample in decoded(shard_at(saved(folder, name, data)), **options)]


def extension_table(array, name, parameters):
    metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": parameters}
    return pa.table([array], pa.schema([pa.field("x", array.type, metadata=metadata)]))


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("shape", [b"[20, 30]", pickle.dumps((20, 30))], ids=["json", "pickle"])
@pytest.mark.parametrize("block_bytes", [4000, 1 << 22])
def test_rays_tensors_keep_their_shape(tmp_path, name, shape, block_bytes):
    tensors = list(np.arange(120 * 600, dtype=np.int32).reshape(120, 20, 30))
    for rows in (tensors, [None, *tensors[:2]]):
        array = pa.array([None if row is None else row.ravel() for row in rows], pa.large_list(pa.int32()))
        data = WRITERS[name](extension_table(array, "ray.data.arrow_tensor_v2", shape))
        assert exact(values(tmp_path, name, data, block_bytes=block_bytes)) == exact(rows)


@pytest.mark.parametrize("name", WRITERS)
def test_rays_tensors_of_many_shapes_keep_them(tmp_path, name):
    array = pa.array([{"data": [1] * 6, "shape": [2, 3]}, {"data": [1], "shape": [1, 1]}])
    data = WRITERS[name](extension_table(array, "ray.data.arrow_variable_shaped_tensor", "2"))
    assert [each.shape for each in values(tmp_path, name, data)] == [(2, 3), (1, 1)]


def test_polars_string_views_are_read_at_any_depth(tmp_path):
    view = pa.string_view()
    columns = [
        pa.DictionaryArray.from_arrays(pa.array([1, None, 0], pa.uint32()), pa.array(["a", "b"], view)),
        pa.array([["a", None], None, []], pa.large_list(view)),
        pa.array([{"a": "long enough to lie outside"}, None, {"a": None}], pa.struct({"a": view})),
    ]
    for column in columns:
        assert values(tmp_path, "a.arrow", arrow(pa.table({"x": column}))) == column.to_pylist()


def test_sparks_times_may_lie_in_any_year(tmp_path):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(2024, 1, 2, 3, 4, 5, 6), None]
    table = pa.table({"x": times}, metadata={"org.apache.spark.sql.parquet.row.metadata": "{}"})
    assert values(tmp_path, "a.parquet", parquet(table, use_deprecated_int96_timestamps=True)) == times


@pytest.mark.parametrize("block_bytes", [256, 1 << 20])
def test_int96_times_may_lie_in_any_year_and_keep_their_nanoseconds(tmp_path, block_bytes):
    usual = datetime.datetime(2024, 1, 2, 3, 4, 5, 6)
    times = [datetime.datetime(1500, 1, 1), usual, None, datetime.datetime(9999, 12, 31, 23, 59, 59, 999999)] * 40
    columns = [
        pa.array(times),
        pa.array([{"at": [each], "n": 1} for each in times]),
        pa.array([[("at", each)] for each in times], pa.map_(pa.string(), pa.timestamp("us"))),
    ]
    for column in columns:
        data = parquet(pa.table({"x": column, "tokens": [[1]] * 160}), use_deprecated_int96_timestamps=True)
        assert values(tmp_path, "a.parquet", data, block_bytes=block_bytes) == column.to_pylist()
    # pyarrow cannot write both into one column, so 1970-01-02 is moved to the year 9999 by its Julian day.
    table = pa.table({"x": pa.array([123, 86_400 * 10**9], pa.timestamp("ns"))})
    data = parquet(table, use_deprecated_int96_timestamps=True, compression="none")
    fine, far = values(tmp_path, "a.parquet", data.replace(struct.pack("<I", 2440589), struct.pack("<I", 5373484)))
    assert getattr(fine, "asm8", fine) == np.datetime64(123, "ns")  # With pandas, pyarrow gives its Timestamp.
    assert far == datetime.datetime(9999, 12, 31)


def test_a_named_index_that_pandas_stored_as_a_range_is_a_field(tmp_path):
    note = {"index_columns": [{"kind": "range", "name": "x", "start": 10, "stop": 16, "step": 2}]}
    table = pa.table({"a": [1, 2, 3]}, metadata={"pandas": json.dumps(note)})
    for columns in (None, ("x",)):
        assert values(tmp_path, "a.parquet", parquet(table, 2), columns=columns) == [10, 12, 14]
    assert decoded(shard_at(saved(tmp_path, "a.parquet", parquet(table[:1])))) == [{"a": 1}]


def test_duckdbs_uuids_and_intervals_are_not_bytes(tmp_path):
    key = uuid.UUID(int=7)
    table = pa.table({"x": pa.array([key.bytes, None], pa.uuid())})
    assert values(tmp_path, "a.parquet", parquet(table, store_schema=False)) == [key, None]
    assert values(tmp_path, "a.parquet", parquet(table, store_schema=False), conventions=False) == [key.bytes, None]
    table = pa.table({"x": pa.array([struct.pack("<III", 1, 2, 3000), None], pa.binary(12))})
    data = parquet(table, store_schema=False)
    # pyarrow cannot write an interval, so the column's converted type is put into the footer by hand.
    size = int.from_bytes(data[-8:-4], "little") + 2
    data = data[:-8].replace(b"\x18\x01x\x00", b"\x18\x01x\x25\x2a\x00", 1) + struct.pack("<I", size) + b"PAR1"
    assert values(tmp_path, "a.parquet", data) == [datetime.timedelta(days=32, seconds=3), None]
