import datetime
import io
import pickle
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import deltalake
import fsspec
import lance
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from PIL import Image

import streamload as sl
from tests.support import batches, ids, plain, through_json

ID = ds.field("id")
SMALL = {"batch_size": 16, "shuffle": True, "pool": "16kB"}


def table(start=0, stop=600):
    numbers = range(start, stop)
    return pa.table(
        {
            "id": pa.array(numbers, pa.int64()),
            "text": pa.array([f"row {i}" for i in numbers], pa.string()),
            "part": pa.array([i % 3 for i in numbers], pa.int32()),
        }
    )


def hive(folder, format="parquet"):
    options = {"partitioning": ["part"], "partitioning_flavor": "hive", "max_rows_per_group": 50}
    ds.write_dataset(table(), folder, format=format, preserve_order=True, **options)
    return ds.dataset(folder, format=format, partitioning="hive")


def evolved_lance(folder):
    data = lance.write_dataset(table(), folder, max_rows_per_file=250)
    data.delete("id % 7 = 0")
    data.add_columns({"twice": "id * 2"})
    data.add_columns(pa.field("nothing", pa.string()))
    data.alter_columns({"path": "text", "name": "words"})
    return data


def lance_with_defaults(folder):
    evolved_lance(folder)
    return lance.dataset(folder, default_scan_options={"filter": "id > 300", "with_row_id": True})


def evolved_delta(folder):
    deltalake.write_deltalake(folder, table(0, 400), partition_by=["part"])
    later = table(400).append_column("added", pa.array(["new"] * 200))
    deltalake.write_deltalake(folder, later, mode="append", schema_mode="merge")
    deltalake.DeltaTable(folder).delete("id < 10")
    return deltalake.DeltaTable(folder).to_pyarrow_dataset()


def uneven_files(folder):
    folder.mkdir()
    pq.write_table(table(0, 300).drop_columns("text"), folder / "a.parquet", row_group_size=70)
    pq.write_table(table(0, 0), folder / "b.parquet")
    pq.write_table(table(300).set_column(0, "id", pa.array(range(300, 600), pa.int16())), folder / "c.parquet")
    return ds.dataset(folder, schema=table().schema)


def with_nan(folder):
    ds.write_dataset(table().append_column("score", [[1.0, np.nan, 2.0, 3.0] * 150]), folder, format="parquet")
    return ds.dataset(folder).filter(ds.field("score") > 0)


def in_a_buffer(_):
    pq.write_table(table(), sink := pa.BufferOutputStream(), row_group_size=100)
    format = ds.ParquetFileFormat()
    return ds.FileSystemDataset([format.make_fragment(sink.getvalue())], table().schema, format)


def union_of_filtered(folder):
    if not hasattr(ds, "FilteredDataset"):
        pytest.skip("this pyarrow has no unions of filtered data sets")
    return ds.dataset([hive(folder).filter(ID < 200), ds.dataset(table(600, 900)).filter(ID > 700)]).filter(ID > 50)


class OwnFragment(ds.Fragment):
    def __init__(self, rows, count=None):
        self.rows, self.count = rows, len(rows) if count is None else count

    def __reduce__(self):
        return OwnFragment, (self.rows, self.count)

    def count_rows(self):
        return self.count

    def to_batches(self, columns):
        return self.rows.select(columns).to_batches(7)


class OwnDataset(ds.Dataset):
    schema = table().schema

    def __init__(self, *fragments):
        self.fragments = fragments

    def get_fragments(self):
        return iter(self.fragments)

    def to_table(self):
        return pa.concat_tables(each.rows for each in self.fragments)


KINDS = {
    "hive": hive,
    "ipc": lambda folder: hive(folder, "ipc"),
    "csv": lambda folder: hive(folder, "csv").filter(ID > 40),
    "filtered": lambda folder: hive(folder).filter(ds.field("part") != 1).filter((ID > 200) & (ID != 300)),
    "some partitions": lambda folder: hive(folder).filter(ds.field("part") != 1),
    "nan, which statistics leave out": with_nan,
    "uneven files": uneven_files,
    "buffer": in_a_buffer,
    "views": lambda _: ds.dataset(table().set_column(1, "text", table()["text"].cast(pa.string_view()))),
    "memory": lambda _: ds.dataset(table().to_batches(250)).filter(ID > 280),
    "union": lambda folder: ds.dataset([hive(folder), ds.dataset(table(600, 700).drop_columns("text"))]),
    "union of filtered": union_of_filtered,
    "lance": evolved_lance,
    "lance with defaults": lance_with_defaults,
    "delta": evolved_delta,
    "own": lambda _: OwnDataset(OwnFragment(table(0, 500)), OwnFragment(table(0, 0)), OwnFragment(table(500))),
}


