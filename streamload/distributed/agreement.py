"""Matches a pass with the same pass on the next rank, by what the two read. Around the ring, that covers all ranks.

Each rank keeps a list of its latest passes under one key of the store. A pass that fits none of the next rank's is no
error while it may yet be a preview: only at its end, or once both ranks are far into passes that do not fit.
"""

import itertools
import json
import os
import time
import warnings
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from streamload.concurrency.context import Judge
from streamload.distributed.link import Link
from streamload.errors import RankError

OPEN, BROKEN_OFF, WAITING, SETTLED, REFUSED = "open", "broken off", "waiting", "settled", "refused"
_NO_PREVIEW = 100
"""So many batches are taken for more than a preview."""
_MOST_TOPICS = 16
_serials = itertools.count()
_passes: "weakref.WeakKeyDictionary[Link, tuple[list[PassRecord], set[int | None]]]" = weakref.WeakKeyDictionary()
"""This rank's latest passes, and the partners of its older ones."""


@dataclass(eq=False)
class PassRecord:
    """What a rank posts of one pass."""

    serial: int
    loader: int
    topics: dict[str, Any] = field(default_factory=dict)
    state: str = OPEN
    batches: int = 0
    partner: int | None = None
    """The serial of the next rank's pass that it was matched with, or refused for."""


