"""Delta and Iceberg tables, as their own libraries write them."""

import datetime
import json
import pickle
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamload as sl
from tests.formats.layouts import made, names
from tests.storage.stores import on_gcs_mock, on_nginx
from tests.support import plain

deltalake = pytest.importorskip("deltalake")
SqlCatalog = pytest.importorskip("pyiceberg.catalog.sql").SqlCatalog
manifest = pytest.importorskip("pyiceberg.manifest")
types = pytest.importorskip("pyiceberg.types")

DAY = datetime.date(2024, 1, 2)
ROWS = [{"id": i, "code": ["007", "7", "a b/c%", None][i % 4], "day": DAY} for i in range(8)]


def rows(path, **options):
    return sorted(plain(list(sl.read(path, **options))), key=lambda row: row["id"])


def ids(path, **options):
    return [row["id"] for row in rows(path, **options)]


def commit(table, *actions):
    number = deltalake.DeltaTable(table).version() + 1
    (table / f"_delta_log/{number:020}.json").write_text("\n".join(map(json.dumps, actions)))


def added(path, **more):
    partition = {"code": "042", "day": "2020-05-06"}
    return {
        "add": {"path": path, "size": 1, "modificationTime": 1, "dataChange": True, "partitionValues": partition} | more
    }


@pytest.fixture
def delta(tmp_path):
    """Its row 0 was deleted, and the file that held it is still there."""
    table = tmp_path / "my tables" / "events"
    deltalake.write_deltalake(table, pa.Table.from_pylist(ROWS), partition_by=["code", "day"])
    deltalake.DeltaTable(table).delete("id = 0")
    return table


@pytest.fixture
def iceberg(tmp_path):
    """The same for Iceberg."""
    catalog = SqlCatalog("catalog", uri="sqlite:///:memory:")
    catalog.create_namespace("data")
    table = catalog.create_table("data.events", pa.Table.from_pylist(ROWS).schema, location=f"file://{tmp_path}/events")
    with table.update_spec() as spec:
        spec.add_identity("code")
    table.append(pa.Table.from_pylist(ROWS))
    table.delete("id = 0")
    yield table
    catalog.close()


def test_a_delta_table_gives_its_live_rows_with_the_logs_partitions_by_any_path(delta, monkeypatch):
    (delta.parent / "notes.csv").write_text("a,b\n1,2\n")
    for path in (delta, delta.parent, delta / "**/*.parquet", deltalake.DeltaTable(delta).file_uris()):
        assert rows(path) == ROWS[1:]
    assert rows(delta / "code=007") == rows(delta / "code=007/*/*") == [ROWS[4]]
    assert rows(delta, columns=["code", "id"])[3] == {"code": "007", "id": 4}
    assert plain(list(pickle.loads(pickle.dumps(sl.read(delta / "code=007"))))) == [ROWS[4]]
    assert ids(delta, format=lambda file: pq.read_table(file).to_pylist()) == list(range(1, 8))
    monkeypatch.chdir(delta / "code=007")
    assert rows(".") == rows("*/*.parquet") == [ROWS[4]]


@pytest.mark.parametrize("place", ["ab/x.parquet", "_hidden/x", "{table}/x.parquet", "file://{outside}/x.parquet"])
def test_a_delta_file_may_lie_anywhere(delta, tmp_path, place):
    place = place.format(table=delta, outside=tmp_path)
    (file := delta / place.removeprefix("file://")).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"ID": [8], "code": ["stale"], "other": [1]}), file)
    commit(delta, added(place.replace(" ", "%20")))
    assert rows(delta) == [*ROWS[1:], {"id": 8, "code": "042", "day": datetime.date(2020, 5, 6)}]


def test_a_delta_table_is_read_from_its_checkpoint_once_the_start_of_its_log_is_gone(delta):
    deltalake.DeltaTable(delta).create_checkpoint()
    (delta / f"_delta_log/{0:020}.json").unlink()
    new = {"id": 8, "code": "7", "day": DAY, "score": 0.5}
    deltalake.write_deltalake(delta, pa.Table.from_pylist([new]), mode="append", schema_mode="merge")
    assert rows(delta) == [*({**row, "score": None} for row in ROWS[1:]), new]


def test_a_gap_in_a_delta_log_is_an_error(delta):
    deltalake.DeltaTable(delta).delete("id = 1")
    (delta / f"_delta_log/{1:020}.json").unlink()
    with pytest.raises(sl.StreamloadError, match="cannot read the Delta table"):
        sl.read(delta)


