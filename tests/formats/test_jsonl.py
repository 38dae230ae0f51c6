import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from streamload.data.columns import Fixed, Objects, Ragged
from tests.formats.shards import MemoryFile, chunks, decoded, exact, jsonl, load, saved, shard_at

SAMPLES = [{"id": row, "text": f"a\u2028b\x85{row}", "tokens": [row, 1]} for row in range(30)]
CLEAN = "".join(json.dumps(sample, ensure_ascii=False) + "\n" for sample in SAMPLES).encode()
SAVED_AS = {
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "boms of joined files": b"".join(b"\xef\xbb\xbf" + line + b"\n" for line in CLEAN.split(b"\n")[:-1]),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n\n \t\r\n"),
    "no final newline": CLEAN[:-1],
    "spaces": CLEAN.replace(b"{", b"  {").replace(b"}", b"} "),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, way):
    path = saved(tmp_path, "a.jsonl", SAVED_AS[way])
    assert load(path) == SAMPLES
    numbers = [chunk.decode().numbers for chunk in chunks(shard_at(path), block_bytes=256)]
    assert np.concatenate(numbers).tolist() == list(range(30))


@pytest.mark.parametrize(
    "values",
    [
        ["2024-01-02", "2024-01-02T03:04:05"],
        [1, 2.5, 3.0],
        [2.5, 3, 1e300],
        [True, 1],
        [None, None, [1]],
        [0.5, float("nan"), float("-inf")],
        [1, 2**63, 10**30, -(2**63) - 1],
        [[1], [2.5], []],
        [[[1, 2]], [[1], [2, 3]], []],
        ["x", 1, {"a": [1, None]}],
        ["fine", "\ud83d"],
        [-0.0, 0.1, 5e-324],
    ],
    ids=repr,
)
def test_values_stay_as_written(tmp_path, values):
    samples = [{"value": value} for value in values]
    assert exact(load(saved(tmp_path, "a.jsonl", jsonl(samples)))) == exact(samples)


def test_keys_may_be_missing_new_or_null(tmp_path):
    samples = [{"a": 1}] * 40 + [{"b": None}, {}, {"b": 2, "a": None}]
    assert load(saved(tmp_path, "a.jsonl", jsonl(samples))) == samples


def test_a_line_may_be_longer_than_a_block(tmp_path):
    samples = [{"text": "a"}, {"text": "b" * 9_000_000}, {"text": "c"}]
    assert load(saved(tmp_path, "a.jsonl", jsonl(samples))) == samples


@pytest.mark.parametrize("block_bytes", [256, 1 << 20])
def test_a_field_that_was_not_asked_for_cannot_fail(tmp_path, block_bytes):
    others = [b"1", b'"x"', b"NaN", b"1" * 40, b'"\\ud83d"', b'"caf\xe9"', b"[" * 200 + b"]" * 200, b'[1, "a"]']
    data = b"".join(b'{"other": %b, "id": %d}\n' % (other, row) for row, other in enumerate(others))
    shard = shard_at(saved(tmp_path, "a.jsonl", data))
    assert decoded(shard, columns=("id",), block_bytes=block_bytes) == [{"id": row} for row in range(len(others))]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": ', "not JSON"),
        (b'{"a": 1}{"a": 2}', "not JSON"),
        (b'{"a": 01}', "not JSON"),
        (b"[1, 2]", "must be a JSON object"),
        (b'{"a": "caf\xe9"}', "not UTF-8"),
        (b'{"a": ' + b"[" * 129 + b"]" * 129 + b"}", r"Limits\(nesting="),
        (b'{"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", r"Limits\(nesting="),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named_or_skipped(tmp_path, line, cause):
    path = saved(tmp_path, "a.jsonl", b'{"a": 1}\n' * 100 + b"\n" + line + b'\n{"a": 2}\n')
    with pytest.raises(sl.ShardError, match=rf"a\.jsonl, line 102: .*{cause}"):
        load(path)
    with pytest.raises(sl.ShardError, match="line 102"):
        decoded(shard_at(path), block_bytes=256)
    assert load(path, on_error="skip") == [{"a": 1}] * 100 + [{"a": 2}]


def test_the_limits_can_be_moved(tmp_path):
    path = saved(tmp_path, "a.jsonl", b'{"a": ' + b"[" * 150 + b"]" * 150 + b"}\n")
    assert len(load(path, limits=sl.Limits(nesting=151))) == 1
    with pytest.raises(sl.ShardError, match="larger than 100 bytes"):
        load(path, limits=sl.Limits(nesting=151, sample=100))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (CLEAN.replace(b"\n", b"\r"), "carriage returns"),
    ],
    ids=["utf-16", "cr"],
)
def test_other_kinds_of_text_are_told_apart(tmp_path, data, cause):
    with pytest.raises(sl.ShardError, match=cause):
        load(saved(tmp_path, "a.json", data))


def test_regular_lines_become_typed_columns(tmp_path):
    samples = [{"id": row, "score": row + 0.5, "tokens": [row] * row, "text": "x"} for row in range(9)]
    [chunk] = chunks(shard_at(saved(tmp_path, "a.jsonl", jsonl(samples))))
    assert [type(column) for column in chunk.decode().columns.values()] == [Fixed, Fixed, Ragged, Objects]


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return shard_at(saved(tmp_path_factory.mktemp("jsonl"), "a.jsonl", b""))


INTEGERS = st.integers(-300, 60_000) | st.integers(-(10**19), 10**19)
SCALARS = [INTEGERS, st.floats(), st.booleans(), st.text(max_size=4), st.none()]
VALUES = st.sampled_from(
    [*SCALARS, *(st.lists(each, max_size=3) for each in SCALARS), st.one_of(SCALARS)]
    + [INTEGERS, st.lists(INTEGERS, min_size=1, max_size=4), st.lists(st.lists(INTEGERS, max_size=2), max_size=2)] * 3
)
TABLES = st.dictionaries(st.sampled_from(["a", "b", "c1", "d-"]), VALUES, min_size=1, max_size=3).flatmap(
    lambda fields: st.lists(st.fixed_dictionaries(fields), min_size=1, max_size=8)
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(samples=TABLES, separators=st.sampled_from([(",", ":"), (", ", ": ")]), size=st.sampled_from([256, 9999]))
def test_every_parser_agrees_with_pythons(shard, samples, separators, size):
    data = "\n".join(json.dumps(sample, separators=separators) for sample in samples).encode()
    assert exact(decoded(shard, MemoryFile(shard.entry, data), block_bytes=size)) == exact(samples)


def test_changed_integer_lines_are_accepted_or_refused_as_python_does(shard):
    rng = random.Random(0)
    clean = jsonl({"id": 10**row, "tokens": [-100, row, 50256], "mask": [1]} for row in (0, 9, 17))
    for _ in range(1500):
        data = bytearray(clean)
        place = rng.randrange(len(data))
        data[place : place + rng.randrange(2)] = rng.choice([b"", b", 3", *(b"%c" % c for c in b'-0 ,.e[]{}":\n7')])
        try:
            expected = [json.loads(line) for line in data.split(b"\n") if line.strip()]
        except ValueError:
            with pytest.raises(sl.ShardError):
                decoded(shard, MemoryFile(shard.entry, bytes(data)))
        else:
            assert exact(decoded(shard, MemoryFile(shard.entry, bytes(data)))) == exact(expected), data
