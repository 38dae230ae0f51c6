import asyncio
import base64
import copy
import logging
import pickle
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from streamload.errors import NotFoundError, StorageError
from streamload.storage import body
from streamload.storage.store import Store
from tests.storage.reading import contents, entries, eventually, in_thread, noise, run, streamed, told, with_files
from tests.storage.server import Reply, Send

DATA = noise(3_000_000)


@pytest.fixture
def url(server):
    (server.root / "a.bin").write_bytes(DATA)
    return f"{server.url}/a.bin"


@pytest.mark.parametrize(
    "server_has",
    [
        {},
        {"ranges": False},
        {"lengths": False},
        {"ranges": False, "lengths": False, "validators": False},
        {"longest_range": 70_000},
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [0, 1, 64, 65, 900_000])
def test_every_read_gives_the_stored_bytes(server, server_has, size):
    vars(server).update(server_has)
    data, rng = DATA[:size], random.Random(size)
    (server.root / "a.bin").write_bytes(data)
    ranges = [(start := rng.randrange(size + 2), start + rng.choice([0, 1, 500, 200_000])) for _ in range(12)]

    def check(file):
        assert file.size == size
        assert streamed(file) == data
        assert file.read_many(ranges) == [data[start:stop] for start, stop in ranges]
        for start, stop in ranges[:4]:
            assert file.read(start, stop) == b"".join(file.stream(start, stop)) == data[start:stop]

    with_files(Store({"part_size": 100_000}), f"{server.url}/a.bin", check)
    assert {request.method for request in server.requests} == {"GET"}
    assert server.ranges or len(server.requests) == 1


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("runner", [run, lambda main: asyncio.run(main())], ids=["uvloop", "asyncio"])
def test_a_connection_serves_many_ranges_and_survives_breaks(serve, certificate, secure, runner):
    server = serve(tls=certificate.context if secure else None, rate=50e6)
    server.slice = 30_000
    server.rule = lambda request: Send(fault="cut", after=100_000) if len(server.requests) == 4 else None
    (server.root / "a.bin").write_bytes(DATA)
    store = Store({"ca_file": certificate.public, "connections": 1, "part_size": 300_000, "retries": 1})

    async def main():
        async with store.connect() as session:
            file = await session.open(entries(store, f"{server.url}/a.bin")[0])
            return (await file.fetch([(0, file.size)])).read(0, file.size)

    assert runner(main) == DATA
    assert server.sent == len(DATA) + 64
    assert len({request.port for request in server.requests}) == 2


def test_named_urls_and_brace_patterns_cost_no_request(server):
    store = Store()
    found = entries(store, server.url + "/part-{008..011}.tar?sig=a?b*")
    assert [entry.name for entry in found] == [f"{server.url}/part-{i:03}.tar" for i in range(8, 12)]
    assert store.sibling(found[0], "index.json").name == f"{server.url}/index.json"
    assert not server.requests


def test_a_signed_url_is_sent_as_it_was_spelt(server, url):
    query = "?X-Amz-Credential=a%2Fb%2f&sig=x%2By+z%3D&empty=&%7Etilde=~*"
    assert contents(url + query) == [DATA]
    assert {request.target for request in server.requests} == {"/a.bin" + query}


def test_a_name_with_spaces_or_accents_is_escaped(server):
    (server.root / "é 1.bin").write_bytes(b"data")
    assert contents(f"{server.url}/é 1.bin") == contents(f"{server.url}/%C3%A9%201.bin") == [b"data"]


def test_fetched_ranges_are_read_without_requests_and_little_else_is_sent(server, url):
    store, ranges = Store(), [(1000, 2000), (2100, 50_000), (500_000, 2_900_000)]

    async def main():
        async with store.connect() as session:
            file = await (await session.open(entries(store, url)[0])).fetch(ranges)
            asked = len(server.requests)
            assert file.read_many(ranges) == [DATA[start:stop] for start, stop in ranges]
            assert b"".join(file.stream(600_000, 2_000_000)) == DATA[600_000:2_000_000]
            assert len(server.requests) == asked
            assert await in_thread(file.read, 0, 3000) == DATA[:3000]
            return asked

    # One to open, one for the two near ranges, and two parts of the large one.
    assert run(main) == 4
    assert server.sent < 2_460_000


def test_a_large_range_uses_many_connections_but_no_more_than_allowed(server, url):
    together = threading.Barrier(4)

    def rule(request):
        if len(server.requests) > 1:
            together.wait(10)
            assert len(server.connections) == 4

    server.rule = rule
    store = Store({"connections": 4, "part_size": 250_000, "retries": 0})
    assert with_files(store, url, lambda file: file.read(0, file.size)) == [DATA]


def test_a_stream_that_stops_early_wastes_little(server, url):
    with_files(Store(), url, lambda file: next(file.stream()))
    assert server.sent < 600_000


def test_a_later_stream_begins_with_small_requests_and_works_up_to_whole_parts(server, url):
    def read_twice(file):
        streamed(file)
        return [len(piece) for piece in file.stream()]

    [sizes] = with_files(Store({"part_size": "512KiB"}), url, read_twice)
    assert sizes[:3] == [2**17, 2**17, 2**18]
    assert max(sizes) == 2**19


def test_a_stream_asks_for_more_before_it_hands_over_a_piece(server, url):
    def take_two(file):
        stream = file.stream()
        taken = len(next(stream)) + len(next(stream))
        assert eventually(lambda: server.sent >= taken + 200_000)

    with_files(Store({"read_ahead": "600kB"}), url, take_two)


def test_paused_streams_stay_within_the_read_ahead(server):
    (server.root / "a.bin").write_bytes(DATA * 4)
    server.delay = 0.005

    def pause(file):
        streams, taken = [file.stream() for _ in range(4)], 0
        for stream in streams:
            goal = taken + len(DATA)
            while taken < goal:
                taken += len(next(stream))
        eventually(lambda: False, 0.1)
        assert 0 < server.sent - taken <= 2_000_000 + 4 * 2**17
        assert b"".join(streams[0]).endswith(DATA * 2)

    with_files(Store({"read_ahead": "2MB"}), f"{server.url}/a.bin", pause)


@pytest.mark.parametrize("ending", ["leave", "scope", "task"])
@pytest.mark.parametrize("after", [None, 10])
@pytest.mark.parametrize("secure", [False, True])
def test_the_end_of_a_pass_frees_blocked_readers_and_every_socket(serve, certificate, ending, after, secure):
    server = serve(tls=certificate.context if secure else None)
    (server.root / "a.bin").write_bytes(DATA)
    store, reads = Store({"ca_file": certificate.public}), []

    async def one_pass(executor, scope):
        async with store.connect() as session:
            file = await session.open(entries(store, f"{server.url}/a.bin")[0])
            server.rule = lambda request: Send(fault="stall", after=after)
            reads.extend([executor.submit(file.read, 100, 200), executor.submit(streamed, file)])
            while len(server.requests) < 4:
                await anyio.sleep(0.01)
            reads.append(file)
            if ending != "leave":
                (scope if ending == "scope" else asyncio.current_task()).cancel()
                await file.fetch([(5000, 6000)])

    async def main():
        with ThreadPoolExecutor(2) as executor, anyio.CancelScope() as scope:
            if ending == "task":
                await asyncio.wait([asyncio.ensure_future(one_pass(executor, scope))])
            else:
                await one_pass(executor, scope)

    run(main)
    assert all("the pass has ended" in str(read.exception()) for read in reads[:2])
    with pytest.raises(StorageError, match="the pass has ended"):
        reads[2].read(100, 200)
    assert eventually(lambda: not server.connections)


def test_discovery_works_inside_a_running_loop_and_leaves_no_thread(server, url):
    store = Store()

    async def main():
        return store.read(entries(store, url)[0])

    assert asyncio.run(main()) == DATA
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("streamload")]
    with pytest.raises(NotFoundError, match=r"index\.json"):
        store.read(store.sibling(entries(store, url)[0], "index.json"))