@pytest.fixture(scope="module", params=KINDS)
def dataset(request, tmp_path_factory):
    return KINDS[request.param](tmp_path_factory.mktemp("arrow") / "data")


def test_the_rows_are_those_of_to_table_also_after_pickling(dataset):
    expected, data = dataset.to_table().to_pylist(), sl.wrap(dataset)
    assert plain(list(data)) == plain(list(pickle.loads(pickle.dumps(data)))) == expected
    assert data.count() == len(sl.Loader(dataset, batch_size=1)) == len(expected)
    assert plain(list(data.select("part", "id").take(260))) == [
        {"part": row["part"], "id": row["id"]} for row in expected[:260]
    ]


def test_ranks_share_the_rows_and_resume_exactly(dataset):
    def loader(rank):
        return sl.Loader(sl.wrap(dataset).select("id"), ranks=sl.Ranks(rank, 2, uneven="exact"), **SMALL)

    first, second, expected = ids(loader(0)), ids(loader(1)), dataset.to_table()["id"].to_pylist()
    assert sorted(first + second) == sorted(expected)
    assert first != sorted(first) and abs(len(first) - len(second)) <= 16
    with loader(1) as stopped:
        before, state = ids(stopped, 4), through_json(stopped.state_dict())
    (restored := loader(1)).load_state_dict(state)
    assert before + ids(restored) == second


@pytest.mark.parametrize("kind", ["parquet", "lance", "memory"])
def test_values_have_the_types_that_read_gives(tmp_path, kind):
    rows = [
        {
            "id": i,
            "tokens": np.arange(i + 1, dtype=np.uint16),
            "mel": np.full((i + 1, 2), i, np.float32),
            "listed": [i, 2],
            "meta": {"url": f"u{i}", "at": datetime.datetime(2020, 1, 1 + i)},
            "raw": bytes(i),
        }
        for i in range(5)
    ]
    stored = sl.wrap(rows).save(tmp_path / "saved", format="parquet")
    dataset = ds.dataset(sorted(map(str, (tmp_path / "saved").glob("*.parquet"))))
    if kind != "parquet":
        whole = dataset.to_table()
        dataset = ds.dataset(whole) if kind == "memory" else lance.write_dataset(whole, tmp_path / "lance")
    assert repr(list(sl.wrap(dataset))) == repr(list(stored))
    assert list(sl.wrap(dataset).select("meta.url")) == [{"meta.url": f"u{i}"} for i in range(5)]


@pytest.mark.parametrize("kind", ["lance", "parquet"])
def test_one_large_fragment_is_entered_in_its_middle_and_only_for_the_selected_columns(tmp_path, kind):
    noise = np.random.default_rng(0).bytes(8_000_000)
    blobs = pa.array([noise[at : at + 2000] for at in range(0, len(noise), 2000)])
    rows, counted = pa.table({"id": np.arange(4000), "blob": blobs}), []
    if kind == "lance":
        dataset = lance.write_dataset(rows, tmp_path)
    else:
        pq.write_table(rows, tmp_path / "a.parquet", row_group_size=100)

        class Counting(io.FileIO):
            def read(self, size=-1):
                counted.append(len(found := super().read(size)))
                return found

        class Handler(pyarrow.fs.FSSpecHandler):
            def open_input_file(self, path):
                return pa.PythonFile(stack.enter_context(Counting(path)), "r")

        filesystem = pyarrow.fs.PyFileSystem(Handler(fsspec.filesystem("file")))
        dataset = ds.dataset(str(tmp_path / "a.parquet"), filesystem=filesystem, schema=rows.schema)

    def bytes_read():
        found = dataset.io_stats_incremental().read_bytes if kind == "lance" else sum(counted)
        counted.clear()
        return found

    def loader():
        return sl.Loader(dataset, batch_size=100, pool="500kB", ranks=sl.Ranks(1, 2))

    with ExitStack() as stack:
        with loader() as stopped:
            assert ids(stopped, 15) == list(range(2000, 3500))
            state = stopped.state_dict()
        bytes_read()
        (restored := loader()).load_state_dict(state)
        assert ids(restored) == list(range(3500, 4000))
        assert 1_000_000 <= bytes_read() < 3_000_000
        assert ids(sl.Loader(sl.wrap(dataset).select("id"), batch_size=100)) == list(range(4000))
        assert bytes_read() < 300_000


