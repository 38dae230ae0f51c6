"""Answers whether the loader is the bottleneck, and where."""

import logging
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Self

from streamload import gil
from streamload.trace import Trace

_MUCH_WAITING, _MOSTLY_HELD, _MUCH_WORK = 0.1, 0.6, 0.2
log = logging.getLogger("streamload")


@dataclass(frozen=True, kw_only=True)
class SourceStats:
    """What the caller has received from one source of a mix. See `Stats.sources`."""

    samples: int
    repeated: int
    tokens: int | None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a loader has done on this rank since it was made. Print it for a table.

    Args:
        batches: Batches that the caller received.
        rows: Samples in those batches, repeats included.
        bytes: Decoded bytes read.
        seconds: Time spent inside passes.
        waited: The part of it that the caller waited for a batch.
        busy: Seconds of work by stage, summed over threads.
        padding: The share of padding among the steps of padded and packed fields.
        skipped: Samples, and damaged shards or blocks, that `on_error="skip"` passed over.
        filtered: Samples that a filter left out.
        dropped: Samples that `"drop"` or a sampler left out.
        repeated: Samples given again by `"fill"`, a mix or a balanced draw.
        truncated: Samples in those batches that `too_long="cut"`, or `Pad`'s `length` or `max_length`, has cut.
        by_source: The same as `sources`, as plain dicts that JSON and a checkpoint can hold.
        gil: The share of the caller's waits in which another thread held the GIL. None until sampled, on Linux alone.
        gil_limit: If the GIL is what keeps the caller waiting: the step that holds it, and the remedy.
    """

    batches: int
    rows: int
    bytes: int
    seconds: float
    waited: float
    busy: dict[str, float]
    padding: float
    skipped: int
    filtered: int
    dropped: int
    repeated: int
    truncated: int = 0
    by_source: dict[str | int, dict[str, Any]] = field(default_factory=dict)
    gil: float | None = None
    gil_limit: str | None = None

    @property
    def sources(self) -> dict[str | int, SourceStats]:
        """What the caller has received of each source of a mix, by its name or else its index.

        A state holds these totals. A restore replaces them, and a resize keeps their sum over the ranks.
        Each has `samples`, how many of those were `repeated`, and `tokens`, which is None unless the mix has `by`.
        """
        return {name: SourceStats(**counts) for name, counts in self.by_source.items()}

    @property
    def waiting(self) -> float:
        """The caller's share of time spent waiting. Near 0, the loader is not the bottleneck."""
        return min(1.0, self.waited / self.seconds) if self.seconds else 0.0

    @property
    def slowest(self) -> str | None:
        """The stage with the most busy time."""
        return max(self.busy, key=self.busy.__getitem__, default=None)

    def __str__(self) -> str:
        rate = self.rows / self.seconds if self.seconds else 0.0
        width = max(map(len, ["stage", *self.busy]))
        stages = sorted(self.busy.items(), key=lambda stage: -stage[1])
        return "\n".join(
            [
                f"{self.batches:,} batches, {self.rows:,} rows ({rate:,.0f} a second), {self.bytes / 1e6:,.1f} MB read",
                f"waiting {self.waiting:.1%} of {self.seconds:.2f} s, padding {self.padding:.1%}",
                f"skipped {self.skipped:,}, filtered {self.filtered:,}, "
                f"dropped {self.dropped:,}, repeated {self.repeated:,}, truncated {self.truncated:,}",
                *self._source_lines(),
                f"{'stage':<{width}}  busy (s)",
                *(f"{name:<{width}}  {seconds:8.3f}" for name, seconds in stages),
                f"slowest stage: {self.slowest or 'none yet'}",
                *filter(None, [self.gil_limit]),
            ]
        )

    def _source_lines(self) -> list[str]:
        if not self.sources:
            return []
        has_tokens = any(each.tokens is not None for each in self.sources.values())
        columns = ["samples", "repeated", *["tokens"] * has_tokens]
        table = [["source", *columns]]
        table += [[str(name), *(f"{getattr(each, key):,}" for key in columns)] for name, each in self.sources.items()]
        first, *widths = (max(map(len, cells)) for cells in zip(*table, strict=True))
        return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table]


