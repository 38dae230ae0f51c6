import errno
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from streamload.storage.cache import Cache
from streamload.storage.store import Store
from tests.storage.reading import contents, eventually, noise, with_files

SHARDS = [noise(300_000, seed) for seed in range(8)]
TOTAL = sum(map(len, SHARDS))
# What revalidating every shard costs.
PROBES = 64 * len(SHARDS)


@pytest.fixture
def urls(server):
    for index, data in enumerate(SHARDS):
        (server.root / f"{index}.bin").write_bytes(data)
    return server.url + "/{0..7}.bin"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def held(folder):
    return [path for path in folder.glob("streamload-v1/*/*") if path.is_file()]


def size_of(folder):
    return sum(path.stat().st_size for path in held(folder))


def cost(server, urls, cache, expected=SHARDS):
    server.requests.clear()
    assert contents(urls, cache) == expected
    return server.sent


def test_a_second_run_downloads_nothing_even_under_a_new_signature(server, urls, folder):
    assert cost(server, urls + "?X-Amz-Signature=1", folder) >= TOTAL
    assert cost(server, urls + "?X-Amz-Signature=2", str(folder)) == PROBES


@pytest.mark.parametrize("name", ["id", "token", "sp"])
def test_urls_that_differ_in_their_query_are_different_objects(server, urls, folder, name):
    cost(server, urls + f"?{name}=1", folder)
    assert cost(server, urls + f"?{name}=2", folder) >= TOTAL


def test_only_what_is_read_is_fetched_and_only_what_is_missing(server, urls, folder):
    url = f"{server.url}/0.bin"
    with_files(Store(cache=folder), url, lambda file: file.read_many([(1000, 2000), (100_000, 200_000)]))
    assert size_of(folder) == 101_000
    assert cost(server, url, folder, SHARDS[:1]) == 300_000 - 101_000 + 64


def test_a_changed_object_replaces_its_old_copy(server, urls, folder):
    cost(server, urls, folder)
    (server.root / "3.bin").write_bytes(SHARDS[0])
    assert cost(server, urls, folder, [*SHARDS[:3], SHARDS[0], *SHARDS[4:]]) == PROBES + 300_000
    assert size_of(folder) == TOTAL


def test_an_object_whose_change_would_not_show_is_not_cached(server, urls, folder, caplog):
    server.validators = False
    cost(server, urls, folder)
    assert not held(folder)
    assert caplog.text.count("is not cached") == 1


def test_a_server_without_ranges_is_cached_too(server, folder):
    (server.root / "a.bin").write_bytes(data := b"".join(SHARDS))
    server.ranges = False
    cost(server, f"{server.url}/a.bin", folder, [data])
    server.rate = 1_000_000
    assert cost(server, f"{server.url}/a.bin", folder, [data]) < TOTAL / 2


def test_data_over_the_limit_still_gains_the_limit_in_any_order(server, urls, folder):
    order = list(range(8))
    for run in range(3):
        random.Random(run).shuffle(order)
        shuffled = f"{server.url}/{{{','.join(map(str, order))}}}.bin"
        sent = cost(server, shuffled, Cache(folder, limit="1MB"), [SHARDS[index] for index in order])
        assert size_of(folder) <= 1_000_000
        assert run == 0 or sent < TOTAL - 950_000


def test_another_data_set_evicts_the_old_one_but_no_file_of_others(server, urls, folder):
    cache = Cache(folder, limit="2.5MB")
    cost(server, urls, cache)
    others = [folder / "notes.txt", folder / "streamload-v1" / "notes.txt", held(folder)[0].parent / "notes.txt"]
    for path in others:
        path.write_text("mine")
    cost(server, urls + "?set=2", cache)
    assert cost(server, urls + "?set=2", cache) == PROBES
    assert size_of(folder) <= 2_500_000
    assert all(path.read_text() == "mine" for path in others)


def test_a_lower_limit_shrinks_the_cache(server, urls, folder):
    cost(server, urls, folder)
    cost(server, f"{server.url}/0.bin?set=2", Cache(folder, limit="1MB"), SHARDS[:1])
    assert size_of(folder) <= 1_000_000


def test_damaged_files_are_fetched_again(server, urls, folder):
    cost(server, urls, folder)
    cut, flipped, gone = held(folder)[:3]
    os.truncate(cut, 10)
    flipped.write_bytes(flipped.read_bytes()[::-1])
    gone.unlink()
    assert PROBES < cost(server, urls, folder) < TOTAL / 2
    assert cost(server, urls, folder) == PROBES


def test_a_full_disk_is_one_warning(server, urls, folder, monkeypatch, caplog):
    def fill(path, data):
        with open(path, "wb") as file:
            file.write(data[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill)
    cost(server, urls, folder)
    assert caplog.text.count("cannot write to the cache") == 1
    assert {path.name for path in folder.rglob("*") if path.is_file()} <= {"ledger", "lock"}


def test_a_folder_that_cannot_be_made_does_not_end_the_run(server, urls):
    assert cost(server, urls, server.root / "0.bin" / "cache") >= TOTAL


def test_processes_share_a_cache_and_may_be_killed(server, urls, folder):
    code = f"""
from tests.storage.reading import contents, noise
from streamload.storage.cache import Cache
cache = Cache({str(folder)!r}, limit="2MB")
assert contents({urls!r}, cache, part_size=8192) == [noise(300_000, seed) for seed in range(8)]"""
    server.delay = 0.01
    first, second, killed = (
        subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) for _ in "abc"
    )
    assert eventually(lambda: len(held(folder)) > 40, 60)
    killed.kill()
    killed.wait()
    assert first.wait() == second.wait() == 0
    assert size_of(folder) <= 2_000_000
    assert cost(server, urls, Cache(folder, limit="2MB")) < TOTAL - 1_500_000


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"folder": 3}, TypeError),
        ({"folder": "s3://bucket"}, ValueError),
        ({"folder": __file__}, ValueError),
        ({"folder": "a", "limit": 0}, ValueError),
        ({"folder": "a", "limit": "lots"}, ValueError),
    ],
)
def test_wrong_arguments_are_refused_at_once(arguments, error):
    with pytest.raises(error):
        Cache(**arguments)
