"""A few of the samples that an iterable has given, so that a restore which passes over them can tell if they repeat."""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

from streamload.dropin import randomness
from streamload.errors import StateError
from streamload.sources.marks import Marks, are_other_items, differing, is_label, marks_of, varying

# States depend on these.
_SAMPLES_OF_A_BATCH, _KEPT_BATCHES = 4, 16
_FIRST_BATCHES, _LONGEST_STEP = 8, 256
"""It looks at each of the first batches, and then at ever fewer."""


class Trace:
    """The marks of some samples, from an epoch's first batch and from the latest that it has looked at.

    Args:
        shared: The generators that the caller may draw from too, between batches.
    """

    def __init__(self, shared: randomness.Generators) -> None:
        self._shared, self._batches, self._next_look = shared, 0, 0
        self._marks: list[Marks] = []
        self.stored: dict[str, dict[int, Any]] = {"marks": {}, "random": {}}
        """By a batch's number: its marks, and the generators that it drew from, as they were before. These are plain
        values, which a later batch replaces and never changes."""
        self.batch_size = 0
        """That of the latest batch."""

    def collate(self, collate: Callable[[Any], Any], batched: bool, given: Any) -> Any:
        """Stands in for the `collate_fn`, which may change the samples."""
        samples = given if batched else [given]
        self.batch_size = len(samples)
        if self._batches == self._next_look:
            self._marks = list(map(marks_of, samples[-_SAMPLES_OF_A_BATCH:]))
        return collate(given)

    def fetch(self, fetch: Callable[[Any], Any], indices: Any) -> Any:
        """Fetches a batch, and notes it if it is one to look at."""
        if (number := self._batches) < self._next_look:
            batch = fetch(indices)
        else:
            before = randomness.states_of(self._shared)
            batch = fetch(indices)
            drawn = randomness.changed(randomness.states_of(self._shared), before)
            marks, random = self.stored["marks"] | {number: self._marks}, self.stored["random"]
            if len(marks) > _KEPT_BATCHES:
                del marks[sorted(marks)[1]]
            self.stored = {"marks": marks, "random": {0: random.get(0, drawn), number: drawn}}
            self._next_look += min(1 + number // _FIRST_BATCHES, _LONGEST_STEP)
        self._batches += 1
        return batch

    def pass_over(self, fetch: Callable[[Any], Any], indices: Any, count: int, stored: dict[str, Any] | None) -> None:
        """Fetches so many batches again. It is an error if they are not those of a stored trace."""
        random = stored["random"] if stored else {}
        with suppress(StopIteration):
            for number in range(count):
                if number in random:
                    randomness.set_states(self._shared, random[number])
                self.fetch(fetch, indices)
        if stored and (self._batches < count or _are_other_batches(stored, self.stored["marks"])):
            raise StateError(
                "the iterable gives other items than when the state was saved, so going on would lose or repeat some. "
                "Seed it by an epoch that set_epoch gives it, or give it a state_dict and a load_state_dict. To go on "
                "all the same, load the state with strict=False"
            )


def _are_other_batches(stored: dict[str, Any], again: dict[int, list[Marks]]) -> bool:
    """Only the first and the last batch were made from the same random states, as the caller draws between batches.

    The others may differ in any field that is drawn. But a large shuffle buffer may give the last batch again after
    other items, so they must agree in something that tells items apart, or else in all their labels.
    """
    changes = {number: differing(marks, again.get(number, ())) for number, marks in stored["marks"].items()}
    telling = varying(list(chain(*stored["marks"].values())))
    in_any, in_exact = set(chain(*changes.values())), changes[0] | changes[max(changes)]
    return are_other_items(in_exact, telling) or (any(map(is_label, in_any)) and in_any >= telling)
