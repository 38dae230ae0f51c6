import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial, partialmethod
from itertools import count

import fsspec
import numpy as np
import pyarrow.dataset
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import streamload as sl
from streamload.saving.parts import cut_into_parts
from streamload.writing.place import Place
from tests.saving import jobs
from tests.saving.jobs import job, taken
from tests.support import plain, samples, write

ROWS = samples(400)


def rows(data):
    return [plain({name: value for name, value in row.items() if name != "__key__"}) for row in data]


def visible(folder):
    return sorted(name for name in os.listdir(folder) if not name.endswith(".lock"))


@pytest.fixture
def shards(tmp_path):
    return sl.read(write(tmp_path / "in", ROWS, shards=8))


def totals(columns):
    """What it gives depends on where the blocks end."""
    return {"id": [int(np.sum(columns["id"])), len(columns["id"])]}


SOURCES = {
    **{kind: partial(write, rows=ROWS, format=kind, shards=5) for kind in ("parquet", "jsonl.zst")},
    "one parquet": partial(write, rows=ROWS, shards=1),
    "one arrow": partial(write, rows=ROWS, shards=1, format="arrow"),
    "list": lambda folder: ROWS,
    "arrow dataset": lambda folder: pyarrow.dataset.dataset(write(folder, ROWS)),
}
RECIPES = {
    "random": lambda data: data.map(lambda row, rng: {**row, "noise": rng.random()}, random=True),
    "regrouped": lambda data: data.map(totals, batched=True),
    "late": lambda data: data.filter(lambda row: row["id"] > 150).map(totals, batched=True, late=True),
    "windows": lambda data: data.select("id", "episode").windows(3, stride=2, by="episode"),
    "split and take": lambda data: data.split(0.3)[0].take(200),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_parts_give_the_samples_of_one_process(tmp_path, source, recipe):
    made = SOURCES[source](tmp_path / "in")
    data = RECIPES[recipe](sl.read(made) if isinstance(made, os.PathLike) else sl.wrap(made))
    with ThreadPoolExecutor(3) as threads:
        saved = data.save(tmp_path / "out", executor=threads, shard_size="3kB")
    assert rows(saved) == rows(sl.read(tmp_path / "out")) == rows(data)
    assert len(names := visible(tmp_path / "out")) > 2
    assert names == ["_streamload.json", *(f"part-000-{number:05}.arrow" for number in range(len(names) - 1))]


@pytest.mark.parametrize("format", ["arrow", "parquet", "jsonl", "tar"])
def test_the_workers_do_all_the_work(tmp_path, shards, process_pool, format):
    saved = (
        job(shards, tmp_path)
        .map(dict, executor=process_pool)
        .save(tmp_path / "out", executor=process_pool, format=format)
    )
    noted, pids = taken(tmp_path)
    assert noted == list(range(400))
    assert os.getpid() not in pids
    assert rows(saved) == rows(job(shards, tmp_path).save(tmp_path / "alone", format=format))
    assert format != "tar" or len({row["__key__"] for row in saved}) == 400


def test_many_small_shards_share_parts(tmp_path):
    data = sl.read(write(tmp_path / "in", samples(2400), "jsonl", shards=2400))
    parts = cut_into_parts(data, 256_000_000)
    assert [each.shard for part in parts for each in part.ranges] == list(range(2400))
    assert 256 <= len(parts) < 1800


@pytest.mark.parametrize("first", ["plain", "resume", "executor"])
@pytest.mark.parametrize("source", ["parquet", "jsonl.zst", "list"])
def test_resume_does_only_the_rest(tmp_path, process_pool, first, source):
    stored = sl.wrap(ROWS) if source == "list" else sl.read(write(tmp_path / "in", ROWS, source, shards=8))
    data, out = job(stored, tmp_path), tmp_path / "out"
    expected = rows(data)
    (tmp_path / "fail").write_text("333")
    options = {"plain": {}, "resume": {"resume": True}, "executor": {"executor": process_pool}}[first]
    with pytest.raises(KeyError, match=r"(?s)a bad row.*(row 33 of|item 333).*resume=True"):
        data.save(out, shard_size="2kB", **options)
    with pytest.raises(sl.StreamloadError, match=r"unfinished.*resume=True"):
        sl.read(out)
    with pytest.raises(FileExistsError, match="resume=True to do the rest"):
        data.save(out, shard_size="2kB")
    (tmp_path / "fail").unlink()
    taken(tmp_path)
    assert rows(data.save(out, shard_size="2kB", resume=True)) == expected
    assert 250 <= taken(tmp_path)[0][0] <= 333
    assert rows(data.save(out, shard_size="2kB", resume=True)) == rows(sl.read(out)) == expected
    assert taken(tmp_path)[0] == []


def test_a_killed_save_resumes_on_an_executor(tmp_path, shards, process_pool):
    (tmp_path / "kill").write_text("390")
    assert subprocess.run([sys.executable, jobs.__file__, tmp_path]).returncode == -9
    (tmp_path / "kill").unlink()
    taken(tmp_path)
    saved = job(shards, tmp_path).save(tmp_path / "out", shard_size="2kB", resume=True, executor=process_pool)
    assert taken(tmp_path)[0][0] > 200
    assert rows(saved) == rows(job(shards, tmp_path))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("overwrite", [None, False, True])
def test_it_resumes_wherever_it_is_cut_off(tmp_path, monkeypatch, overwrite):
    data, old = sl.read(write(tmp_path / "in", ROWS[:60], shards=2)), [{"id": -1}]
    left = [0]

    def dying(place, method, *args):
        left[0] -= 1
        if left[0] < 0:
            raise Killed
        return method(place, *args)

    for name in ("move", "copy", "remove", "touch"):
        monkeypatch.setattr(Place, name, partialmethod(dying, getattr(Place, name)))
    for steps in count():
        out, left[0] = tmp_path / str(steps), 10**6
        if overwrite is not None:
            sl.wrap(old).save(out)
        left[0], expected = steps, old * (overwrite is False) + ROWS[:60]
        with suppress(Killed):
            data.save(out, overwrite=overwrite, shard_size="4kB")
            break
        left[0] = 10**6
        with suppress(sl.StreamloadError):
            assert rows(sl.read(out)) in (old, expected)
        assert rows(data.save(out, overwrite=overwrite, shard_size="4kB", resume=True)) == ROWS[:60]
        assert rows(sl.read(out)) == expected
    assert steps > 10


def scaled(row, by=1):
    return {"id": row["id"] * by}


@pytest.mark.parametrize("finished", [False, True])
def test_resume_refuses_other_inputs(tmp_path, shards, finished):
    out, paths = tmp_path / "out", sorted((tmp_path / "in").iterdir())
    (tmp_path / "fail").write_text("" if finished else "200")
    with suppress(KeyError):
        job(shards, tmp_path).map(partial(scaled, by=2)).save(out, resume=True)
    (tmp_path / "fail").unlink()

    def resumed(data=shards, fn=partial(scaled, by=2), **options):  # noqa: B008
        return job(data, tmp_path).map(fn).save(out, resume=True, **options)

    for change, message in [
        ({"data": sl.read(paths[1:])}, "shards"),
        ({"data": sl.read(paths[::-1])}, "order of the shards"),
        ({"data": shards.select("id")}, "columns"),
        ({"data": shards.filter(bool), "strict": False}, "transforms"),
        ({"format": "parquet"}, "format"),
        ({"fn": partial(scaled, by=3)}, r"by in function 2.*strict=False"),
        ({"fn": lambda row: {"id": row["id"] * 2}}, r"code.*strict=False"),
    ]:
        with pytest.raises(sl.StateError, match=message):
            resumed(**change)
    assert [row["id"] for row in resumed(fn=lambda row: {"id": row["id"] * 2}, strict=False)] == list(range(0, 800, 2))
    assert [row["id"] for row in resumed(fn=scaled, overwrite=True)] == list(range(400))
    assert visible(out)[1:] == [f"part-000-{number:05}.arrow" for number in range(8)]


SCALED = {
    "closure": "def make(n): return lambda row: {'id': row['id'] * n}\nfn = make(%d)",
    "default": "def fn(row, n=%d): return {'id': row['id'] * n}",
    "constant": "N = %d\ndef fn(row): return {'id': row['id'] * N}",
    "helper": "def times(x): return x * %d\ndef fn(row): return {'id': times(row['id'])}",
    "options": "import argparse\nargs = argparse.Namespace(n=%d)\ndef fn(row): return {'id': row['id'] * args.n}",
    "attribute": """class Scale:
        def __init__(self, n): self.n, self.calls = n, 0
        def __call__(self, row):
            self.calls += 1
            return {'id': row['id'] * self.n}\nfn = Scale(%d)""",
    "tokenizer": "import types\nt = types.SimpleNamespace(name_or_path='gpt%d')\ndef fn(row): return t and row",
}


@pytest.mark.parametrize("script", SCALED.values(), ids=SCALED)
def test_resume_sees_a_value_change_wherever_the_function_finds_it(tmp_path, script):
    def mapped(n):
        exec(script % n, names := {})
        return sl.wrap(ROWS[:3]).map(names["fn"])

    saved = rows((first := mapped(2)).save(tmp_path))
    assert rows(first.save(tmp_path, resume=True)) == rows(mapped(2).save(tmp_path, resume=True)) == saved
    with pytest.raises(sl.StateError, match="function 1"):
        mapped(3).save(tmp_path, resume=True)


def test_a_save_that_has_met_bad_data_goes_on_with_skip(tmp_path, shards):
    (tmp_path / "in" / "part-006.parquet").write_bytes(b"damaged")
    with pytest.raises(sl.ShardError):
        job(sl.read(tmp_path / "in"), tmp_path).save(tmp_path / "out", resume=True)
    taken(tmp_path)
    saved = job(sl.read(tmp_path / "in", on_error="skip"), tmp_path).save(tmp_path / "out", resume=True)
    assert taken(tmp_path)[0] == list(range(350, 400))
    assert [row["id"] for row in saved] == [*range(300), *range(350, 400)]
    with pytest.raises(sl.StateError, match="on_error"):
        job(sl.read(tmp_path / "in"), tmp_path).save(tmp_path / "out", resume=True)


def test_resume_refuses_a_shard_with_other_contents(tmp_path):
    folder = write(tmp_path / "in", ROWS, "jsonl")
    sl.read(folder).save(tmp_path / "out")
    (path := folder / "part-001.jsonl").write_bytes(path.read_bytes().replace(b"episode", b"episodE"))
    with pytest.raises(sl.StateError, match="shard bytes"):
        sl.read(folder).save(tmp_path / "out", resume=True)


@pytest.mark.parametrize("world_size", [3, 11])
def test_ranks_need_no_group(tmp_path, shards, world_size):
    data, out = job(shards, tmp_path), tmp_path / "out"
    for rank in range(world_size - 1):
        early = data.save(out, ranks=sl.Ranks(rank, world_size))
    with pytest.raises(sl.StreamloadError, match="still writing"):
        list(early)
    with pytest.raises(sl.StreamloadError, match="unfinished"):
        sl.read(out)
    with pytest.raises(FileExistsError, match="rank 0 has worked on it before"):
        data.save(out, ranks=sl.Ranks(0, world_size))
    with pytest.raises(sl.StateError, match="other inputs"):
        data.filter(bool).save(out, ranks=sl.Ranks(world_size - 1, world_size))
    saved = data.save(out, ranks=sl.Ranks(world_size - 1, world_size))
    assert taken(tmp_path)[0] == list(range(400))
    assert rows(saved) == rows(sl.read(out)) == rows(data)


@pytest.fixture
def memory():
    yield (fs := MemoryFileSystem()), (path := f"/{uuid.uuid4().hex}")
    fs.rm(path, recursive=True)


@pytest.mark.parametrize("through", ["folder", "filesystem"])
@pytest.mark.parametrize("resume", [False, True])
def test_ranks_at_the_same_time_after_others_have_failed(tmp_path, shards, through, resume):
    data, out = job(shards, tmp_path), tmp_path / "out"
    fs = fsspec.filesystem("file") if through == "filesystem" else None
    if resume:
        data.save(out, ranks=sl.Ranks(1, 2), filesystem=fs)
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda rank: data.save(out, ranks=sl.Ranks(rank, 3), resume=resume, filesystem=fs), range(3)))
    assert taken(tmp_path)[0] == list(range(400))
    assert rows(sl.read(out)) == rows(data)


