"""Where a pass begins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from streamload.data.columns import Array
from streamload.distributed.ranks import RankInfo
from streamload.engine.ledger import Position
from streamload.engine.remainder import Layout, Remainder
from streamload.engine.weights import has_other_weights
from streamload.errors import StateError
from streamload.recipe import Recipe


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
    shrunk: bool = False
    """A restore has taken data away since step 0, and so has forgotten which of that was delivered."""
    taken: int = 0
    """With `steps=`: how many of this pass's batches were delivered."""
    skip: int = 0
    """How many batches from here on are passed over, because of `Loader.skip`."""
    ranks: Mapping[int, Position | None] = field(default_factory=dict)
    """The positions that are known. None is that of a rank that has not begun the epoch."""
    unbegun: Mapping[tuple[int, int], Remainder] = field(default_factory=dict)
    """By epoch and rank: the shares of ranks that may not have begun an epoch that a known rank has."""
    carried: tuple[str | None, ...] = ()
    """What each source itself had taken over from the epoch before, when the pass began."""
    late_layout: Layout = ()
    """The types that the fields of late steps have had in the batches so far."""
    turns: int = 1
    """How many virtual ranks each process served. `taken` and `skip` count the batches of them all."""
    ahead: frozenset[int] = frozenset()
    """Inside a round of virtual ranks: those that have had their batch of it. In step, they are at `step + 1`."""
    earlier: Mapping[int, int] = field(default_factory=dict)
    """By rank: the steps of all passes before step 0. Ranks that are in step have one entry for all."""
    given: Array | None = None
    """In a mix: the samples, repeats and tokens that each rank has had of each source, in the whole run."""
    restored: bool = False
    """It comes from a saved state. This is not stored."""
    lenient: bool = False
    """It was loaded with `strict=False`. This is not stored."""

    @classmethod
    def start_of(cls, epoch: int) -> "Checkpoint":
        """The start of the pass with this number, which reads that epoch of the data."""
        return cls(epoch=epoch, first_epoch=epoch)

    def suits(self, ranks: RankInfo) -> bool:
        """Whether these ranks can go on from it as it is. Half a round would not split evenly among other processes."""
        return self.world_size in (0, ranks.world_size) and (not self.ahead or self.turns == ranks.turns)

    def has_other_weights(self, data: Recipe) -> bool:
        """Whether any known rank was planned with weights or repeats that this data set does not have."""
        return any(each and has_other_weights(each.rest, data) for each in self.ranks.values())

    def step_of(self, rank: int) -> int:
        """The step that a rank has reached. One whose position is not known is taken to be in step."""
        if rank not in self.ranks:
            return self.step + (rank in self.ahead)
        return own.rest.step if (own := self.ranks[rank]) else 0

    def earlier_of(self, rank: int) -> int:
        """A rank's steps in all passes before step 0, from which a mix's schedule counts on."""
        return self.earlier.get(rank, max(self.earlier.values(), default=0))

    def begun_epochs(self) -> range:
        """The epochs of the data from the earliest that a known rank is in to the latest."""
        numbers = [each.epoch for own in self.ranks.values() if own for each in own.rest.epochs()]
        return range(min(numbers), max(numbers) + 1) if numbers else range(0)

    def require_all_ranks(self) -> None:
        if missing := sorted(set(range(self.world_size)) - self.ranks.keys()):
            raise StateError(
                f"the state lacks the place of rank {', '.join(map(str, missing[:8]))} of {self.world_size}, as it "
                "was taken with uneven='exact' or without a process group; pass a list of every rank's state"
            )

    def closed(self) -> "Checkpoint":
        """The same samples, without the promise of the same batches."""
        ranks = {rank: own and Position(own.rest) for rank, own in self.ranks.items()}
        return replace(self, ranks=ranks, changed=True)


def merge(checkpoints: Sequence[Checkpoint]) -> Checkpoint:
    """One checkpoint from those that several ranks have saved, which are in the order of the ranks."""
    begun = [each for each in checkpoints if each.world_size]
    first = min(begun or checkpoints, key=lambda each: each.epoch)
    if any(each.epoch < first.epoch or each.world_size not in (0, first.world_size) for each in checkpoints):
        raise StateError("the states are of different runs or epochs")
    if first.in_step and len(set(steps := [(each.epoch, each.step) for each in checkpoints])) > 1:
        raise StateError(f"the ranks' states must be taken at the same step, but their epochs and steps are {steps}")
    entries = [entry for each in begun if each.epoch == first.epoch for entry in each.ranks.items()]
    ranks = dict(sorted(entries, key=lambda entry: entry[1].rest.step if entry[1] else -1))
    if first.in_step and len({each.ahead for each in checkpoints}) > 1:
        raise StateError("the ranks' states must be taken after the same number of batches")
    if len(checkpoints) * first.turns == first.world_size:
        some = next((own.rest for own in ranks.values() if own), None)
        for rank in range(first.world_size):
            each = checkpoints[rank // first.turns]
            if each.epoch > first.epoch and each.world_size:
                raise StateError("the ranks' states are inside different epochs")
            if each.epoch > first.epoch and some:
                ranks[rank] = Position(some.finished())
            elif not each.world_size:
                ranks[rank] = None
    unbegun = {key: left for each in begun for key, left in each.unbegun.items()}
    given = [each.given for each in (first, *checkpoints) if each.given is not None]
    return replace(
        first,
        ranks=dict(sorted(ranks.items())),
        unbegun=unbegun,
        step=max(each.step for each in checkpoints),
        ahead=frozenset().union(*(each.ahead for each in checkpoints)),
        earlier=dict(
            sorted(entry for each in checkpoints if each.epoch == first.epoch for entry in each.earlier.items())
        ),
        # Totals only grow, so each rank's own are the largest that any state has for it.
        given=np.max([each for each in given if each.shape == given[0].shape], axis=0) if given else None,
    )