def test_local_data_loads_no_http_client(tmp_path):
    code = f"""
import asyncio, sys
from streamload.storage.store import Store
async def main(store):
    async with store.connect() as session:
        await session.open(store.list({__file__!r})[0].entries[0])
asyncio.run(main(Store(cache={str(tmp_path / "cache")!r})))
sys.exit("aiohttp" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not (tmp_path / "cache").exists()


def test_credentials_go_to_the_named_host_alone(serve, server, url):
    front = serve(rule=lambda request: Reply(302, headers={"Location": url + "?s=%2F", "Set-Cookie": "a=b"}))
    login = front.url.replace("//", "//me:p%40ss@")
    assert contents(f"{login}/a.bin", headers={"X-Api-Key": "key"}) == [DATA]
    [first] = front.requests
    assert first.headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert first.headers["X-Api-Key"] == "key"
    for request in server.requests:
        assert request.target == "/a.bin?s=%2F"
        assert not {"authorization", "x-api-key", "cookie"} & set(map(str.lower, request.headers))


def test_an_expired_redirect_is_followed_anew(serve, server, url):
    front = serve(rule=lambda request: Reply(302, headers={"Location": f"{url}?ticket={len(front.requests)}"}))
    server.rule = lambda request: Reply(403) if request.query["ticket"] == "1" and len(server.requests) > 3 else None
    assert contents(f"{front.url}/a.bin", retries=0) == [DATA]


@pytest.mark.parametrize(("location", "message"), [("/a.bin", "redirects"), ("file:///a.bin", "no valid HTTP")])
def test_a_redirect_that_leads_nowhere_is_an_error(server, url, location, message):
    server.rule = lambda request: Reply(302, headers={"Location": location})
    with pytest.raises(StorageError, match=message):
        contents(url)


def test_a_token_function_is_asked_again_after_a_refusal(server, url):
    tokens = iter(["old"])
    server.rule = lambda request: (
        Reply(401) if len(server.requests) > 2 and request.headers["Authorization"] != "Bearer new" else None
    )
    assert contents(url, token=lambda: next(tokens, "new")) == [DATA]
    assert server.requests[0].headers["Authorization"] == "Bearer old"


def test_the_proxy_of_the_environment_is_used(serve, server, url, monkeypatch):
    proxy = serve(rule=lambda request: Send(server.root / "a.bin"))
    monkeypatch.setenv("http_proxy", proxy.url)
    assert contents(url) == [DATA]
    assert proxy.requests[0].target == url
    assert not server.requests


@pytest.mark.parametrize(
    "answer",
    [
        Reply(403, b"<Code>Denied</Code>hunter2"),
        Reply(404),
        Reply(500),
        Send(fault="cut"),
        Send(fault="stall", after=1),
    ],
)
def test_no_secret_shows_in_an_error_a_log_or_a_repr(server, url, caplog, answer):
    caplog.set_level(logging.DEBUG)
    server.rule = lambda request: answer
    secret = "hunter" + "2"
    store = Store({"headers": {"X-Key": secret}, "token": secret, "retries": 1, "timeout": 0.1})
    path = f"{url.replace('//', f'//me:{secret}@')}?sig={secret}"
    with pytest.raises(StorageError, match=url) as caught:
        with_files(store, path, streamed)
    assert secret not in told(caught.value, caplog) + repr([store, vars(store), store.list(path)])


def test_a_used_store_can_be_copied(url):
    store = Store({"token": "token"})
    with_files(store, url, streamed)
    for other in (copy.deepcopy(store), pickle.loads(pickle.dumps(store))):
        assert with_files(other, url, streamed) == [DATA]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"endpont": "x"}, ValueError, "unknown storage option 'endpont'.*endpoint"),
        ({"endpoint": "localhost:9000"}, ValueError, "http://"),
        ({"retries": -1}, ValueError, "at least 0"),
        ({"timeout": "3"}, TypeError, "number"),
        ({"headers": {"A": "b\r\nC: d"}}, ValueError, "one line"),
        ({"headers": ["A"]}, TypeError, "dict"),
        ({"key": "a"}, ValueError, "both"),
        ({"region": "a", "region_name": "b"}, ValueError, "twice"),
        ({"ca_file": "absent.pem"}, ValueError, "exists"),
        ("s3", TypeError, "dict"),
    ],
)
def test_wrong_options_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        Store(options)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("ftp://a/b.tar", "schemes are"),
        ("s3://a:hush/b@c/d.tar", "storage="),
        ("http://a:hush/b@127.0.0.1/d.tar", "password"),
        ("hf://datasets/a", "form"),
        ("hf://buckets/me/box@main/a.tar", "no revision"),
        ("gs:///a", "no"),
    ],
)
def test_a_wrong_url_is_refused_at_once(path, message):
    with pytest.raises(ValueError, match=message) as caught:
        Store().list(path)
    assert "hush" not in str(caught.value)


def test_a_glob_without_an_index_page_names_the_way_out(server):
    with pytest.raises(StorageError, match="brace pattern"):
        Store().list(f"{server.url}/*.tar")


def test_an_unknown_certificate_is_refused_without_retries(nginx):
    with pytest.raises(StorageError, match=r"certificate is refused.*ca_file$"):
        contents(f"{nginx.tls}/a.bin")


@pytest.mark.parametrize("needs", ["_NEEDED_OF_THE_HANDLER", "_NEEDED_OF_THE_CONTENT"])
def test_an_aiohttp_without_what_the_direct_way_needs_is_read_by_public_means(url, monkeypatch, needs):
    monkeypatch.setattr(body, needs, ["gone_in_this_release"])
    monkeypatch.delattr(body, "_Receiver")
    assert contents(url) == [DATA]
