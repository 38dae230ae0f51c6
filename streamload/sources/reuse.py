"""Notices a source that fills one object again for each item. Reading ahead would turn all its items into the last."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from streamload.errors import StreamloadError
from streamload.sources.marks import mark_of

_ITEMS_CHECKED = 4


class ReuseCheck:
    """Looks at a source's first few items, each as soon as it is made. `what` names the source."""

    def __init__(self, what: str) -> None:
        self._what, self._left = what, _ITEMS_CHECKED
        self._previous: tuple[Any, dict[str, Any]] | None = None

    def next_check(self) -> Callable[[Any], Any] | None:
        """The function to pass each new item through, or None once enough were seen."""
        return self._check if self._left else None

    def _check(self, item: Any) -> Any:
        if not self._left:
            return item
        self._left -= 1
        values = leaves(item)
        if self._previous:
            old, described = self._previous
            for name, value in leaves(old).items():
                shared = old is item or _share_memory(value, values.get(name))
                if shared and mark_of(value) != described.get(name):
                    raise StreamloadError(
                        f"{self._what} has changed an item that it gave before, to make the next one. The loader holds "
                        "many items at once, so give a new dict or a copy of the array each time"
                    )
        self._previous = (item, {name: mark_of(value) for name, value in values.items()}) if self._left else None
        return item


def leaves(value: Any, name: str = "", depth: int = 3) -> dict[str, Any]:
    """A sample's values by their dotted paths."""
    if not depth or not isinstance(value, Mapping | tuple):
        return {name: value}
    members = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {path: leaf for key, each in members for path, leaf in leaves(each, f"{name}.{key}", depth - 1).items()}


def _share_memory(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return bool(np.may_share_memory(first, second))
    if type(first) is type(second) is torch.Tensor and first.layout == second.layout == torch.strided:
        return not first.is_nested and bool(first.data_ptr() == second.data_ptr())
    return first is second