@pytest.mark.parametrize("format", ["parquet", "ipc", "csv"])
def test_a_file_that_must_be_read_from_its_start_is_shared_and_resumed_too(tmp_path, format):
    ds.write_dataset(table(0, 5000), tmp_path, format=format)

    def loader(rank):
        data = ds.dataset(tmp_path, format=format).filter(ID >= 1000)
        return sl.Loader(data, batch_size=100, pool="16kB", ranks=sl.Ranks(rank, 2))

    with loader(1) as stopped:
        before, state = ids(stopped, 7), stopped.state_dict()
    (restored := loader(1)).load_state_dict(state)
    assert (ids(loader(0)), before + ids(restored)) == (list(range(1000, 3000)), list(range(3000, 5000)))


def test_a_fragment_in_memory_is_pickled_without_the_rest_of_its_table():
    source = sl.wrap(ds.dataset(table(0, 50_000).to_batches(500))).branches[0].source
    assert len(pickle.dumps(replace(source, shards=source.shards[:1]))) < 20_000


def test_transforms_and_mixes_work_as_on_other_shards(tmp_path):
    data = sl.wrap(hive(tmp_path / "hive"))
    train, held_out = ([row["id"] for row in side] for side in data.split(0.2))
    assert sorted(train + held_out) == list(range(600))
    assert held_out == [row["id"] for row in sl.read(tmp_path / "hive").split(0.2)[1]]
    one_part = sl.wrap(ds.dataset(tmp_path / "hive", partitioning="hive").filter(ds.field("part") == 1))
    assert [row["id"] for row in one_part.split(0.2)[1]] == [i for i in held_out if i % 3 == 1]
    assert data.select("id").windows(3).head(1)[0]["id"].tolist() == [0, 3, 6]
    assert data.rename({"text": "words"}).head(1)[0]["words"] == "row 0"
    other = lance.write_dataset(table(600, 1200), tmp_path / "lance")
    mixed = ids(sl.Loader(sl.mix([data, other], weights=[1, 1]), **SMALL))
    assert len(set(mixed)) == len(mixed) and 500 < sum(i < 600 for i in mixed) <= 600 < len(mixed)
    Image.new("RGB", (4, 2), (9, 8, 7)).save(png := io.BytesIO(), "png")
    pictures = lance.write_dataset(pa.table({"png": [png.getvalue()] * 2}), tmp_path / "pictures")
    decoded = sl.wrap(pictures).decode({"png": sl.Image()}).head(1)[0]["png"]
    assert decoded.shape == (3, 2, 4) and decoded[:, 0, 0].tolist() == [9, 8, 7]


def test_a_data_set_without_fragments_has_no_rows(tmp_path):
    for empty in (hive(tmp_path / "a").filter(ds.field("part") == 9), lance.write_dataset(table(0, 0), tmp_path / "b")):
        assert (list(sl.wrap(empty)), sl.wrap(empty).count()) == ([], 0)


def state_after(dataset, steps=5):
    with sl.Loader(dataset, **SMALL) as loader:
        return ids(loader, steps), loader.state_dict()


def assert_refused(dataset, state):
    with pytest.raises(sl.StateError, match="the data's shard"):
        sl.Loader(dataset, **SMALL).load_state_dict(state)


