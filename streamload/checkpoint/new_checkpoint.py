"""Where a pass begins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from streamload.engine.remainder import Layout, Remainder
from streamload.errors import StateError


class Position(NamedTuple):
    """Where one rank stands."""

    rest: Remainder
    """Exactly what it has yet to deliver. Its `step` is the rank's."""
    before: Remainder | None = None
    """What it had before its open pool. With the same planner and arguments, that gives the same batches again."""
    digest: str | None = None
    """A hash of the open pool's rows and plans, which a restore must find again."""


@dataclass(frozen=True)
class Checkpoint:
    """The start of an epoch, or the positions of one or all ranks inside it. A saved state holds one of these."""

    epoch: int
    """The number of the pass. With `steps=`, or after `break` on a generator, that is not the data's epoch."""
    first_epoch: int
    """The data's epoch at step 0."""
    step: int = 0
    world_size: int = 0
    """It is 0 at the start of an epoch, which suits any number of ranks."""
    in_step: bool = True
    """All ranks are at the same step."""
    changed: bool = False
    """A restore has changed the plans since step 0, so a rank's position cannot be found by counting from there."""
    taken: int = 0
    """With `steps=`: how many of this pass's batches were delivered."""
    skip: int = 0
    """How many batches from here on are passed over, because of `Loader.skip`."""
    ranks: Mapping[int, Position] = field(default_factory=dict)
    """The positions that are known."""
    unbegun: Mapping[tuple[int, int], Remainder] = field(default_factory=dict)
    """By epoch and rank: the shares of ranks that may not have begun an epoch that a known rank has."""
    carried: tuple[str | None, ...] = ()
    """What each source itself had taken over from the epoch before, when the pass began."""
    late_layout: Layout = ()
    """The types that the fields of late steps have had in the batches so far."""
    restored: bool = False
    """It comes from a saved state. This is not stored."""
    lenient: bool = False
    """It was loaded with `strict=False`. This is not stored."""

    @classmethod
    def start_of(cls, epoch: int) -> "Checkpoint":
        """The start of the pass with this number, which reads that epoch of the data."""
        return cls(epoch=epoch, first_epoch=epoch)
