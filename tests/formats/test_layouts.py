"""Folders as other tools leave them."""

import json

import pytest

import streamload as sl
from tests.formats.layouts import found, made, names
from tests.formats.shards import saved

OLD, NEW = (f"city=a%20b/part-00000-{digit * 8}-1111-2222-3333-444444444444-c000.snappy.parquet" for digit in "01")


def commit(table, number, *actions):
    saved(table, f"_delta_log/{number:020}.json", "\n".join(map(json.dumps, actions)).encode())


def file(action, name, **more):
    return {action: {"path": name.replace("%", "%25"), **more}}


def test_a_delta_table_is_read_only_while_all_its_files_are_live(tmp_path):
    table = made(tmp_path / "table", OLD, NEW)
    commit(table, 0, {"metaData": {"configuration": {}}}, file("add", OLD))
    commit(table, 1, file("add", NEW))
    assert names(table) == names(table / "*/*.parquet") == [OLD, NEW]
    commit(table, 2, file("remove", OLD))
    for path in (tmp_path, table, table / "*/*.parquet", table / "city=a%20b"):
        with pytest.raises(sl.StreamloadError, match=r"table is a Delta table.*00000000-1111.*file_uris"):
            names(path)
    assert [shard.partition for shard in found(table / NEW)] == [(("city", "a b"),)]
    (table / OLD).unlink()
    assert names(table) == [NEW]


@pytest.mark.parametrize(
    ("number", "action", "message"),
    [
        (0, file("add", NEW, deletionVector={"cardinality": 1}), "marks rows as deleted"),
        (0, {"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "other names"),
        (0, {"commitInfo": {}}, "file_uris"),
        (0, [], "cannot be read"),
        (7, file("add", NEW), "file_uris"),
    ],
)
def test_a_delta_table_whose_files_may_not_be_its_rows_is_refused(tmp_path, number, action, message):
    commit(made(tmp_path, NEW), number, action)
    with pytest.raises(sl.StreamloadError, match=message):
        names(tmp_path)


def test_an_iceberg_table_is_read_only_while_all_its_files_are_live(tmp_path):
    def version(number, live):
        table = {"current-snapshot-id": 5, "snapshots": [{"snapshot-id": 5, "summary": {"total-data-files": live}}]}
        saved(tmp_path, f"metadata/v{number}.metadata.json", json.dumps(table).encode())

    made(tmp_path, "data/id_bucket=0/a.parquet", "data/id_bucket=1/a.parquet", "metadata/snap-5.avro")
    version(9, "2")
    assert [shard.partition for shard in found(tmp_path)] == [(), ()]
    version(10, "1")
    with pytest.raises(sl.StreamloadError, match=r"Iceberg table.*plan_files"):
        names(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a.parquet .hoodie/hoodie.properties", "Hudi table"),
        ("t.lance/data/a.lance t.lance/_versions/1.manifest", "t.lance is a Lance table"),
        ("bucket-0/a.parquet snapshot/snapshot-1", "Paimon table"),
        ("ducklake-1.parquet ducklake-2-delete.parquet", "DuckLake table"),
        ("part-0.parquet _temporary/0/task/part-1.parquet", "unfinished"),
        ("cuts.000000.jsonl.gz recording.000000.tar", r"cuts.000000.jsonl.gz, recording.000000.tar.*\*cuts\*"),
        ("cuts.000000.jsonl.gz label.000000.jsonl.gz", "Lhotse"),
        ("a_recordings_train.jsonl.gz a_supervisions_train.jsonl.gz", "Lhotse"),
        ("audio_0.tar manifest.jsonl", "manifest.jsonl, which seems to describe"),
        ("0.jpg 0.txt", "0.txt beside 0.jpg"),
        ("train.tsv clip_durations.tsv", "also clip_durations.tsv"),
        ("README.txt", "no shard"),
        ("documents/a.jsonl.gz attributes/a.jsonl.gz", "read the folder documents"),
    ],
)
def test_a_folder_with_more_than_its_samples_is_refused_by_name(tmp_path, files, message):
    with pytest.raises((sl.StreamloadError, ValueError), match=message):
        names(made(tmp_path, *files.split()))


@pytest.mark.parametrize(
    ("shards", "others", "format"),
    [
        ("00000.tar", "00000.parquet 00000_stats.json", None),
        ("00000.parquet", "00000.tar 00000_stats.json", "parquet"),
        ("a.json", "dataset_info.json config.json", None),
        ("info.json", "", None),
        ("a.parquet", "metadata.jsonl", None),
        ("metadata.jsonl", "0.jpg 0.txt", None),
        ("recording.000000.tar", "cuts.000000.jsonl.gz", "tar"),
        ("cuts.000000.jsonl.gz cuts.000001.jsonl.gz", "", None),
        ("books.000000.jsonl.gz wiki.000000.jsonl.gz", "", None),
        ("google/a.jsonl meta/a.jsonl", "meta/info.json", None),
        ("a.parquet", "labels.csv notes.txt", None),
        ("a.csv b.TSV.gz", "notes.txt dataset-metadata.json", None),
        ("a.txt license-plates.txt", "README.txt LICENSE.txt requirements.txt config.json", None),
        ("a.csv", "clips/a.mp3", "tsv"),
        ("moby_dick.txt test_pilot.txt", "", None),
        ("a.jsonl", "tar text", None),
        ("train.parquet", "train.csv training.txt test.py", None),
        ("a.md", "README.md", "text"),
        ("a.h5 b/notice.h5", "README.md SHA256SUMS a.h5.md5 dataset_info.json .git/HEAD", iter),
        ("part-0.txt part-1", "README.txt", "jsonl"),
    ],
)
def test_a_folder_gives_its_shards_alone(tmp_path, shards, others, format):
    assert names(made(tmp_path, *shards.split(), *others.split()), format=format) == shards.split()


def test_a_lerobot_folder_gives_its_steps(tmp_path):
    steps = "data/chunk-000/file-000.parquet"
    root = made(
        tmp_path / "arm", steps, "meta/episodes/chunk-000/file-000.parquet", "meta/tasks.parquet", "videos/a.mp4"
    )
    info = saved(root, "meta/info.json", b'{"codebase_version": "v3.0", "splits": {"train": "0:2"}}')
    assert [(shard.name, shard.lerobot.name) for shard in found(root, split="train")] == [(steps, str(info))]
    assert names(tmp_path) == [f"arm/{steps}"]
    with pytest.raises(ValueError, match="read the folder data"):
        names(root / "**/*.parquet")
    saved(root, "meta/info.json", b'{"codebase_version": "v2.1"}')
    with pytest.raises(sl.StreamloadError, match=r"LeRobot v2\.1.*arm/data"):
        names(root)


def test_common_voice_gives_its_splits_without_its_other_tables(tmp_path):
    made(tmp_path, "train.tsv", "dev.tsv", "test.tsv", "validated.tsv", "clip_durations.tsv", "clips/a.mp3")
    assert names(tmp_path, split="validation") == ["dev.tsv"]
    assert names(tmp_path, split="all") == ["dev.tsv", "test.tsv", "train.tsv"]
    with pytest.raises(ValueError, match=r"splits validation, test, train, and also clip_durations\.tsv, validated"):
        sl.read(tmp_path)
