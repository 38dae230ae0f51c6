"""Wraps torch's fetcher, in a worker or in the main process, so that it tells its place and can go on from one."""

import pickle
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import _DatasetKind, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from streamload.dropin import randomness, safe_pickle
from streamload.dropin.place import WorkerPlace
from streamload.dropin.trace import Trace
from streamload.sources.own_state import StartCheck, has_state, iterate_from, load_for_next
from streamload.transfer.delivery import Arrival, Delivery
from streamload.transfer.routes import Route

routes: "weakref.WeakValueDictionary[int, Route]" = weakref.WeakValueDictionary()
"""The routes of the running passes by their ids, where torch's pinning thread can find them."""


@dataclass(slots=True)
class Parcel:
    """A batch on its way to the caller, with what its worker tells about it."""

    batch: Any
    draw: int
    worker: int
    samples: int = 0
    seconds: float = 0.0
    news: dict[str, Any] | None = None
    """The fields of the worker's `WorkerPlace` that have changed. Of the random states, only those that have."""
    empty: bool = False
    """It has no batch, and tells that the worker's iterable has ended."""
    route: int | None = None
    """The key of the route by which it has yet to be sent."""
    arrival: Arrival | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (
            self.batch,
            self.draw,
            self.worker,
            self.samples,
            self.seconds,
            self.news,
            self.empty,
            self.route,
        )

    def pin_memory(self) -> "Parcel":
        """Torch calls this, ahead of the caller where there are workers."""
        if self.route is None:
            self.batch = pin_memory(self.batch)  # type: ignore[no-untyped-call]
        elif route := routes.get(self.route):
            self.send(route)
        return self

    def send(self, route: Route) -> None:
        """Casts the batch, and starts it on its way to the device."""
        delivery = Delivery(route)
        self.batch = delivery.send_any(self.batch)
        self.arrival, self.route = delivery.finish(), None


@dataclass(frozen=True, kw_only=True)
class FetchOptions:
    """What a fetcher is told of its loader."""

    iterable: bool
    in_worker: bool
    every: int
    """After how many batches a worker takes an iterable's state. With 0 it never does."""
    batch_size: int | None
    route: int | None


class _Checked:
    """Stands in for an iterable with a state while torch's fetcher is made, and iterates it from any state."""

    def __init__(self, dataset: Any, states: dict[str, Any]) -> None:
        self._dataset, self._states = dataset, states
        self.check = StartCheck(dataset, states.get("mark"))
        self.iterator: Any = None

    def __iter__(self) -> Any:
        if "dataset" not in self._states:
            self.iterator = iter(self._dataset)
            return self.check.from_start(self.iterator)
        self.iterator = iterate_from(self._dataset, self._states["dataset"])
        return self.check.from_state(self.iterator, self._states["dataset"])


