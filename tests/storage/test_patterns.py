import glob
import os

import fsspec
import pytest

import streamload as sl
from streamload.storage.store import Store
from tests.formats.shards import jsonl, load, saved
from tests.storage.reading import entries

NAMES = ["a.jsonl", ".b.jsonl", "x/c.jsonl", "x/y/d.jsonl", "x/.z/e.jsonl", "w/f.jsonl", "[w]/g.jsonl"]


@pytest.fixture
def tree(tmp_path):
    for number, name in enumerate(NAMES):
        saved(tmp_path / "tree", name, jsonl([{"id": number}]))
    return tmp_path / "tree"


@pytest.mark.parametrize(
    "pattern", ["*", ".*", "**", "**/*.jsonl", "./**/d*", "*/*", "x/**", "*/y/d.jsonl", "?/.z/*", "[[]w]/*", "x//*"]
)
def test_a_glob_matches_what_pythons_does(tree, monkeypatch, pattern):
    monkeypatch.chdir(tree)
    for each in (pattern, f"{tree}/{pattern}"):
        expected = sorted(filter(os.path.isfile, glob.glob(each, recursive=True)))
        assert [entry.name for entry in entries(Store(), each)] == expected


def test_a_link_to_a_folder_above_gives_no_file_twice(tree):
    (tree / "x" / "up").symlink_to(tree)
    assert load(tree / "**" / "c.jsonl") == [{"id": 2}]


@pytest.mark.parametrize("pattern", ["", "**", "*/*.jsonl", "**/*.jsonl", "*/*/*.jsonl"])
@pytest.mark.parametrize("filesystem", [None, fsspec.filesystem("file")], ids=["local", "fsspec"])
def test_a_folder_that_may_not_be_read_is_an_error(tree, monkeypatch, pattern, filesystem):
    def scandir(path, real=os.scandir):
        if os.path.basename(os.path.normpath(path)) in ("w", "lost+found"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    (tree / "x" / "lost+found").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        with pytest.raises(sl.StorageError, match=r"tree/w.*Permission denied"):
            sl.read(f"{tree}/{pattern}", filesystem=filesystem)
        assert sl.read(f"{tree}/x/**/*.jsonl", filesystem=filesystem).count() == 2


@pytest.mark.parametrize(
    "braces", ["{0..9999999999}", "{0..9999}{0..9999}", "{a,{b,{9999999999..0..2}}}", "{a,b}" * 40, "{a..z}" * 5]
)
def test_a_brace_pattern_of_too_many_names_is_refused_at_once(server, braces):
    for start, options in [("", {}), (f"{server.url}/", {}), ("", {"filesystem": fsspec.filesystem("memory")})]:
        with pytest.raises(ValueError, match="more than 1,000,000 names"):
            sl.read(f"{start}a{braces}.jsonl", **options)
    assert len(entries(Store(), server.url + "/{0..9999999999..5000000000}{a,b{0..2}}.tar")) == 8
