import hashlib
import json
import pickle
import struct

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import streamload as sl
from tests.cli.test_commands import report
from tests.formats.shards import COMPRESSORS, exact, load, mds, saved

PACKERS = {
    "": None,
    ".zstd": COMPRESSORS["zst"],
    ".gz": COMPRESSORS["gz"],
    ".br": lambda data: pa.compress(data, "brotli", asbytes=True),
    ".snappy": lambda data: pa.compress(data, "snappy", asbytes=True),
}


HASHES = {name: getattr(hashlib, name) for name in hashlib.algorithms_guaranteed if "shake" not in name}
HASHES |= {name: getattr(xxhash, name) for name in xxhash.algorithms_available}


def digests(data):
    return {name: function(data).hexdigest() for name, function in HASHES.items()}


def write_folder(folder, shards, suffix=""):
    """Shards by name, each a list of integers."""
    listed = []
    for name, ids in shards.items():
        data = mds({"id": "int"}, [{"id": struct.pack("<q", each)} for each in ids], {"id": 8})
        saved(folder, name + suffix, packed := PACKERS[suffix](data) if suffix else data)
        files = {
            "raw_data": {"basename": name, "bytes": len(data), "hashes": digests(data)},
            "zip_data": suffix and {"basename": name + suffix, "hashes": digests(packed)},
        }
        listed.append({"format": "mds", "samples": len(ids), **files})
    saved(folder, "index.json", json.dumps({"version": 2, "shards": listed}).encode())


@pytest.mark.parametrize("suffix", PACKERS)
def test_the_index_gives_order_and_length(tmp_path, suffix):
    write_folder(tmp_path, {"b.mds": [0, 1], "a.mds": [2]}, suffix)
    assert load(tmp_path) == load(tmp_path / "index.json") == [{"id": 0}, {"id": 1}, {"id": 2}]
    assert len(sl.Loader(tmp_path, batch_size=1)) == 3


@pytest.mark.parametrize("suffix", PACKERS)
def test_verify_compares_every_stored_hash(tmp_path, suffix):
    write_folder(tmp_path, {"a.mds": [0, 1], "b.mds": [2]}, suffix)
    assert report("verify", tmp_path)["with_checksums"] == 2
    sound = (tmp_path / "index.json").read_text()
    cases = [("raw_data", name, tmp_path) for name in (["md5"] if suffix else [*HASHES, "unknown"])]
    shards = tmp_path if suffix in (".br", ".snappy") else tmp_path / "*.mds*"
    for part, name, path in [*cases, ("zip_data" if suffix else "raw_data", "xxh64", shards)]:
        index = json.loads(sound)
        index["shards"][1][part]["hashes"][name] = "0" * 16
        (tmp_path / "index.json").write_text(json.dumps(index))
        [damaged] = report("verify", path, code=1)["damaged"]
        assert damaged["shard"].endswith(f"b.mds{suffix}") and name in damaged["errors"][0]


def test_merged_indexes_and_unpacked_copies_count_once(tmp_path):
    write_folder(tmp_path / "0", {"a.mds": [0]}, ".zstd")
    write_folder(tmp_path / "1", {"a.mds": [1]})
    write_folder(tmp_path, {"0/a.mds": [0], "1/a.mds": [1]})
    assert load(tmp_path) == [{"id": 0}, {"id": 1}]


def test_a_listed_shard_that_is_missing_is_an_error(tmp_path):
    write_folder(tmp_path, {"a.mds": [0], "b.mds": [1]})
    (tmp_path / "b.mds").unlink()
    with pytest.raises(sl.NotFoundError, match=r"b\.mds"):
        load(tmp_path)


def test_an_index_cannot_point_out_of_its_folder(tmp_path):
    write_folder(tmp_path / "inner", {"../a.mds": [0]})
    with pytest.raises(sl.ShardError, match="outside its folder"):
        load(tmp_path / "inner" / "index.json")


def test_every_encoding_is_decoded(tmp_path):
    grid = np.arange(6, dtype=np.int16).reshape(2, 3)
    fields = {
        "bytes": (b"\xff", b"\xff"),
        "str": ("é".encode(), "é"),
        "float16": (np.float16(1.5).tobytes(), np.float16(1.5)),
        "json": (b'{"a": null}', {"a": None}),
        "str_int": (b"1" * 30, int("1" * 30)),
        "ndarray": (bytes([17, 8, 2, 3]) + grid.tobytes(), grid),
        "ndarray:int16": (struct.pack("<B2H", 9, 2, 3) + grid.tobytes(), grid),
        "ndarray:int16:2,3": (grid.tobytes(), grid),
        "pil": (struct.pack("<3I", 3, 2, 1) + b"L" + bytes(range(6)), grid.astype(np.uint8)),
        "png": (b"encoded", b"encoded"),
        "list[jpeg]": (struct.pack("<4I", 0, 2, 1, 2) + b"abc", [b"a", b"bc"]),
        "pkl": (pickle.dumps({1}), pickle.dumps({1})),
    }
    sample = {name: data for name, (data, _) in fields.items()}
    data = mds({name: name for name in fields}, [sample] * 2, {"float16": 2, "ndarray:int16:2,3": 12})
    path = saved(tmp_path, "a.mds", data)
    assert exact(load(path)) == exact([{name: value for name, (_, value) in fields.items()}] * 2)
    assert load(path, columns=["pkl"], allow_pickle=True) == [{"pkl": {1}}] * 2


def test_arrays_may_differ_in_dtype_and_shape(tmp_path):
    samples = [{"a": bytes([8, 4, 2, 7, 7])}, {"a": bytes([17, 8, 1, 1, 7, 0])}]
    loaded = load(saved(tmp_path, "a.mds", mds({"a": "ndarray"}, samples)))
    assert exact(loaded) == exact([{"a": np.full(2, 7, np.uint8)}, {"a": np.full((1, 1), 7, np.int16)}])


def test_a_bad_value_is_named_or_skipped(tmp_path):
    path = saved(tmp_path, "a.mds", mds({"a": "json"}, [{"a": b"1"}, {"a": b"{"}, {"a": b"3"}]))
    with pytest.raises(sl.ShardError, match=r"a\.mds, field 'a' of sample 1"):
        load(path)
    assert load(path, on_error="skip") == [{"a": 1}, {"a": 3}]
