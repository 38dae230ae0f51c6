import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import streamload as sl
from streamload.cli import main
from tests.formats.shards import every_format, saved
from tests.support import samples, write

ROWS = [{"id": i, "meta": {"url": f"u{i}", "size": {"w": i}}, "a.b": i, "a": {"b": -1}} for i in range(6)]
NESTED = ["parquet", "arrow", "arrows", "jsonl.zst"]


def rows(path, **options):
    found = []
    list(sl.Loader(sl.read(path, **options).map(lambda sample: found.append(sample) or 0), batch_size=99, workers=1))
    return sorted(found, key=lambda sample: str(list(sample.items())))


@pytest.mark.parametrize("format", [*NESTED, "function"])
def test_a_dotted_path_gives_its_member_and_a_real_column_wins(tmp_path, format):
    write(tmp_path, ROWS, format.replace("function", "jsonl"), shards=1)
    given = {"format": lambda file: map(json.loads, file)} if format == "function" else {}
    found = rows(tmp_path, columns=["meta.url", "a.b", "meta.size.w"], **given)
    assert found == [{"meta.url": f"u{i}", "a.b": i, "meta.size.w": i} for i in range(6)]
    with pytest.raises(sl.FieldError, match=r"no column 'meta\.uri'.*'meta\.url'"):
        rows(tmp_path, columns=["meta.uri"], **given)
    with pytest.raises(sl.FieldError, match=r"no column 'mata\.url'.*'meta'"):
        rows(tmp_path, columns=["mata.url"], **given)


def test_a_member_that_the_first_row_groups_lack_is_no_error(tmp_path):
    pq.write_table(pa.table({"id": [0, 1], "meta": [None, {"url": "u"}]}), tmp_path / "a.parquet", row_group_size=1)
    assert rows(tmp_path, columns=["id", "meta.url"]) == [{"id": 0}, {"id": 1, "meta.url": "u"}]


@pytest.fixture(params=NESTED)
def partitioned(tmp_path, request):
    for label, name in enumerate("ab"):
        write(tmp_path / f"data/label={label}/name={name}/group=77", samples(4)[2 * label :][:2], request.param, 1)
    return tmp_path / "data"


def test_partitions_are_columns_and_a_stored_column_wins(partitioned):
    found = rows(partitioned)
    assert [(row["label"], row["name"], row["group"]) for row in found] == [
        (0, "a", 0), (0, "a", 1), (1, "b", 4), (1, "b", 4)
    ]  # fmt: skip
    assert rows(partitioned, columns=["label"]) == [{"label": label} for label in (0, 0, 1, 1)]
    assert rows(partitioned, columns=["id"]) == [{"id": i} for i in range(4)]
    assert rows(partitioned, columns=["group", "name"]) == [
        {"group": row["group"], "name": row["name"]} for row in found
    ]


@pytest.mark.parametrize("name", [name for name in every_format() if "jsonl." not in name])
def test_a_partition_may_be_the_only_column_in_every_format(tmp_path, name):
    saved(tmp_path, f"label=3/{name}", every_format()[name])
    assert rows(tmp_path, columns=["label"]) == [{"label": 3}] * (1 if name == "llmc.bin" else 6)


def test_the_commands_give_the_rows_of_read(tmp_path):
    for split, part in (("train", ROWS[:4]), ("test", ROWS[4:])):
        write(tmp_path / "data" / split / "label=7", part, shards=1)
    options = ["--split", "train", "--columns", "meta.url,label", "--json"]

    def run(*arguments):
        result = CliRunner().invoke(main, [*map(str, arguments), *options], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    expected = [{"meta.url": f"u{i}", "label": 7} for i in range(4)]
    assert rows(tmp_path / "data", split="train", columns=["meta.url", "label"]) == expected
    assert run("inspect", tmp_path / "data")["samples"] == expected[:3]
    assert run("verify", tmp_path / "data")["rows"] == run("bench", tmp_path / "data")["rows"] == 4
    run("convert", tmp_path / "data", tmp_path / "out")
    assert rows(tmp_path / "out") == expected
