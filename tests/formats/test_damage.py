import contextlib
import gzip
import io
import os
import random
import tarfile

import msgpack
import numpy as np
import pyarrow as pa
import pytest

import streamload as sl
from streamload.formats.arrow import batches as ipc_batches
from tests.formats.shards import (
    MemoryFile,
    decoded,
    every_format,
    exact,
    load,
    megatron_index,
    npy,
    parquet,
    saved,
    shard_at,
    tar,
)

FILES = every_format(2)
TEXTS = {
    "a.csv": b'id,tokens,text\n0,1.5,"a,\n""b"""\n1,,"c"\n',
    "a.tsv": b'id\ttokens\ttext\n0\t1.5\t"a\n1\t\tb" c\n',
    "a.txt": "a\né\n".encode(),
}
"""Files in which a cut can leave a sound last row."""
FILES["array.json"] = b'[\n {"tokens": [1], "text": "\\"]"},\n {"tokens": []}]'
FILES |= {f"{name}.gz": gzip.compress(data, mtime=0) for name, data in TEXTS.items()}
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))


def unseen_cuts(name, data):
    """The lengths at which a cut leaves a sound file, as docs/formats.md lists them."""
    if name.endswith(".jsonl"):
        return {0} | {end + extra for end, byte in enumerate(data) if byte == ord("\n") for extra in (0, 1)}
    if name == "array.json":
        return {0}
    if name == "stream.arrow":
        return {start for start in range(8, len(data), 8) if data[start : start + 4] == b"\xff" * 4}
    return set()


@pytest.mark.parametrize("name", FILES)
def test_a_cut_at_any_byte_is_an_error_unless_the_format_cannot_show_it(tmp_path, name):
    shard, data = shard_at(saved(tmp_path, name, FILES[name])), FILES[name]
    whole, unseen = exact(decoded(shard)), unseen_cuts(name, data)
    for size in range(len(data)):
        file = MemoryFile(shard.entry, data[:size])
        if size in unseen:
            samples = exact(decoded(shard, file))
            assert samples == whole[: len(samples)]
        else:
            with pytest.raises(sl.ShardError, match=name):
                decoded(shard, file)


@pytest.mark.parametrize("name", TEXTS)
def test_a_cut_in_plain_text_is_an_error_or_changes_the_last_row_alone(tmp_path, name):
    shard = shard_at(saved(tmp_path, name, TEXTS[name]))
    whole = decoded(shard)
    for size in range(len(TEXTS[name])):
        with contextlib.suppress(sl.ShardError):
            samples = decoded(shard, MemoryFile(shard.entry, TEXTS[name][:size]))[:-1]
            assert samples == whole[: len(samples)]


def megatron_files(folder):
    sequences = [np.arange(row, dtype=np.uint16) for row in range(1, 6)]
    saved(folder, "a.idx", megatron_index(sequences))
    shard = shard_at(saved(folder, "a.bin", np.concatenate(sequences).tobytes()))
    return shard, MemoryFile(shard.entry), MemoryFile(shard.sidecars[0])


def test_a_cut_in_either_megatron_file_is_an_error(tmp_path):
    shard, data, index = megatron_files(tmp_path)
    for size in range(data.size):
        with pytest.raises(sl.ShardError, match=r"a\.bin"):
            decoded(shard, MemoryFile(shard.entry, data.data[:size]))
    for size in range(index.size):
        with pytest.raises(sl.ShardError, match=r"a\.idx"):
            decoded(shard, data, [MemoryFile(shard.sidecars[0], index.data[:size])])


def mutations(data, seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 6])):
            place = rng.randrange(len(changed))
            new = rng.choice([rng.randbytes(1), bytes([changed[place] ^ 1 << rng.randrange(8)]), b"\xff" * 4, bytes(4)])
            changed[place : place + (len(new) if rng.random() < 0.9 else rng.randrange(3))] = new
        yield bytes(changed)


def gives_rows_or_names_the_shard(shard, *files, **options):
    try:
        decoded(shard, *files, **options)
    except (sl.ShardError, sl.FieldError) as error:
        return os.path.dirname(shard.entry.name) in str(error)
    return True