def test_a_restore_on_another_lance_version_is_refused_but_one_on_a_copy_is_not(tmp_path):
    data = lance.write_dataset(table(), tmp_path / "a", max_rows_per_file=200)
    everything, (before, state) = ids(sl.Loader(data, **SMALL)), state_after(data)
    data.delete("id = 300")
    assert_refused(data, state)
    assert_refused(lance.write_dataset(table(), tmp_path / "a", mode="overwrite", max_rows_per_file=200), state)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (restored := sl.Loader(lance.dataset(tmp_path / "b", version=1), **SMALL)).load_state_dict(state)
    assert before + ids(restored) == everything


def test_a_restore_that_is_not_strict_goes_on_into_appended_fragments(tmp_path):
    before, state = state_after(lance.write_dataset(table(), tmp_path, max_rows_per_file=200))
    restored = sl.Loader(lance.write_dataset(table(600, 700), tmp_path, mode="append"), **SMALL)
    restored.load_state_dict(state, strict=False)
    assert sorted(before + ids(restored)) == list(range(700))


def test_a_restore_on_other_files_another_filter_or_another_table_is_refused(tmp_path):
    data, many = hive(tmp_path), list(range(100, 400))
    assert_refused(data.filter(ID.isin([*many[:150], 0, *many[151:]])), state_after(data.filter(ID.isin(many)))[1])
    assert_refused(data.filter(ID > 5), state := state_after(data)[1])
    shutil.copy(tmp_path / "part=0/part-0.parquet", tmp_path / "part=1/part-0.parquet")
    assert_refused(ds.dataset(tmp_path, partitioning="hive"), state)
    assert_refused(ds.dataset(table(1, 601)), state_after(ds.dataset(table()))[1])


def test_errors_name_the_fragment_and_the_row(tmp_path):
    data = sl.wrap(lance.write_dataset(table(), tmp_path / "lance", max_rows_per_file=250))
    with pytest.raises(ZeroDivisionError, match=r"row 50 of \S+lance/fragment 1"):
        list(data.map(lambda row: 1 // (int(row["id"]) - 300)))
    with pytest.raises(sl.FieldError, match=r"fragment 0 has no column 'txt'; it has 'id', 'text', 'part'"):
        list(data.select("txt"))
    pq.write_table(table(), path := tmp_path / "a.parquet", row_group_size=200)
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(1).column(0).data_page_offset)
        file.write(b"\xff" * 20)
    assert sl.wrap(ds.dataset(path)).count() == 600
    with pytest.raises(sl.ShardError, match=r"cannot read \S+a.parquet from row 200 on"):
        list(sl.wrap(ds.dataset(path)))


@pytest.mark.parametrize(("count", "word"), [(599, "more"), (595, "more"), (601, "fewer")])
def test_a_fragment_that_miscounts_its_rows_is_an_error(count, word):
    with pytest.raises(sl.ShardError, match=f"fragment 0 from row .* {word} rows than it has counted"):
        batches(sl.Loader(OwnDataset(OwnFragment(table(), count)), batch_size=8, pool="1kB"))


def test_a_file_that_is_replaced_or_removed_is_an_error(tmp_path):
    data = sl.wrap(dataset := hive(tmp_path))
    pq.write_table(table(0, 5), tmp_path / "part=1/part-0.parquet")
    with pytest.raises(sl.ShardError, match=r"part=1/part-0.parquet has changed since it was wrapped"):
        list(data)
    (tmp_path / "part=2/part-0.parquet").unlink()
    with pytest.raises(sl.NotFoundError, match=r"part=2/part-0.parquet: there is no such file"):
        sl.wrap(dataset)


def test_what_cannot_be_read_by_fragments_is_refused(tmp_path):
    class OnlyScans(ds.Dataset):
        def __init__(self):
            pass

    with pytest.raises(TypeError, match="OnlyScans: it does not implement get_fragments"):
        sl.wrap(OnlyScans())
    with pytest.raises(ValueError, match="read as shards, so it takes no order="):
        sl.wrap(lance.write_dataset(table(), tmp_path), order=[1, 0])
    with pytest.raises(ValueError, match="'limit' in its default_scan_options"):
        sl.wrap(lance.dataset(tmp_path, default_scan_options={"limit": 5}))


@pytest.mark.thorough
def test_wrapping_other_data_imports_neither_pyarrow_dataset_nor_lance():
    code = "import sys, streamload; streamload.wrap([1]); assert not {'pyarrow.dataset', 'lance'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
