"""Tells which samples of a pool are left at any step, so that a state can say so without the pool's values or code."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from streamload.data.columns import Indices
from streamload.engine.remainder import Remainder, Waiting, merged
from streamload.sources.ranges import OFFSET, HalfUsed
from streamload.transforms.weigh import COST_UNIT


class Position(NamedTuple):
    """Where one rank stands."""

    rest: Remainder
    """Exactly what it has yet to deliver. Its `step` is the rank's."""
    before: Remainder | None = None
    """What it had before its open pool. With the same planner and arguments, that gives the same batches again."""
    digest: str | None = None
    """A hash of the open pool's rows and plans, which a restore must find again."""


class Ledger(NamedTuple):
    """When each sample of a pool leaves."""

    blocks: tuple[tuple[int, HalfUsed], ...]
    """All the samples, each block with the number of its source."""
    batches: Indices
    """For each sample, the batch that finishes it: -1 if it is dropped, and one past the last if it waits."""
    pieces: Indices
    """A line for each piece of a sample that packing has split: the sample, its batch, and the offset after it."""
    costs: Indices | None
    """In a mix by tokens, each sample's cost."""
    draws: Indices | None
    """If a set number of draws is left, whatever rows were drawn: how many each batch has."""


@dataclass(eq=False)
class OpenPool:
    """A pool between two remainders. It holds no values, so it may be kept, and posted to other ranks."""

    before: Remainder
    after: Remainder
    digest: str | None = None
    make_ledger: Callable[[], Ledger] | None = None
    """Few ledgers are ever looked at, so they are made when they are asked for. A pool without batches has none."""
    seekable: bool = True
    """Otherwise a restore makes it again even once it is used up, since it may have to be repeated to fill steps."""

    @cached_property
    def ledger(self) -> Ledger:
        assert self.make_ledger
        return self.make_ledger()

    def position(self, step: int) -> Position:
        """Where the rank stands at a step. Any past the pool's end only repeat batches."""
        if not self.make_ledger:
            waiting = self.after.waiting
            ledger = Ledger(
                waiting.blocks, np.zeros(len(waiting.order), np.int64), np.zeros((0, 3), np.int64), None, None
            )
            return Position(subtract(self.after, ledger, 0)._replace(step=step), self.before)
        # The pool's samples lie before the snapshots that were taken after it.
        pairs = zip(self.before.shares, self.after.shares, strict=True)
        after = self.after._replace(shares=tuple(late._replace(snapshot=early.snapshot) for early, late in pairs))
        rest = subtract(after, self.ledger, min(step, after.step) - self.before.step)._replace(step=step)
        is_past = step >= self.after.step and self.seekable
        return Position(rest, self.after) if is_past else Position(rest, self.before, self.digest)


def subtract(after: Remainder, ledger: Ledger, delivered: int) -> Remainder:
    """The remainder once so many of a pool's batches are delivered: what follows it, and its samples that are left."""
    left, draws = ledger.batches >= delivered, after.draws
    if ledger.draws is not None:
        draws = (draws or 0) + int(ledger.draws[delivered:].sum())
        left = np.full(len(left), draws > (after.draws or 0))
    offsets, pieces = np.zeros(len(left), np.int64), ledger.pieces[ledger.pieces[:, 1] < delivered]
    np.maximum.at(offsets, pieces[:, 0], pieces[:, 2])
    halves, owed = [list[HalfUsed]() for _ in after.shares], [0] * len(after.shares)
    for (source, block), stop in zip(
        ledger.blocks, accumulate(len(each.keys) for _, each in ledger.blocks), strict=True
    ):
        own = slice(stop - len(block.keys), stop)
        keys = block.keys[left[own]]
        keys[:, OFFSET] = np.maximum(keys[:, OFFSET], offsets[own][left[own]])
        size = block.range.size * len(keys) // len(block.keys)
        halves[source].append(block._replace(range=block.range._replace(size=size), keys=keys))
        owed[source] += COST_UNIT * len(keys) if ledger.costs is None else int(ledger.costs[own][left[own]].sum())
    shares = tuple(
        share._replace(half_used=merged([*own, *share.half_used]), served=max(0, share.served - cost))
        for share, own, cost in zip(after.shares, halves, owed, strict=True)
    )
    ended = after.ended and not left.any()
    return after._replace(shares=shares, waiting=Waiting(), ended=ended, draws=draws, cut_to=None)
