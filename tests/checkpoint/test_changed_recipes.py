"""Random chains of changed recipes and resizes, against a plain count of the tokens that must come."""

import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from tests.support import THOROUGH, through_json, write

FOLDER = tempfile.TemporaryDirectory()
EXACT = "The place in this epoch is kept exactly."
SHARDS, ROWS = 40, 12
FORMATS = {"a": "parquet", "b": "jsonl", "c": "jsonl.zst", "d": "arrow"}
SAMPLERS = {
    "batch": lambda size: sl.BatchSampler(size),
    "bucket": lambda size: sl.BucketSampler("tokens", batch_size=size),
    "budget": lambda size: sl.BucketSampler("tokens", max_tokens=9 * size),
    "group": lambda size: sl.GroupSampler("group", size),
    "pack": lambda size: sl.PackSampler("tokens", length=6 + size, batch_size=2),
    "split": lambda size: sl.PackSampler("tokens", length=3 + size, batch_size=2, split=True),
    "one shape": lambda size: sl.PackSampler("tokens", length=8 + 2 * size, batch_size=2, align=2, max_segments=5),
}


def rows_of(source, shard):
    """Every token is a number of its own, which tells its source, shard and row."""
    first = (list(FORMATS).index(source) * SHARDS + shard) * ROWS + 1
    return [
        {"id": i, "group": i % 3, "tokens": [10 * i + place for place in range(1 + i * i % 7)]}
        for i in range(first, first + ROWS)
    ]


@pytest.fixture(scope="module", autouse=True)
def _shards():
    for source, format in FORMATS.items():
        rows = [row for shard in range(SHARDS) for row in rows_of(source, shard)]
        write(Path(FOLDER.name, source), rows, format, SHARDS, group=5)
    yield
    FOLDER.cleanup()


@dataclass(frozen=True)
class Recipe:
    shards: dict
    """The numbers of each source's shards."""
    stop: str | None
    """None if the one source is in no mix."""
    shuffle: bool
    sampler: str
    size: int = 4
    pool: int = 3000
    seed: int = 0
    rejects: int = 0
    """If not 0, a filter rejects the ids that it divides."""

    def loader(self, ranks):
        sources = {
            name: sl.read([Path(FOLDER.name, name, f"part-{each:03}.{FORMATS[name]}") for each in sorted(own)])
            for name, own in self.shards.items()
        }
        if self.rejects:
            sources = {name: own.filter(lambda row: row["id"] % self.rejects) for name, own in sources.items()}
        data = next(iter(sources.values()))
        if self.stop:
            data = sl.mix(list(sources.values()), weights=[1] * len(sources), stop=self.stop)
        sampler = SAMPLERS[self.sampler](self.size)
        return sl.Loader(data, sampler=sampler, shuffle=self.shuffle, seed=self.seed, pool=self.pool, ranks=ranks)

    def tokens(self):
        rows = [row for name, own in self.shards.items() for shard in own for row in rows_of(name, shard)]
        return {token for row in rows if not self.rejects or row["id"] % self.rejects for token in row["tokens"]}


def changed(recipe, draw, unused):
    """A recipe with one thing changed. No shard or source comes back once it was removed."""
    kind = draw(st.sampled_from(["size", "pool", "sampler", "seed", "rejects", "add", "remove", "source", "shuffle"]))
    name = draw(st.sampled_from(sorted(recipe.shards)))
    own = recipe.shards[name]
    if kind == "add":
        new = {unused[name].pop() for _ in range(min(len(unused[name]), draw(st.integers(1, 3))))}
        return replace(recipe, shards={**recipe.shards, name: own | new})
    if kind == "remove" and len(own) > 1:
        gone = draw(st.sets(st.sampled_from(sorted(own)), min_size=1, max_size=min(3, len(own) - 1)))
        return replace(recipe, shards={**recipe.shards, name: own - gone})
    if kind == "source" and recipe.stop:
        if len(recipe.shards) > 1 and draw(st.booleans()):
            return replace(recipe, shards={each: own for each, own in recipe.shards.items() if each != name})
        if new := [each for each in FORMATS if len(unused[each]) == SHARDS]:
            return replace(recipe, shards={new[0]: {unused[new[0]].pop() for _ in range(2)}, **recipe.shards})
    values = {
        "size": st.integers(1, 9),
        "pool": st.sampled_from([1500, 3000, 20_000]),
        "sampler": st.sampled_from(sorted(SAMPLERS)),
        "seed": st.integers(0, 3),
        "rejects": st.sampled_from([0, 2, 5]),
        "shuffle": st.booleans(),
    }
    return replace(recipe, **{kind: draw(values[kind])}) if kind in values else recipe


def run(recipe, world, states, counts):
    """The tokens that all ranks get, their states, and what the restore has said."""
    tokens, saved, reports = Counter(), [], []
    for rank in range(world):
        loader = recipe.loader(sl.Ranks(rank, world, uneven="exact"))
        reports.append(loader.load_state_dict(through_json(states), strict=False) if states else [])
        if counts and counts[0] == 1 and states:  # A state that is saved at once restores strictly.
            again = loader.state_dict()
            (loader := recipe.loader(loader.ranks)).load_state_dict(through_json(again))
        for batch in islice(loader, counts and counts[rank % len(counts)]):
            tokens.update(filter(None, batch["tokens"].flatten().tolist()))
        saved.append(loader.state_dict())
    assert all(report == reports[0] for report in reports)
    return tokens, saved, reports[0]


@pytest.mark.parametrize("stop", [None, "first", "all"])
@settings(max_examples=100 if THOROUGH else 15)
@given(st.data())
def test_any_chain_of_changes_gives_each_token_once(stop, data):
    draw, unused = data.draw, {name: list(range(SHARDS)) for name in FORMATS}
    names = draw(st.lists(st.sampled_from(sorted(FORMATS)), min_size=1, max_size=2 if stop else 1, unique=True))
    sizes = st.sampled_from([4, 8] if stop else [2, 6, 31, 35])
    shards = {name: {unused[name].pop() for _ in range(draw(sizes))} for name in names}
    recipe = Recipe(shards, stop, draw(st.booleans()), draw(st.sampled_from(sorted(SAMPLERS))))
    got, states, exact, filters, most_sources = Counter(), None, True, set(), 1
    for is_last in [*[False] * draw(st.integers(1, 3)), True]:
        before = recipe
        for _ in range(draw(st.integers(0, 3)) if states else 0):
            recipe = changed(recipe, draw, unused)
        counts = None if is_last else draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
        tokens, states, report = run(recipe, draw(st.integers(1, 3)), states, counts)
        assert tokens.keys() <= recipe.tokens()
        if report and report[-1] != EXACT:  # Only the parts of a sample that was split may come again.
            assert before.sampler == "split"
            assert all("packed" in sentence for sentence in report if "again" in sentence)
            exact = False
        got += tokens
        filters.add(recipe.rejects)
        most_sources = max(most_sources, len(recipe.shards))
        if all(state["epoch"] for state in states):
            break
    must_come = set.intersection(*(replace(recipe, rejects=each).tokens() for each in filters))
    if stop == "first":  # It ends when one source has run out on each rank, which need not be the same one.
        must_come = must_come if most_sources == 1 else set()
    assert must_come <= got.keys()
    if exact and stop != "all":  # That repeats its shorter sources.
        assert max(got.values()) == 1
