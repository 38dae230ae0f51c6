"""`DataLoader`, which is torch's with four additions."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.utils.data

from streamload import arguments
from streamload.collate.rules import check_floating
from streamload.dropin import randomness
from streamload.dropin.iterators import AsyncIterator, InProcessIterator, WorkersIterator
from streamload.dropin.place import Place, WorkerPlace
from streamload.dropin.progress import Progress, generators_of, new_place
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
        if restored and restored.in_epoch:
            epoch = next((each.epoch for each in restored.workers if each.epoch is not None), None)
            if epoch not in (None, getattr(self.dataset, "epoch", None)):
                self.dataset.set_epoch(epoch)  # type: ignore[attr-defined]
        if not self.num_workers:
            return InProcessIterator(self, progress, route, restored)
        self.check_worker_number_rationality()
        return WorkersIterator(self, progress, route, restored)

    def __iter__(self) -> Any:
        self._progress.end_call(self)
        if self._progress.restored:  # Workers take their place as they start.
            self._iterator = None
        return super().__iter__()

    def __aiter__(self) -> AsyncIterator:
        return AsyncIterator(self, self._progress)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the caller received, with the random states, as plain JSON."""
        place = self._progress.current(self)
        if reason := _unsaved(place):
            warnings.warn(f"the dataset's state is not saved, since {reason}; loading needs strict=False", stacklevel=2)
        return place.dump()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Makes the next pass go on from a state. It also sets the global random generators to what they were then.

        Args:
            strict: If false, it goes on although samples may be lost or repeated: on another world size, where the
                epoch begins again, without a dataset's own state, or with an iterable that gives other items now.
        """
        place, own = Place.load(state), new_place(self)
        if strict:
            _check_exact(place, own)
        else:
            place.workers = [replace(each, trace=None, unsaved=None) for each in place.workers]
        if place.world_size != own.world_size:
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
        place.arguments = own.arguments
        self._progress.end_call(self)
        randomness.set_states(generators_of(self), place.random)
        self._progress.restored = place

    def stats(self) -> Stats:
        """Whether the loader is the bottleneck. Its one stage, `load`, is the dataset and `collate_fn`."""
        return self._progress.counters.stats()


def _unsaved(place: Place) -> str | None:
    return next((each.unsaved for each in place.workers if each.unsaved), None)


def _check_exact(place: Place, own: Place) -> None:
    if place.in_epoch and place.world_size != own.world_size:
        raise StateError(
            f"the state is from the middle of an epoch on {place.world_size} ranks, which {own.world_size} cannot "
            "finish. To begin that epoch again, load it with strict=False. A Loader resumes on any number of ranks"
        )
    if reason := _unsaved(place):
        raise StateError(
            f"the dataset's own state was not saved, since {reason}, and only plain values, arrays and tensors are. "
            "To go on without it, load the state with strict=False"
        )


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