def test_it_writes_resumes_and_overwrites_through_a_filesystem(tmp_path, shards, memory):
    (fs, out), data = memory, job(shards, tmp_path)
    (tmp_path / "fail").write_text("300")
    with pytest.raises(KeyError):
        data.save(out, filesystem=fs, resume=True)
    with pytest.raises(sl.StreamloadError, match="unfinished"):
        sl.read(out, filesystem=fs)
    (tmp_path / "fail").unlink()
    taken(tmp_path)
    saved = data.save(f"memory://{out}", filesystem=fs, resume=True)
    assert taken(tmp_path)[0] == list(range(300, 400))
    assert rows(saved) == rows(sl.read(out, filesystem=fs)) == rows(data)
    for few in (sl.wrap(ROWS[:5]), sl.wrap(iter(ROWS[:5]))):
        assert rows(few.save(out, filesystem=fs, overwrite=True)) == rows(sl.read(out, filesystem=fs)) == ROWS[:5]
        assert fs.find(out) == [f"{out}/_streamload.json", f"{out}/part-000-00000.arrow"]


def test_old_shards_are_read_until_a_spread_overwrite_ends(tmp_path, shards):
    sl.wrap(ROWS[:5]).save(out := tmp_path / "out")
    shards.save(out, ranks=sl.Ranks(0, 2), overwrite=True)
    assert rows(sl.read(out)) == ROWS[:5]
    shards.save(out, ranks=sl.Ranks(1, 2), overwrite=True)
    assert rows(sl.read(out)) == ROWS


