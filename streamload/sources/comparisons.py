"""Lets ranks that share out a user's indices or items check that they all have the same ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from streamload.concurrency.context import PassContext
from streamload.errors import RankError

COMPARED_ITEMS = 8
_MOST_FIELDS = 32
_DEEPEST = 3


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
    fields: dict[str, list[tuple[bool, int]]] = {}
    for item in items:
        for name, value in list(leaves(item).items())[:_MOST_FIELDS]:
            fields.setdefault(name, []).append(describe_value(value))

    def judge(first: Any, own: Any) -> Exception | None:
        shared = [name for name in own if name in first]
        differing = [name for name in shared if first[name]["hash"] != own[name]["hash"]]
        # An id, a label or a name that is the same on both ranks shows that the items are.
        recognised = any(own[name]["varies"] for name in shared if name not in differing)
        if not differing or (recognised and not any(own[name]["label"] and own[name]["varies"] for name in differing)):
            return None
        return UserWarning(
            f"get other items from {what}, and each rank keeps only its share of them. If it holds this rank's items "
            "alone, give wrap(..., sharded=True), or most are lost. If it shuffles, seed it equally on all ranks. If "
            "the items differ by augmentation alone, all is well"
        )

    value = {
        name: {"hash": hash(tuple(values)), "varies": len(set(values)) > 1, "label": values[0][0]}
        for name, values in fields.items()
    }
    context.compare(topic, epoch, value, judge)


def compare_length(context: PassContext, topic: str, epoch: int, what: str, count: int) -> None:
    """Warns if an iterable has ended after another number of items on other ranks."""

    def judge(first: int, own: int) -> Exception:
        return UserWarning(
            f"got {first} and {own} items from {what}, and each rank keeps only its share of them, so some are lost. "
            "If it holds this rank's items alone, give wrap(..., sharded=True)"
        )

    if context.compare:
        context.compare(topic, epoch, count, judge)


def leaves(value: Any, name: str = "", depth: int = _DEEPEST) -> dict[str, Any]:
    """A sample's values by their dotted paths."""
    if not depth or not isinstance(value, Mapping | tuple):
        return {name: value}
    members = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {path: leaf for key, each in members for path, leaf in leaves(each, f"{name}.{key}", depth - 1).items()}


def describe_value(value: Any) -> tuple[bool, int]:
    """Whether a value is one that augmentation rarely changes, and a hash of its start that any process would give."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and getattr(value, "is_cpu", True):
        dense = not isinstance(value, torch.Tensor) or (value.layout == torch.strided and not value.is_nested)
        value = None if not dense else value.reshape(-1)[:256].tolist() if value.ndim else value.item()
    if isinstance(value, list):
        value = [each for each in value[:256] if isinstance(each, int | float | str)]
    elif isinstance(value, str | bytes):
        value = value[:256], value[-256:]
    elif not isinstance(value, int | float):
        value = None
    return isinstance(value, int), xxhash.xxh32_intdigest(ascii(value).encode())
