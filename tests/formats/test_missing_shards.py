"""Folders and globs that would give only a part of their samples."""

import pytest

import streamload as sl
from tests.formats.layouts import made, names
from tests.formats.shards import saved


@pytest.mark.parametrize(
    ("files", "missing"),
    [
        ("train-00000-of-00003.parquet train-00002-of-00003.parquet", "train-00001-of-00003"),
        ("data/train-00000-of-00003-1f.parquet data/train-00001-of-00003-2e.parquet", "train-00002-of-00003"),
        ("a-00001-of-00003.jsonl a-00002-of-00003.jsonl", "a-00000-of-00003"),
        ("a_1_of_3.csv a_3_of_3.csv", "a_2_of_3"),
        ("c4.00000-of-01024.json.gz", "c4.00001-of-01024"),
        ("part0of2.tar part2of2.tar", "part1of2"),
        ("de/a-0-of-2.jsonl de/a-1-of-2.jsonl en/a-0-of-2.jsonl", "a-1-of-2"),
    ],
)
def test_a_gap_in_numbered_shards_is_an_error(tmp_path, files, missing):
    made(tmp_path, *files.split())
    for path in (tmp_path, tmp_path / "**/*.*"):
        with pytest.raises(sl.NotFoundError, match=f"{missing} is missing"):
            sl.read(path)
    sl.read([tmp_path / name for name in files.split()])


@pytest.mark.parametrize(
    "files",
    [
        "a-00001-of-00002.jsonl a-00002-of-00002.jsonl",
        "a-0-of-1.jsonl a-1-of-1.jsonl",
        "0/a-0-of-2.jsonl 1/a-1-of-2.jsonl",
        "top-100-of-2019.csv top-100-of-2020.csv",
    ],
)
def test_whole_series_are_read(tmp_path, files):
    assert names(made(tmp_path, *files.split())) == files.split()


def test_a_part_that_is_picked_on_purpose_is_read(tmp_path):
    made(tmp_path, "train-00001-of-00004.jsonl", "train-00002-of-00004.jsonl", "test-00000-of-00001.jsonl")
    for pattern in ("train-0000[12]-*", "train-{00001..00002}-of-00004.jsonl", "train-0000{1,2}*"):
        assert len(names(tmp_path / pattern)) == 2
    assert len(names(tmp_path, split="test")) == 1
    for pattern in ("train-0000*", "{train,test}-*.jsonl"):
        with pytest.raises(sl.NotFoundError, match="one of 4 shards, but only 2 were found"):
            sl.read(tmp_path / pattern)


@pytest.mark.parametrize(
    ("files", "format"),
    [
        ("part-0.jsonl part-1.json", None),
        ("part-0.jsonl part-1.json part-2", "jsonl"),
        ("part-0.parquet part-1.csv.gz", None),
        ("2023/part-0.csv 2024/part-0.parquet", None),
    ],
)
def test_shards_that_are_named_alike_may_differ_in_format(tmp_path, files, format):
    made(tmp_path, *files.split(), "stats.csv", "part-9.log")
    assert names(tmp_path, format=format) == names(tmp_path / "**/part-*", format=format) == files.split()


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        ("part-0.jsonl part-1.orc", ""),
        ("part-0.jsonl part-1.jsonl.part", ""),
        ("part-0.parquet part-0.csv part-1.csv", ""),
        ("part-a.parquet part-b.csv", "part-*"),
        ("a.jsonl b.json", "*.json*"),
    ],
)
def test_a_file_that_may_hold_samples_is_not_left_out(tmp_path, files, pattern):
    with pytest.raises(ValueError, match=f"also {files.split()[-1]}, which may hold samples"):
        sl.read(made(tmp_path, *files.split()) / pattern)


@pytest.mark.parametrize("records", [b'[\n {"id": 1}\n]', b'{"id": 1}\n{"id": 2}\n'])
def test_json_beside_json_lines_is_passed_over_only_if_it_holds_no_records(tmp_path, records):
    saved(made(tmp_path, "books.jsonl"), "args.json", b'{\n "seed": 1\n}\n')
    assert names(tmp_path) == ["books.jsonl"]
    saved(tmp_path, "wiki.json", records)
    with pytest.raises(ValueError, match=r"also wiki\.json, which may hold samples"):
        sl.read(tmp_path)
    assert names(tmp_path / "{books,wiki}.json*") == ["books.jsonl", "wiki.json"]


def test_json_beside_json_lines_that_is_too_large_for_settings_is_not_passed_over(tmp_path):
    with (made(tmp_path, "books.jsonl") / "wiki.json").open("wb") as file:
        file.truncate(17 << 20)
    with pytest.raises(ValueError, match=r"also wiki\.json, which may hold samples"):
        sl.read(tmp_path)
