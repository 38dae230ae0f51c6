"""Random recipes go through restores, resizes, other weights, arguments and planners, and each sample comes once."""

import math
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
from hypothesis import note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from streamload.checkpoint import encoding
from streamload.data import block
from streamload.engine import budget
from streamload.engine import settings as sizes
from tests.checkpoint import recipes
from tests.checkpoint.recipes import EOS, KINDS, ROWS, SEQUENCES, SHARDS, STORED, WINDOWS, Recipe, Source, counted
from tests.support import THOROUGH, through_json

CONSTANTS = [
    (budget, "_FIRST_POOL_BYTES", [500, 8_000_000]),
    (budget, "_FIRST_COSTLY_POOL_BYTES", [500, 2_000_000]),
    (budget, "_MOST_BLOCKS_OF_REPEATS", [2, 32]),
    (block, "_FEW_ROWS", [4, 16, 16_384]),
    (sizes, "_SMALLEST_BLOCK", [64, 256, 2000]),
    (sizes, "_MOST_NUMBERED_BYTES", [0, 256_000_000]),
    (sizes, "USUAL_BLOCK_ROWS", [5, 32]),
    (sizes, "PLACES", [4, 16]),
]
PACKED_IN_PART = 16
"""The most tokens that a rank can have had of the samples that it has not finished packing."""
WORLDS, COUNTS = st.integers(1, 4), st.lists(st.integers(0, 6), min_size=1, max_size=3)
one_of = st.sampled_from


def samplers_for(sources, eos):
    if eos:
        return list(recipes.PACKERS)
    return ["split"] if any(each.is_one_sequence for each in sources) else list(recipes.SAMPLERS)


@st.composite
def sources(draw, kind):
    windows = draw(st.none() | one_of(["along"] if kind == "npy" else list(WINDOWS)))
    return Source(kind, tuple(range(draw(one_of([4, 1, 2, 34] if kind in STORED else [4, 1, 7])))), windows)


@st.composite
def first_recipes(draw):
    stop, steps = draw(one_of([(None, None), (None, None), (None, 10**6), ("first", None), ("all", None)]))
    kinds = [kind for kind in KINDS if kind != "generator" or not (steps or stop == "all")]
    chosen = draw(st.lists(one_of(kinds), min_size=2 if stop else 1, max_size=3 if stop else 1, unique=True))
    own, eos = tuple(draw(sources(kind)) for kind in chosen), draw(one_of([None, None, None, EOS]))
    if stop:
        own = tuple(replace(each, shards=each.shards[:7]) for each in own)
    if steps:  # A rank whose share of an epoch is empty would repeat another's.
        own = (replace(own[0], shards=tuple(range(max(8, len(own[0].shards))))),)
    sampler, by = draw(one_of(samplers_for(own, eos))), draw(one_of([None, "tokens"])) if stop else None
    by = "tokens" if stop and any(each.is_one_sequence for each in own) else by
    return Recipe(own, sampler, draw(st.booleans()), stop, by, eos, steps)


