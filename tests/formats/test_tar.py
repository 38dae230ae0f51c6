import gzip
import io
import pickle
import tarfile

import msgpack
import numpy as np
import pytest

import streamload as sl
from tests.formats.shards import decoded, exact, load, npy, saved, shard_at, tar


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, "elsewhere" * (kind == tarfile.SYMTYPE)
    return info, b""


def test_names_split_as_in_webdataset(tmp_path):
    members = [
        special("v1.0", tarfile.DIRTYPE),
        ("README", b"no suffix"),
        ("__meta__/a.txt", b"metadata"),
        ("v1.0/._a.seg.PNG", b"macOS"),
        ("v1.0/a.seg.PNG", b"image"),
        ("v1.0/._a.txt", b"macOS"),
        special("v1.0/a.link", tarfile.SYMTYPE),
        ("v1.0/a.txt", "é".encode()),
        ("./b c.txt", b""),
    ]
    assert load(saved(tmp_path, "a.tar", tar(members))) == [
        {"__key__": "v1.0/a", "seg.png": b"image", "txt": "é"},
        {"__key__": "./b c", "txt": ""},
    ]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("block_bytes", [256, 3000, 1 << 20])
def test_long_names_survive_any_cut_into_blocks(tmp_path, format, block_bytes):
    keys = [f"{'földer/' * (row % 3 * 9)}{row}" for row in range(12)]
    members = [(f"{key}.{field}", b"%d" % row) for row, key in enumerate(keys) for field in ("cls", "bin")]
    shard = shard_at(saved(tmp_path, "a.tar", tar(members, format)))
    expected = [{"__key__": key, "cls": row, "bin": b"%d" % row} for row, key in enumerate(keys)]
    assert decoded(shard, block_bytes=block_bytes) == expected


def test_fields_are_decoded_by_their_suffix(tmp_path):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.savez_compressed(zipped := io.BytesIO(), x=array)
    fields = {
        "cls": (b" -3\n", -3),
        "json": (b'{"a": [1, NaN], "b": 100000000000000000000}', {"a": [1, float("nan")], "b": 10**20}),
        "npz": (zipped.getvalue(), {"x": array}),
        "mp": (msgpack.packb({1: b"x"}), {1: b"x"}),
        "txt.gz": (gzip.compress(b"text"), "text"),
        "a.npy.gz": (gzip.compress(npy(array)), array),
        "fortran.npy": (npy(np.asfortranarray(array)), array),
        "big.npy": (npy(array.astype(">f4")), array),
        "scalar.npy": (npy(np.int16(4)), np.int16(4)),
        "tar": (tar([("inner.txt", b"x")]),) * 2,
    }
    path = saved(tmp_path, "a.tar", tar((f"k.{name}", data) for name, (data, _) in fields.items()))
    assert exact(load(path)) == exact([{"__key__": "k"} | {name: value for name, (_, value) in fields.items()}])


@pytest.mark.parametrize(
    "arrays",
    [
        [np.arange(row, dtype=np.int32) for row in range(20)],
        [np.full((row * 100, 20), row, np.float32) for row in range(5)],
        [np.ones((2, row)) for row in range(3)],
        [np.ones(2, np.uint8), np.ones(2, np.float16)],
    ],
    ids=["short", "long", "shapes", "dtypes"],
)
def test_arrays_keep_dtype_and_shape(tmp_path, arrays):
    path = saved(tmp_path, "a.tar", tar((f"{row}.npy", npy(array)) for row, array in enumerate(arrays)))
    assert exact([sample["npy"] for sample in decoded(shard_at(path))]) == exact(arrays)


def test_pickles_load_only_when_asked(tmp_path):
    path = saved(tmp_path, "a.tar", tar([("k.pkl", pickle.dumps({1, 2})), ("k.npy", npy(np.array([{3}])))]))
    assert load(path, columns=["pkl"]) == [{"pkl": pickle.dumps({1, 2})}]
    with pytest.raises(sl.ShardError, match="allow_pickle=True"):
        load(path)
    [sample] = load(path, allow_pickle=True)
    assert (sample["pkl"], sample["npy"].tolist()) == ({1, 2}, [{3}])


@pytest.mark.parametrize("block_bytes", [256, 1 << 20])
def test_members_that_lie_apart_are_an_error(tmp_path, block_bytes):
    members = [(f"{row}.{field}", b"1") for field in ("jpg", "cls") for row in range(30)]
    with pytest.raises(sl.ShardError, match=r"sample '0' lie apart.*tar --sort=name"):
        decoded(shard_at(saved(tmp_path, "a.tar", tar(members))), block_bytes=block_bytes)


