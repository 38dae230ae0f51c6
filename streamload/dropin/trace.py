"""What an iterable has given in this epoch, so that a restore which passes over it can tell if it comes again."""

from collections.abc import Callable
from typing import Any

from streamload.dropin import randomness
from streamload.errors import StateError
from streamload.sources.marks import Marks, are_other_items, differences, is_label, marks_of

_FIRST_BATCHES, _FIRST_SAMPLES = 4, 8
"""So many samples of the first batches are looked at, and one of each later batch. States depend on these."""


class Trace:
    """A running hash of each field of an iterable's samples.

    Args:
        shared: The generators that the caller may draw from too. Where both have drawn from one, the earlier batches
            cannot be made again with their augmentation. So the hash then begins anew, from the generators' states.
        batches: How many batches came before.
    """

    def __init__(self, shared: randomness.Generators, batches: int) -> None:
        self._shared, self._drawn, self._after = shared, set[str](), randomness.states_of(shared)
        self._batches = self._begun = batches
        self._random: dict[int, randomness.States] = {}
        """What the caller had made of the generators before the first batch, and where the hash last began anew."""
        self._first: Marks | None = None
        self._hashes: Marks = {}
        self._whole: Marks = {}
        """The hashes that never begin anew."""
        self._varying: set[str] = set()
        self._latest: list[Marks] = []
        self.samples = 0
        """How many the latest batch has."""

    def collate(self, collate: Callable[[Any], Any], batched: bool, given: Any) -> Any:
        """Stands in for the `collate_fn`, which may change the samples or draw random numbers."""
        samples = given if batched else [given]
        looked_at = _FIRST_SAMPLES if self._batches < self._begun + _FIRST_BATCHES else 1
        self._latest, self.samples = list(map(marks_of, samples[-looked_at:])), len(samples)
        return collate(given)

    def fetch(self, fetch: Callable[[Any], Any], indices: Any) -> Any:
        """Fetches a batch, and notes it."""
        if self._batches == self._begun + _FIRST_BATCHES:  # To look at the others would only cost time.
            self._shared = {name: self._shared[name] for name in self._drawn}
        before = randomness.states_of(self._shared)
        batch = fetch(indices)
        by_caller, self._after = randomness.changed(self._after, before), randomness.states_of(self._shared)
        self._drawn |= randomness.changed(before, self._after).keys()
        if self._drawn & by_caller.keys():
            self._begin_anew({name: before[name] for name in self._drawn})
        for marks in self._latest:
            self._first = self._first or marks
            self._varying |= differences(self._first, marks)
            self._hashes, self._whole = _with_marks(self._hashes, marks), _with_marks(self._whole, marks)
        self._batches += 1
        return batch

    def _begin_anew(self, states: randomness.States) -> None:
        self._random, self._hashes = {0: self._random.get(0, {}), self._batches: states}, {}

    def stored(self) -> dict[str, Any]:
        """Plain values, which later batches do not change. The keys are stored."""
        return {"random": self._random, "hashes": self._hashes, "whole": self._whole}

    def pass_over(self, fetch: Callable[[Any], Any], indices: Any, count: int, stored: dict[str, Any] | None) -> None:
        """Fetches so many batches again. It is an error if they are not those of a stored trace."""
        generators, ended = self._shared, False
        try:
            for number in range(count):
                if stored and (states := stored["random"].get(number)):
                    randomness.set_states(generators, states)
                    self._begin_anew(states)
                self.fetch(fetch, indices)
        except StopIteration:
            ended = True
        if stored and (ended or self._differs_from(stored)):
            raise StateError(
                "the iterable gives other items than when the state was saved, so going on would lose or repeat some. "
                "Seed it by an epoch that set_epoch gives it, or give it a state_dict and a load_state_dict. To go on "
                "all the same, load the state with strict=False"
            )

    def _differs_from(self, stored: dict[str, Any]) -> bool:
        # A large shuffle buffer may give the last batch again, though it has given other items before that.
        earlier = differences(stored["whole"], self._whole)
        was_shuffled = any(map(is_label, earlier)) and earlier >= self._varying
        return was_shuffled or are_other_items(differences(stored["hashes"], self._hashes), self._varying)


def _with_marks(hashes: Marks, marks: Marks) -> Marks:
    return hashes | {name: (31 * hashes.get(name, 0) + mark) % 2**32 for name, mark in marks.items()}
