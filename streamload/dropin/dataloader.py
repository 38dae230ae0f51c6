"""`DataLoader`, which is torch's with four additions."""

import copy
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.utils.data

from streamload import arguments
from streamload.collate.rules import check_floating
from streamload.dropin import randomness
from streamload.dropin.draws import samplers_of
from streamload.dropin.iterators import AsyncIterator, InProcessIterator, WorkersIterator
from streamload.dropin.place import Place, WorkerPlace
from streamload.dropin.progress import Progress, new_place
from streamload.errors import StateError
from streamload.stats import Stats
from streamload.transfer.routes import Router, check_device

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Torch's `DataLoader`, with its arguments, batches and workers. It adds a device, `async for`, a state and stats.

    Args:
        device: Where tensors go: a torch device, or `"auto"`.
        dtype: The dtype of floating tensors. A finite value that would become infinite is an error.
        snapshot_every_n_steps: After how many of its batches a worker calls an iterable's `state_dict`. A restore
            passes over the batches since then.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        snapshot_every_n_steps: int | None = 1,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        # A trainer that makes the loader anew reads its arguments from attributes of the same names.
        for name, value in (("device", device), ("dtype", dtype)):
            if value is not None or not hasattr(self, name):  # A subclass may have its own.
                setattr(self, name, value)
        self.snapshot_every_n_steps = arguments.optional_integer("snapshot_every_n_steps", snapshot_every_n_steps, 0)
        self._router = Router(check_device(device), check_floating(dtype), pin_memory and dtype is not None)
        self._progress = Progress()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_router": self._router.arguments, "_progress": self._progress.restored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _router=Router(*state["_router"]), _progress=Progress())
        self._progress.restored = state["_progress"]

    def _get_iterator(self) -> Any:
        progress, restored = self._progress, copy.deepcopy(self._progress.restored)
        progress.fetcher = None  # An iterable that was left is closed before it is iterated again.
        route = self._router.route()
        if not self.num_workers:
            return InProcessIterator(self, progress, route, restored)
        self.check_worker_number_rationality()
        return WorkersIterator(self, progress, route, restored)

    def __iter__(self) -> Any:
        if self._progress.restored:  # Workers take their place as they start.
            self._iterator = None
        return super().__iter__()

    def __aiter__(self) -> AsyncIterator:
        return AsyncIterator(self)

    def _generators(self) -> randomness.Generators:
        """Those of the main process that the loader may draw from."""
        own = {} if self.generator is None else {"generator": self.generator}
        return {**randomness.GLOBAL, **randomness.held_by({**samplers_of(self), "dataset": self.dataset}), **own}

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the caller received, with the random states, as plain JSON."""
        if (place := self._progress.restored) is None:
            place = self._progress.current(self)
            place.random = randomness.states_of(self._generators())
        return place.dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a state. It also sets the global random generators to what they were then."""
        place, own = Place.load(state), new_place(self)
        if place.world_size != own.world_size:
            if place.in_epoch:
                message = f"the state is of {place.world_size} ranks, so on {own.world_size} its epoch begins again"
                warnings.warn(message, stacklevel=2)
            place = own
        elif place.rank != own.rank:
            _keep_counts_alone(place, own)
        elif place.in_epoch:
            _check_arguments(place, own)
        if place.arguments["workers"] != own.arguments["workers"]:
            has_states = any(each.own_state for each in place.workers)
            if has_states or (place.in_epoch and isinstance(self.dataset, torch.utils.data.IterableDataset)):
                raise StateError(
                    f"the state is of {place.arguments['workers']} workers, each with its own place in the dataset, so "
                    f"it cannot serve num_workers={self.num_workers}"
                )
            step = sum(each.batches for each in place.workers)
            place.workers, place.next_worker = [WorkerPlace(step), *own.workers[1:]], 0
        if place.in_epoch:
            place.in_epoch = sum(each.batches for each in place.workers) < self._lightnings_limit(sys._getframe(1))
        place.arguments = own.arguments
        randomness.set_states(self._generators(), place.random)
        self._progress.restored = place

    def _lightnings_limit(self, caller: FrameType) -> float:
        """After how many batches a state is at the start of the next epoch, if Lightning is the caller.

        It never asks for the end of a pass, where a plain loop ends the old epoch before it begins the next.
        """
        if "lightning" in caller.f_globals.get("__name__", "").partition(".")[0]:
            combined: Any = caller.f_locals.get("self")
            with suppress(AttributeError, TypeError, ValueError):
                return float(combined.limits[combined.flattened.index(self)])
        return math.inf

    def stats(self) -> Stats:
        """Whether the loader is the bottleneck. Its one stage, `load`, is the dataset and `collate_fn`."""
        return self._progress.counters.stats()


def _keep_counts_alone(place: Place, own: Place) -> None:
    """Makes another rank's place serve this one, which has taken as many batches, but of other samples."""
    place.rank, place.base_seed, place.random = own.rank, None, {}
    place.workers = [WorkerPlace(each.batches if place.in_epoch else 0) for each in place.workers]
    place.sampler.own_state, place.sampler.first_indices = None, 0


def _check_arguments(place: Place, own: Place) -> None:
    different = [
        f"{name} was {place.arguments[name]} and is {value}"
        for name, value in own.arguments.items()
        if name != "workers" and place.arguments[name] != value
    ]
    if different:
        raise StateError(f"the state is from other data or arguments: {'; '.join(different)}")