def test_a_missing_live_file_is_an_error_wherever_it_would_have_been_read(delta):
    next((delta / "code=7").rglob("*.parquet")).unlink()
    for path in (delta, delta / "*/*/*.parquet"):
        with pytest.raises(sl.NotFoundError, match=r"code=7/.* is a live file of the table .*events, and is missing"):
            sl.read(path)
    assert ids(delta / "code=007") == ids(delta / "code=0*/*/*") == [4]


def test_a_list_of_all_a_tables_files_is_refused_and_one_of_an_older_version_is_read(delta):
    with pytest.raises(sl.StreamloadError, match=r"every live file of the table .* deleted or rewritten"):
        sl.read(sorted(delta.rglob("*.parquet")))
    assert ids(deltalake.DeltaTable(delta, version=0).file_uris()) == list(range(8))


def test_a_link_to_a_table_is_read_and_one_into_it_is_refused(delta, tmp_path):
    (tmp_path / "whole").symlink_to(delta)
    (tmp_path / "part").symlink_to(delta / "code=007")
    assert rows(tmp_path / "whole") == ROWS[1:] and rows(tmp_path / "whole/code=007") == [ROWS[4]]
    with pytest.raises(sl.StreamloadError, match="is a link into the table"):
        sl.read(tmp_path / "part")


def test_tables_as_splits_stay_apart(delta):
    shutil.move(delta, delta.with_name("train"))
    deltalake.write_deltalake(delta.with_name("test"), pa.table({"id": [100]}))
    assert ids(delta.parent, split="test") == [100]
    with pytest.raises(ValueError, match="test, train"):
        sl.read(delta.parent)


VECTOR = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 4, "sizeInBytes": 40, "cardinality": 6}


def protocol(feature):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": versions | {"readerFeatures": [feature], "writerFeatures": [feature]}}


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ([protocol("deletionVectors"), added("x.parquet", deletionVector=VECTOR)], "deletion vectors mark rows"),
        ([protocol("fromTheFuture")], "fromTheFuture"),
        ([added("s3://bucket/x.parquet")], "lies in another store"),
    ],
)
def test_what_cannot_be_honoured_in_a_delta_table_is_refused_also_by_name(delta, actions, message):
    files = deltalake.DeltaTable(delta).file_uris()
    commit(delta, *actions)
    for path in (delta, files):
        with pytest.raises(sl.StreamloadError, match=f"Delta table.*{message}.*Export"):
            sl.read(path)


def test_deletion_vectors_that_are_only_switched_on_do_no_harm(delta):
    commit(delta, protocol("deletionVectors"))
    assert rows(delta) == ROWS[1:]


def test_a_delta_table_with_column_mapping_is_refused(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"id": [1]}), configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(sl.StreamloadError, match="column mapping"):
        sl.read(tmp_path)


@pytest.mark.parametrize(("extra", "library"), [("delta", "deltalake"), ("iceberg", "pyiceberg.io.pyarrow")])
def test_without_its_extra_a_table_is_an_error_that_names_it(request, tmp_path, monkeypatch, extra, library):
    request.getfixturevalue(extra)
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"streamload.formats.tables.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"streamload\[{extra}\]"):
        sl.read(tmp_path)


def test_an_iceberg_table_gives_its_live_rows_by_any_path_and_after_a_move(iceberg, tmp_path):
    moved = shutil.move(tmp_path / "events", tmp_path / "moved")
    for path in (moved, tmp_path, moved / "data", moved / "data/*/*.parquet"):
        assert rows(path) == ROWS[1:]
    assert rows(moved / "data/code=007") == [ROWS[4]]
    next((moved / "data/code=7").iterdir()).unlink()
    with pytest.raises(sl.NotFoundError, match="live file"):
        sl.read(moved / "data")


def test_icebergs_columns_go_by_their_ids(iceberg, tmp_path):
    def change(action):
        with iceberg.update_schema() as schema:
            action(schema)

    member = types.NestedField(100, "old", types.LongType())
    change(lambda schema: schema.add_column("meta", types.StructType(member)).add_column("n", types.IntegerType()))
    iceberg.append(pa.Table.from_pylist([{"id": 8, "meta": {"old": 1}, "n": 5}], iceberg.schema().as_arrow()))
    change(lambda schema: schema.delete_column("day").rename_column("code", "kind").rename_column("meta.old", "new"))
    change(lambda schema: schema.add_column("day", types.LongType()).add_column(("meta", "old"), types.LongType()))
    change(lambda schema: schema.update_column("n", types.LongType()))
    iceberg.append(pa.Table.from_pylist([{"id": 9, "day": 3, "n": 2**40}], iceberg.schema().as_arrow()))

    expected = sorted(iceberg.scan().to_arrow().to_pylist(), key=lambda row: row["id"])
    assert expected[-2] == {"id": 8, "kind": None, "meta": {"new": 1, "old": None}, "n": 5, "day": None}
    assert rows(tmp_path / "events") == expected
    assert rows(tmp_path / "events", columns=["id", "meta.new"])[-2] == {"id": 8, "meta.new": 1}
    assert {type(row["n"]) for row in sl.read(tmp_path / "events") if row["id"] >= 8} == {int}
    with pytest.raises(sl.FieldError, match=r"no column 'code'.*'kind'"):
        rows(tmp_path / "events", columns=["code"])


