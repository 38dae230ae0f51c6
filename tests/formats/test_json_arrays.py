import json
import random

import pytest

import streamload as sl
from tests.formats.shards import COMPRESSORS, MemoryFile, decoded, exact, jsonl, load, saved, shard_at

SAMPLES = [{"id": row, "text": 'a"}],\\' * row, "turns": [{"to": [row]}, {}]} for row in range(30)]
SAVED_AS = {
    "line.json": json.dumps(SAMPLES).encode(),
    "indented.json": json.dumps(SAMPLES, indent=2).encode() + b"\n\n",
    "windows.json": b"\xef\xbb\xbf\r\n" + json.dumps(SAMPLES, indent="\t").replace("\n", "\r\n").encode(),
    "misnamed.jsonl": b"[\n" + b",\n".join(jsonl(SAMPLES).splitlines()) + b"\n]",
    "a.json.zst": COMPRESSORS["zst"](json.dumps(SAMPLES, indent=1).encode()),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_an_array_gives_its_elements(tmp_path, name):
    path = saved(tmp_path, name, SAVED_AS[name])
    assert load(path) == load(path, on_error="skip") == SAMPLES
    assert decoded(shard_at(path), block_bytes=256, split_lines=True) == SAMPLES


def test_an_array_may_be_empty(tmp_path):
    assert load(saved(tmp_path, "a.json", b"[ ]\n")) == []


@pytest.mark.parametrize("element", [b"1", b"[{}]", b'{"a": tru}', b'{"a": "two\nlines"}'])
def test_a_bad_element_is_named_or_skipped(tmp_path, element):
    path = saved(tmp_path, "a.json", b'[\n{"a":\n1},\n%b,\n{"a": 2}]' % element)
    with pytest.raises(sl.ShardError, match=r"a\.json, element 1, on line 4"):
        load(path)
    assert load(path, on_error="skip") == [{"a": 1}, {"a": 2}]


def test_a_changed_array_gives_pythons_values_or_an_error(tmp_path):
    rng, clean = random.Random(0), json.dumps(SAMPLES[:7]).encode()
    shard = shard_at(saved(tmp_path, "a.json", clean))
    for _ in range(150):
        data, place = bytearray(clean), rng.randrange(1, len(clean))
        data[place : place + rng.randrange(2)] = rng.choice([b"", *(b"%c" % c for c in b' []{}"\\\n7')])
        try:
            expected = json.loads(data)
        except ValueError:
            with pytest.raises(sl.ShardError):
                decoded(shard, MemoryFile(shard.entry, bytes(data)), block_bytes=256)
        else:
            assert exact(decoded(shard, MemoryFile(shard.entry, bytes(data)), block_bytes=256)) == exact(expected)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "document",
    [
        {"version": 1, "data": SAMPLES},
        {"a": {"0": 1, "1": 2}, "b": {"0": "x", "1": "y"}},
        {"0": {"a": 1}, "1": {"a": 2}},
        {"columns": ["a"], "index": [0], "data": [[1]]},
    ],
    ids=["data", "columns", "index", "split"],
)
def test_an_object_that_holds_the_samples_is_refused_even_when_skipping(tmp_path, document, indent):
    with pytest.raises(sl.ShardError, match="one JSON document"):
        decoded(shard_at(saved(tmp_path, "a.json", json.dumps(document, indent=indent).encode())), skip=True)


def test_lines_stay_lines(tmp_path):
    assert load(saved(tmp_path, "one.json", jsonl(SAMPLES[:1]))) == SAMPLES[:1]
    assert load(saved(tmp_path, "a.jsonl", jsonl([[{"a": 1}], {"a": 2}])), on_error="skip") == [{"a": 2}]
