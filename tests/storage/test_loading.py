"""A URL in place of a path, through the public interface."""

import io
import json
import logging
import tarfile
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import streamload as sl
from tests.storage.reading import eventually, told
from tests.storage.server import Reply, Send, random_faults
from tests.storage.stores import STORES

SHARDS, ROWS = 4, 300
SUFFIXES = ["parquet", "arrow", "jsonl.zst", "tar"]


def write_shard(path, shard):
    rng = np.random.default_rng(shard)
    tokens = [rng.integers(0, 50_000, rng.integers(1, 200)) for _ in range(ROWS)]
    table = pa.table({"id": np.arange(ROWS) + shard * ROWS, "tokens": tokens})
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=50)
    elif path.suffix == ".arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=50)
    elif path.suffix == ".zst":
        path.write_bytes(zstandard.compress("".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode()))
    else:
        with tarfile.open(path, "w") as archive:
            for row in table.to_pylist():
                member = tarfile.TarInfo(f"{row['id']}.txt")
                member.size = len(text := json.dumps(row).encode())
                archive.addfile(member, io.BytesIO(text))


def write_shards(folder, suffix):
    folder.mkdir(exist_ok=True)
    for shard in range(SHARDS):
        write_shard(folder / f"part-{shard}.{suffix}", shard)
    return f"part-{{0..{SHARDS - 1}}}.{suffix}"


def loader(path, ranks=None, **options):
    return sl.Loader(sl.read(path, **options), batch_size=32, shuffle=True, pool="300kB", ranks=ranks)


def plain(batches):
    return [
        {
            name: value if isinstance(value, list) else value.tolist()
            for name, value in batch.items()
            if name != "__url__"
        }
        for batch in batches
    ]


def epochs(path, count=1, **options):
    with loader(path, **options) as batches:
        return [plain(batches) for _ in range(count)]


@pytest.mark.parametrize("publish", STORES)
def test_every_store_gives_the_local_batches(publish, request, tmp_path):
    patterns = [write_shards(tmp_path / "local", suffix) for suffix in ("parquet", "jsonl.zst")]
    url, storage = publish(tmp_path / "local", request.getfixturevalue)
    for pattern in ("*.parquet", patterns[1]):
        assert epochs(f"{url}/{pattern}", storage=storage) == epochs(f"{tmp_path}/local/{pattern}")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.sampled(2)
def test_faults_and_the_cache_change_no_batch(server, tmp_path, suffix):
    pattern = write_shards(server.root, suffix)
    expected = epochs(f"{server.root}/{pattern}", 2)
    server.rule = random_faults(0.2)
    for cache in (None, sl.Cache(tmp_path / "cache", limit="400kB")):
        assert epochs(f"{server.url}/{pattern}", 2, storage={"timeout": 0.2}, cache=cache) == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_server_without_ranges_or_lengths_gives_the_same_batches(server, suffix):
    pattern = write_shards(server.root, suffix)
    server.ranges = server.lengths = False
    assert epochs(f"{server.url}/{pattern}") == epochs(f"{server.root}/{pattern}")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_ranks_get_their_local_shares(server, suffix):
    pattern = write_shards(server.root, suffix)
    for rank in range(3):
        ranks = sl.Ranks(rank, 3, uneven="exact")
        assert epochs(f"{server.url}/{pattern}", ranks=ranks) == epochs(f"{server.root}/{pattern}", ranks=ranks)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_state_holds_no_signature_and_resumes_under_a_new_one_or_locally(server, suffix):
    pattern = write_shards(server.root, suffix)
    with loader(f"{server.url}/{pattern}?sig=hush") as first:
        batches = iter(first)
        assert len(plain(islice(batches, 17))) == 17
        state, rest = first.state_dict(), plain(batches)
    assert "hush" not in json.dumps(state)
    for path in (f"{server.url}/{pattern}?sig=other", f"{server.root}/{pattern}"):
        with loader(path) as second:
            second.load_state_dict(state)
            assert plain(second) == rest


