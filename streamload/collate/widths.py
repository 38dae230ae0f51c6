"""Tells a sampler how wide the rules of collation will make a field, so that its budget holds for the batch."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from streamload.collate.collate import Rules
from streamload.collate.pad import Concat, Pad
from streamload.data.block import Block, Describe, Key
from streamload.data.columns import Array
from streamload.data.measure import column_lengths, shape_of
from streamload.errors import FieldError


class Widths:
    """The samplers' `Padding`, for a loader's rules."""

    def __init__(self, rules: Rules, *, late_maps: bool) -> None:
        self._pads, self._late_maps = list(_pads(rules, "")), late_maps

    def axis(self, by: Key) -> int:
        axes = {axis for pad, parts in self._pads if by in parts for axis in pad.axes}
        # A late map may move the axes.
        return axes.pop() if len(axes) == 1 and not self._late_maps else 0

    def widths(self, block: Block, by: Key, describe: Describe, axis: int | None) -> Array:
        named, axis = axis is not None, self.axis(by) if axis is None else axis
        widths = np.zeros(len(block), np.int64)
        for pad, parts in self._pads:
            if by in parts and (ndim := _ndim(block, by, describe)):
                measured = [index for index, each in enumerate(pad.axes) if each % ndim == axis % ndim]
                for index in range(len(pad.axes)):
                    joined = [by] if index else parts  # `Concat` joins along its first axis.
                    lengths = np.sum([_steps(block, part, describe, pad.axes[index]) for part in joined], axis=0)
                    if index in measured or not measured or (not named and lengths.min() < lengths.max()):
                        widths = np.maximum(widths, pad.widths(lengths, index))
        return widths


def _pads(rules: Rules, prefix: str) -> Iterator[tuple[Pad, list[Key]]]:
    """Each `Pad` at any depth, with the paths of the fields that go into it."""
    for name, rule in rules.items():
        if isinstance(rule, dict):
            yield from _pads(rule, f"{prefix}{name}.")
        elif isinstance(rule, Pad):
            parts = rule.fields if isinstance(rule, Concat) else [name]
            yield rule, [f"{prefix}{part}" if prefix else part for part in parts]


def _ndim(block: Block, name: Key, describe: Describe) -> int:
    return len(shape_of(block.take(np.arange(1)).column(name, describe).tolist()[0]))


def _steps(block: Block, name: Key, describe: Describe, axis: int) -> Array:
    """What a field adds to each row along an axis. A single number is one step."""
    with suppress(FieldError):  # A late map may yet make the field, or the axis.
        if not _ndim(block, name, describe):
            return np.ones(len(block), np.int64)
        return column_lengths(block.column(name, describe), block, name, describe, axis)
    return np.zeros(len(block), np.int64)
