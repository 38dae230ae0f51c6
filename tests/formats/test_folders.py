import json
import os

import pyarrow as pa
import pytest

import streamload as sl
from tests.formats.shards import COMPRESSORS, arrow, jsonl, load, parquet, saved


def ids(path, **options):
    return [sample["id"] for sample in load(path, **options)]


def lines(*numbers):
    return jsonl({"id": number} for number in numbers)


def test_what_is_no_shard_is_passed_over(tmp_path):
    folder = tmp_path / ".my data [v1.2]"
    saved(folder, "a b.v2.jsonl", lines(0))
    saved(folder, "split=[1]/c.JSON.GZ", COMPRESSORS["gz"](lines(1)))
    for name in "README.md _SUCCESS .a.jsonl ._a.jsonl .git/a.jsonl _temporary/a.jsonl info.json mean.npy".split():  # noqa: SIM905
        saved(folder, name, b"no data")
    saved(folder, "index.json", b"no data")
    assert ids(folder) == [0, 1]


def test_a_glob_passes_over_the_same_files(tmp_path):
    saved(tmp_path, "a.json", lines(0))
    saved(tmp_path, "README.md", b"no data")
    saved(tmp_path, "_stats.json", b"no data")
    assert ids(tmp_path / "*") == [0]


def test_a_format_picks_its_files_or_names_those_without_a_suffix(tmp_path):
    saved(tmp_path, "both/a.jsonl", lines(0))
    saved(tmp_path, "both/a.parquet", parquet(pa.table({"id": [1]})))
    with pytest.raises(ValueError, match=r"both a\.jsonl and a\.parquet"):
        load(tmp_path / "both")
    assert ids(tmp_path / "both", format="parquet") == [1]
    saved(tmp_path, "bare/part-0", lines(2))
    saved(tmp_path, "bare/README", b"no data")
    assert ids(tmp_path / "bare", format="jsonl") == [2]


def test_formats_may_be_mixed_under_different_names(tmp_path):
    saved(tmp_path, "a.jsonl", lines(0))
    saved(tmp_path, "b.parquet", parquet(pa.table({"id": [1]})))
    assert ids(tmp_path) == [0, 1]


def test_finding_nothing_says_what_is_there(tmp_path):
    path = saved(tmp_path, "table.orc", b"a,b\n")
    with pytest.raises(sl.NotFoundError, match=r"table\.orc"):
        load(tmp_path)
    with pytest.raises(ValueError, match="does not tell its format"):
        load(path)
    with pytest.raises(ValueError, match="format must be one of"):
        load(path, format="orc")


def test_a_git_lfs_pointer_is_named_as_such(tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n"
    for name in ("a.parquet", "a.arrow", "a.jsonl.zst", "a.tar"):
        with pytest.raises(sl.ShardError, match="git lfs pull"):
            load(saved(tmp_path, name, pointer))


def test_a_hugging_face_folder_is_read_without_its_caches(tmp_path):
    names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    for number, name in enumerate([*names, "cache-1f.arrow"]):
        saved(tmp_path, f"train/{name}", arrow(pa.table({"id": [number]}), opener=pa.ipc.new_stream))
    saved(tmp_path, "train/state.json", json.dumps({"_data_files": [{"filename": name} for name in names]}).encode())
    saved(tmp_path, "train/dataset_info.json", b"{}")
    saved(tmp_path, "dataset_dict.json", b'{"splits": ["train"]}')
    assert ids(tmp_path) == ids(tmp_path / "train") == [0, 1]
    with pytest.raises(sl.StreamloadError, match="splits train, test; read one"):
        load(saved(tmp_path, "dataset_dict.json", b'{"splits": ["train", "test"]}'))


def test_a_glob_passes_over_hidden_folders(tmp_path):
    saved(tmp_path, "a/x.jsonl", lines(0))
    saved(tmp_path, "_temporary/0/x.jsonl", lines(0))
    assert ids(f"{tmp_path}/**/*.jsonl") == [0]


def test_a_shard_beside_its_unpacked_copy_is_refused(tmp_path):
    saved(tmp_path, "a.jsonl", lines(0))
    saved(tmp_path, "b.jsonl.gz", COMPRESSORS["gz"](lines(1)))
    assert ids(tmp_path) == [0, 1]
    saved(tmp_path, "b.jsonl", lines(1))
    with pytest.raises(ValueError, match=r"both b\.jsonl and b\.jsonl\.gz"):
        sl.read(tmp_path)


def test_a_broken_link_matters_only_as_a_shard_and_a_link_upwards_is_not_followed(tmp_path):
    saved(tmp_path, "a.jsonl", lines(0))
    (tmp_path / ".#a.jsonl").symlink_to("nowhere")
    (tmp_path / "README.md").symlink_to("nowhere")
    (tmp_path / "latest").symlink_to(".")
    assert ids(tmp_path) == [0]
    (tmp_path / "b.jsonl").symlink_to("nowhere")
    with pytest.raises(sl.NotFoundError, match=r"b\.jsonl"):
        ids(tmp_path)


def test_a_subfolder_that_may_not_be_read_is_an_error(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    saved(tmp_path, "a.jsonl", lines(0))
    saved(tmp_path, "locked/b.jsonl", lines(1))
    with monkeypatch.context() as patch, pytest.raises(sl.StorageError, match="locked: Permission denied"):
        patch.setattr(os, "scandir", scandir)
        sl.read(tmp_path)


def test_a_compressed_token_file_is_not_taken_for_tokens(tmp_path):
    with pytest.raises(sl.ShardError, match="unpack it"):
        load(saved(tmp_path, "t.bin.gz", COMPRESSORS["gz"](bytes(100))), format="uint8")


@pytest.mark.parametrize("name", ["*", "_streamload.json"])
def test_an_unfinished_folder_is_refused_through_a_glob_or_its_manifest(tmp_path, name):
    with pytest.raises(KeyError), sl.Writer(tmp_path, shard_size=1) as writer:
        writer.write({"id": 0})
        raise KeyError
    with pytest.raises(sl.StreamloadError, match="unfinished"):
        sl.read(tmp_path / name)
