import datetime
import decimal
import json
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
import torch

import streamload as sl
from streamload.writing.shard_writers import ArrowWriter
from tests.formats.shards import MemoryFile, decoded, exact, load, shard_at

TYPED = ["arrow", "parquet", "jsonl"]
FORMATS = [*TYPED, "tar"]


def write(folder, samples, **options):
    with sl.Writer(folder, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return folder


def numbered(*bounds):
    return [{"id": row} for row in range(*bounds)]


def shards(folder):
    return sorted(folder.glob("part-*"))


def rich_sample(row):
    return {
        "id": row,
        "long": 2**62 + row,
        "score": [0.1, float("nan"), 2.0][row % 3],
        "flag": row % 2 == 0,
        "text": "é\u2028" * row,
        "blob": bytes([255] * row),
        "tokens": np.arange(row, dtype=np.uint16),
        "mel": np.full((row, 3), 0.1, np.float32),
        "image": np.full((2, row + 1, 3), row, np.uint8),
        "half": np.arange(row + 1).astype(ml_dtypes.bfloat16),
        "spectrum": np.full((row, 2), 1 + 2j, np.complex64),
        "mask": np.arange(row) > 1,
        "small": np.float16(row),
        "plain": [[row, 1]] * row,
        "words": ["a"] * row,
        "meta": {"name": "x", "sizes": [row]},
        "mixed": [1, "a", {"b": None}, 10**30][row % 4],
        "arrays": {"x": np.ones(row, np.int8)},
    }


@pytest.mark.parametrize("format", TYPED)
def test_samples_come_back_as_they_were_written(tmp_path, format):
    extra = [
        {"views": [np.ones(2, np.int8)] * row, "maybe": np.ones(2, np.float32) if row % 2 else None} for row in range(6)
    ]
    samples = [rich_sample(row) | extra[row] for row in range(6)]
    assert exact(load(write(tmp_path, samples, format=format))) == exact(samples)


def test_a_tar_gives_each_field_a_suffix_for_its_type(tmp_path):
    samples = [rich_sample(row) for row in range(6)]
    loaded = load(write(tmp_path, samples, format="tar"))
    assert {"score.json", "text", "blob", "mel.npy", "arrays.npz"} < loaded[0].keys()
    assert len({sample.pop("__key__") for sample in loaded}) == 6
    assert exact([{name.split(".")[0]: value for name, value in each.items()} for each in loaded]) == exact(samples)


def test_a_tar_spreads_arrays_among_other_values_over_several_fields(tmp_path):
    wave = np.ones(3, np.float32)
    samples = [{"__key__": "a", "audio": {"array": wave, "rate": 8000, "path": None}}, {"__key__": "b", "audio": None}]
    expected = [
        {"__key__": "a", "audio.array.npy": wave, "audio.rate.json": 8000},
        {"__key__": "b", "audio.json": None},
    ]
    assert exact(load(write(tmp_path, samples, format="tar"))) == exact(expected)


@pytest.mark.parametrize("format", TYPED)
def test_jagged_rows_may_lie_among_arrays(tmp_path, format):
    short, long = np.ones(1, np.int32), np.ones(2, np.int32)
    samples = [{"a": np.stack([long, long]), "b": np.arange(2)}, {"a": [short, long], "b": [None, 1]}]
    expected = [{"a": [long, long], "b": [0, 1]}, samples[1]]
    assert exact(load(write(tmp_path, samples, format=format))) == exact(expected)


def test_a_tars_own_names_are_kept(tmp_path):
    samples = [{"__key__": "a.b/" + "c" * 200, "cls": 1, "txt.gz": "x", "json": "y", "mp": [b"z"], "png": b"image"}]
    assert load(write(tmp_path, samples, format="tar", compression="gzip")) == samples


@pytest.mark.parametrize("format", FORMATS)
def test_shards_have_their_size_and_keep_the_order(tmp_path, format):
    write(tmp_path, ({"a.npy": np.full(250, row, np.int32)} for row in range(200)), format=format, shard_size="50KB")
    assert 4 <= len(shards(tmp_path)) <= 9
    assert [sample["a.npy"][0] for sample in load(tmp_path)] == list(range(200))
    assert len(sl.Loader(tmp_path, batch_size=10)) == len(sl.Loader(tmp_path / "part-*", batch_size=10)) == 20


def test_tensors_are_copied_when_they_are_written(tmp_path):
    buffer = torch.zeros(2, 3, dtype=torch.bfloat16, requires_grad=True)
    with sl.Writer(tmp_path) as writer:
        for _ in range(2):
            writer.write({"x": buffer.T})
            buffer.data += 1
    [batch] = sl.Loader(tmp_path, batch_size=2)
    assert batch["x"].dtype == torch.bfloat16
    assert batch["x"].tolist() == [[[0] * 2] * 3, [[1] * 2] * 3]


def test_other_tools_open_the_shards(tmp_path):
    sample = {"tokens": np.arange(3, dtype=np.int32), "title": "a"}
    [arrow], [parquet], [lines], [archive] = (shards(write(tmp_path / f, [sample], format=f)) for f in FORMATS)
    for table in (pa.ipc.open_file(arrow).read_all(), pq.read_table(parquet), pyarrow.json.read_json(lines)):
        assert table.to_pylist() == [{"tokens": [0, 1, 2], "title": "a"}]
    with tarfile.open(archive) as opened:
        assert [name.partition(".")[2] for name in opened.getnames()] == ["tokens.npy", "title.txt"]


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_type_that_widens_late_starts_a_new_shard(tmp_path, format):
    early = {"x": np.zeros((1000, 200), np.float32), "note": None}
    late = {"x": np.zeros((1, 2), np.float32), "note": datetime.date(2024, 1, 2)}
    assert exact(load(write(tmp_path, [early, early, late], format=format))) == exact([early, early, late])
    assert len(shards(tmp_path)) == 2


@pytest.mark.parametrize(
    "value", ["text", np.ones(2, np.int64), np.ones((2, 2), np.int32), object(), {1: 2}], ids=range(5)
)
def test_a_sample_that_does_not_fit_is_refused_and_nothing_is_lost(tmp_path, value):
    good = {"x": np.ones(2, np.int32)}
    with sl.Writer(tmp_path) as writer:
        writer.write(good)
        with pytest.raises(sl.FieldError, match="field 'x' of row 1"):
            writer.write({"new": 1, "x": value})
        writer.write(good)
    assert exact(load(tmp_path)) == exact([good, good])


@pytest.mark.parametrize("key", ["a", "b.c", 7])
def test_a_tar_refuses_a_key_that_would_be_misread(tmp_path, key):
    with pytest.raises(sl.FieldError, match="'__key__' of row 1"):
        write(tmp_path, [{"__key__": "a", "cls": 1}, {"__key__": key, "cls": 2}], format="tar")


@pytest.mark.parametrize(
    "options", [{"format": "csv"}, {"shard_size": 0}, {"shard_size": True}, {"compression": "rar"}, {"overwrite": 1}]
)
def test_wrong_arguments_leave_no_folder(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        sl.Writer(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_second_writer_must_say_whether_it_adds_or_replaces(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write(tmp_path, numbered(3))
    with pytest.raises(FileExistsError, match=r"has shards already.*overwrite=True.*overwrite=False"):
        write(tmp_path, numbered(3))
    assert load(write(tmp_path, numbered(3, 5), overwrite=False)) == numbered(5)
    assert load(write(tmp_path, numbered(7, 9), overwrite=True, format="jsonl")) == numbered(7, 9)
    assert len(shards(tmp_path)) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_several_writers_share_a_folder(tmp_path):
    options = {"shard_size": 64, "overwrite": False}
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda start: write(tmp_path, numbered(start, 120, 6), **options), range(6)))
    assert sorted(sample["id"] for sample in load(tmp_path)) == list(range(120))
    assert len(json.loads((tmp_path / "_streamload.json").read_text())["shards"]) == len(shards(tmp_path))


def test_a_killed_process_leaves_whole_shards_in_an_unfinished_folder(tmp_path):
    script = (
        "import os, sys, streamload as sl\n"
        "writer = sl.Writer(sys.argv[1], shard_size='3MB')\n"
        "for row in range(5): writer.write({'id': row, 'blob': bytes(1_000_000)})\n"
        "os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    with pytest.raises(FileExistsError, match=r"is unfinished.*overwrite=True") as caught:
        sl.wrap(numbered(1)).save(tmp_path)
    assert "read it" not in str(caught.value)
    write(tmp_path, numbered(10, 11), overwrite=False)
    with pytest.raises(sl.StreamloadError, match=r"unfinished.*part-000-"):
        load(tmp_path)
    (mark := tmp_path / "_streamload.unfinished-000").unlink()
    assert load(tmp_path / "*.arrow", columns=["id"]) == [*numbered(3), {"id": 10}]
    mark.touch()
    assert load(write(tmp_path, numbered(2), overwrite=True)) == numbered(2)
    assert not list(tmp_path.glob(".*.tmp"))


def test_a_full_disk_never_gives_a_finished_folder(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(ArrowWriter, "write", full)
    writer = sl.Writer(tmp_path, shard_size=1)
    with pytest.raises(OSError, match="No space"):
        writer.write({"id": 0})
    with pytest.raises(sl.StreamloadError, match="failed earlier"):
        writer.close()
    with pytest.raises(sl.StreamloadError, match="unfinished"):
        load(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_any_changed_byte_is_caught(tmp_path, format):
    shard = shard_at(write(tmp_path, numbered(2), format=format, compression=None))
    data = MemoryFile(shard.entry).data
    for place in range(len(data)):
        changed = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
        with pytest.raises(sl.ShardError, match="checksum"):
            decoded(shard, MemoryFile(shard.entry, changed))


@pytest.mark.parametrize("format", FORMATS)
def test_a_change_anywhere_in_a_large_shard_is_caught(tmp_path, format):
    rng = np.random.default_rng(0)
    shard = shard_at(write(tmp_path, ({"id": row, "blob": rng.bytes(90_000)} for row in range(40)), format=format))
    data = MemoryFile(shard.entry).data
    assert len(decoded(shard, MemoryFile(shard.entry, piece=300_001))) == 40
    for place in [0, 9, *rng.integers(len(data), size=8), len(data) - 1]:
        changed = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
        with pytest.raises(sl.ShardError, match="checksum"):
            decoded(shard, MemoryFile(shard.entry, changed))


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_checksums_do_not_fetch_large_columns_that_were_not_asked_for(tmp_path, format):
    rng = np.random.default_rng(0)
    shard = shard_at(write(tmp_path, ({"id": row, "blob": rng.bytes(90_000)} for row in range(40)), format=format))
    assert decoded(shard, file := MemoryFile(shard.entry), columns=("id",)) == numbered(40)
    assert sum(file.reads) < 20_000


def test_a_missing_shard_or_a_newer_manifest_is_an_error(tmp_path):
    shards(write(tmp_path, numbered(3), shard_size=1))[1].unlink()
    with pytest.raises(sl.NotFoundError, match="part-000-00001"):
        load(tmp_path)
    (tmp_path / "_streamload.json").write_text('{"version": 2}')
    with pytest.raises(sl.ShardError, match="version 2"):
        load(tmp_path)


@pytest.mark.parametrize("format", TYPED)
def test_an_array_among_lists_of_another_type_keeps_its_numbers(tmp_path, format):
    folder = write(tmp_path, [{"x": np.array([1, 2])}, {"x": [0.5]}], format=format)
    assert [list(row["x"]) for row in load(folder)] == [[1, 2], [0.5]]


@pytest.mark.parametrize(
    ("first", "refused"),
    [
        (datetime.datetime(2024, 1, 2), datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)),
        (np.datetime64(1, "ns"), np.datetime64(1, "s")),
        (np.datetime64(1, "ns"), np.datetime64(1, "m")),
        (decimal.Decimal(1), decimal.Decimal("NaN")),
    ],
)
def test_a_date_or_decimal_that_would_change_is_refused_and_the_writer_goes_on(tmp_path, first, refused):
    with sl.Writer(tmp_path) as writer:
        writer.write({"x": first})
        with pytest.raises(sl.FieldError, match="'x' of row 1"):
            writer.write({"x": refused})
        writer.write({"x": first})
    assert [row["x"] == first for row in load(tmp_path)] == [True, True]


def test_a_tar_key_may_come_again_with_other_fields(tmp_path):
    rows = [{"__key__": "0", "a": "x", "b": "y"}, {"__key__": "1", "a": "x"}, {"__key__": "0", "a": "z"}]
    assert [row["a.txt"] for row in load(write(tmp_path, rows, format="tar"))] == ["x", "x", "z"]


def features(rows=40):
    """Floats that zstd shrinks by about a tenth, beside a text that it shrinks to almost nothing."""
    rng = np.random.default_rng(0)
    return [{"mel": rng.normal(size=(100, 80)).astype(np.float32), "text": "again " * 100} for _ in range(rows)]


def codecs(shard):
    group = pq.read_metadata(shard).row_group(0)
    return [group.column(index).compression for index in range(group.num_columns)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["UNCOMPRESSED", "ZSTD"]),
        ({"compression": "zstd"}, ["ZSTD"] * 2),
        ({"compression": None}, ["UNCOMPRESSED"] * 2),
    ],
)
def test_parquet_compresses_the_columns_where_it_pays_unless_told_otherwise(tmp_path, options, expected):
    (shard,) = shards(write(tmp_path, features(), format="parquet", **options))
    assert codecs(shard) == expected
    assert exact(load(tmp_path)) == exact(features())


def test_arrow_compresses_the_shards_where_it_pays_unless_told_otherwise(tmp_path):
    def stored_as_it_is(folder, samples, **options):
        (shard,) = shards(write(tmp_path / folder, samples, **options))
        assert exact(load(tmp_path / folder)) == exact(samples)
        return samples[-1]["mel"].tobytes() in shard.read_bytes()

    rounded = [{"mel": sample["mel"].round()} for sample in features()]
    assert stored_as_it_is("floats", features())
    assert not stored_as_it_is("told to compress", features(), compression="zstd")
    assert not stored_as_it_is("rounded", rounded)
    assert stored_as_it_is("told not to", rounded, compression=None)