class Agreement:
    """The comparisons of one pass. A store that is gone is no error here: nothing is compared then."""

    def __init__(self, link: Link, loader: int, timeout: float) -> None:
        self.link, self.record = link, PassRecord(next(_serials), loader)
        self._timeout, self._peer = timeout, (link.rank + 1) % link.world_size
        self._latest, self._used = _passes.setdefault(link, ([], set()))
        self._judges: dict[str, Judge] = {}
        self._warned: set[str] = set()
        self._next_look = self._deadline = 0.0
        self._is_closed = False
        with link.lock:
            # Each rank may be a pass ahead of the one before it.
            for old in [each for each in self._latest[: -8 - min(link.world_size, 56)] if each.state != OPEN]:
                self._latest.remove(old)
                self._used.add(old.partner)
            self._latest.append(self.record)

    def compare(self, topic: str, value: Any, judge: Judge) -> None:
        """Posts a value, on any thread. `judge` is shown at once what the next rank's latest pass has for it."""
        with self.link.lock, suppress(RankError):
            topics = self.record.topics
            topics[topic], self._judges[topic] = json.loads(json.dumps(value)), judge
            for old in list(topics)[_MOST_TOPICS:-_MOST_TOPICS]:  # With `steps=`, each epoch adds some.
                del topics[old], self._judges[old]
            self._post()
            self._next_look = 0.0
            for other in self._fetch()[-1:]:
                self._verdicts(self.record, other)

    def count_batch(self) -> None:
        """Notes that the caller takes a batch. It raises if the ranks are now known to disagree."""
        own = self.record
        own.batches += 1
        if own.batches in (1, _NO_PREVIEW):
            self._post()
        if own.state == WAITING or (own.batches >= _NO_PREVIEW and time.monotonic() >= self._next_look):
            self.look()

    def look(self, *, at_end: bool = False, stuck: bool = False) -> bool:
        """Whether the next rank has joined this pass. It never waits, and raises if that can no longer be hoped for.

        Args:
            stuck: The pass cannot go on without the other ranks.
        """
        own, now = self.record, time.monotonic()
        self._next_look = now + (1 if own.partner is None else 60)
        if own.state not in (SETTLED, state := WAITING if at_end or stuck else OPEN):
            own.state, self._deadline = state, now + self._timeout
            self._post()
        try:
            theirs = self._fetch()
        except RankError:
            return True
        if own.partner is not None and all(each.serial != own.partner for each in theirs):
            return True
        if own.state == SETTLED:
            theirs = [each for each in theirs if each.serial == own.partner]
        fitting = [each for each in theirs if not self._error(own, each) and not self._is_preview(each, theirs)]
        if partner := min(fitting, key=lambda each: each.state == BROKEN_OFF, default=None):
            if not partner.batches and partner.state == OPEN and now < self._deadline:
                return False  # Most of its topics come before its first batch.
            if at_end or partner.batches >= _NO_PREVIEW:
                self._match(SETTLED if at_end else own.state, partner)
                for message in set(self._verdicts(own, partner)[1]) - self._warned:
                    self._warned.add(message)
                    warnings.warn(message, stacklevel=1)
            return True
        rivals = [each for each in reversed(theirs) if each.state != BROKEN_OFF and self._error(own, each)]
        if rival := next(filter(self._was_meant, rivals), None):
            self._match(REFUSED, rival)
            raise RankError(self._error(own, rival))
        if at_end and own.state == WAITING and now > self._deadline:
            found = f" If its latest pass is meant, {self._error(own, rivals[0])}" if rivals else ""
            raise RankError(
                f"rank {self.link.rank} has read only its share, and rank {self._peer} has not begun this pass within "
                f"{self._timeout:g} s. If one rank runs the loader alone, give it Ranks(0, 1). Otherwise give all "
                f"ranks the same data, seed and epoch, or a slow one a longer Ranks(timeout=).{found}"
            )
        return own.state == SETTLED

    def close(self) -> bool:
        """Notes that the caller has left the pass. Returns False if that was known."""
        is_news, self._is_closed = not self._is_closed and self.link.pid == os.getpid(), True
        if is_news and self.record.state in (OPEN, WAITING):
            self.record.state, self.record.partner = BROKEN_OFF, None
            self._post()
        return is_news

    def _is_preview(self, other: PassRecord, theirs: list[PassRecord]) -> bool:
        """Whether a pass was broken off after one batch, or was begun again, or belongs with one broken off here."""
        if other.state != BROKEN_OFF or other.serial == self.record.partner:
            return False
        own = [each.batches for each in self._latest if each.state == BROKEN_OFF and not self._error(each, other)]
        begun_again = any(each.loader == other.loader and each.serial > other.serial for each in theirs)
        return other.batches < self.record.batches and (begun_again or other.batches <= max([1, *own]))

    def _was_meant(self, rival: PassRecord) -> bool:
        """Whether a pass that does not fit this one was meant to."""
        own, is_mutual = self.record, self.link.world_size == 2
        if own.partner == rival.serial or (is_mutual and rival.partner == own.serial):
            return True
        if rival.state == SETTLED or (is_mutual and rival.partner is not None):
            return False
        earlier = [each for each in self._latest if each is not own and each.state in (OPEN, BROKEN_OFF)]
        if any(each.batches >= min(rival.batches, _NO_PREVIEW) and not self._error(each, rival) for each in earlier):
            return False
        return (own.state == WAITING and rival.state != OPEN) or min(own.batches, rival.batches) >= _NO_PREVIEW

    def _match(self, state: str, partner: PassRecord) -> None:
        if (state, partner.serial) != (self.record.state, self.record.partner):
            self.record.state, self.record.partner = state, partner.serial
            self._post()

    def _error(self, own: PassRecord, other: PassRecord) -> str | None:
        return next(iter(self._verdicts(own, other)[0]), None)

    def _verdicts(self, own: PassRecord, other: PassRecord) -> list[list[str]]:
        """The errors and the warnings, in the same words on both ranks."""
        (low, first), (high, second) = sorted([(self.link.rank, own.topics), (self._peer, other.topics)])
        with self.link.lock:
            topics = [each for each in self._judges if each in first and first[each] != second.get(each, first[each])]
            found = [self._judges[each](first[each], second[each]) for each in topics]
        kinds = RankError, Warning
        return [[f"ranks {low} and {high} {each}" for each in found if isinstance(each, kind)] for kind in kinds]

    def _post(self) -> None:
        with self.link.lock, suppress(RankError):
            self.link.call("set", f"passes/{self.link.rank}", json.dumps(self._latest, default=vars))

    def _fetch(self) -> list[PassRecord]:
        """The next rank's passes, but for those that other passes of this rank were matched with."""
        posted = json.loads(self.link.call("compare_set", f"passes/{self._peer}", "", "[]"))  # `get` would wait.
        self._used &= {each["serial"] for each in posted}
        used = self._used | {each.partner for each in self._latest if each is not self.record}
        return [PassRecord(**each) for each in posted if each["serial"] not in used]