def test_a_key_may_come_again_as_a_whole_sample(tmp_path):
    members = [(f"{key}.{field}", b"1") for key in "aba" for field in ("jpg", "cls")]
    assert [sample["__key__"] for sample in load(saved(tmp_path, "a.tar", tar(members)))] == list("aba")


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("b.json", b"{")], r"member 'b\.json': it is not JSON"),
        ([("b.npy", npy(np.arange(4))[:-1])], "header says 32"),
        ([("b.txt", b"\xff")], "utf-8"),
        ([("b.txt", b"1"), ("b.TXT", b"2")], "two files for the field 'txt'"),
        ([("b.bin.gz", gzip.compress(bytes(3_000_000)))], r"Limits\(sample="),
        ([("b.mp", b"\x91" * 200 + b"\x01")], r"Limits\(nesting="),
    ],
    ids=range(6),
)
def test_a_bad_member_is_named_skipped_or_left_unread(tmp_path, members, cause):
    path = saved(tmp_path, "a.tar", tar([("a.cls", b"1"), ("b.cls", b"2"), *members, ("c.cls", b"3")]))
    limits = sl.Limits(sample="1MB")
    with pytest.raises(sl.ShardError, match=rf"a\.tar.*{cause}"):
        load(path, limits=limits)
    assert [sample["cls"] for sample in load(path, limits=limits, on_error="skip")] == [1, 3]
    assert load(path, limits=limits, columns=["cls"]) == [{"cls": 1}, {"cls": 2}, {"cls": 3}]


@pytest.mark.parametrize("own_size", [0, 1, 700])
@pytest.mark.parametrize("block_bytes", [256, 3000, 1 << 20])
def test_a_pax_size_overrides_the_members_own(tmp_path, own_size, block_bytes):
    """That is how members of 8 GiB and more are stored. Some of these look like archives themselves."""
    stored, expected = b"", []
    for row in range(12):
        data = tar([("inner.cls", b"1")])[: 300 * row]
        info = tarfile.TarInfo(f"{'d/' * 300 * (row % 4 == 0)}{row}.bin")
        info.size, info.mtime = len(data), 0.5
        if row % 3:
            info.size, info.pax_headers = own_size, {"size": str(len(data))}
        stored += info.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512)
        expected.append({"__key__": info.name.removesuffix(".bin"), "bin": data})
    assert decoded(shard_at(saved(tmp_path, "a.tar", stored + bytes(1024))), block_bytes=block_bytes) == expected


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_huge_member_is_refused_from_its_header(tmp_path, format):
    info = tarfile.TarInfo("a.bin")
    info.size = 1 << 40
    with pytest.raises(sl.ShardError, match=r"sample 'a'.*Limits\(sample="):
        load(saved(tmp_path, "a.tar", info.tobuf(format) + bytes(2048)))


def test_a_wiped_header_is_not_the_end(tmp_path):
    data = bytearray(tar((f"{row}.cls", b"1") for row in range(4)))
    data[1024:2048] = bytes(1024)
    with pytest.raises(sl.ShardError, match="no tar header at byte 1024"):
        load(saved(tmp_path, "a.tar", data))


def test_a_changed_name_fails_the_headers_checksum(tmp_path):
    with pytest.raises(sl.ShardError, match="wrong checksum"):
        load(saved(tmp_path, "a.tar", tar([("a.cls", b"1"), ("b.cls", b"2")]).replace(b"b.cls", b"c.cls")))


def test_what_webdataset_writes_reads_as_it_does_there(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    samples = [
        {"__key__": f"d.x/{row}", "a.npy": np.arange(row), "json": {"row": row}, "txt": "é", "cls": row, "mp": [row]}
        for row in range(5)
    ]
    with (tmp_path / "a.tar").open("wb") as file, webdataset.TarWriter(file) as writer:
        for sample in samples:
            writer.write(dict(sample))
    assert exact(load(tmp_path / "a.tar")) == exact(samples)


def test_members_that_lie_far_apart_are_an_error_too(tmp_path):
    members = [(f"{row}.cls", b"1") for row in [*range(15_000), 4]]
    assert len(decoded(shard_at(saved(tmp_path, "a.tar", tar(members))), block_bytes=1 << 20)) == len(members)
    with pytest.raises(sl.ShardError, match="sample '7' lie apart"):
        decoded(shard_at(saved(tmp_path, "a.tar", tar([*members, ("7.txt", b"")]))), block_bytes=1 << 20)
