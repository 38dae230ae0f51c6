"""Where a pass begins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from streamload.data import order_rules
from streamload.epoch.position import Position
from streamload.errors import StateError
from streamload.sources.cut import Cut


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
    resharded: bool = False
    """The data was shared out anew since step 0, so a rank's position cannot be found by counting from there."""
    taken: int = 0
    """With `steps=`: how many of this pass's batches were delivered."""
    skip: int = 0
    """How many batches from here on are passed over, because of `Loader.skip`."""
    ranks: Mapping[int, tuple[int, Position | None]] = field(default_factory=dict)
    """Each known rank's step and position. For a rank without a position, the number is 1 if it has finished."""
    rules: tuple[tuple[int, int], ...] = field(default_factory=lambda: ((0, order_rules.newest_version()),))
    """Pairs of an epoch of the data and the version of the order rules that holds from that epoch on."""
    carried: tuple[str | None, ...] = ()
    """Each source's `SourceReader.carried`, when the pass began."""
    late_layout: tuple[tuple[str, str], ...] = ()
    """The types that the fields of late steps have had in the batches so far."""
    cuts: Mapping[int, tuple[Cut, ...]] = field(default_factory=dict)
    """For epochs of the data that were begun before it was saved: how each source is cut."""
    restored: bool = False
    """It comes from a saved state. This is not stored."""
    lenient: bool = False
    """It was loaded with `strict=False`. This is not stored."""

    @classmethod
    def start_of(cls, epoch: int) -> "Checkpoint":
        """The start of the pass with this number, which reads that epoch of the data."""
        return cls(epoch=epoch, first_epoch=epoch)

    def rules_of(self, epoch: int) -> int:
        """The version of the order rules for an epoch of the data."""
        return next(version for first, version in reversed(self.rules) if first <= epoch)

    def begun_epochs(self) -> range:
        """The epochs of the data from the earliest that a known rank is in to the latest."""
        positions = [position for _, position in self.ranks.values() if position]
        numbers = [each.epoch for position in positions for each in (position, *position.later_epochs)]
        return range(min(numbers), max(numbers) + 1) if numbers else range(0)

    def require_all_ranks(self) -> None:
        if missing := sorted(set(range(self.world_size)) - self.ranks.keys()):
            raise StateError(
                f"the state lacks the place of rank {', '.join(map(str, missing[:8]))} of {self.world_size}, as it "
                "was taken with uneven='exact' or without a process group; pass a list of every rank's state"
            )

    def with_newest_rules(self, *, endless: bool) -> "Checkpoint":
        """The same checkpoint, with the newest order rules for every epoch that no rank has begun."""
        newest = order_rules.newest_version()
        if not self.world_size:
            return replace(self, rules=((0, newest),))
        # Without `steps=`, the next epoch has a checkpoint of its own. With it, ranks may be in different epochs, and
        # all must agree on each epoch's rules, so these stay as they are unless every rank's position is known.
        # They also stay to the end of a pass that was begun, as that is what the caller knows as an epoch.
        known = [position for _, position in self.ranks.values() if position]
        if not endless or self.taken or len(known) < self.world_size or self.rules[-1][1] == newest:
            return self
        last_begun = self.begun_epochs()[-1]
        return replace(self, rules=(*self.rules, (max(last_begun, self.rules[-1][0]) + 1, newest)))


def merge(checkpoints: Sequence[Checkpoint]) -> Checkpoint:
    """One checkpoint from those that several ranks have saved, which are in the order of the ranks."""
    begun = [each for each in checkpoints if each.world_size]
    first = min(begun or checkpoints, key=lambda each: each.epoch)
    if any(each.epoch < first.epoch or each.world_size not in (0, first.world_size) for each in checkpoints):
        raise StateError("the states are of different runs or epochs")
    if first.in_step and len(set(steps := [(each.epoch, each.step) for each in checkpoints])) > 1:
        raise StateError(f"the ranks' states must be taken at the same step, but their epochs and steps are {steps}")
    entries = [entry for each in begun if each.epoch == first.epoch for entry in each.ranks.items()]
    # A rank's own state has its ledgers, which the others' may lack.
    ranks = dict(sorted(entries, key=lambda entry: _count_ledgers(entry[1][1])))
    if len(checkpoints) == first.world_size:
        for rank, each in enumerate(checkpoints):
            if each.epoch > first.epoch and each.world_size:
                raise StateError("the ranks' states are inside different epochs")
            if not each.world_size:
                ranks[rank] = int(each.epoch > first.epoch), None
    cuts = {epoch: cut for each in begun for epoch, cut in each.cuts.items()}
    return replace(first, ranks=dict(sorted(ranks.items())), cuts=cuts, step=max(each.step for each in checkpoints))


def _count_ledgers(position: Position | None) -> int:
    return sum(pool.ledger is not None for pool in position.open_pools) if position else 0
