"""Data that is stored sorted comes out shuffled."""

import json

import numpy as np
import pytest

import streamload as sl
from tests.support import batches, ids, through_json, write


def correlation(order):
    return abs(np.corrcoef(np.arange(len(order)), order)[0, 1])


@pytest.mark.parametrize("format", ["jsonl", "jsonl.zst"])
def test_data_that_fits_the_pool_is_shuffled_whole(tmp_path, format):
    text = np.random.default_rng(0).bytes(10_500_000).hex()
    write(tmp_path, [{"id": i, "text": text[1000 * i : 1000 * i + 1000]} for i in range(21_000)], format, shards=1)
    order = ids(sl.Loader(tmp_path, batch_size=500, shuffle=True))
    assert sorted(order) == list(range(21_000))
    assert correlation(order) < 0.03


LINES = [
    json.dumps({"id": i, "text": "é" * (5000 if i % 701 == 0 else i % 40)}, ensure_ascii=False) for i in range(3000)
]
SAVED = {
    "clean": "".join(f"{line}\n" for line in LINES),
    "no last newline": "\n".join(LINES),
    "Windows": "\ufeff" + "".join(f"{line}\r\n" for line in LINES),
    "blank lines": "\n\n" + "".join(f"{line}\n" + " \n" * (i % 3) for i, line in enumerate(LINES)) + "\n" * 3000,
}


@pytest.fixture(params=SAVED)
def large(request, tmp_path):
    (path := tmp_path / "large.jsonl").write_bytes(SAVED[request.param].encode())
    return path


def make(data, **options):
    return sl.Loader(data, batch_size=10, **{"shuffle": True, "pool": 30_000, **options})


def test_a_large_uncompressed_jsonl_file_is_shuffled_across_its_length(large):
    order = ids(make(large))
    assert sorted(order) == list(range(3000))
    assert correlation(order) < 0.15 and np.ptp(order[:100]) > 2000
    shared = [i for rank in range(7) for i in ids(make(large, ranks=sl.Ranks(rank, 7, uneven="exact")))]
    assert sorted(shared) == list(range(3000))
    first = batches(loader := make(large), 123)
    (restored := make(large)).load_state_dict(through_json(loader.state_dict()))
    assert first + batches(restored) == batches(make(large))


def test_its_rows_keep_their_numbers_in_seeds_and_errors(large):
    noisy = sl.read(large).map(lambda row, rng: {"id": row["id"] * 10**6 + int(rng.integers(10**6))}, random=True)
    assert sorted(ids(make(noisy))) == ids(make(noisy, shuffle=False))
    with pytest.raises(ZeroDivisionError) as caught:
        list(make(sl.read(large).filter(lambda row: 1 / (row["id"] - 2345))))
    assert "row 2345 of" in caught.value.__notes__[0]
    text = large.read_bytes().replace(b'{"id": 2345,', b'{"id": ,')
    large.write_bytes(text)
    line = 1 + text[: text.index(b'{"id": ,')].count(b"\n")
    with pytest.raises(sl.ShardError, match=f"line {line}:"):
        list(make(large))
