"""Ranks of a group save together: one fails, then all resume, overwrite, and disagree."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

import streamload as sl
from tests.saving.jobs import job, taken

root = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
(notes := root / f"notes-{rank}").mkdir()
data, report = job(sl.read(root / "in"), notes), {}


def attempt(name, data=data, **options):
    try:
        report[name] = [row["id"] for row in data.save(root / "out", ranks=sl.Ranks(timeout=1), **options)]
    except Exception as error:
        report[name] = f"{type(error).__name__}: {error}"
    report[f"{name} took"] = taken(notes)[0]
    dist.barrier()


dist.barrier()
(notes / "fail").write_text("390")
attempt("failed")
(notes / "fail").unlink()
attempt("refused")
attempt("resumed", resume=True)
attempt("finished", resume=True)
attempt("overwritten", data.filter(lambda row: row["id"] < 3), overwrite=True)
attempt("different", data.select("id") if rank else data, overwrite=True)
if not rank:
    attempt("alone", overwrite=True)
else:
    dist.barrier()
(root / f"rank-{rank}.json").write_text(json.dumps(report))
dist.destroy_process_group()
