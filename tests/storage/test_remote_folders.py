import json

import pytest

import streamload as sl
from streamload.formats.discovery.discover import discover
from streamload.storage.store import Store
from tests.formats.layouts import made
from tests.formats.shards import saved
from tests.storage.stores import on_gcs_mock, on_hub_mock, on_nginx


@pytest.mark.parametrize("publish", [on_nginx, on_gcs_mock, on_hub_mock])
def test_a_remote_folder_has_the_names_splits_and_partitions_of_a_local_one(publish, tmp_path, request):
    folder = made(tmp_path / "local", "a/k=x%2Fy é/b c.jsonl", "b/k=2/0.jsonl")
    saved(folder, "README.md", b"---\nconfigs:\n- data_files: {held: a/**, train: b/**}\n---\n")
    url, options = publish(folder, request.getfixturevalue)
    for shards in (
        discover([f"{url}/"], Store(options), None, "held"),
        discover([f"{url}/a*/*/*"], Store(options), None),
    ):
        assert [(each.name, each.partition) for each in shards] == [("a/k=x%2Fy é/b c.jsonl", (("k", "x/y é"),))]


def test_a_glob_finds_the_log_of_a_remote_delta_table(tmp_path, request):
    dead, live = (f"k=1/part-{digit * 8}-1111-2222-3333-444444444444.parquet" for digit in "01")
    folder = made(tmp_path / "local", dead, live)
    saved(folder, f"_delta_log/{0:020}.json", json.dumps({"add": {"path": live}}).encode())
    url, options = on_gcs_mock(folder, request.getfixturevalue)
    with pytest.raises(sl.StreamloadError, match="file_uris"):
        sl.read(f"{url}/*/*.parquet", storage=options)
    assert [each.partition for each in discover([f"{url}/{live}"], Store(options), None)] == [(("k", 1),)]


@pytest.mark.parametrize("publish", [on_gcs_mock, on_hub_mock])
def test_remote_records_in_another_format_are_not_left_out(publish, tmp_path, request):
    saved(folder := made(tmp_path / "local", "books.jsonl"), "wiki.json", b'[{"id": 0}]')
    url, options = publish(folder, request.getfixturevalue)
    with pytest.raises(ValueError, match=r"also wiki\.json"):
        discover([f"{url}/"], Store(options), None)
