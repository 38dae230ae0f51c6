import datetime
import decimal
import io
import random

import numpy as np
import pyarrow as pa
import pytest

import streamload as sl
from streamload.formats.arrow import batches as ipc_batches
from streamload.formats.arrow.columns import MEMORY
from tests.formats.shards import MemoryFile, arrow, chunks, decoded, exact, load, parquet, saved, shard_at

WRITERS = {
    "a.parquet": parquet,
    "a.arrow": arrow,
    "a.feather": lambda table, rows=None: arrow(table, rows, compression="lz4"),
    "stream.arrow": lambda table, rows=None: arrow(table, rows, pa.ipc.new_stream, compression="zstd"),
}
INDEXED = ["a.parquet", "a.arrow", "a.feather"]
I32, FRAMES = np.int32, np.arange(12, dtype=np.float32).reshape(3, 2, 2)
MOMENT, PRICE = datetime.datetime(2024, 1, 2, 3), decimal.Decimal("1.50")
COLUMNS = {
    "numbers": (pa.array([1, 2, 3], pa.int32()), [I32(1), I32(2), I32(3)]),
    "nulls": (pa.array([2**62 + 1, None, 3]), [2**62 + 1, None, 3]),
    "flags": (pa.array([True, None, False]), [True, None, False]),
    "lists": (pa.array([[1], None, []], pa.large_list(pa.int32())), [np.ones(1, I32), None, np.ones(0, I32)]),
    "holes": (pa.array([[1, None], [2], None]), [[1, None], np.array([2]), None]),
    "frames": (pa.array(FRAMES.tolist(), pa.list_(pa.list_(pa.float32(), 2))), list(FRAMES)),
    "tensors": (pa.FixedShapeTensorArray.from_numpy_ndarray(FRAMES), list(FRAMES)),
    "jagged": (
        pa.array([[[1], [2, 3]], [[4], [5]], None]),
        [[np.array([1]), np.array([2, 3])], np.array([[4], [5]]), None],
    ),
    "words": (pa.array([["a"], [], ["b", None]]), [["a"], [], ["b", None]]),
    "structs": (
        pa.array([{"a": [1], "b": b"x"}, None, {"a": None, "b": b""}]),
        [{"a": np.array([1]), "b": b"x"}, None, {"a": None, "b": b""}],
    ),
    "dictionary": (pa.array(["x", None, "x"]).dictionary_encode(), ["x", None, "x"]),
    "a.dotted name": (pa.array([MOMENT, None, MOMENT]), [MOMENT, None, MOMENT]),
    "decimals": (pa.array([PRICE] * 3), [PRICE] * 3),
    "nothing": (pa.nulls(3), [None] * 3),
}
TABLE = pa.table({name: array for name, (array, _) in COLUMNS.items()})
SAMPLES = [{name: values[row] for name, (_, values) in COLUMNS.items()} for row in range(3)]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("rows", [1, 3])
def test_every_type_gives_the_same_values_whatever_rows_lie_beside_it(tmp_path, name, rows):
    path = saved(tmp_path, name, WRITERS[name](TABLE, rows))
    assert exact(load(path)) == exact(SAMPLES)
    for column in COLUMNS:
        assert exact(decoded(shard_at(path), columns=(column,))) == exact([{column: s[column]} for s in SAMPLES])


def test_a_permuted_tensor_comes_in_its_logical_shape(tmp_path):
    arrays = np.arange(48).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), (2, 3, 4), permutation=(2, 0, 1))
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(arrays.ravel(), 24))
    samples = load(saved(tmp_path, "a.arrow", arrow(pa.table({"x": column}))))
    assert exact([sample["x"] for sample in samples]) == exact([each.transpose(2, 0, 1) for each in arrays])


def test_variable_shape_tensors_keep_their_shapes(tmp_path):
    storage = pa.struct({"data": pa.list_(pa.int8()), "shape": pa.list_(pa.int32(), 2)})
    metadata = {"ARROW:extension:name": "arrow.variable_shape_tensor", "ARROW:extension:metadata": "{}"}
    rows = [{"x": {"data": [1] * 6, "shape": [2, 3]}}, {"x": {"data": [1], "shape": [1, 1]}}]
    table = pa.Table.from_pylist(rows, pa.schema([pa.field("x", storage, metadata=metadata)]))
    assert [sample["x"].shape for sample in load(saved(tmp_path, "a.arrow", arrow(table)))] == [(2, 3), (1, 1)]


