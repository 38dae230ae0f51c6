import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner

import streamload as sl
from streamload.cli import inspect as inspect_command
from streamload.cli import main
from tests.formats.shards import COMPRESSORS, every_format, exact, jsonl, llmc, load, parquet, saved, tar
from tests.storage.server import Server

COMMANDS = ["inspect", "verify", "convert", "bench"]
SAMPLES = [{"id": row, "tokens": [row] * (1 + row % 2 * 99), "note": "x" if row else None} for row in range(256)]


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def report(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout)


@pytest.fixture
def corpus(tmp_path):
    for shard in range(4):
        saved(tmp_path, f"corpus/{shard}.jsonl.zst", COMPRESSORS["zst"](jsonl(SAMPLES[64 * shard : 64 * shard + 64])))
    return tmp_path / "corpus"


def test_inspect_reports_fields_rows_and_the_padding_that_bucketing_saves(corpus):
    found = report("inspect", corpus)
    assert (found["shards"], found["rows"], found["rows_exact"]) == (4, 256, True)
    assert found["bytes"] == sum(path.stat().st_size for path in corpus.iterdir())
    assert [field["type"] for field in found["fields"].values()] == ["int", "list of int", "str"]
    assert found["fields"]["note"]["nulls"] == 1
    lengths = found["fields"]["tokens"]["lengths"]
    assert (lengths["padding"], lengths["padding_bucketed"]) == (pytest.approx(0.495), 0)
    assert sum(bar["rows"] for bar in lengths["histogram"]) == 256
    assert found["samples"][0] == SAMPLES[0]
    assert "49.5% shuffled, 0.0% with BucketSampler('tokens')" in run("inspect", corpus).stdout


@pytest.mark.parametrize("path", ["clips/{}.flac", "my clip {}.wav", "s3://b/{}", "feats.ark:{}", "a/b/{}"])
def test_inspect_does_not_advise_bucketing_by_the_letters_of_a_path(tmp_path, path):
    rows = [{"audio": path.format(str(row) * 20), "text": "Hi. " * (1 + row % 2)} for row in range(200)]
    manifest = saved(tmp_path, "a.jsonl", jsonl(rows))
    shown = run("inspect", manifest).stdout
    assert "BucketSampler('text')" in shown and "BucketSampler('audio')" not in shown
    assert report("inspect", manifest)["fields"]["audio"]["lengths"]["padding_bucketed"] is None


def test_the_commands_take_the_options_of_csv(tmp_path):
    path, expected = saved(tmp_path, "a.csv", b'007\t"Go\n008\ton\n'), {"id": "007", "text": '"Go'}
    plain = ["names=id,text", "types=id:str", "separator=\\t", "quote=null"]
    for settings in (plain, ['names=["id", "text"]', 'types={"id": "str"}', *plain[2:]]):
        assert report("inspect", path, *(f"--csv={each}" for each in settings))["samples"][0] == expected
    assert report("bench", path, *(f"--csv={each}" for each in plain))["rows"] == 2
    assert "'names'" in run("verify", path, "--csv", "colour=blue", code=2).stderr


def test_several_splits_need_a_choice_in_the_commands_own_words(tmp_path):
    for name in ("train", "test"):
        saved(tmp_path, f"{name}.jsonl", jsonl(SAMPLES[:2]))
    refusal = run("verify", tmp_path, code=2).stderr
    assert all(part in refusal for part in ("train", "test", "--split all")) and "split=" not in refusal
    assert [report("verify", tmp_path, "--split", name)["rows"] for name in ("test", "all")] == [2, 4]


def test_inspect_estimates_what_it_did_not_read(corpus, monkeypatch):
    monkeypatch.setattr(sys.modules[inspect_command.callback.__module__], "_READ_BYTES", 1)
    for shard in range(1, 4):
        saved(corpus, f"{shard}.jsonl.zst", (corpus / "0.jsonl.zst").read_bytes())
    found = report("inspect", corpus)
    assert (found["rows_read"], found["rows_exact"], found["rows"]) == (64, False, 256)
    assert report("inspect", corpus, "--all")["rows_read"] == 256


