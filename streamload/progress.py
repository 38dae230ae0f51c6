"""Shows on standard error how far a long job has come."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(label: str, total: float, *, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal, and elsewhere a line now and then. Gives the function that sets how much is done."""
    if not (shown and sys.stderr):
        yield lambda done: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        columns = TextColumn(label), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total or None)
            yield lambda done: bar.update(task, completed=done)
    else:
        began = last = time.monotonic()

        def line(done: float) -> None:
            nonlocal last
            if total and (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES:
                last = now
                print(f"{label}: {done / total:.0%} after {timedelta(seconds=round(now - began))}", file=sys.stderr)

        yield line