@pytest.mark.parametrize("name", [*(name for name in FILES if name.removesuffix(".gz") not in TEXTS), *TEXTS])
def test_changed_bytes_give_rows_or_a_shard_error(tmp_path, monkeypatch, name):
    monkeypatch.setattr(ipc_batches, "HUGE", 0)
    shard = shard_at(saved(tmp_path, name, every_format(20)[name] if "arrow" in name else (FILES | TEXTS)[name]))
    for index, data in enumerate(mutations(MemoryFile(shard.entry).data, name)):
        options = {"block_bytes": 256} if index % 2 else {"skip": True}
        columns = ("tokens",) if index % 3 else None
        assert gives_rows_or_names_the_shard(shard, MemoryFile(shard.entry, data), columns=columns, **options)


def test_a_footer_that_disagrees_with_its_statistics_does_not_end_the_process(tmp_path):
    data = parquet(pa.table({"tokens": [[1, 2], [3]]}), store_schema=False)
    optional, required = b"\x25\x02\x18\x07element", b"\x25\x00\x18\x07element"
    assert optional in data
    with pytest.raises(sl.ShardError, match=r"a\.parquet"):
        load(saved(tmp_path, "a.parquet", data.replace(optional, required)))


def test_a_changed_megatron_index_gives_rows_or_a_shard_error(tmp_path):
    shard, data, index = megatron_files(tmp_path)
    for changed in mutations(index.data, 0):
        assert gives_rows_or_names_the_shard(shard, data, [MemoryFile(shard.sidecars[0], changed)])


def npz():
    np.savez_compressed(buffer := io.BytesIO(), a=np.arange(3))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("field", "data"),
    {
        "npy": npy(np.ones((2, 3), np.float32)),
        "s.npy": npy(np.zeros(1, [("a", "<i2")])),
        "npz": npz(),
        "mp": msgpack.packb({"a": [1, b"x", {"b": 0.5}]}),
        "json.gz": gzip.compress(b'{"a": [1, 2]}', mtime=0),
    }.items(),
    ids=range(5),
)
def test_a_changed_tar_member_gives_a_value_or_a_shard_error(tmp_path, field, data):
    shard = shard_at(saved(tmp_path, "a.tar", b""))
    for changed in mutations(data, field):
        assert gives_rows_or_names_the_shard(shard, MemoryFile(shard.entry, tar([(f"k.{field}", changed)])))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_changed_tar_headers_with_right_checksums_give_rows_or_a_shard_error(tmp_path, format):
    data = tar([(f"{'long' * 30}{row}.cls", b"1") for row in range(2)], format)
    shard = shard_at(saved(tmp_path, "a.tar", data))
    for changed in map(bytearray, mutations(data[:-1024], format)):
        for start in range(0, len(changed) - 511, 1024):
            checksum = tarfile.calc_chksums(changed[start : start + 512])[0]
            changed[start + 148 : start + 156] = b"%06o\0 " % checksum
        assert gives_rows_or_names_the_shard(shard, MemoryFile(shard.entry, bytes(changed) + bytes(1024)))


@pytest.mark.parametrize("format", ["arrow", "jsonl"])
def test_a_changed_manifest_gives_the_right_rows_or_an_error(tmp_path, format):
    with sl.Writer(tmp_path, format=format) as writer:
        writer.write({"a": np.arange(3)})
    manifest = tmp_path / "_streamload.json"
    for changed in mutations(manifest.read_bytes(), format):
        manifest.write_bytes(changed)
        with contextlib.suppress(sl.StreamloadError):
            assert exact(decoded(shard_at(tmp_path))) == exact([{"a": np.arange(3)}])


@pytest.mark.parametrize("name", [name for name in FILES if name != "llmc.bin"])
def test_skipping_goes_on_after_a_cut_shard(tmp_path, caplog, name):
    for index, data in enumerate([FILES[name], FILES[name][:-3], FILES[name]]):
        saved(tmp_path, f"{index}{name}", data)
    with pytest.raises(sl.ShardError, match=f"1{name}"):
        load(tmp_path)
    with sl.Loader(sl.read(tmp_path, on_error="skip"), batch_size=8, collate=list) as loader:
        assert sum(map(len, loader)) == (5 if name.endswith((".jsonl", ".json")) else 4)
        assert loader.stats().skipped == 1
    assert f"1{name}" in caplog.text