def test_a_flat_file_past_the_sample_limit_is_inspected_and_verified(tmp_path):
    path = saved(tmp_path, "a.bin", llmc(np.zeros(7_000_000, np.uint16)))
    found = report("inspect", path, "--limit", "sample=9MB")
    assert (found["rows"], found["fields"]["tokens"]["lengths"]["max"]) == (1, 7_000_000)
    assert report("verify", path, "--limit", "sample=9MB")["rows"] == 1


def test_text_from_a_shard_is_never_markup_or_control_codes(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    text = "[red]a[/b] :smile: \x1b[2J\x9b\u202e\x07"
    path = saved(tmp_path, "[b]\x1b.jsonl", jsonl([{text: text}, {text: ""}]))
    broken = saved(tmp_path, "[b]\x1b.tar", tar([(f"{text.replace('/', '')}.json", b"{")]))
    shown = run("inspect", path).output
    assert "[red]a[/b] :smile:" in shown
    for output in (shown, run("verify", broken, code=1).output, run("inspect", broken, code=1).output):
        assert output.replace("\n", "").isprintable()


def test_verify_lists_each_damaged_shard(corpus):
    assert "4 shards (0 with a manifest), 256 rows: all sound" in run("verify", corpus).stdout
    saved(corpus, "1.jsonl.zst", (corpus / "1.jsonl.zst").read_bytes()[:-1])
    saved(corpus, "4.jsonl", b"{}\n" + b"oops\n" * 7)
    found = report("verify", corpus, code=1)
    assert [(each["shard"], each["bad_samples"]) for each in found["damaged"]] == [
        (str(corpus / "1.jsonl.zst"), 0),
        (str(corpus / "4.jsonl"), 7),
    ]
    shown = run("verify", corpus, code=1).stdout
    assert all(part in shown for part in ("1.jsonl.zst is damaged", "4.jsonl, line 2", "2 more bad", "2 damaged"))


def test_verify_compares_checksums_and_misses_no_shard(corpus, tmp_path):
    run("convert", corpus, tmp_path / "out", "--shard-size", "20KB", "--compression", "none")
    first, second, *_ = sorted((tmp_path / "out").glob("part-*"))
    first.write_bytes(first.read_bytes().replace(b"xxxx", b"xyxx", 1))
    second.unlink()
    found = report("verify", tmp_path / "out", code=1)
    assert [each["shard"] for each in found["damaged"]] == [str(first), str(second)]


@pytest.mark.parametrize("to", ["arrow", "parquet", "jsonl", "tar"])
@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow", "a.jsonl.gz", "a.tar", "a.mds", "a.npy", "llmc.bin"])
def test_any_format_converts_to_any_other(tmp_path, name, to):
    path = saved(tmp_path, name, every_format()[name])
    rows = report("convert", path, tmp_path / "out", "--to", to)["rows"]
    before, after = (
        [{key.split(".")[0]: value for key, value in sample.items() if key != "__key__"} for sample in load(each)]
        for each in (path, tmp_path / "out")
    )
    assert rows == len(before)
    assert exact(after) == exact(before)


def test_convert_keeps_each_shards_width(tmp_path):
    for index, kind in enumerate([pa.int16(), pa.int64()]):
        saved(tmp_path, f"in/{index}.parquet", parquet(pa.table({"a": pa.array([[index]], pa.list_(kind))})))
    assert report("convert", tmp_path / "in", tmp_path / "out")["shards"] == 2
    assert [sample["a"].tolist() for sample in load(tmp_path / "out")] == [[0], [1]]


def test_convert_touches_existing_data_only_when_asked(corpus, tmp_path):
    run("convert", corpus, out := tmp_path / "out")
    assert "--overwrite" in run("convert", corpus, out, code=2).stderr
    run("convert", corpus, out, "--append")
    assert load(out) == SAMPLES * 2
    run("convert", out, out, "--overwrite", "--columns", "id", "--to", "parquet")
    assert load(out) == [{"id": row} for row in range(256)] * 2


def test_convert_keeps_the_old_data_if_it_has_nothing_to_put_there(corpus, tmp_path):
    run("convert", corpus, out := tmp_path / "out")
    for name, data in {"bad.parquet": b"oops", "bad.jsonl": b"oops\n", "empty.jsonl": b""}.items():
        failed = run("convert", saved(tmp_path, name, data), out, "--overwrite", "--skip-damaged", code=1)
        assert "nothing was saved" in failed.stderr
        assert load(out) == SAMPLES
    assert "twice" in run("convert", corpus, corpus, "--overwrite", code=2).stderr


def test_convert_stops_at_damage_or_lists_it(corpus, tmp_path):
    saved(corpus, "1.jsonl.zst", b"")
    assert "1.jsonl.zst" in run("convert", corpus, tmp_path / "failed", code=1).stderr
    with pytest.raises(sl.StreamloadError, match="unfinished"):
        load(tmp_path / "failed")
    found = report("convert", corpus, tmp_path / "out", "--skip-damaged")
    assert (found["rows"], len(found["skipped"])) == (192, 1)


def test_bench_gives_the_rate_and_the_slowest_stage(corpus):
    found = report("bench", corpus, "--bucket", "tokens", "--dtype", "float16")
    assert (found["rows"], found["batches"], found["whole_epoch"], found["padding"]) == (256, 4, True, 0)
    assert found["rows_per_second"] == pytest.approx(256 / found["seconds"])
    assert found["slowest_stage"] == max(found["busy_seconds"], key=found["busy_seconds"].get)
    assert "Slowest stage" in run("bench", corpus, "--seconds", "0.000001").stdout


def test_every_command_reads_remote_data(corpus, tmp_path):
    run("convert", corpus, tmp_path / "written")
    with Server(tmp_path) as server:
        url = f"{server.url}/corpus/{{0..3}}.jsonl.zst"
        assert report("inspect", url) == report("inspect", corpus)
        assert report("bench", url)["rows"] == report("convert", url, tmp_path / "out")["rows"] == 256
        found = report("verify", f"{server.url}/written/_streamload.json", "--storage", "retries=1")
        assert (found["rows"], found["with_checksums"]) == (256, 1)
        assert len(report("verify", f"{server.url}/9.tar", code=1)["damaged"]) == 1


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["--columns", "token"], "'token'"),
        (["--limit", "size=1"], "no limit 'size'"),
        (["--limit", "sample=lots"], "sample must be"),
        (["--storage", "colour=blue"], "colour"),
        (["--storage", "endpoint"], "KEY=VALUE"),
        (["nowhere/*.tar"], "nowhere"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(corpus, tmp_path, command, mistake, message):
    result = run(command, corpus, *mistake, *[tmp_path / "out"] * (command == "convert"), code=2)
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert f"streamload {command} " in run(command, "--help").stdout


def test_the_module_runs_as_the_command(corpus):
    command = [sys.executable, "-m", "streamload", "verify", corpus / "0.jsonl.zst", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (json.loads(result.stdout)["rows"], result.stderr) == (64, "")


def test_convert_spreads_and_resumes(corpus, tmp_path):
    expected = [row["id"] for row in sl.read(corpus)]
    assert "ends last" in run("convert", corpus, tmp_path / "a", "--rank", "0", "--world-size", "2").stdout
    assert "--resume" in run("convert", corpus, tmp_path / "a", code=2).stderr
    assert "--overwrite" in run("convert", corpus, tmp_path / "a", "--resume", "--to", "tar", code=2).stderr
    assert report("convert", corpus, tmp_path / "a", "--resume", "--workers", "1")["rows"] == len(expected)
    assert report("convert", corpus, f"file://{tmp_path}/b")["rows"] == len(expected)
    assert [row["id"] for row in sl.read(tmp_path / "a")] == [row["id"] for row in sl.read(tmp_path / "b")] == expected
