"""Folders as other tools leave them."""

import pytest

import streamload as sl
from tests.formats.layouts import found, made, names
from tests.formats.shards import saved


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a.parquet .hoodie/hoodie.properties", "Hudi table"),
        ("t.lance/data/a.lance t.lance/_versions/1.manifest", "t.lance is a Lance table.*wrap"),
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
    saved(root, "meta/info.json", b'{"codebase_version": "v3.0", "splits": {"train": "0:2", "test": "2:3"}}')
    assert names(root, split="all") == [steps]
    with pytest.raises(sl.StreamloadError, match="splits the data by episodes"):
        names(root)
    saved(root, "meta/info.json", b'{"codebase_version": "v2.1"}')
    with pytest.raises(sl.StreamloadError, match=r"LeRobot v2\.1.*arm/data"):
        names(root)


def test_common_voice_gives_its_splits_without_its_other_tables(tmp_path):
    made(tmp_path, "train.tsv", "dev.tsv", "test.tsv", "validated.tsv", "clip_durations.tsv", "clips/a.mp3")
    assert names(tmp_path, split="validation") == ["dev.tsv"]
    assert names(tmp_path, split="all") == ["dev.tsv", "test.tsv", "train.tsv"]
    with pytest.raises(ValueError, match=r"splits validation, test, train, and also clip_durations\.tsv, validated"):
        sl.read(tmp_path)