class History(RuleBasedStateMachine):
    """Each run restores the states of the run before. The last one finishes the epoch."""

    def __init__(self):
        super().__init__()
        self.patch, self.recipe, self.states, self.got = pytest.MonkeyPatch(), None, None, Counter()
        self.strict, self.is_sound, self.spare = True, False, 0
        self.left_out = set()
        """The tokens that some recipe has filtered out or taken away. They may stay out, or come back as new."""

    @initialize(recipe=first_recipes(), world=st.integers(1, 3), count=st.integers(1, 12), data=st.data())
    def begin(self, recipe, world, count, data):
        self.recipe, self.kinds, self.draw = recipe, {each.kind for each in recipe.sources}, data.draw
        self.run(world, [count, count // 2])

    @property
    def is_over(self):
        return all(state["epoch"] for state in self.states)

    def restored(self, rank, world):
        loader = self.recipe.loader(rank, world)
        return loader, loader.load_state_dict(self.states, strict=self.strict) if self.states else []

    def run(self, world, counts):
        note(f"{self.recipe}, {world} ranks, {counts} batches")
        self.is_sound, states, reports = False, [], []
        for rank in range(world):
            loader, report = self.restored(rank, world)
            with loader:
                count = counts[rank % len(counts)] if not self.recipe.steps else counts[0]
                for batch in islice(loader, count) if count != 0 else ():
                    self.got += counted(batch["tokens"])
                states.append(through_json(loader.state_dict()))
            reports.append(report)
        assert all(report == reports[0] for report in reports)
        report = [each for each in reports[0] if "taken away earlier" not in each]  # `left_out` covers that data.
        if any(each.endswith(("again.", "anew.", "whole.")) or "packed in part" in each for each in report):
            if any("half-used blocks come again" in each for each in report):
                assert any(each.windows == "regrouped" for each in self.recipe.sources)
                self.spare = math.inf
            else:
                assert "packed in part" in report[-1], report
                self.spare += PACKED_IN_PART * len(self.states) * len(self.recipe.sources)
        self.states, self.strict, self.is_sound = states, True, True

    def change(self, recipe, *, strict=False):
        if not self.is_over:
            unfiltered = replace(recipe, sources=tuple(replace(each, rejects=0) for each in recipe.sources))
            self.left_out |= ((self.recipe.tokens() | unfiltered.tokens()) - recipe.tokens()).keys()
            self.recipe, self.strict = recipe, self.strict and strict
            if self.draw(one_of([True, True, False])):
                self.run(self.draw(WORLDS), self.draw(COUNTS))

    @rule(world=WORLDS, counts=COUNTS)
    def restore_on_some_ranks(self, world, counts):
        if not self.is_over:
            self.run(world, counts)

    @rule(rank=st.integers(0, 3), count=st.integers(1, 10))
    def a_running_loader_equals_a_cold_restore_at_every_step(self, rank, count):
        if self.is_over:
            return
        self.is_sound, place = False, (rank % len(self.states), len(self.states))
        with self.restored(*place)[0] as loader:
            steps = [(each["tokens"].tolist(), loader.state_dict()) for each in islice(loader, count + 2)]
        for step, (_, state) in enumerate(steps[:count], 1):
            with self.recipe.loader(*place) as cold:
                cold.load_state_dict(through_json(state))
                assert [each["tokens"].tolist() for each in islice(cold, 2)] == [each for each, _ in steps[step:][:2]]
        self.is_sound = True

    @rule()
    def change_an_argument(self):
        values = {
            "size": st.integers(1, 9),
            "pool": one_of([1500, 3000, 20_000]),
            "sampler": one_of(samplers_for(self.recipe.sources, self.recipe.eos)),
            "seed": st.integers(0, 3),
            "shuffle": st.booleans(),
        }
        name = self.draw(one_of(list(values)))
        self.change(replace(self.recipe, **{name: self.draw(values[name])}))

    @rule()
    def change_a_source(self):
        own = list(self.recipe.sources)
        source = own[place := self.draw(st.integers(0, len(own) - 1))]
        values = {"weight": st.integers(1, 5)}
        if not source.is_one_sequence:
            values["mapped"] = st.booleans()
        if not self.recipe.steps:  # Its epochs are only told apart by their count.
            if not source.is_one_sequence:
                values["rejects"] = one_of([0, 2, 5])
            if source.kind in STORED:
                more = (*source.shards, *range(source.shards[-1] + 1, SHARDS)[:2])
                values["shards"] = one_of([more, source.shards[1:] or more, source.shards[::2]])
            if source.kind in {*STORED, *SEQUENCES} - {"npy"} and source.windows in (None, "along", "regrouped"):
                values["take"] = st.none() | st.integers(ROWS // 2, ROWS * len(source.shards) + ROWS)
        name = self.draw(one_of(list(values)[::-1]))
        own[place] = replace(source, **{name: self.draw(values[name])})
        self.change(replace(self.recipe, sources=tuple(own)), strict=name == "weight")

    @rule(source=one_of(["parquet", "jsonl.zst", "list", "iterable"]).flatmap(sources))
    def add_or_remove_a_source(self, source):
        others = tuple(each for each in self.recipe.sources if each.kind != source.kind)
        if self.recipe.stop and source.kind not in self.kinds:  # One that was removed would come back as new.
            self.kinds.add(source.kind)
            self.change(replace(self.recipe, sources=(replace(source, shards=source.shards[:4]), *others)))
        elif others:
            self.change(replace(self.recipe, sources=others))

    @rule(values=st.tuples(*(one_of(values) for *_, values in CONSTANTS)))
    def upgrade_the_planner(self, values):
        self.patch.setattr(encoding, "PLANNER", encoding.PLANNER + 1)
        for (module, name, _), value in zip(CONSTANTS, values, strict=True):
            self.patch.setattr(module, name, value)

    def teardown(self):
        try:
            if self.is_sound:
                self.finish_some_epochs() if self.recipe.steps else self.finish_the_epoch()
        finally:
            self.patch.undo()

    def finish_the_epoch(self):
        if not self.is_over:
            self.run(len(self.states), [None])
        wanted = self.recipe.tokens()
        missing, extra = (self.without_left_out(each) for each in (wanted - self.got, self.got - wanted))
        assert not missing or self.recipe.stop == "first"
        assert extra.keys() <= wanted.keys()
        assert extra.total() <= self.spare or self.recipe.stop == "all"

    def without_left_out(self, tokens):
        return Counter({token: count for token, count in tokens.items() if token not in self.left_out})

    def finish_some_epochs(self):
        """One rank gives what is left of each epoch in turn, so at some step every token has come equally often."""
        one = self.recipe.tokens()
        epochs = max(-(-count // one[token]) for token, count in self.got.items())
        wanted = Counter({token: count * epochs for token, count in one.items()})
        with self.restored(0, 1)[0] as loader:
            batches = iter(loader)
            while self.got.total() < wanted.total():
                self.got += counted(next(batches)["tokens"])
        is_exact = not self.spare and self.recipe.sampler != "split"
        assert self.got == wanted if is_exact else (wanted - self.got).total() <= self.spare + 4 * PACKED_IN_PART


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=400 if THOROUGH else 40, stateful_step_count=10)