@pytest.mark.parametrize("deltas", [False, True])
def test_a_streams_dictionary_may_grow_or_be_replaced(tmp_path, deltas):
    words = [["a"], ["a", "b"], ["c"], ["c", "d"]]
    batches = [pa.record_batch({"word": pa.array(each * 30).dictionary_encode()}) for each in words]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream(buffer := io.BytesIO(), batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    shard = shard_at(saved(tmp_path, "a.arrow", buffer.getvalue()))
    for size in (256, 2000, 1 << 20):
        assert decoded(shard, block_bytes=size) == pa.Table.from_batches(batches).to_pylist()


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_each_batch_of_a_stream_may_have_a_dictionary_of_its_own(tmp_path, compression):
    def batch(number):
        places = pa.array(range(100), pa.int8())
        words = pa.DictionaryArray.from_arrays(places, pa.array([None, *(f"{number}-{row}" for row in range(99))]))
        columns = {
            "id": pa.DictionaryArray.from_arrays(places, pa.array(range(100 * number, 100 * number + 100))),
            "word": words,
            "list": pa.ListArray.from_arrays(range(101), words),
            "nested": pa.DictionaryArray.from_arrays(places, pa.StructArray.from_arrays([words], ["word"])),
        }
        return pa.record_batch(columns)

    table = pa.Table.from_batches(map(batch, range(4)))
    path = saved(tmp_path, "a.arrow", arrow(table, opener=pa.ipc.new_stream, compression=compression))
    assert load(path) == table.to_pylist()
    with sl.Loader(path, batch_size=50, shuffle=True, collate=list) as loader:
        first, state = next(iter(loader)), loader.state_dict()
    with sl.Loader(path, batch_size=50, shuffle=True, collate=list) as loader:
        loader.load_state_dict(state)
        rest = [sample for batch in loader for sample in batch]
    assert sorted(first + rest, key=lambda sample: sample["id"]) == table.to_pylist()
    with sl.Loader(sl.read(path, columns=["id"]), batch_size=400) as loader:
        assert next(iter(loader))["id"].tolist() == list(range(400))


@pytest.mark.parametrize("name", WRITERS)
def test_shards_may_be_empty_or_differ_in_order_and_width(tmp_path, name):
    first = pa.table({"id": pa.array([1], pa.int32()), "tokens": pa.array([[1, 2]], pa.list_(pa.int16()))})
    second = pa.table({"tokens": [[2**40]], "extra": ["x"], "id": [2]})
    for index, table in enumerate([pa.table({}), first.slice(0, 0), first, second]):
        saved(tmp_path, f"{index}{name}", WRITERS[name](table))
    samples = load(tmp_path, columns=["id", "tokens"])
    assert [(sample["id"], sample["tokens"].tolist()) for sample in samples] == [(1, [1, 2]), (2, [2**40])]


@pytest.mark.parametrize("name", WRITERS)
def test_an_unknown_column_lists_the_known_ones(tmp_path, name):
    with pytest.raises(sl.FieldError, match=r"no column 'token'.*'id', 'tokens'"):
        load(saved(tmp_path, name, WRITERS[name](pa.table({"id": [1], "tokens": [[1]]}))), columns=["token"])


@pytest.mark.parametrize("name", INDEXED)
def test_other_columns_are_not_fetched(tmp_path, name):
    table = pa.table({"blob": [random.Random(row).randbytes(20_000) for row in range(40)], "id": range(40)})
    shard = shard_at(saved(tmp_path, name, WRITERS[name](table, 10)))
    assert decoded(shard, file := MemoryFile(shard.entry), columns=("id",)) == [{"id": row} for row in range(40)]
    assert sum(file.reads) < 12_000


@pytest.mark.parametrize("name", WRITERS)
def test_a_huge_group_of_rows_is_never_in_memory_whole(tmp_path, name):
    values = np.random.default_rng(0).integers(0, 1 << 62, 5_000_000)
    table = pa.table({"tokens": pa.ListArray.from_arrays(np.arange(0, len(values) + 1, 100), values)})
    shard = shard_at(saved(tmp_path, name, WRITERS[name](table)))
    file, done, before = MemoryFile(shard.entry), 0, MEMORY.bytes_allocated()
    for chunk in chunks(shard, file, block_bytes=500_000):
        [part] = chunk.decode().columns["tokens"].chunks
        assert np.array_equal(part, values[done : (done := done + len(part))])
        assert MEMORY.bytes_allocated() - before < values.nbytes / 4
    assert done == len(values)
    assert max(file.reads) < values.nbytes / 10


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("opener", [pa.ipc.new_file, pa.ipc.new_stream], ids=["file", "stream"])
def test_slices_of_a_huge_batch_equal_the_whole(tmp_path, monkeypatch, compression, opener):
    monkeypatch.setattr(ipc_batches, "HUGE", 0)
    table = pa.concat_tables([TABLE.drop_columns("dictionary")] * 70).combine_chunks()
    table = table.append_column("map", pa.array([[("k", 1)], None] * 105, pa.map_(pa.string(), pa.int8())))
    shard = shard_at(saved(tmp_path, "a.arrow", arrow(table, 100, opener, compression=compression)))
    for columns in (None, ("words", "flags")):
        assert len(list(chunks(shard, block_bytes=700, columns=columns))) > 3
        assert exact(decoded(shard, block_bytes=700, columns=columns)) == exact(decoded(shard, columns=columns))


@pytest.mark.parametrize("name", WRITERS)
def test_the_limits_hold(tmp_path, name):
    path = saved(tmp_path, name, WRITERS[name](pa.table({"a": [b""] * 99 + [bytes(20_000)], "b": [[[[1]]]] * 100})))
    with pytest.raises(sl.ShardError, match=r"row 99: .*Limits\(sample="):
        load(path, limits=sl.Limits(sample=10_000))
    with pytest.raises(sl.ShardError, match=r"Limits\(nesting="):
        load(path, limits=sl.Limits(nesting=3))
    assert len(load(path, limits=sl.Limits(sample=30_000, nesting=4))) == 100


def test_parquets_page_checksums_are_verified(tmp_path):
    data = parquet(pa.table({"a": [b"needle"]}), compression="none", write_page_checksum=True, write_statistics=False)
    with pytest.raises(sl.ShardError, match=r"a\.parquet.*checksum"):
        load(saved(tmp_path, "a.parquet", data.replace(b"needle", b"noodle")))


@pytest.mark.parametrize("block_bytes", [10_000, 1 << 30])
def test_a_stores_error_is_not_taken_for_damage(tmp_path, block_bytes):
    class Failing(MemoryFile):
        def read(self, start, stop):
            if start < self.size - 20_000:
                raise sl.StorageError("the network is down")
            return super().read(start, stop)

    table = pa.table({"a": np.random.default_rng(0).random(400_000)})
    shard = shard_at(saved(tmp_path, "a.parquet", parquet(table)))
    with pytest.raises(sl.StorageError, match="network is down"):
        decoded(shard, Failing(shard.entry), block_bytes=block_bytes)
