"""Tells the other ranks what a pass reads, and names the channel in which they post its steps."""

import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import identify_arguments
from streamload.concurrency.context import Judge
from streamload.distributed.agreement import SETTLED, Agreement
from streamload.distributed.link import link_to
from streamload.distributed.ranks import RankInfo
from streamload.distributed.sync import RankSync
from streamload.engine.setup import Setup
from streamload.errors import RankError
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
        self.sync: RankSync | None = None
        self.agreement: Agreement | None = None
        self._serial, self._first_epoch, self._restored = next(_serials), 0, False
        self._ranks: RankInfo | None = None

    def join(self, setup: Setup, start: Checkpoint, ranks: RankInfo, *, in_step: bool) -> None:
        """Begins a pass from a checkpoint."""
        if self._ranks != ranks:
            self.part()
        self._ranks = ranks
        self.leave()
        if ranks.group is None or not (in_step or setup.terms(None)):  # They would share neither steps nor data.
            return
        with suppress(IndexError):
            while True:
                _dropped.popleft().part()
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
            self.sync = RankSync(ranks, link, link.open_channel(short_hash([known, sampler, start.step])))
        if self.agreement and self.agreement.record.state == SETTLED:  # With `steps=`, it goes on after `break`.
            return
        self._first_epoch = start.first_epoch if same_epoch else 0
        self.agreement = Agreement(link, self._serial, ranks.timeout)
        self.agreement.compare("start", {phrase: term.value for phrase, term in terms.items()}, partial(_judge, terms))
        self.agreement.compare("sampler", sampler, lambda *_: RankError(f"would take other steps. {_SAME_DATA}"))

    def comparer(self) -> Callable[[str, int, Any, Judge], None] | None:
        """The function that is to be the pass's `PassContext.compare`."""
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
                alone = sum(each.records > 0 for each in sync.progress()) < 2 if refused else alone
            agreement.link.leave_channel(sync.channel, partial(self._release, sync) if alone else None)
            if alone and refused:
                sync.withdraw()
                self.sync = None

    def _release(self, sync: RankSync) -> None:
        if self.sync is sync:
            self.part()

    def drop(self) -> None:
        """Notes that the loader is gone. A finalizer may call it."""
        if self.sync or self.agreement:
            _dropped.append(self)

    def part(self) -> None:
        """Ends the dealings from the current checkpoint on."""
        self.leave()
        if self.sync:
            self.sync.close()
        self.sync = self.agreement = None


def _terms(setup: Setup, start: Checkpoint, ranks: RankInfo, *, same_epoch: bool) -> dict[str, Term]:
    """All that must be equal on the ranks at the start of a pass, by the words that name it in an error."""
    steps, terms = setup.config.steps, setup.terms(start.first_epoch if same_epoch else None)
    kinds = [
        [type(branch.source).__name__, *(each.identity() for each in branch.transforms if not each.keeps_rows)]
        for branch in setup.config.data.branches
    ]
    terms["the sources, filters and splits"] = Term(str(kinds), _SAME_DATA)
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
