"""Finds the passes of other ranks that belong with this rank's, and checks that they fit together."""

import inspect
import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import identify_arguments
from streamload.concurrency.context import Judge
from streamload.distributed.agreement import Agreement
from streamload.distributed.link import link_to
from streamload.distributed.ranks import RankInfo
from streamload.distributed.sync import RankSync
from streamload.engine.setup import Setup
from streamload.errors import RankError
from streamload.sources.fingerprints import short_hash
from streamload.sources.source import Term

_ITERATORS = {"__iter__", "__next__", "__aiter__", "__anext__"}
_loaders_at_place: Counter[str] = Counter()
_loaders_alike: Counter[str] = Counter()
_dropped: "deque[Peers]" = deque()
"""Those of loaders that are gone. A finalizer may not wait for the store, so the next pass of any loader parts them."""


def _place_in_program() -> str:
    """A hash of the lines that have led to this call, which is the same on ranks that run the same loop.

    It tells a loop that all ranks run from one that a single rank runs, to look at a batch. Generators and iterators
    are left out, since one rank may wrap its loader in a progress bar.
    """
    lines, frame = [], inspect.currentframe()
    while frame:
        code = frame.f_code
        if not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR) and code.co_name not in _ITERATORS:
            lines.append((os.path.basename(code.co_filename), frame.f_lineno))
        frame = frame.f_back
    return short_hash([threading.current_thread().name, *lines])


class Peers:
    """One loader's dealings with the same loader on the other ranks. Without a process group there are none."""

    def __init__(self) -> None:
        self.sync: RankSync | None = None
        self.agreement: Agreement | None = None
        self._first_epoch = 0
        self._restored = False
        self._number_at_place: dict[str, int] = {}
        self._number_among_alike: dict[str, int] = {}
        self._uses: Counter[str] = Counter()
        """How often it has begun a pass at each place, and has opened each channel."""

    def join(self, setup: Setup, start: Checkpoint, ranks: RankInfo, *, in_step: bool) -> None:
        """Begins a pass from a checkpoint. It raises if another rank has begun it with something else."""
        self._close_agreement()
        if self.sync and self.sync.ranks != ranks:
            self.part()
        if ranks.group is None:
            return
        with suppress(IndexError):
            while True:
                _dropped.popleft().part()
        # Ranks that are not in step may have been saved in different epochs, and then each goes on from its own.
        self._restored |= start.restored
        same_epoch = in_step or not self._restored
        self._first_epoch = start.first_epoch if same_epoch else 0
        terms = _terms(setup, start, ranks, same_epoch=same_epoch)
        values = {phrase: term.value for phrase, term in terms.items()}
        channel = self.sync.channel if self.sync else self._new_channel(setup, start) if in_step else None

        def judge(first: Any, own: Any) -> Exception | None:
            return _judge(terms, first["terms"], own["terms"])

        self.agreement = Agreement(link_to(ranks), self._pass_key())
        # The first rank's channel serves all, as a loader that one rank has run alone leads it to another name.
        channel = self.agreement.compare("start", {"terms": values, "channel": channel}, judge)["channel"]
        if channel and not self.sync:
            self.sync = RankSync(ranks, link_to(ranks), channel)

    def _pass_key(self) -> str:
        """Names the pass by its place in the program, and by the numbers of the loader and of its pass there."""
        if (place := _place_in_program()) not in self._number_at_place:
            _loaders_at_place[place] += 1
            self._number_at_place[place] = _loaders_at_place[place]
        self._uses[place] += 1
        return f"{place}/{self._number_at_place[place]}/{self._uses[place]}"

    def _new_channel(self, setup: Setup, start: Checkpoint) -> str:
        """A name that all ranks also find if they begin their passes on different lines, but in the same order."""
        arguments = identify_arguments(setup.config)
        if setup.traits.sharded or not setup.config.shuffle:
            del arguments["seed"]
        shared = [term.value for phrase, term in setup.terms(0).items() if phrase.startswith("the number of")]
        if (kind := short_hash([arguments, shared])) not in self._number_among_alike:
            _loaders_alike[kind] += 1
            self._number_among_alike[kind] = _loaders_alike[kind]
        name = f"{kind}/{self._number_among_alike[kind]}/{start.epoch}-{start.step}-{start.world_size}"
        self._uses[name] += 1
        return f"{name}/{self._uses[name]}"

    def comparer(self) -> Callable[[str, int, Any, Judge], None] | None:
        """The function that is to be the pass's `PassContext.compare`."""
        agreement, first_epoch = self.agreement, self._first_epoch

        def compare(topic: str, epoch: int, value: Any, judge: Judge) -> None:
            if agreement:
                agreement.compare(f"{topic}/{epoch - first_epoch}", value, judge)

        return compare if agreement else None

    def drop(self) -> None:
        """Notes that the loader is gone. A finalizer may call it."""
        if self.sync or self.agreement:
            _dropped.append(self)

    def part(self) -> None:
        """Ends the dealings from the current checkpoint on."""
        self._close_agreement()
        if self.sync:
            self.sync.close()
        self.sync = None

    def _close_agreement(self) -> None:
        if self.agreement:
            self.agreement.close()
        self.agreement = None


def _terms(setup: Setup, start: Checkpoint, ranks: RankInfo, *, same_epoch: bool) -> dict[str, Term]:
    """All that must be equal on the ranks at the start of a pass, by the words that name it in an error."""
    steps, terms = setup.config.steps, setup.terms(start.first_epoch if same_epoch else None)
    if steps is None:
        terms["uneven"] = Term(ranks.uneven, "Give all ranks the same Ranks(uneven=)")
    if ranks.uneven != "exact":
        terms["steps"] = Term(str(steps), "Give all ranks the same steps=")
        if steps is None and not setup.traits.once:
            terms["the restored step"] = Term(start.step, "Load the same state on every rank")
    return terms


def _judge(terms: dict[str, Term], first: dict[str, Any], own: dict[str, Any]) -> Exception | None:
    """Names the first term that differs. One that either rank lacks, or has as None, agrees with anything."""
    differing = [
        phrase for phrase, value in own.items() if value is not None and first.get(phrase) not in (None, value)
    ]
    if not differing:
        return None
    phrase = max(differing, key=lambda phrase: terms[phrase].fatal)
    found = f"{phrase}: {first[phrase]} on one and {own[phrase]} on the other"
    if terms[phrase].fatal:
        return RankError(f"differ in {found}, so they would lose samples or fall out of step. {terms[phrase].remedy}")
    return UserWarning(f"differ in {found}, so their shares may not fit together. {terms[phrase].remedy}")