def test_a_written_folder_is_read_from_its_url(nginx):
    with sl.Writer(nginx.root / "written", shard_size="20kB") as writer:
        for number in range(500):
            writer.write({"id": number, "tokens": np.arange(number)})
    assert epochs(f"{nginx.url}/written/") == epochs(nginx.root / "written")


def test_parquet_fetches_only_the_columns_asked_for(server):
    rng = np.random.default_rng(0)
    table = pa.table({"id": np.arange(2000), "blob": [rng.bytes(2000) for _ in range(2000)]})
    pq.write_table(table, server.root / "a.parquet", row_group_size=200)
    [batches] = epochs(f"{server.url}/a.parquet", columns=["id"])
    assert sorted(number for batch in batches for number in batch["id"]) == list(range(2000))
    assert server.sent < (server.root / "a.parquet").stat().st_size / 20


def test_a_row_group_larger_than_a_block_is_read_once_and_alike(server):
    rng = np.random.default_rng(0)
    blobs = [rng.bytes(rng.integers(4000)) for _ in range(3000)]
    table = pa.table({"id": np.arange(3000), "blob": blobs, "value": rng.random(3000)})
    pq.write_table(table, server.root / "a.parquet", use_dictionary=False, data_page_size=100_000, write_batch_size=8)
    assert epochs(f"{server.url}/a.parquet") == epochs(server.root / "a.parquet")
    assert server.sent < 1.1 * (server.root / "a.parquet").stat().st_size


@pytest.mark.parametrize(("suffix", "column"), [("tar", "meta.json"), ("tar", "meta.json.id"), ("jsonl", "meta.id")])
def test_a_dotted_column_costs_no_second_download_of_a_shard_without_a_schema(server, suffix, column):
    path = server.root / f"a.{suffix}"
    if suffix == "jsonl":
        path.write_text("".join(json.dumps({"meta": {"id": number}}) + "\n" for number in range(ROWS)))
    else:
        with tarfile.open(path, "w") as archive:
            for number in range(ROWS):
                member = tarfile.TarInfo(f"{number}.meta.json")
                member.size = len(text := json.dumps({"id": number}).encode())
                archive.addfile(member, io.BytesIO(text))
    data = sl.read(f"{server.url}/{path.name}", columns=[column])
    with sl.Loader(data, batch_size=ROWS, collate=list) as batches:
        [samples] = batches
    expected = [{"id": number} if column == "meta.json" else number for number in range(ROWS)]
    assert [sample[column] for sample in samples] == expected
    assert server.sent < 1.1 * path.stat().st_size


def test_a_column_that_only_a_late_shard_has_does_not_hold_up_a_shuffle(server):
    for shard in range(12):
        row = {"id": shard, "text": "x" * 500, **({"note": "late"} if shard == 11 else {})}
        (server.root / f"{shard:02}.jsonl").write_text(json.dumps(row) + "\n")

    def samples(columns):
        data = sl.read(f"{server.url}/{{00..11}}.jsonl", columns=columns)
        with sl.Loader(data, batch_size=12, collate=list, shuffle=True, workers=1, timeout=20) as batches:
            return sorted((sample for batch in batches for sample in batch), key=lambda sample: sample["id"])

    server.delay = 0.01
    assert samples(["id", "note"]) == [*({"id": shard} for shard in range(11)), {"id": 11, "note": "late"}]
    with pytest.raises(sl.FieldError, match="no column 'noet'"):
        samples(["id", "noet"])


def test_an_arrow_stream_of_large_record_batches_is_downloaded_about_once(server):
    table = pa.table({"x": list(np.random.default_rng(0).integers(0, 1 << 62, (1600, 4000)))})
    with pa.ipc.new_stream(server.root / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=200)

    def firsts(path):
        with sl.Loader(sl.read(path), batch_size=100) as batches:
            return [batch["x"][:, 0].tolist() for batch in batches]

    assert firsts(f"{server.url}/a.arrow") == firsts(server.root / "a.arrow")
    assert server.sent < 1.1 * (server.root / "a.arrow").stat().st_size