class Fetcher:
    """Fetches numbered draws as parcels.

    Args:
        create: Makes torch's fetcher for a dataset, and so iterates an iterable one.
        restored: The place to go on from. Unless `in_epoch`, it is what the dataset takes into a new epoch.
    """

    def __init__(
        self,
        create: Callable[[Any], Any],
        dataset: Any,
        options: FetchOptions,
        restored: WorkerPlace | None,
        in_epoch: bool,
    ) -> None:
        info, place = get_worker_info(), restored or WorkerPlace()
        self._create, self._dataset, self._options = create, dataset, options
        self._worker = info.id if info and options.in_worker else 0
        self._batches, self._ended = (place.batches, place.ended) if in_epoch else (0, False)
        self._generators = {**randomness.GLOBAL, **randomness.held_by({"dataset": dataset})}
        epoch = getattr(dataset, "epoch", None)
        self._epoch = epoch if type(epoch) is int and callable(getattr(dataset, "set_epoch", None)) else None
        self._trace = Trace({} if options.in_worker else self._generators)
        self._told_trace: object = None
        self._unsaved: str | None = None
        self._told: randomness.States = {}
        self.tells_every_batch = options.in_worker
        # A state from before this worker's first batch is the one that the epoch before has left.
        begun = in_epoch and (place.saved_at > 0 or place.ended)
        self._may_be_at_old_end = options.iterable and not begun and place.own_state is not None
        passed_over = place.batches - place.saved_at if options.iterable and in_epoch and not place.ended else 0
        # In the main process the generators are the caller's too, so only passing over batches may use others.
        sets_random = options.in_worker or passed_over
        with randomness.undone(randomness.GLOBAL if sets_random and not options.in_worker else {}):
            randomness.set_states(self._generators, place.random if sets_random else {})
            self._start = randomness.states_of(self._generators) if options.iterable and not self._batches else None
            """What an iterable without a state must begin with, to give the same batches again."""
            self._begin(safe_pickle.loads(place.own_state) if place.own_state else {}, begun)
            if sets_random and begun:  # Its `__iter__` may have drawn anew.
                randomness.set_states(self._generators, place.random)
            indices = None if options.batch_size is None else [None] * options.batch_size
            stored = place.trace if passed_over and not begun else None
            self._trace.pass_over(self._inner.fetch, indices, passed_over, stored)

    def _begin(self, states: dict[str, Any], in_epoch: bool) -> None:
        """Makes torch's fetcher, with the dataset and its iterator in these states."""
        dataset, iterable = self._dataset, self._options.iterable
        if "dataset" in states and not iterable:
            dataset.load_state_dict(states["dataset"])
        elif "dataset" in states and not in_epoch:
            with suppress(AttributeError):  # Its `__iter__` makes its state.
                load_for_next(dataset, states["dataset"])
        self._checked = _Checked(dataset, states if in_epoch else {}) if iterable and has_state(dataset) else None
        self._inner = self._create(self._checked or dataset)
        iterator: Any = self._checked.iterator if self._checked else getattr(self._inner, "dataset_iter", None)
        if "iterator" in states and in_epoch:
            iterator.load_state_dict(states["iterator"])
        owners = {"dataset": dataset, "iterator": None if iterator is dataset else iterator}
        self.owners = {name: each for name, each in owners.items() if has_state(each)}
        """Those of the dataset and its iterator that have a state."""
        if iterable:
            self._inner.collate_fn = partial(
                self._trace.collate, self._inner.collate_fn, self._options.batch_size is not None
            )

    def fetch(self, draw: tuple[int, Any]) -> Parcel:
        """The next parcel. A worker's last one is empty, and brings the state that it has at its end."""
        if self._ended:
            raise StopIteration
        (number, indices), start, options = draw, time.perf_counter(), self._options
        try:
            batch = self._trace.fetch(self._inner.fetch, indices) if options.iterable else self._inner.fetch(indices)
        except StopIteration:
            if not options.iterable:
                raise
            if self._may_be_at_old_end:  # It has taken its restored state for the end of the old epoch.
                self._may_be_at_old_end = False
                self._begin({}, False)
                return self.fetch(draw)
            self._ended = True
            return Parcel(None, number, self._worker, news=self.news(), empty=True)
        self._batches, self._may_be_at_old_end = self._batches + 1, False
        samples = 1 if options.batch_size is None else self._trace.batch_size if options.iterable else _size(indices)
        due = self.tells_every_batch and (not options.iterable or (options.every and not self._batches % options.every))
        news = self.news() if due else self._first_news()
        if options.iterable and self._trace.stored is not self._told_trace:
            self._told_trace = self._trace.stored
            news = {"random": {}, **(news or {}), "trace": self._told_trace, "epoch": self._epoch}
        return Parcel(batch, number, self._worker, samples, time.perf_counter() - start, news, route=options.route)

    def _first_news(self) -> dict[str, Any] | None:
        start, self._start = self._start, None
        return start and {"random": start}

    def news(self) -> dict[str, Any] | None:
        """What has changed of this fetcher's place since it last told. See `Parcel.news`."""
        ended, own_state = self._ended or getattr(self._inner, "ended", False), None
        try:
            if states := {name: each.state_dict() for name, each in self.owners.items()}:
                own_state = safe_pickle.dumps({**states, "mark": self._checked and self._checked.check.mark})
        except pickle.PicklingError as error:
            self.owners, self._unsaved = {}, None if self._options.iterable else str(error)
        if self._options.iterable and own_state is None and not ended:
            return self._first_news()
        states = randomness.states_of(self._generators) if self._options.in_worker else {}
        changed, self._told, self._start = randomness.changed(self._told, states), states, None
        own = {"own_state": own_state, "unsaved": self._unsaved}
        return {"random": changed, **own, "saved_at": self._batches, "ended": ended}


def _size(indices: Any) -> int:
    return len(indices) if hasattr(indices, "__len__") else 1


@dataclass
class WorkerStart:
    """Runs in each worker in place of the user's `worker_init_fn`, and makes torch's loop use a `Fetcher` there."""

    worker_init_fn: Callable[[int], None] | None
    options: FetchOptions
    restored: list[WorkerPlace] | None
    in_epoch: bool

    def __call__(self, worker: int) -> None:
        info = get_worker_info()
        torchs: Callable[..., Any] = _DatasetKind.create_fetcher
        restored = [self.restored[worker]] if self.restored else []

        def create_fetcher(kind: int, dataset: Any, *arguments: Any) -> Any:
            # The dataset may run a loader of its own, which is none of our business.
            if not info or dataset is not info.dataset:
                return torchs(kind, dataset, *arguments)
            place = restored.pop() if restored else None
            return Fetcher(
                lambda each: torchs(kind, each, *arguments), dataset, self.options, place, self.in_epoch and bool(place)
            )

        _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]
        if self.worker_init_fn:
            self.worker_init_fn(worker)
