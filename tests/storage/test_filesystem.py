import pickle
import shutil
import threading
import time

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

import streamload as sl
from tests.storage.server import Server
from tests.support import batches, ids, samples, through_json, write

ROWS = list(range(120))


class Watched(LocalFileSystem):
    """Calls `on_read` for each range."""

    cachable = False

    def cat_file(self, path, start=None, end=None, **options):
        self.on_read(path, start, end)
        return super().cat_file(path, start, end)


def watched(on_read):
    filesystem = Watched()
    filesystem.on_read = on_read
    return filesystem


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "data", samples(120))


@pytest.fixture(params=["local", "memory", "zip", "tar", "folder", "pyarrow", "async", "asynchronous"])
def stored(request, folder):
    """A filesystem, and the folder's path in it."""
    if request.param == "memory":
        memory = fsspec.filesystem("memory")
        memory.put(str(folder), "/data", recursive=True)
        yield memory, "memory://data"
        memory.rm("/data", recursive=True)
    elif request.param in ("zip", "tar"):
        with open(shutil.make_archive(folder, request.param, folder.parent, "data"), "rb") as file:
            yield fsspec.filesystem(request.param, fo=file, skip_instance_cache=True), "data"
    elif request.param == "folder":
        yield DirFileSystem(str(folder.parent), LocalFileSystem()), "data"
    elif request.param == "pyarrow":
        yield ArrowFSWrapper(pyarrow.fs.LocalFileSystem()), str(folder)
    elif request.param == "local":
        yield LocalFileSystem(), f"file://{folder}"
    else:
        yield AsyncFileSystemWrapper(LocalFileSystem(), asynchronous=request.param == "asynchronous"), str(folder)


def test_a_filesystem_gives_the_batches_and_the_resume_of_local_files(folder, stored):
    filesystem, root = stored

    def make(path, **options):
        return sl.Loader(sl.read(path, **options), batch_size=16, shuffle=True, pool=8000)

    whole = batches(local := make(folder))
    for path in (root, f"{root}/*.parquet", f"{root}/part-{{000..002}}.parquet"):
        assert batches(make(path, filesystem=filesystem)) == whole
    local.set_epoch(0)
    taken = batches(running := iter(local), 3)
    (restored := make(root, filesystem=filesystem)).load_state_dict(through_json(local.state_dict()))
    assert taken + batches(restored) == taken + batches(running) == whole
    with pytest.raises(sl.NotFoundError, match="nothing"):
        sl.read(f"{root}/nothing*", filesystem=filesystem)


def test_a_filesystem_of_urls_is_read_by_ranges(folder):
    with Server(folder) as server:
        data = sl.read(server.url + "/part-{000..002}.parquet", filesystem=fsspec.filesystem("http"))
        assert ids(sl.Loader(data, batch_size=50)) == ROWS


def test_a_manifest_and_a_pickled_loader_work_from_an_archive(tmp_path):
    with sl.Writer(tmp_path / "data") as writer:
        for sample in samples(120):
            writer.write(sample)
    archive = fsspec.filesystem("zip", fo=shutil.make_archive(tmp_path / "all", "zip", tmp_path / "data"))
    loader = sl.Loader(sl.read("zip://", filesystem=archive), batch_size=50)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader) == ROWS


def test_the_cache_serves_an_object_until_it_is_replaced(folder, tmp_path):
    reads = []

    def load():
        reads.clear()
        data = sl.read(folder, filesystem=watched(lambda *read: reads.append(read)), cache=tmp_path / "cache")
        return ids(sl.Loader(data, batch_size=50))

    assert load() == ROWS
    assert reads
    assert load() == ROWS
    assert not reads
    write(folder, samples(120)[::-1])
    assert load() == ROWS[::-1]


def test_a_change_or_a_failure_during_a_pass_is_an_error_that_names_the_shard(folder):
    def refuse(*_):
        raise PermissionError("no")

    for on_read, message in [(refuse, "PermissionError"), (lambda *_: write(folder, samples(99)), "changed")]:
        with pytest.raises(sl.StorageError, match=rf"part-000\.parquet.*{message}"):
            ids(sl.Loader(sl.read(folder / "part-000.parquet", filesystem=watched(on_read), on_error="skip")))


def test_a_stuck_filesystem_does_not_hold_up_the_end_of_a_pass(folder):
    released = threading.Event()
    start = time.monotonic()
    with (
        pytest.raises(sl.LoaderTimeoutError),
        sl.Loader(sl.read(folder, filesystem=watched(lambda *_: released.wait(30))), timeout=0.1) as loader,
    ):
        ids(loader)
    released.set()
    assert time.monotonic() - start < 10


def test_a_function_that_reads_regions_in_turn_fetches_each_byte_about_once(tmp_path):
    (tmp_path / "a").write_bytes(bytes(12_000_000))

    def regions(file):
        for row in range(100):
            for region in range(3):
                file.seek(4_000_000 * region + 40_000 * row)
                assert len(file.read(40_000)) == 40_000
            yield {"id": row}

    sizes = []
    filesystem = watched(lambda _, start, stop: sizes.append(stop - start))
    assert ids(sl.Loader(sl.read(tmp_path, format=regions, filesystem=filesystem), batch_size=50)) == ROWS[:100]
    assert sum(sizes) < 15_000_000
    assert len(sizes) < 50


def test_wrong_arguments_name_the_remedy(folder):
    with pytest.raises(ValueError, match=r"filesystem=fsspec\.filesystem\('sftp'"):
        sl.read("sftp://localhost/a.parquet")
    with pytest.raises(ValueError, match="does not read s3://"):
        sl.read("s3://bucket/a.parquet", filesystem=LocalFileSystem())
    with pytest.raises(TypeError, match="fsspec filesystem"):
        sl.read(folder, filesystem="memory")
    with pytest.raises(ValueError, match="give the rest to the filesystem"):
        sl.read(folder, filesystem=LocalFileSystem(), storage={"anonymous": True})
