import numpy as np
import pytest

import streamload as sl
from tests.formats.shards import decoded, exact, llmc, load, megatron_index, npy, saved, shard_at

TOKENS = np.arange(1000, dtype=np.uint16)
SEQUENCES = [np.arange(row % 7 * 9, dtype=np.uint16) for row in range(40)]


@pytest.mark.parametrize(
    ("name", "data", "format", "expected"),
    [
        ("train.bin", TOKENS.tobytes(), "uint16", TOKENS),
        ("raw.npy", TOKENS.astype("<u4").tobytes(), "uint32", TOKENS.astype("u4")),
        ("a.bin", llmc(TOKENS), None, TOKENS),
        ("a.bin", llmc(TOKENS), "uint16", TOKENS),
        ("a.bin", llmc(TOKENS.astype("<u4"), 20240801, 7), None, TOKENS.astype("u4")),
        ("a.npy", npy(TOKENS.astype(">u2")), None, TOKENS),
    ],
    ids=range(6),
)
def test_a_flat_file_is_one_sequence(tmp_path, name, data, format, expected):
    saved(tmp_path, name, data)
    assert exact(load(tmp_path, format=format)) == exact([{"tokens": expected}])


def test_bare_tokens_need_their_type(tmp_path):
    with pytest.raises(sl.ShardError, match="format='uint16'"):
        load(saved(tmp_path, "train.bin", TOKENS.tobytes()))
    with pytest.raises(sl.ShardError, match="not a whole number of uint16"):
        load(saved(tmp_path, "train.bin", TOKENS.tobytes()[:-1]), format="uint16")


@pytest.mark.parametrize(("multiple", "overlap"), [(1, 0), (16, 1), (7, 300), (2000, 5)])
def test_a_sequence_comes_in_overlapping_slices(tmp_path, multiple, overlap):
    shard = shard_at(saved(tmp_path, "a.npy", npy(TOKENS)))
    *rows, last = (sample["tokens"] for sample in decoded(shard, block_bytes=256, slices=(multiple, overlap)))
    assert bool(rows) == (multiple < 1000)
    assert all((len(row) - overlap) % multiple == 0 for row in rows)
    assert np.array_equal(np.concatenate([*(row[: len(row) - overlap] for row in rows), last]), TOKENS)


@pytest.mark.parametrize("order", "CF")
def test_the_first_of_several_axes_counts_rows(tmp_path, order):
    array = np.arange(600, dtype=np.float32).reshape(50, 3, 4).copy(order)
    shard = shard_at(saved(tmp_path, "a.npy", npy(array)))
    assert exact(decoded(shard, block_bytes=256)) == exact([{"tokens": row} for row in array])


def test_a_structured_array_has_its_own_fields(tmp_path):
    array = np.array([(1, (0.5, 1.5), "ab")], [("id", "<i8"), ("point", "<f4", 2), ("name", "<U4")])
    expected = [{"id": 1, "point": np.array([0.5, 1.5], np.float32), "name": "ab"}]
    assert exact(load(saved(tmp_path, "a.npy", npy(array)))) == exact(expected)


@pytest.mark.parametrize(("name", "format"), [("", None), ("a.bin", None), ("a.idx", None), ("a", "megatron")])
def test_megatron_is_found_by_any_of_its_names(tmp_path, name, format):
    saved(tmp_path, "a.bin", np.concatenate(SEQUENCES).tobytes())
    saved(tmp_path, "a.idx", megatron_index(SEQUENCES))
    expected = exact([{"tokens": tokens} for tokens in SEQUENCES])
    assert exact(load(tmp_path / name, format=format)) == expected
    assert exact(decoded(shard_at(tmp_path / name, format), block_bytes=256)) == expected
