"""What a `DataLoader` keeps of its latest pass. It holds no iterator, so dropping that ends the workers."""

import copy
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import IterableDataset

from streamload.distributed.ranks import Ranks
from streamload.dropin import randomness
from streamload.dropin.draws import Draws, samplers_of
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


def generators_of(loader: Any) -> randomness.Generators:
    """Those of the main process that a loader may draw from."""
    own = {} if loader.generator is None else {"generator": loader.generator}
    return {**randomness.GLOBAL, **randomness.held_by({**samplers_of(loader), "dataset": loader.dataset}), **own}


@dataclass
class Call:
    """A call on the thread of an `async for`, whose result the caller has not had. It goes on if that is cancelled."""

    before: Place
    """The caller's place, which the call may move on."""
    future: Future[Any] | None = None
    thread: threading.Thread | None = None


class Progress:
    """The caller's place and the stats."""

    def __init__(self) -> None:
        self.counters = Counters()
        self.place: Place | None = None
        self.restored: Place | None = None
        """A loaded state. It holds until the caller has had a batch, since a trainer may call `iter` twice."""
        self.fetcher: Fetcher | None = None
        """Without workers, and if the dataset has a state: the fetcher, which is asked only when a state is."""
        self.call: Call | None = None
        self.before_last: Place | None = None
        self.caller_is_ahead = False
        """A trainer holds the latest batch unused, so its place is `before_last`, which is kept only then."""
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

    def leave_epoch(self) -> None:
        """Notes that the caller will ask for no more of the epoch."""
        for place in filter(None, (self.place, self.restored)):
            place.in_epoch = False

    def current(self, loader: Any) -> Place:
        """A copy of the caller's place, with the random states that belong to it."""
        place = self.call.before if self.call else self.noted() or new_place(loader)
        if self.caller_is_ahead and place.in_epoch and not self.restored:
            before = self.before_last or new_place(loader)
            # The latest batch may be the first, whose draw has decided the epoch's order.
            place = replace(before, sampler=replace(place.sampler, own_state=before.sampler.own_state))
        return replace(place, random=place.random or randomness.states_of(generators_of(loader)))

    def noted(self) -> Place | None:
        """A copy of the place that was last noted. Only a loaded one has random states."""
        if self.restored or self.place is None or self._draws is None:
            return self.restored
        if self.fetcher:
            self.note_worker(self.place, Parcel(None, 0, 0, news=self.fetcher.news()))
        workers, sampler = [replace(each) for each in self.place.workers], replace(self._draws.place)
        return replace(self.place, workers=workers, sampler=sampler, also_done=[*self.place.also_done], random={})

    def new_call(self, loader: Any) -> Call:
        """Without workers, the call will draw from the caller's generators, so their states are taken now."""
        self.call = Call((self.noted() or new_place(loader)) if loader.num_workers else self.current(loader))
        return self.call

    def unfinished(self, loader: Any) -> Future[Any] | None:
        """What a cancelled `async for` has left running with the dataset or the workers that a new pass would use."""
        shares = loader.persistent_workers or not loader.num_workers
        return self.call.future if self.call and shares else None

    def end_call(self, loader: Any) -> None:
        """Waits for that, unless it is what has led here."""
        if self.call and self.call.thread is not threading.current_thread():
            if future := self.unfinished(loader):
                wait([future])
            self.call = None
