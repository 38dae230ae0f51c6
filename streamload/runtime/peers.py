"""Tells the other ranks what a pass reads, and names the channel in which they post its steps."""

import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch.distributed as dist

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import identify_arguments
from streamload.concurrency.context import Judge
from streamload.data.columns import Array
from streamload.distributed.agreement import SETTLED, Agreement
from streamload.distributed.link import Link, link_to
from streamload.distributed.ranks import RankInfo
from streamload.distributed.sync import RankSync
from streamload.engine.setup import Setup
from streamload.errors import RankError
from streamload.runtime.other_ranks import Lines
from streamload.runtime.turns import among_own
from streamload.sources.fingerprints import short_hash
from streamload.sources.source import Term

_PREVIEW = 10
"""A pass that is broken off within so many batches may have been one rank's alone."""
_SAME_DATA = "Give all ranks the same data, transforms, sampler and batch size"
_serials = itertools.count()
_dropped: "deque[Peers]" = deque()
"""Those of loaders that are gone. A finalizer may not close a channel, so the next pass of any loader parts them."""


class Peers:
    """One loader's dealings with the same loader on the other ranks. Without a process group there are none."""

    def __init__(self) -> None:
        self.syncs: list[RankSync] = []
        """One for each virtual rank."""
        self.boards: list[RankSync] = []
        """The same for a mix's totals. They stay open after their pass, since a state between passes needs them."""
        self.agreement: Agreement | None = None
        self._serial, self._first_epoch, self._restored = next(_serials), 0, False
        self._ranks: RankInfo | None = None

    @property
    def sync(self) -> RankSync | None:
        return self.syncs[0] if self.syncs else None

    def join(self, setup: Setup, start: Checkpoint, ranks: RankInfo, *, in_step: bool) -> None:
        """Begins a pass from a checkpoint."""
        if self._ranks != ranks:
            self.part(boards=True)
        self._ranks = ranks
        self.leave()
        if ranks.group is None or not (in_step or setup.terms(None)):  # They would share neither steps nor data.
            return
        with suppress(IndexError):
            while True:
                _dropped.popleft().part(boards=True)
        # Ranks that are not in step may have been saved in different epochs, and then each goes on from its own.
        self._restored |= start.restored
        same_epoch, link, arguments = in_step or not self._restored, link_to(ranks), identify_arguments(setup.config)
        terms = _terms(setup, start, ranks, same_epoch=same_epoch)
        ends_together = in_step and setup.config.steps is None
        sampler = short_hash([arguments["sampler"], arguments["sampler_options"]]) if ends_together else None
        if self.sync:
            link.keep_channel(self.sync.channel)
        elif in_step:
            # Only some ranks may know the sizes of the shards.
            known = [term.value for phrase, term in terms.items() if term.fatal and "shard sizes" not in phrase]
            channel = link.open_channel(short_hash([known, sampler, start.step]))
            self._close_boards()
            self.syncs = [RankSync(each, link, channel) for each in ranks.each()]
            self.boards = [
                RankSync(each, link, f"{channel}/given") for each in ranks.each() if setup.config.data.is_mix
            ]
        if self.agreement and self.agreement.record.state == SETTLED:  # With `steps=`, it goes on after `break`.
            return
        self._first_epoch = start.first_epoch if same_epoch else 0
        self.agreement = Agreement(link, self._serial, ranks.timeout)
        self.agreement.compare("start", {phrase: term.value for phrase, term in terms.items()}, partial(_judge, terms))
        self.agreement.compare("sampler", sampler, lambda *_: RankError(f"would take other steps. {_SAME_DATA}"))

    def lines(self, setup: Setup, ranks: RankInfo, given: Array) -> list[Lines]:
        """Those of each rank that this process serves, after `join`. `given` has their totals."""
        syncs, compare = self.syncs, self._comparer()
        store = getattr(dist, "HashStore", None)  # Windows has none.
        if store and ranks.world_size == ranks.turns and ranks.equal_steps and setup.config.steps is None:
            link = Link(store(), 0, 1)  # All ranks are here, and tell each other their steps in the same way.
            syncs = [RankSync(each, link, "") for each in ranks.each()]
        if ranks.turns > 1 and (compare or setup.forward):
            compare = among_own(compare)
        boards = self.boards if self.syncs else ()
        return [Lines(sync, compare, board, own) for sync, board, own in itertools.zip_longest(syncs, boards, given)]

    def _comparer(self) -> Callable[[str, int, Any, Judge], None] | None:
        agreement, first_epoch = self.agreement, self._first_epoch

        def compare(topic: str, epoch: int, value: Any, judge: Judge) -> None:
            if agreement:
                agreement.compare(f"{topic}/{epoch - first_epoch}", value, judge)

        return compare if agreement else None

    def leave(self, *, had_all: bool = False, refused: bool = False) -> None:
        """Notes that the caller has left the pass. A finalizer may call it."""
        if (agreement := self.agreement) and agreement.close() and (sync := self.sync):
            alone = agreement.record.batches <= _PREVIEW and agreement.record.state != SETTLED and not had_all
            with suppress(RankError):
                alone = sum(each.records > 0 for each in sync.progress()) <= sync.ranks.turns if refused else alone
            agreement.link.leave_channel(sync.channel, partial(self._release, sync) if alone else None)
            if alone and refused:
                for each in self.syncs:
                    each.withdraw()
                self.syncs = []

    def _release(self, sync: RankSync) -> None:
        if self.sync is sync:
            self.part()

    def drop(self) -> None:
        """Notes that the loader is gone. A finalizer may call it."""
        if self.sync or self.agreement or self.boards:
            _dropped.append(self)

    def part(self, *, boards: bool = False) -> None:
        """Ends the dealings from the current checkpoint on."""
        self.leave()
        for sync in self.syncs:
            sync.close()
        self.syncs, self.agreement = [], None
        if boards:
            self._close_boards()

    def _close_boards(self) -> None:
        while self.boards:
            self.boards.pop().close()


