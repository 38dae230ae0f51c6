"""Collects and checks what a sampler yields for one pool."""

from dataclasses import replace
from typing import Any

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.samplers.plan import Packing, Plan, Plans, PlanTable, aligned, joined


class GatheredPlans:
    """Keeps flat lists, for the reason that `PlanTable` gives. `name` is the sampler's."""

    def __init__(self, name: str) -> None:
        self._name, self._has_own_packings = name, False
        self._rows: list[Array] = []
        self._dropped: list[Array] = []
        self._packings: list[Packing | None] = []
        self._counts: list[int] = []
        self._sizes: list[Any] = []
        self._repeated: list[int] = []
        self._unfinished: list[int] = []

    def add(self, plan: Plan | Plans) -> int:
        """Takes a copy, since the sampler may fill the same array again. It returns how many it has been given."""
        if isinstance(plan, Plans):
            counts = [plan.rows.shape[1]] * len(plan.rows) if plan.counts is None else plan.counts.tolist()
            if counts:
                self._rows.append(plan.rows.reshape(-1))
                self._packings.append(plan.packing)
                self._counts += counts
                self._sizes += plan.sizes or [None] * len(counts)
                self._repeated += [0] * len(counts)
                self._unfinished += [0] * len(counts) if plan.unfinished is None else plan.unfinished.tolist()
        elif not isinstance(plan, Plan):
            raise TypeError(f"{self._name}.plans must yield Plan objects, such as Plan([0, 1, 2])")
        elif len(plan.rows) and plan.drop:
            self._dropped.append(np.array(plan.rows))
        elif count := len(plan.rows):
            if (own := plan.packing) and not len(own.starts) == len(own.lengths) == len(own.slots) == count:
                raise ValueError("a Packing needs one start, one length and one slot for each row of its plan")
            self._has_own_packings |= own is not None
            self._rows.append(np.array(plan.rows))
            self._packings.append(own and replace(own))
            self._counts.append(count)
            self._sizes.append(plan.size)
            self._repeated.append(plan.repeated)
            self._unfinished.append(own.unfinished if own else 0)
        return 1 + len(self._rows) + len(self._dropped)

    def table(self, rows: int, like: PlanTable) -> tuple[PlanTable, Indices, Indices]:
        """The plans for a pool of so many rows, the dropped rows, and each plan's `Packing.unfinished`."""
        forms = {each and each.form for each in [*self._packings, *[like.packing] * bool(len(like))]}
        if len(forms) > 1:
            raise ValueError(f"{self._name} must give all its plans a Packing of the same fields and shape")
        counts, packings = np.array(self._counts, np.int64), list(filter(None, self._packings))
        planned, packing = self._checked(self._rows, rows), joined(packings) if packings else None
        table = PlanTable(planned, counts.cumsum() - counts, counts, self._sizes, self._repeated, packing)
        if packing and self._has_own_packings:
            _check_segments(packing, table.starts)
        return table, self._checked(self._dropped, rows), np.array(self._unfinished, np.int64)

    def _checked(self, parts: list[Array], count: int) -> Indices:
        if not parts:
            return np.zeros(0, np.int64)
        rows = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if rows.dtype.kind not in "iu" or rows.ndim != 1 or rows.min() < 0 or rows.max() >= count:
            raise ValueError(f"{self._name} planned rows that are not among the pool's, which are 0 to {count - 1}")
        return rows.astype(np.int64, copy=False)


def _check_segments(packing: Packing, firsts: Indices) -> None:
    """Raises unless the segments lie in order, each inside one row of its batch. A batch begins at each of `firsts`."""
    (lines, length), slots, padded = packing.shape, packing.slots, aligned(packing.lengths, packing.align)
    outside = (np.minimum(packing.starts, packing.lengths) < 0) | (slots // (lines * length) != 0)
    overlaps = np.append(False, (slots + padded)[:-1] > slots[1:])
    overlaps[firsts] = False
    if (outside | overlaps | (slots % length + padded > length)).any():
        raise ValueError("the segments of a Packing must follow each other, and each must lie inside one row")
