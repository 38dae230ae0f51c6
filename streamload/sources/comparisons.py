"""Lets ranks that share out a user's indices or items check that they all have the same ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from streamload.concurrency.context import PassContext
from streamload.errors import RankError
from streamload.sources.marks import Marks, are_other_items, differing, marks_of, varying

COMPARED_ITEMS = 8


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


def compare_items(context: PassContext, topic: str, epoch: int, what: str, items: Sequence[Any]) -> None:
    """Warns if other ranks have other items in these places. Items may differ by augmentation, so it is no error."""
    if context.compare is None:
        return

    def judge(first: list[Marks], own: list[Marks]) -> Exception | None:
        if not are_other_items(differing(first, own), varying(own)):
            return None
        return UserWarning(
            f"get other items from {what}, and each rank keeps only its share of them. If it holds this rank's items "
            "alone, give wrap(..., sharded=True), or most are lost. If it shuffles, seed it equally on all ranks. If "
            "the items differ by augmentation alone, all is well"
        )

    context.compare(topic, epoch, list(map(marks_of, items)), judge)


def compare_length(context: PassContext, topic: str, epoch: int, what: str, count: int) -> None:
    """Warns if an iterable has ended after another number of items on other ranks."""

    def judge(first: int, own: int) -> Exception:
        return UserWarning(
            f"got {first} and {own} items from {what}, and each rank keeps only its share of them, so some are lost. "
            "If it holds this rank's items alone, give wrap(..., sharded=True)"
        )

    if context.compare:
        context.compare(topic, epoch, count, judge)
