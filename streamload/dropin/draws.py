"""Numbers the draws of a `DataLoader`'s sampler, and makes them again after a restore."""

import pickle
import zlib
from collections.abc import Iterator, Sized
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any

from torch.utils.data import DataLoader

from streamload.dropin import randomness, safe_pickle
from streamload.dropin.place import Place, SamplerPlace
from streamload.errors import StateError
from streamload.sources.own_state import has_state, iterate_from, only_next

_NOTHING = object()


def samplers_of(loader: "DataLoader[Any]") -> dict[str, Any]:
    """The object that torch iterates for indices, and the samplers that it is wrapped around, outermost first."""
    samplers: dict[str, Any] = {}
    sampler = loader._index_sampler
    while sampler is not None and len(samplers) < 8:
        samplers[f"sampler {len(samplers)}"] = sampler
        sampler = _inner(sampler)
    return samplers


def _inner(sampler: Any) -> Any:
    inner = getattr(sampler, "sampler", None)
    return getattr(sampler, "batch_sampler", None) if inner is None else inner


class Draws:
    """Stands in for the sampler. It gives each of its draws with a number, by which the batch is known on arrival.

    A sampler with a state is restored from that. Any other is iterated again, from the random states that it had.
    """

    def __init__(self, loader: "DataLoader[Any]", restored: Place | None) -> None:
        self._source, self._samplers = loader._index_sampler, samplers_of(loader)
        self._generators = {**randomness.GLOBAL, **randomness.held_by(self._samplers)}
        self._stateful = next((each for each in self._samplers.values() if has_state(each)), None)
        self._restored = restored
        self._skips_an_iter = bool(restored and restored.base_seed is not None and loader.persistent_workers)
        """Torch iterates the sampler twice for new workers, and once for those that persist from an earlier epoch."""
        self.place = restored.sampler if restored else SamplerPlace()
        self.own_states: dict[int, bytes] = {}
        """The sampler's state after each draw whose batch has yet to arrive. After the last, it is under -1."""

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self._skips_an_iter:
            self._skips_an_iter = False
            return iter(())
        if self._restored and self._restored.in_epoch and (self._restored.done or self.place.first_indices is not None):
            return self._again(self._restored)
        if self._restored:
            return self._after(self._restored)
        self.own_states = {}
        return self._numbered(self._begin(), 0)

    def forget_restored(self) -> None:
        """The next iteration is a new epoch."""
        self._restored = None

    def _begin(self) -> Iterator[Any]:
        """Iterates the sampler, and notes what that depends on."""
        epochs = {
            name: each.epoch for name, each in self._samplers.items() if type(getattr(each, "epoch", None)) is int
        }
        before = randomness.states_of(self._generators)
        iterator = only_next(iter(self._source))
        self.place = SamplerPlace(epochs, randomness.changed(randomness.states_of(self._generators), before))
        return self._noting_the_first(iterator, self.place)

    def _noting_the_first(self, iterator: Iterator[Any], place: SamplerPlace) -> Iterator[Any]:
        # A generator reads the epoch only now, and a trainer may have set it since.
        place.epochs |= {name: self._samplers[name].epoch for name in place.epochs if not place.at_iter}
        before = randomness.states_of(self._generators)
        if (first := next(iterator, _NOTHING)) is not _NOTHING:
            place.at_first_draw = randomness.changed(randomness.states_of(self._generators), before)
            place.first_indices = _hash(first)
            yield first
            yield from iterator

    def _numbered(self, iterator: Iterator[Any], start: int) -> Iterator[tuple[int, Any]]:
        numbered = zip(count(start), iterator, strict=False)
        return numbered if self._stateful is None else self._noting_states(numbered)

    def _noting_states(self, numbered: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        for number, indices in chain(numbered, [(-1, None)]):
            with suppress(pickle.PicklingError):  # Such a sampler is iterated again, like one without a state.
                self.own_states[number] = safe_pickle.dumps(self._stateful.state_dict())  # type: ignore[union-attr]
            if number >= 0:
                yield number, indices

    def _after(self, restored: Place) -> Iterator[tuple[int, Any]]:
        """The draws of the epoch that follows a restored state."""
        if self.place.own_state is None or self._stateful is None:
            return self._numbered(self._begin(), 0)

        def draws() -> Iterator[Any]:
            self._stateful.load_state_dict(safe_pickle.loads(restored.sampler.own_state or b""))  # type: ignore[union-attr]
            iterator = self._begin()
            first = list(islice(iterator, 1))
            # A sampler may take its last state for the end of the old epoch, and then gives nothing at first.
            yield from chain(first, iterator) if first else self._begin()

        return self._numbered(draws(), 0)

    def _again(self, restored: Place) -> Iterator[tuple[int, Any]]:
        """The draws of a restored epoch whose batches the caller has not had."""
        place = restored.sampler
        for name in place.epochs.keys() & self._samplers.keys():
            sampler = self._samplers[name]
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(place.epochs[name])
            else:
                sampler.epoch = place.epochs[name]
        if place.own_state is not None and self._stateful is not None:
            state = safe_pickle.loads(place.own_state)
            if self._stateful is self._source:
                iterator = only_next(iterate_from(self._source, state))
            else:
                self._stateful.load_state_dict(state)
                iterator = only_next(iter(self._source))
            # The last, short batch may have taken the sampler on to its next epoch.
            if isinstance(self._source, Sized) and restored.done >= _length(self._source):
                iterator = iter(())
        else:
            iterator = self._replay(restored)
        yield from (draw for draw in self._numbered(iterator, restored.done) if draw[0] not in restored.also_done)

    def _replay(self, restored: Place) -> Iterator[Any]:
        """Iterates the sampler from the start of the epoch, and passes over the draws that are done."""
        place = restored.sampler
        with randomness.undone(randomness.GLOBAL):
            randomness.set_states(self._generators, place.at_iter)
            iterator = only_next(iter(self._source))
            randomness.set_states(self._generators, place.at_first_draw)
            first = list(islice(iterator, 1))
            if place.first_indices and list(map(_hash, first)) != [place.first_indices]:
                raise StateError(
                    "the sampler gives other indices than when the state was saved, so going on would lose or repeat "
                    "samples. Let it draw from a global generator or one of its attributes, or give it a state_dict"
                )
            iterator = chain(first, iterator)
            next(islice(iterator, restored.done, restored.done), None)
        return iterator


def _length(sampler: Sized) -> float:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):  # A batch sampler has a length only if its sampler has.
        return float("inf")


def _hash(indices: Any) -> int:
    """A hash of one draw. It is 0 for keys that may be equal and yet look different in another process."""
    try:
        return zlib.crc32(safe_pickle.dumps(indices))
    except (pickle.PicklingError, RecursionError, ValueError):
        return 0