def _terms(setup: Setup, start: Checkpoint, ranks: RankInfo, *, same_epoch: bool) -> dict[str, Term]:
    """All that must be equal on the ranks at the start of a pass, by the words that name it in an error."""
    steps, terms = setup.config.steps, setup.terms(start.first_epoch if same_epoch else None)
    kinds = [
        [type(branch.source).__name__, *(each.identity() for each in branch.transforms if not each.keeps_rows)]
        for branch in setup.config.data.branches
    ]
    terms["the sources, filters and splits"] = Term(str(kinds), _SAME_DATA)
    terms["the number of virtual ranks"] = Term(ranks.world_size, "Give all ranks the same Ranks(virtual=)")
    if steps is None:
        terms["uneven"] = Term(ranks.uneven, "Give all ranks the same Ranks(uneven=)")
    if ranks.uneven != "exact":
        terms["steps"] = Term(str(steps), "Give all ranks the same steps=")
        if steps is None and not setup.traits.once:
            terms["the restored step"] = Term(start.step, "Load the same state on every rank")
    return terms


def _judge(terms: dict[str, Term], first: dict[str, Any], second: dict[str, Any]) -> Exception | None:
    """Names the first term that differs. One that either rank lacks, or has as None, agrees with anything."""
    differing = [phrase for phrase in terms if len({first.get(phrase), second.get(phrase)} - {None}) > 1]
    if not differing:
        return None
    phrase = max(differing, key=lambda phrase: terms[phrase].fatal)
    found = f"{phrase}: {first[phrase]} on one and {second[phrase]} on the other"
    if terms[phrase].fatal:
        return RankError(f"differ in {found}, so they would lose samples or fall out of step. {terms[phrase].remedy}")
    return UserWarning(f"differ in {found}, so their shares may not fit together. {terms[phrase].remedy}")
