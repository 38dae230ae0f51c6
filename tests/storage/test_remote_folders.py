import pytest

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


@pytest.mark.parametrize("publish", [on_gcs_mock, on_hub_mock])
def test_remote_records_in_another_format_are_not_left_out(publish, tmp_path, request):
    saved(folder := made(tmp_path / "local", "books.jsonl"), "wiki.json", b'[{"id": 0}]')
    url, options = publish(folder, request.getfixturevalue)
    with pytest.raises(ValueError, match=r"also wiki\.json"):
        discover([f"{url}/"], Store(options), None)
