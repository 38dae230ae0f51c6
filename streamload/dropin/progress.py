"""What a `DataLoader` keeps of its latest pass. It holds no iterator, so dropping that ends the workers."""

import copy
import time
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from streamload.distributed.ranks import Ranks
from streamload.dropin.draws import Draws
from streamload.dropin.fetching import Fetcher, Parcel
from streamload.dropin.place import Place, WorkerPlace
from streamload.stats import Counters


def new_place(loader: Any) -> Place:
    """The place of a loader that has given nothing."""
    ranks, items = Ranks().team(), None
    if not isinstance(loader.dataset, IterableDataset):
        with suppress(TypeError, NotImplementedError):
            items = len(loader.dataset)
    arguments = {
        "the number of items": items,
        "batch_size": loader.batch_size,
        "drop_last": loader.drop_last,
        "workers": loader.num_workers,
    }
    return Place(arguments, ranks.rank, ranks.world_size, [WorkerPlace() for _ in range(max(1, loader.num_workers))])


class Progress:
    """The caller's place and the stats."""

    def __init__(self) -> None:
        self.counters = Counters()
        self.place: Place | None = None
        self.restored: Place | None = None
        """A loaded state. It holds until the caller has had a batch, since a trainer may call `iter` twice."""
        self.fetcher: Fetcher | None = None
        """Without workers, and if the dataset has a state: the fetcher, which is asked only when a state is."""
        self._draws: Draws | None = None
        self._in_order = True
        self._last_received: float | None = None

    def begin(
        self,
        loader: Any,
        draws: Draws,
        seed: int,
        restored: Place | None,
        fetcher: Fetcher | None,
        earlier: Place | None = None,
    ) -> Place:
        """The place at the start of a pass. `earlier` is that of the pass before it, for persistent workers."""
        if restored and restored.in_epoch:
            place = copy.deepcopy(restored)
        else:
            place = new_place(loader)
            if (earlier := earlier or restored) and loader.persistent_workers:
                place.workers = [WorkerPlace(0, dict(each.random), each.own_state) for each in earlier.workers]
        place.in_epoch, place.base_seed = True, seed
        self.place, self._draws, self._in_order = place, draws, loader.in_order or not loader.num_workers
        self.fetcher = fetcher if fetcher and fetcher.owners else None
        self._last_received = None
        return place

    def note(self, place: Place, draws: Draws, parcel: Parcel, waited: float) -> None:
        """Notes that the caller has a parcel's batch."""
        self.note_worker(place, parcel)
        place.workers[parcel.worker].batches += 1
        place.next_worker, self.restored = (parcel.worker + 1) % len(place.workers), None
        if self._in_order:  # Draws whose batches raised an error are done too.
            place.done = parcel.draw + 1
        else:
            place.also_done.append(parcel.draw)
            while place.done in place.also_done:
                place.also_done.remove(place.done)
                place.done += 1
        if draws.own_states:
            for number in [each for each in draws.own_states if 0 <= each < place.done]:
                draws.place.own_state = draws.own_states.pop(number)
        counters, now = self.counters, time.perf_counter()
        counters.batches += 1
        counters.rows += parcel.samples
        counters.waited += waited
        counters.spend("load", parcel.seconds)
        counters.add_seconds(waited if self._last_received is None else now - self._last_received)
        self._last_received = now

    def note_worker(self, place: Place, parcel: Parcel) -> None:
        """Takes over what a parcel tells of its worker."""
        if parcel.news:
            worker = place.workers[parcel.worker]
            vars(worker).update(parcel.news, random=worker.random | parcel.news["random"])

    def end(self, place: Place, draws: Draws) -> None:
        """Notes that the caller has had the whole epoch."""
        if place.in_epoch and place is self.place:
            self.restored = None
            draws.place.own_state = draws.own_states.get(-1, draws.place.own_state)
        place.in_epoch = False

    def current(self, loader: Any) -> Place:
        """A copy of the caller's place."""
        if self.place is None or self._draws is None:
            return new_place(loader)
        if self.fetcher:
            self.note_worker(self.place, Parcel(None, 0, 0, news=self.fetcher.news()))
        self.place.sampler = self._draws.place
        return copy.deepcopy(self.place)
