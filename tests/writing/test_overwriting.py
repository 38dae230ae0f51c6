"""Old data goes only once the new is whole, and an unfinished folder never passes for a whole one."""

import itertools
import os
import shutil

import fsspec
import pytest

import streamload as sl
from tests.formats.shards import jsonl, load, saved
from tests.storage.server import Reply, Server
from tests.writing.test_writer import numbered, write

OLD, NEW = numbered(3), numbered(10, 12)


def readings(folder):
    """What the folder gives, which must be the same by every way to name it."""
    first, *others = (load(folder / name) for name in ("", "*", "**/part-*", "_streamload.json"))
    assert others == [first] * 3
    return first


def test_a_failed_or_empty_overwrite_leaves_the_folder_as_it_was(tmp_path):
    before = sorted(write(tmp_path, OLD).iterdir())
    with pytest.raises(ZeroDivisionError):
        write(tmp_path, ({"id": 1 // row} for row in (1, 1, 0)), overwrite=True, shard_size=1)
    with pytest.raises(sl.StreamloadError, match=r"nothing was saved.*keeps its old shards"):
        sl.wrap(NEW).filter(lambda _: False).save(tmp_path, overwrite=True)
    with pytest.raises(sl.StreamloadError, match="keeps its old shards"):
        write(tmp_path, [], overwrite=True)
    assert readings(tmp_path) == OLD
    assert sorted(tmp_path.iterdir()) == before


def test_a_kill_at_any_step_of_an_overwrite_leaves_the_old_or_the_new(tmp_path, monkeypatch):
    folder, copies = write(tmp_path / "data", OLD, shard_size=1), []

    def copying(function):
        def call(*arguments, **keywords):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return function(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        write(folder, NEW, overwrite=True, shard_size=1, format="parquet")
    found = [readings(each) for each in copies]
    assert [rows for rows, _ in itertools.groupby(found)] == [OLD, NEW]
    for copy, rows in zip(copies, found, strict=True):
        assert readings(write(copy, numbered(1), overwrite=False)) == rows + numbered(1)
        assert load(write(copy, numbered(2), overwrite=True)) == numbered(2)
        assert len([path for path in copy.iterdir() if path.suffix != ".lock"]) == 2


@pytest.mark.parametrize("format", ["arrow", "tar"])
def test_a_script_that_runs_again_keeps_its_splits_and_its_states(tmp_path, format):
    def run():
        sl.wrap(numbered(50)).save(tmp_path, overwrite=True, format=format, shard_size=200)
        return sl.Loader(sl.read(tmp_path).split(0.3)[1], batch_size=4, collate=list)

    batches = iter(first := run())
    next(batches)
    state, rest = first.state_dict(), list(batches)
    for _ in range(2):
        (again := run()).load_state_dict(state)
        assert list(again) == rest != []


def test_saving_among_other_data_does_not_mix_with_it(tmp_path):
    saved(tmp_path, "a.jsonl", jsonl(OLD))
    with pytest.raises(FileExistsError, match=r"shards of another tool, such as a\.jsonl"):
        sl.wrap(NEW).save(tmp_path)
    sl.read(tmp_path).save(tmp_path / "copy", overwrite=True)
    with pytest.raises(ValueError, match="lies in the folder that is read"):
        sl.read(tmp_path).save(tmp_path / "copy", overwrite=True)
    assert load(tmp_path / "copy") == OLD


def test_a_data_set_is_saved_over_its_own_folder(tmp_path):
    data = sl.read(write(tmp_path / "own", OLD, shard_size=1)).map(lambda row: {"id": row["id"] + 1})
    assert (
        list(data.save(tmp_path / "own", overwrite=True, shard_size=1)) == readings(tmp_path / "own") == numbered(1, 4)
    )
    foreign = saved(tmp_path, "foreign/a.jsonl", jsonl(OLD)).parent
    with pytest.raises(ValueError, match=r"a\.jsonl twice"):
        sl.read(foreign).save(foreign, overwrite=True)
    assert load(foreign) == OLD


def test_an_overwrite_forgets_shards_that_were_deleted_by_hand(tmp_path):
    write(write(tmp_path, OLD), OLD, overwrite=False)
    for path in tmp_path.glob("part-*"):
        path.unlink()
    assert readings(write(tmp_path, NEW, overwrite=True)) == NEW


def test_a_writer_that_was_overwritten_says_so(tmp_path):
    first = sl.Writer(tmp_path, overwrite=True)
    with pytest.raises(FileExistsError, match="still running"):
        sl.Writer(tmp_path)
    write(tmp_path, NEW, overwrite=True)
    first.write({"id": 0})
    with pytest.raises(sl.StreamloadError, match=r"later Writer.*overwrite=False"):
        first.close()
    assert readings(tmp_path) == NEW


def test_save_returns_its_own_shards_while_another_writer_is_open(tmp_path):
    with sl.Writer(tmp_path):
        assert list(sl.wrap(NEW).save(tmp_path, overwrite=False, shard_size=1)) == NEW


def test_a_glob_sees_an_unfinished_folder_that_has_no_shard_yet(tmp_path):
    write(tmp_path / "a", OLD)
    with sl.Writer(tmp_path / "b"):
        for pattern in ("*/*.arrow", "**/*.arrow"):
            with pytest.raises(sl.StreamloadError, match="b is unfinished"):
                sl.read(tmp_path / pattern)


def test_an_unfinished_folder_is_refused_however_it_is_named(tmp_path):
    folder = write(tmp_path / "out", OLD, shard_size=1)
    empty = sl.Writer(folder, overwrite=False)
    writer = sl.Writer(folder, overwrite=False)
    empty.close()
    braces, local = "out/part-000-{00000..00002}.arrow", fsspec.filesystem("file")
    with Server(tmp_path) as server:
        ways = [(tmp_path / name, {}) for name in ("out/*.arrow", "**/*.arrow", braces)]
        ways += [(f"{server.url}/{name}", {}) for name in (braces, "out/_streamload.json")]
        ways += [(sorted(folder.glob("*.arrow")), {}), (f"{folder}/*.arrow", {"filesystem": local})]
        for paths, options in [*ways, (folder, {"format": list})]:
            with pytest.raises(sl.StreamloadError, match="is unfinished: the Writer of part-002"):
                sl.read(paths, **options)
        assert load(folder / "part-000-00001.arrow") == OLD[1:2]
        writer.close()
        server.rule = lambda request: Reply(200, b"<html>No such page</html>") if "unfin" in request.path else None
        assert [list(sl.read(paths, **options)) for paths, options in ways] == [OLD] * len(ways)
