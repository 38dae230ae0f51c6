import random
import struct
import tracemalloc

import numpy as np
import pytest
import zstandard

import streamload as sl
from tests.formats.shards import COMPRESSORS, MemoryFile, chunks, every_format, jsonl, load, saved, shard_at

SAMPLES = [{"id": row, "text": f"line {row * 7919 % 1000}"} for row in range(400)]
LINES = jsonl(SAMPLES)
SKIPPABLE = struct.pack("<II", 0x184D2A53, 5) + b"notes"


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_frames_follow_one_another_wherever_they_split(tmp_path, suffix):
    data = b"".join(map(COMPRESSORS[suffix], [LINES[:100], b"", LINES[100:5001], LINES[5001:]]))
    assert load(saved(tmp_path, f"A.JSONL.{suffix.upper()}", data)) == SAMPLES


@pytest.mark.parametrize("suffix", ["zst", "lz4"])
def test_skippable_frames_are_passed_over(tmp_path, suffix):
    frames = [SKIPPABLE, COMPRESSORS[suffix](LINES[:99]), SKIPPABLE, COMPRESSORS[suffix](LINES[99:]), SKIPPABLE]
    assert load(saved(tmp_path, f"a.jsonl.{suffix}", b"".join(frames))) == SAMPLES


@pytest.mark.parametrize("suffix", ["gz", "xz"])
def test_zeros_may_pad_the_end(tmp_path, suffix):
    assert load(saved(tmp_path, f"a.jsonl.{suffix}", COMPRESSORS[suffix](LINES) + bytes(1200))) == SAMPLES


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_anything_else_after_the_end_is_damage(tmp_path, suffix):
    with pytest.raises(sl.ShardError, match=r"a\.jsonl"):
        load(saved(tmp_path, f"a.jsonl.{suffix}", COMPRESSORS[suffix](LINES) + b"some more bytes"))


def test_the_content_tells_the_compression(tmp_path):
    assert load(saved(tmp_path, "download", COMPRESSORS["gz"](LINES)), format="jsonl") == SAMPLES
    with pytest.raises(sl.ShardError, match="does not start as gzip"):
        load(saved(tmp_path, "a.jsonl.gz", LINES))


def test_a_long_window_is_read_up_to_the_limit(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=29, compression_level=1)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    path = saved(tmp_path, "a.jsonl.zst", stream.compress(LINES) + stream.flush())
    assert load(path) == SAMPLES
    with pytest.raises(sl.ShardError, match=r"Limits\(window="):
        load(path, limits=sl.Limits(window="100MB"))
    with pytest.raises(sl.ShardError, match=r"Limits\(window="):
        load(saved(tmp_path, "a.jsonl.xz", COMPRESSORS["xz"](LINES)), limits=sl.Limits(window="1MB"))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_an_endless_line_is_refused_in_little_memory(tmp_path, suffix):
    shard = shard_at(saved(tmp_path, f"a.jsonl.{suffix}", COMPRESSORS[suffix](b"1" * 20_000_000) * 20))
    tracemalloc.start()
    try:
        with pytest.raises(sl.ShardError, match=r"line 1: .*Limits\(sample="):
            list(chunks(shard, block_bytes=100_000, limits=sl.Limits(sample="1MB")))
        assert tracemalloc.get_traced_memory()[1] < 18_000_000  # xz's own window is 8 MB of this
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_chunks_end_at_even_steps_even_in_a_tiny_shard(tmp_path, suffix):
    shard = shard_at(saved(tmp_path, f"a.jsonl.{suffix}", COMPRESSORS[suffix](LINES)))
    steps = np.diff([0, *(chunk.end for chunk in chunks(shard, block_bytes=256))])[:-1]
    assert len(steps) > 40
    assert steps.max() < 1.5 * steps.min()


@pytest.mark.parametrize("suffix", ["zst", "gz", "lz4"])
def test_chunks_do_not_depend_on_how_the_bytes_arrive(tmp_path, suffix):
    rng = random.Random(0)
    data = jsonl({"text": rng.randbytes(40).hex()} for _ in range(8000))
    shard = shard_at(saved(tmp_path, f"a.jsonl.{suffix}", COMPRESSORS[suffix](data)))
    small, large = (
        [chunk.end for chunk in chunks(shard, MemoryFile(shard.entry, piece=piece), block_bytes=20_000)]
        for piece in (777, 1 << 20)
    )
    assert small == large
    assert np.abs(np.array(small) - np.linspace(0, 1, len(small) + 1)[1:]).max() < 0.05


@pytest.mark.parametrize(("name", "data"), every_format(200).items(), ids=every_format())
def test_rows_are_numbered_in_order_and_only_a_last_chunk_ends_at_one(tmp_path, name, data):
    shard = shard_at(saved(tmp_path, name, data))
    assert all(chunk.end == 1 for chunk in chunks(shard))
    cut = list(chunks(shard, block_bytes=256))
    ends = [chunk.end for chunk in cut]
    assert ends[-1] == 1
    assert all(before == 1 or before < after <= 1 for before, after in zip([0, *ends], ends, strict=False))
    numbers = np.concatenate([chunk.decode().numbers for chunk in reversed(cut)][::-1])
    assert numbers.tolist() == list(range(1 if name == "llmc.bin" else 200))