def test_shuffled_long_lines_are_downloaded_about_once(server):
    path = server.root / "a.jsonl"
    path.write_text("".join(json.dumps({"id": number, "text": "x" * 24_000}) + "\n" for number in range(800)))
    with sl.Loader(sl.read(f"{server.url}/a.jsonl"), batch_size=50, shuffle=True) as batches:
        assert sorted(number for batch in batches for number in batch["id"].tolist()) == list(range(800))
    assert server.sent < 1.15 * path.stat().st_size


def test_a_folder_url_without_its_slash_is_told_to_add_it(server):
    server.rule = lambda request: Reply(200, b"<html></html>")
    with pytest.raises(ValueError, match="end its URL with /"):
        sl.read(f"{server.url}/train")


@pytest.mark.parametrize("suffix", ["parquet", "tar"])
def test_the_first_batch_does_not_touch_every_shard(server, suffix):
    write_shard(server.root / f"one.{suffix}", 0)
    server.rule = lambda request: Send(server.root / f"one.{suffix}")
    with loader(f"{server.url}/{{000..999}}.{suffix}") as batches:
        next(iter(batches))
    assert len({request.path for request in server.requests}) < 100
    assert eventually(lambda: not server.connections)


def test_a_second_loader_reads_from_the_cache_and_sees_a_change(server, tmp_path):
    pattern = write_shards(server.root, "parquet")
    data = sl.read(f"{server.url}/{pattern}", cache=tmp_path / "cache")
    expected = plain(sl.Loader(data, batch_size=32))
    server.requests.clear()
    assert plain(sl.Loader(data, batch_size=32)) == expected
    assert server.sent <= 64 * SHARDS
    write_shard(server.root / "part-0.parquet", 9)
    assert plain(sl.Loader(data, batch_size=32)) == plain(sl.Loader(f"{server.root}/{pattern}", batch_size=32))


@pytest.mark.parametrize(("status", "error"), [(403, sl.StorageError), (404, FileNotFoundError)])
@pytest.mark.parametrize("suffix", ["parquet", "tar"])
def test_a_refused_shard_ends_the_pass_with_its_name_and_no_secret(server, caplog, suffix, status, error):
    caplog.set_level(logging.DEBUG)
    pattern, secret = write_shards(server.root, suffix), "hunter" + "2"
    server.rule = lambda request: Reply(status) if "part-2" in request.path else None
    with pytest.raises(error, match=f"{server.url}/part-2.{suffix}") as caught:
        epochs(f"{server.url}/{pattern}?sig={secret}")
    assert secret not in told(caught.value, caplog)


def test_closing_a_loader_that_waits_for_a_stalled_server_frees_its_sockets(server):
    pattern = write_shards(server.root, "tar")
    server.rule = lambda request: Send(fault="stall", after=100) if len(server.requests) > SHARDS else None
    with sl.Loader(f"{server.url}/{pattern}", batch_size=8, timeout=0.5) as batches, pytest.raises(TimeoutError):
        next(iter(batches))
    assert eventually(lambda: not server.connections)


def test_a_manifest_that_fails_to_load_is_not_taken_for_a_missing_one(server):
    with sl.Writer(server.root, format="jsonl") as writer:
        writer.write({"x": b"hi"})
    server.rule = lambda request: Reply(503) if "_streamload" in request.path else None
    with pytest.raises(sl.StorageError, match="503"):
        sl.read(f"{server.url}/{writer.shards[0].name}", storage={"retries": 0})


def test_counting_the_batches_meets_the_timeout(server):
    write_shard(server.root / "a.parquet", 0)
    server.rule = lambda request: Send(fault="stall")
    with pytest.raises(sl.LoaderTimeoutError):
        len(sl.Loader(f"{server.url}/a.parquet", batch_size=2, timeout=0.2))
