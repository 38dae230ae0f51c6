"""Records what each thread, process and copy did, and writes it in Chrome's trace format."""

import json
import os
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple, TextIO


class Span(NamedTuple):
    """Some work, from a time of `time.perf_counter`, which is the same clock in all processes."""

    name: str
    start: float
    seconds: float
    pid: int
    track: tuple[int, str]
    """A thread's id and name."""


class Trace:
    """The spans so far. Any thread may add one."""

    def __init__(self) -> None:
        self._pid, self._spans = os.getpid(), list[Span]()
        self.copies: list[Callable[[], tuple[float, float]]] = []
        """Each waits for a copy to the GPU, and tells its start and its seconds."""

    def add(self, name: str, start: float, seconds: float, pid: int | None = None) -> None:
        """Notes work of this thread, or of the worker process with that id."""
        track = (pid, "worker") if pid else (threading.get_native_id(), threading.current_thread().name)
        self._spans.append(Span(name, start, seconds, pid or self._pid, track))

    def write(self, file: TextIO) -> None:
        spans = self._spans + [Span("copy", *timing(), self._pid, (0, "GPU")) for timing in list(self.copies)]
        events: list[dict[str, Any]] = []
        lanes: dict[tuple[int, tuple[int, str]], list[list[Any]]] = {}
        """For each track: the id of each of its lanes, and when the latest span there ends."""
        for pid in {span.pid for span in spans}:
            name = "streamload" if pid == self._pid else "streamload worker"
            events.append({"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}})
        for span in sorted(spans, key=attrgetter("start")):
            start, stop = round(span.start * 1e6), round((span.start + span.seconds) * 1e6)
            # Viewers drop spans that overlap in one lane, as the calls of an async map do.
            own = lanes.setdefault((span.pid, span.track), [])
            if not (lane := next((each for each in own if each[1] <= start), None)):
                own.append(lane := [len(events), 0])
                name = span.track[1]
                events.append(
                    {"ph": "M", "name": "thread_name", "pid": span.pid, "tid": lane[0], "args": {"name": name}}
                )
            lane[1] = stop
            events.append(
                {"ph": "X", "name": span.name, "pid": span.pid, "tid": lane[0], "ts": start, "dur": stop - start}
            )
        json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)
