"""An object that is stored with a `Content-Encoding` is decoded, or refused by that name."""

import gzip

import fsspec
import numpy as np
import pytest

import streamload as sl
from streamload.storage.store import Store
from tests.storage import mocks
from tests.storage.server import Send
from tests.support import ids, samples, write

TOKENS = np.arange(5000, dtype=np.uint16).tobytes()


def store_as(server, encoding, pack=gzip.compress):
    """Packs the files of the folder `box` under their own names, as `gsutil cp -Z` does."""
    for path in (server.root / "box").iterdir():
        path.write_bytes(pack(path.read_bytes()))
    listing = mocks.bucket(server)
    server.rule = lambda request: listing(request) or Send(headers={"Content-Encoding": encoding})
    return {"endpoint": server.url, "anonymous": True}


@pytest.mark.parametrize("format", ["jsonl", "arrows"])
def test_a_stream_is_decoded(server, format):
    write(server.root / "box", samples(100), format)
    data = sl.read("gs://box/", storage=store_as(server, "gzip"))
    assert ids(sl.Loader(data, batch_size=7)) == list(range(100))
    assert ids(sl.Loader(data.take(50), batch_size=7)) == list(range(50))


def test_a_file_that_is_named_for_its_encoding_is_decoded_once(server):
    write(server.root / "box", samples(100), "jsonl.gz")
    assert ids(sl.Loader(sl.read("gs://box/", storage=store_as(server, "gzip", bytes)), batch_size=7)) == list(
        range(100)
    )


@pytest.mark.parametrize("path", ["gs://box/", "gs://box/a.bin"])
@pytest.mark.parametrize("options", [{"format": "uint16"}, {"format": lambda file: [{"all": file.read()}]}])
def test_what_would_take_the_packed_bytes_is_refused(server, path, options):
    (server.root / "box").mkdir()
    (server.root / "box" / "a.bin").write_bytes(TOKENS)
    storage = store_as(server, "gzip", lambda data: (packed := gzip.compress(data)) + bytes(len(packed) % 2))
    with pytest.raises(sl.StorageError, match=r"a\.bin.*Content-Encoding: gzip"):
        list(sl.Loader(sl.read(path, storage=storage, on_error="skip", **options)))


@pytest.mark.parametrize(("format", "encoding"), [("parquet", "gzip"), ("jsonl", "br")])
def test_the_refusal_names_the_encoding(server, format, encoding):
    write(server.root / "box", samples(100), format)
    with pytest.raises(sl.StorageError, match=f"Content-Encoding: {encoding}"):
        list(sl.Loader(sl.read("gs://box/", storage=store_as(server, encoding)), batch_size=7))


@pytest.mark.parametrize("encoding", ["utf-8", "aws-chunked", "identity"])
def test_a_value_that_is_no_compression_is_passed_over(server, encoding):
    write(server.root / "box", samples(100))
    data = sl.read("gs://box/", storage=store_as(server, encoding, bytes))
    assert ids(sl.Loader(data, batch_size=7)) == list(range(100))


def test_an_index_is_decoded(server):
    (server.root / "box").mkdir()
    (server.root / "box" / "index.json").write_text("{}")
    store = Store(store_as(server, "gzip"))
    assert store.read(store.entry("gs://box/index.json")) == b"{}"


def test_a_filesystem_that_tells_the_encoding_is_heeded(tmp_path, monkeypatch):
    (tmp_path / "a.bin").write_bytes(gzip.compress(TOKENS))
    filesystem = fsspec.filesystem("file", skip_instance_cache=True)
    info = filesystem.info
    monkeypatch.setattr(filesystem, "info", lambda path, **_: {**info(path), "contentEncoding": "gzip"})
    with pytest.raises(sl.StorageError, match="Content-Encoding: gzip"):
        list(sl.Loader(sl.read(str(tmp_path / "a.bin"), format="uint16", filesystem=filesystem)))


def test_a_file_that_the_upload_has_gzipped_again_is_refused_as_such(server):
    write(server.root / "box", samples(100), "jsonl.gz")
    with pytest.raises(sl.ShardError, match=r"gzipped twice.*Content-Encoding"):
        list(sl.Loader(sl.read("gs://box/", storage=store_as(server, "gzip")), batch_size=7))


def test_a_state_of_the_plain_file_is_refused(server):
    [path] = write(server.root / "box", samples(3000), "jsonl", shards=1).iterdir()
    with sl.Loader(sl.read(path), batch_size=7, shuffle=True, pool=20_000) as loader:
        ids(loader, 2)
        state = loader.state_dict()
    data = sl.read(f"gs://box/{path.name}", storage=store_as(server, "gzip"))
    (loader := sl.Loader(data, batch_size=7, shuffle=True, pool=20_000)).load_state_dict(state)
    with pytest.raises(sl.StateError, match="cannot be made again"):
        list(loader)
