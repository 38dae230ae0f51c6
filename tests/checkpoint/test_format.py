"""The stored form of a state is the one that docs/state-format.md describes."""

import ast
import base64
import json
import re
import zlib
from pathlib import Path

import pytest

import streamload as sl
from tests.cases import Stateful
from tests.support import ids, samples, write

ROOT = Path(__file__).parents[2]


def contents(state):
    return json.loads(state["loader"]), json.loads(zlib.decompress(base64.b64decode(state["positions"])))


def keys_in(value):
    if isinstance(value, dict):
        return {*value, *(key for name, each in value.items() if name != "sampler_options" for key in keys_in(each))}
    return {key for each in value for key in keys_in(each)} if isinstance(value, list) else set()


@pytest.fixture
def make(tmp_path):
    write(tmp_path, samples(200))

    def make():
        data = sl.mix([sl.read(tmp_path), samples(90), Stateful()], weights=[2, 1, 1])
        return sl.Loader(data, sampler=sl.BucketSampler("tokens", batch_size=7), shuffle=True, pool=9000)

    return make


@pytest.fixture
def state(make):
    ids(loader := make(), 20)
    return loader.state_dict()


def test_every_key_is_documented(state):
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "state-format.md").read_text(encoding="utf-8")))
    keys = keys_in([state, *contents(state)])
    assert {"digest", "half_used", "snapshot", "shard_sizes"} <= keys <= documented


def test_no_name_of_a_class_is_stored(state):
    trees = [ast.parse(path.read_bytes()) for path in (ROOT / "streamload").rglob("*.py")]
    classes = {node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    assert not classes & set(re.findall(r"\w+", json.dumps(contents(state))))


def test_keys_that_a_later_release_adds_are_passed_over(make, state):
    identity, positions = contents(state)
    identity["sources"][0]["name"] = "web"
    identity["sampler_options"]["unheard_of"] = 4
    positions["ranks"][0]["rest"]["note"] = 1
    packed = base64.b64encode(zlib.compress(json.dumps(positions).encode())).decode()
    first, second = make(), make()
    first.load_state_dict(state)
    second.load_state_dict({**state, "loader": json.dumps(identity), "positions": packed})
    assert ids(second) == ids(first) != []


def test_its_size_grows_by_a_few_bytes_for_each_shard_and_a_bit_for_each_row_of_the_pool(tmp_path):
    def size(data, **options):
        ids(loader := sl.Loader(data, batch_size=4, shuffle=True, **options), 10)
        return len(json.dumps(loader.state_dict()))

    few, many = (write(tmp_path / str(count), samples(3 * count), "jsonl", shards=count) for count in (40, 1040))
    assert size(many, pool=5000) < size(few, pool=5000) + 1000 * 8 < 12_000
    assert size([{"id": i} for i in range(100_000)]) < 3000 + 100_000 // 8


def test_a_users_sampler_with_the_name_of_a_built_in_one_takes_its_state_of_version_1():
    class BucketSampler(sl.BucketSampler):
        pass

    saved = json.loads((Path(__file__).parent / "released" / "state-version-1.json").read_text())
    rows = [{"id": i, "tokens": [i] * (1 + i * 7 % 11)} for i in range(150)]
    data = sl.mix([rows[:100], rows[100:]], weights=[2, 1])
    own, built_in = (
        sl.Loader(data, sampler=kind("tokens", batch_size=4), shuffle=True, pool=6000)
        for kind in (BucketSampler, sl.BucketSampler)
    )
    assert own.load_state_dict(saved["state"]) == built_in.load_state_dict(saved["state"]) == []
    assert sorted(ids(own)) == sorted(ids(built_in)) != []
