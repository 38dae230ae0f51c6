"""What the tests of `save` run, in their own process or as a script that they kill."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import streamload as sl


def noted(row, rng, *, notes):
    """Notes each row. The file `fail`, `kill` or `hold` names the id at which to stop."""
    for name in ("fail", "kill", "hold"):
        if (trigger := Path(notes, name)).exists() and trigger.read_text() == str(row["id"]):
            if name == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if name == "hold":
                Path(notes, "held").touch()
                time.sleep(100)
            raise KeyError("a bad row")
    with open(Path(notes, "rows"), "a") as rows:
        rows.write(f"{row['id']} {os.getpid()}\n")
    return {**row, "noise": rng.random()}


def job(data, notes):
    return data.map(partial(noted, notes=str(notes)), random=True)


def taken(notes):
    """The ids and the processes that were noted since the last call."""
    path = Path(notes, "rows")
    pairs = [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []
    path.unlink(missing_ok=True)
    return sorted(row for row, _ in pairs), {pid for _, pid in pairs}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    job(sl.read(root / "in"), root).save(root / "out", shard_size="2kB")