def test_a_file_that_was_added_to_iceberg_goes_by_the_name_mapping_and_its_partition(iceberg, tmp_path):
    pq.write_table(pa.table({"id": [8], "code": ["x"], "day": [DAY]}), file := tmp_path / "outside.parquet")
    iceberg.add_files([f"file://{file}"])
    pq.write_table(pa.table({"id": [8], "day": [DAY]}), file)  # as Hive leaves a partition's column out
    with iceberg.update_schema() as schema:
        schema.rename_column("day", "date")
    assert rows(tmp_path / "events")[-1] == {"id": 8, "code": "x", "date": DAY}


@pytest.mark.parametrize("content", ["POSITION_DELETES", "EQUALITY_DELETES"])
def test_an_iceberg_table_with_delete_files_is_refused(iceberg, tmp_path, content):
    [task] = iceberg.scan("code = '007'").plan_files()
    pq.write_table(pa.table({"file_path": [task.file.file_path], "pos": [0]}), file := tmp_path / "deletes.parquet")
    sizes = {"record_count": 1, "file_size_in_bytes": file.stat().st_size, "file_format": task.file.file_format}
    kind = manifest.DataFileContent[content]
    deletes = manifest.DataFile.from_args(content=kind, file_path=str(file), partition=task.file.partition, **sizes)
    deletes.spec_id = task.file.spec_id
    with iceberg.transaction() as change, change.update_snapshot().fast_append() as snapshot:
        snapshot.append_data_file(deletes)
    with pytest.raises(sl.StreamloadError, match=r"Iceberg table.*delete.*Export"):
        sl.read(tmp_path / "events/data")


def test_where_a_failed_commit_leaves_two_newest_versions_the_catalog_must_tell(iceberg, tmp_path):
    *_, before, newest = sorted((tmp_path / "events/metadata").glob("*.json"))
    shutil.copy(before, newest.with_name(f"{newest.name[:6]}failed.metadata.json"))
    with pytest.raises(sl.StreamloadError, match="metadata_location"):
        sl.read(tmp_path / "events")
    assert rows(iceberg.metadata_location) == ROWS[1:]
    assert rows(before) == ROWS


UUID = "00000000-1111-2222-3333-444444444444"


@pytest.mark.parametrize(
    ("file", "mark", "message"),
    [
        (f"a/{UUID}-0_1-2-3_2024.parquet", ".hoodie/hoodie.properties", "Hudi"),
        (f"bucket-0/data-{UUID}-0.parquet", "snapshot/snapshot-1", "Paimon"),
        (f"a/ducklake-{UUID}.parquet", f"a/ducklake-{UUID}-delete.parquet", "DuckLake"),
        (f"k=1/part-00000-{UUID}-c000.json", "_temporary/0/task/part-1.json", "unfinished"),
    ],
)
def test_other_tools_tables_are_refused_from_a_glob_or_a_part_too_but_not_by_name(tmp_path, file, mark, message):
    made(tmp_path, file, mark)
    for path in (tmp_path / "*/*", (tmp_path / file).parent):
        with pytest.raises(sl.StreamloadError, match=message):
            names(path)
    assert len(names(tmp_path / file)) == 1


@pytest.mark.parametrize("publish", [on_nginx, on_gcs_mock])
@pytest.mark.parametrize(("tool", "part"), [("delta", "code=007/*/*.parquet"), ("iceberg", "data/code=007/")])
def test_a_remote_table_is_read_through_the_data_sets_own_store(request, tmp_path, publish, tool, part):
    request.getfixturevalue(tool)
    url, options = publish(next(tmp_path.rglob("events")), request.getfixturevalue)
    assert rows(f"{url}/", storage=options) == ROWS[1:]
    assert rows(f"{url}/{part}", storage=options) == [ROWS[4]]
