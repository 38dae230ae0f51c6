"""Lets ranks that share out a user's indices or items check that they all have the same ones."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from streamload.concurrency.context import PassContext
from streamload.errors import RankError
from streamload.sources.block_task import BlockTask
from streamload.sources.marks import Marks, differing, is_label, marks_of
from streamload.sources.reuse import leaves

COMPARED_ITEMS = 8
_MOST_FIELDS = 32
_OWN_ITEMS = "If it holds this rank's items alone, give wrap(..., sharded=True). If it shuffles, seed all ranks equally"


def compare_indices(
    context: PassContext, topic: str, epoch: int, what: str, indices: Sequence[Any], items: int | None, owner: Any
) -> None:
    """It is an error if other ranks have other indices, unless these may be drawn with replacement.

    Args:
        what: Names the indices in the message.
        items: How many items they are taken from, if that is known.
        owner: The user's sampler or list that has given them.
    """
    if context.compare is None:
        return
    flat = [key for each in indices for key in each] if len(indices) and isinstance(indices[0], list) else indices
    if (numbers := _as_numbers(flat)) is None:
        return
    ordered = np.sort(numbers)
    repeats = bool((ordered[1:] == ordered[:-1]).any())
    # A few draws from many items rarely have a repeat, so there the lack of one says nothing.
    many = items is not None and (
        len(numbers) >= enough_to_tell(items) or (len(numbers) + 1) * context.world_size > items
    )
    says_so = getattr(getattr(owner, "sampler", owner), "replacement", False) is True
    drawn = says_so or repeats or not (many or isinstance(owner, Sequence | np.ndarray) or (numbers == ordered).all())

    def judge(first: Any, own: Any) -> Exception | None:
        if first["hash"] == own["hash"]:
            return None
        message = (
            f"have other indices in {what}, which begin {first['begin']} and {own['begin']}, and each rank takes only "
            "its share of them. If they are each rank's own already, give wrap(..., sharded=True). If they are random, "
            "seed them equally on all ranks"
        )
        return UserWarning(message) if first["drawn"] or own["drawn"] else RankError(message)

    value = {"hash": xxhash.xxh3_64_hexdigest(numbers.data), "begin": numbers[:4].tolist(), "drawn": bool(drawn)}
    context.compare(topic, epoch, value, judge)


def enough_to_tell(items: int) -> int:
    """Among so many draws with replacement, a repeat is all but certain."""
    return math.ceil(5 * math.sqrt(items))


def _as_numbers(keys: Sequence[Any]) -> Any:
    """A number for each key. None for keys that are objects, of which nothing is known to be equal across processes."""
    if isinstance(keys, np.ndarray | torch.Tensor | range):
        return np.ascontiguousarray(keys, np.int64).reshape(-1)
    # The rest of a tuple is often a random size or seed, which may differ.
    keys = [key[0] if isinstance(key, tuple) and key else key for key in keys]
    if all(isinstance(key, str) for key in keys):
        return np.array([xxhash.xxh32_intdigest(key.encode(errors="replace")) for key in keys], np.int64)
    try:
        return np.array([key.__index__() for key in keys], np.int64)
    except (AttributeError, TypeError, OverflowError):
        return None


class ItemComparison:
    """Compares a few items with those that other ranks have in the same places. `what` names their source."""

    def __init__(self, context: PassContext, topic: str, epoch: int, what: str) -> None:
        self._compare, self._topic, self._epoch, self._what = context.compare, topic, epoch, what
        self._marks: list[Marks] = []
        self._value: dict[str, Any] = {}
        self._differs = self._recognised = self._tried = False

    async def of_dataset(self, context: PassContext, keys: list[Any], task: Callable[[], BlockTask]) -> None:
        """Loads the items twice, where and how the pass would: what differs then is augmentation."""
        with suppress(Exception):  # The rank that reads a bad item reports it.
            self._note(await _load(context, task()), keys=repr(keys))
            noisy = differing(self._marks, map(marks_of, await _load(context, task())))
            await context.workers.run(self._post, noisy)

    def of_list(self, items: list[Any]) -> None:
        """These are stored, so nothing augments them."""
        self._note(items, stored=True)
        self._post(set())

    def of_iterable(self, items: list[Any], iterable: Iterable[Any] | None, *, ended: bool) -> None:
        """Takes each block's items. If other ranks have others, it iterates a copy of `iterable`, if that is given."""
        if (wanted := COMPARED_ITEMS - len(self._marks)) and items:
            self._note(items[:wanted], iterated=True)
        if self._tried:
            return
        if ended or (wanted and len(self._marks) == COMPARED_ITEMS):
            self._post(None)
        # A deep copy leaves the running iteration alone, but is costly, so it is made only in place of an error.
        if iterable is not None and self._differs and (ended or not self._recognised):
            self._tried = True
            with suppress(Exception):
                again = islice(copy.copy(iterable) if ended else copy.deepcopy(iterable), len(self._marks))
                noisy = differing(self._marks, map(marks_of, again))
                # Labels that change, while none stays, come from a shuffle.
                self._post({name for name in noisy if self._recognised or not is_label(name)})

    def _note(self, items: list[Any], **facts: Any) -> None:
        self._marks += map(marks_of, items)
        texts = [f"{name}#" for name, value in leaves(items[0]).items() if isinstance(value, str)]
        names = list(self._marks[0])[:_MOST_FIELDS]
        self._value = {
            **facts,
            "texts": texts,
            "marks": {name: [each.get(name) for each in self._marks] for name in names},
        }

    def _post(self, noisy: set[str] | None) -> None:
        if self._compare and self._marks:
            self._value["noisy"] = None if noisy is None else sorted(noisy)
            self._compare(self._topic, self._epoch, self._value, self._judge)

    def _judge(self, first: Any, second: Any) -> Exception | None:
        if first.get("keys") != second.get("keys"):
            return None
        pairs = {
            name: list(zip(marks, second["marks"].get(name, ()), strict=False))
            for name, marks in first["marks"].items()
        }
        # A rare augmentation may show in neither rank's two loads.
        slack = 0 if first.get("stored") else len(self._marks) // 4
        changed = {name for name, each in pairs.items() if sum(one != other for one, other in each) > slack}
        varying = {name for name, each in pairs.items() if len(set(each)) > 1}
        recognised = varying - changed
        ids, texts = {name for name in recognised if len(set(pairs[name])) == len(pairs[name])}, set(first["texts"])
        known = [each["noisy"] for each in (first, second) if each["noisy"] is not None]
        self._differs |= bool(changed) and not known
        self._recognised |= bool(recognised)
        steady = changed.difference(*known)
        if not recognised:
            other = bool(steady)
        elif not known:  # They cannot be loaded again, so only their labels tell.
            other = not ids and any(map(is_label, steady & varying))
        elif any(known):
            other = bool(steady & varying - (texts if ids else set()))
        else:  # Only the same names show that these are the same items, under a transform that each rank seeds.
            other = any(map(is_label, steady)) if ids & texts else bool(steady)
        message = f"get other items from {self._what}, and each rank keeps only its share of them. {_OWN_ITEMS}"
        if other:
            return RankError(message)
        unsure = changed and not recognised and first.get("iterated")
        return UserWarning(f"{message}. If they differ by augmentation alone, all is well") if unsure else None


async def _load(context: PassContext, task: BlockTask) -> list[Any]:
    load: Any = await task.fetch() if task.fetch else task.load
    return list((await (task.thread.run(context, load) if task.thread else context.workers.run(load))).block.samples)


def compare_length(context: PassContext, topic: str, epoch: int, what: str, count: int) -> None:
    """It is an error if an iterable has ended after another number of items on other ranks."""

    def judge(first: int, second: int) -> Exception:
        return RankError(f"got {first} and {second} items from {what}, and each keeps only its share. {_OWN_ITEMS}")

    if context.compare:
        context.compare(topic, epoch, count, judge)