class _Stopwatch:
    """Adds the time spent inside a `with` block to one stage's busy time."""

    # It runs for every block, and a class costs a third of what `contextmanager` does.
    def __init__(self, counters: "Counters", stage: str) -> None:
        self._counters, self._stage = counters, stage

    def __enter__(self) -> Self:
        # Linux may give the core away when asked for a thread's time, and this thread has the GIL. So it is rare.
        self._cpu = time.thread_time() if self._counters.gil.is_suspected else None
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start
        self._counters.spend(self._stage, self.seconds, 0.0 if self._cpu is None else time.thread_time() - self._cpu)


class Counters:
    """The running counts behind `Stats`. Stages use its methods; the plain attributes are the consumer's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._busy: defaultdict[str, float] = defaultdict(float)
        self._cpu: defaultdict[str, float] = defaultdict(float)
        """The part of the busy time that this process's threads spent computing, while the GIL was suspected."""
        self.gil = gil.GilWatch()
        self.trace: Trace | None = None
        self.batches = self.rows = self.repeated = self.truncated = 0
        self.waited = self._seconds = 0.0
        self._started: float | None = None

    def add(self, name: str, count: int) -> None:
        if count:
            with self._lock:
                self._counts[name] += count

    def count(self, name: str) -> int:
        return self._counts[name]

    def skip(self, messages: list[str]) -> None:
        """Counts and logs what `on_error="skip"` passed over."""
        self.add("skipped", len(messages))
        for message in messages:
            log.warning("skipped: %s", message)

    def add_block(self, nbytes: int, skipped: list[str], filtered: int) -> None:
        self.add("bytes", nbytes)
        if skipped or filtered:
            self.skip(skipped)
            self.add("filtered", filtered)

    def spend(self, stage: str, seconds: float, cpu: float = 0.0) -> None:
        """Adds to a stage's busy time the work that this thread has just done."""
        if trace := self.trace:
            trace.add(stage, time.perf_counter() - seconds, seconds)
        with self._lock:
            self._busy[stage] += seconds
            self._cpu[stage] += cpu

    def spend_in_process(self, stage: str, pid: int, start: float, seconds: float) -> None:
        if trace := self.trace:
            trace.add(stage, start, seconds, pid)
        with self._lock:
            self._busy[stage] += seconds

    def wait(self, since: float) -> None:
        """Counts a wait of the caller, which has just ended."""
        self.waited += (seconds := time.perf_counter() - since)
        if trace := self.trace:
            trace.add("wait", since, seconds)

    def timed(self, stage: str) -> "_Stopwatch":
        """A context whose time counts as that stage's."""
        return _Stopwatch(self, stage)

    def add_seconds(self, seconds: float) -> None:
        """Counts time inside a pass, for a loader that does not learn when one is left."""
        self._seconds += seconds

    def start_pass(self) -> None:
        self.end_pass()
        self._started = time.perf_counter()

    def end_pass(self) -> None:
        self._seconds, self._started = self._elapsed(), None

    def _elapsed(self) -> float:
        return self._seconds + (0.0 if self._started is None else time.perf_counter() - self._started)

    def stats(self) -> Stats:
        with self._lock:
            counts, busy, cpu = self._counts.copy(), dict(self._busy), dict(self._cpu)
        return Stats(
            batches=self.batches,
            rows=self.rows,
            bytes=counts["bytes"],
            seconds=self._elapsed(),
            waited=self.waited,
            busy=busy,
            padding=1 - counts["real elements"] / counts["elements"] if counts["elements"] else 0.0,
            skipped=counts["skipped"],
            filtered=counts["filtered"],
            dropped=counts["dropped"],
            repeated=self.repeated + counts["repeated"],
            truncated=self.truncated,
            gil=self.gil.share,
            gil_limit=self._gil_limit(cpu),
        )

    def _gil_limit(self, cpu: dict[str, float]) -> str | None:
        if (self.gil.share or 0) < _MOSTLY_HELD or self.waited < _MUCH_WAITING * self._elapsed() or not cpu:
            return None
        stage = max(cpu, key=cpu.__getitem__)
        if cpu[stage] < _MUCH_WORK * self.waited:  # Some thread of the program's own holds it.
            return None
        return f"the GIL is the limit, and {stage} holds it most: {gil.remedy(stage)}"
