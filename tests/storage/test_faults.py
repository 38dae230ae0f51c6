import os
import socket
import time
from email.utils import formatdate
from itertools import pairwise

import pytest

from streamload.errors import NotFoundError, StorageError
from streamload.storage.store import Store
from tests.storage.reading import contents, noise, streamed, with_files
from tests.storage.server import Reply, Send, random_faults

DATA = noise(1_000_000)


@pytest.fixture
def url(server):
    (server.root / "a.bin").write_bytes(DATA)
    return f"{server.url}/a.bin"


@pytest.mark.parametrize(("ranges", "lengths"), [(True, True), (True, False), (False, True), (False, False)])
def test_faults_change_no_byte(server, url, ranges, lengths):
    server.ranges, server.lengths, server.rule = ranges, lengths, random_faults(0.3, seed=1)
    assert contents(url + "?copy={0..1}", timeout=0.1, part_size=50_000) == [DATA] * 2


def test_a_broken_body_goes_on_from_its_byte_and_progress_renews_the_retries(server, url):
    server.rule = lambda request: Send(fault="cut", after=1000) if 1 < len(server.requests) < 7 else None
    assert with_files(Store({"retries": 1}), url, lambda file: file.read(100, 9000)) == [DATA[100:9000]]
    assert [request.headers["Range"] for request in server.requests[1:]] == [
        f"bytes={start}-8999" for start in range(100, 6000, 1000)
    ]


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": "1"},
        lambda: {"Retry-After": formatdate(time.time() + 2, usegmt=True)},
        lambda: {"RateLimit": '"resolvers";r=0;t=1'},
    ],
)
def test_the_wait_that_a_server_asks_for_is_kept(server, url, headers):
    server.rule = lambda request: Reply(429, headers=headers()) if len(server.requests) == 1 else None
    assert contents(url) == [DATA]
    assert server.requests[1].time - server.requests[0].time >= 0.99


def test_retries_back_off_and_end_in_an_error_that_names_the_shard(server, url):
    server.rule = lambda request: Reply(503)
    with pytest.raises(StorageError, match=rf"{url}: HTTP 503.*5 attempts"):
        contents(url, retries=4)
    gaps = [second.time - first.time for first, second in pairwise(server.requests)]
    assert len(gaps) == 4
    assert all(gap >= 0.02 * 2**i for i, gap in enumerate(gaps))


def test_a_closed_port_is_an_error_that_says_so():
    with socket.socket() as reserved, pytest.raises(StorageError, match="connection refused, after 2 attempts"):
        reserved.bind(("127.0.0.1", 0))
        contents(f"http://127.0.0.1:{reserved.getsockname()[1]}/a.bin", retries=1)


@pytest.mark.parametrize(("status", "error"), [(403, StorageError), (404, NotFoundError), (400, StorageError)])
def test_a_refusal_is_not_retried(server, url, status, error):
    server.rule = lambda request: Reply(status)
    with pytest.raises(error, match=rf"{url}: HTTP {status}"):
        contents(url)
    assert len(server.requests) == 1


@pytest.mark.parametrize("after", [None, 5])
def test_a_stall_times_out(server, url, after):
    server.rule = lambda request: Send(fault="stall", after=after)
    with pytest.raises(StorageError, match="timed out"):
        contents(url, timeout=0.1, retries=0)


def test_neither_a_slow_reply_nor_a_paused_reader_times_out(server, url):
    def slowly(file):
        stream = file.stream()
        first = next(stream)
        time.sleep(0.7)
        assert b"".join([first, *stream]) == DATA
        server.rate, server.slice = 100_000, 2000
        assert file.read(0, 80_000) == DATA[:80_000]

    with_files(Store({"timeout": 0.5, "retries": 0}), url, slowly)


@pytest.mark.parametrize(("validators", "size"), [(True, len(DATA)), (False, len(DATA) + 1), (False, 10), (True, 0)])
def test_an_object_that_changes_is_an_error(server, url, validators, size):
    server.validators = validators

    def change(file):
        (server.root / "a.bin").write_bytes(noise(size, seed=1))
        os.utime(server.root / "a.bin", (1, 1))
        file.read(1000, 2000)

    with pytest.raises(StorageError, match=f"{url} changed"):
        with_files(Store(), url, change)
    assert len(server.requests) == 2


def test_a_server_that_stops_honouring_ranges_still_works(server, url):
    def later(file):
        server.ranges = False
        return streamed(file)

    assert with_files(Store(), url, later) == [DATA]


def test_a_range_other_than_the_one_asked_for_is_never_used(server, url):
    wrong = Reply(206, DATA[500:600], {"Content-Range": f"bytes 500-599/{len(DATA)}"})
    server.rule = lambda request: wrong if len(server.requests) == 2 else None
    assert with_files(Store(), url, lambda file: file.read(100, 200)) == [DATA[100:200]]


def test_copies_from_a_server_without_ranges_do_not_pile_up(server):
    server.ranges = False
    (server.root / "a.bin").write_bytes(DATA[:1000])
    files, before = [], len(os.listdir("/dev/fd"))

    def read_the_first_again(file):
        files.append(file)
        if len(files) == 200:
            assert len(os.listdir("/dev/fd")) < before + 160
            assert streamed(files[0]) == DATA[:1000]

    with_files(Store(), server.url + "/a.bin?copy={1..200}", read_the_first_again)
    assert len(server.requests) == 201


@pytest.mark.parametrize("after", [None, 100])
def test_a_request_that_stalls_among_quick_ones_is_sent_again_and_is_no_failure(server, after):
    (server.root / "a.bin").write_bytes(data := noise(900_000))
    stalls = iter([None, None, Send(fault="stall", after=after)])
    server.rule = lambda request: next(stalls, None)
    assert contents(f"{server.url}/a.bin", retries=0, timeout=3600, part_size=100_000) == [data]


def test_a_range_that_stalls_three_times_in_a_row_is_no_failure(server):
    (server.root / "a.bin").write_bytes(data := noise(1000))
    server.rule = lambda request: Send(fault="stall") if 1 < len(server.requests) < 5 else None
    assert contents(f"{server.url}/a.bin", retries=0, timeout=5) == [data]


def test_a_server_that_is_slow_to_give_ranges_is_waited_for(server):
    (server.root / "a.bin").write_bytes(data := noise(1000))
    server.rule = lambda request: time.sleep(0.8) if len(server.requests) > 1 else None
    assert contents(f"{server.url}/a.bin", retries=0) == [data]
    assert len(server.requests) <= 5