def test_a_field_or_a_sample_may_be_missing_from_a_whole_part(tmp_path):
    folder = write(tmp_path / "in", [{"id": i, **({"rare": 1} if i > 90 else {})} for i in range(100)], "jsonl", 5)
    saved = (
        sl.read(folder, columns=["id", "rare"]).filter(lambda row: row["id"] >= 40).save(tmp_path / "a", resume=True)
    )
    assert [(row["id"], row.get("rare")) for row in saved] == [(i, 1 if i > 90 else None) for i in range(40, 100)]
    with pytest.raises(sl.StreamloadError, match="nothing was saved"):
        sl.read(folder).filter(lambda row: False).save(tmp_path / "b", resume=True)
    assert visible(tmp_path / "b") == []


def test_what_workers_skip_is_logged_here(tmp_path, shards, process_pool, caplog):
    saved = shards.map(lambda row: {"x": 1 / (row["id"] - 77)}, on_error="skip").save(
        tmp_path / "out", executor=process_pool
    )
    assert saved.count() == 399
    assert len(caplog.messages) == 1
    assert "row 27 of" in caplog.text


def test_progress_goes_to_a_log(tmp_path, shards, monkeypatch, capsys):
    monkeypatch.setattr("streamload.progress._SECONDS_BETWEEN_LINES", 0)
    for name, options in {"plain": {}, "parts": {"resume": True}}.items():
        shards.save(tmp_path / name, **options)
        shares = [int(line.split()[1][:-1]) for line in capsys.readouterr().err.splitlines()]
        assert shares == sorted(shares)
        assert len(set(shares)) >= 8
        assert shares[-1] >= 95


def test_what_cannot_be_cut_is_refused(tmp_path, shards, process_pool):
    for data, options, message in [
        (sl.mix([shards, shards], weights=[1, 1]), {"executor": process_pool}, "a mix"),
        (sl.wrap(iter(ROWS)), {"ranks": sl.Ranks(0, 2)}, "an iterable"),
        (sl.wrap(ROWS, order=[1, 0]), {"resume": True}, "order="),
    ]:
        with pytest.raises(ValueError, match=message):
            data.save(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
