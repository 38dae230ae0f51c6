"""Credentials go only where the program names, and no text that we show has secrets or control characters."""

import io
import logging
import pickle
from pathlib import Path

import fsspec
import PIL.Image
import pytest

import streamload as sl
from tests.cli.test_commands import run
from tests.formats.shards import jsonl, saved
from tests.storage import mocks
from tests.storage.reading import contents, told
from tests.storage.server import Reply, Send
from tests.storage.stores import KEYS

SECRET = "hunter" + "2"
STORAGE = {"token": SECRET, "headers": {"X-Key": SECRET}}


@pytest.fixture
def host(serve, tmp_path):
    """Starts servers that have a picture at every path but those of manifests."""
    PIL.Image.new("RGB", (2, 2)).save(picture := io.BytesIO(), "PNG")
    path = saved(tmp_path, "a.png", picture.getvalue())
    return lambda: serve(rule=lambda request: None if ".jsonl" in request.path else Send(path))


@pytest.fixture
def decode(tmp_path):
    """Decodes the URLs from a manifest, which is local unless a `folder` names the served one."""

    def decode(urls, folder=tmp_path / "served" / "bucket", root=None, **options):
        saved(tmp_path, "served/bucket/m.jsonl", jsonl([{"x": url} for url in urls]))
        data = sl.read(f"{folder}/m.jsonl", **options)
        data.decode({"x": sl.Image(root=urls[-1])}).head(0)  # That names a host for this one data set alone.
        assert len(list(data.decode({"x": sl.Image(root=root)}))) == len(urls)

    return decode


def heard(server, secret=SECRET):
    assert server.requests
    return any(secret in f"{request.target} {request.headers}" for request in server.requests)


@pytest.mark.parametrize("named_by", [None, "root", "shards", "endpoint", "filesystem"])
def test_the_token_and_headers_go_only_to_hosts_that_the_program_names(host, decode, named_by):
    own, other = host(), host()
    filesystem = fsspec.filesystem("http", headers=STORAGE["headers"], skip_instance_cache=True)
    options = {
        "root": {"root": own.url, "storage": STORAGE},
        "shards": {"folder": f"{own.url}/bucket", "storage": STORAGE},
        "endpoint": {"storage": STORAGE | {"endpoint": own.url}},
        "filesystem": {"folder": f"{own.url}/bucket", "filesystem": filesystem},
    }
    decode([f"{own.url}/a.png", f"{other.url}/a.png"], **options.get(named_by, {"storage": STORAGE}))
    assert (heard(own), heard(other)) == (bool(named_by), False)


def test_files_names_its_hosts_also_in_a_copy(host):
    servers = host(), host()
    data = sl.files([f"{each.url}/a.png" for each in servers], storage=STORAGE)
    assert len(list(pickle.loads(pickle.dumps(data)).decode({"path": sl.Image()}))) == 2
    assert all(map(heard, servers))


def test_a_stranger_that_refuses_is_told_how_to_be_named(server, decode):
    server.rule = lambda request: Reply(401)
    with pytest.raises(sl.StorageError, match=f"give the decoder root='{server.url}/'"):
        decode([f"{server.url}/a.png"], storage=STORAGE)


@pytest.mark.parametrize("token", [SECRET, lambda: SECRET], ids=["text", "function"])
def test_a_session_token_goes_to_s3_alone(host, decode, token):
    s3, web = host(), host()
    decode(["s3://media/a.png", "a.png"], root=web.url, storage={"endpoint": s3.url, "token": token, **KEYS})
    assert (heard(s3), heard(web)) == (True, False)


def test_one_clouds_secrets_do_not_go_to_another(host, decode, monkeypatch):
    pytest.importorskip("huggingface_hub")
    gcs, hub, azure = host(), host(), host()
    for name, value in {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": "hf_login",
        "AZURE_STORAGE_ENDPOINT": azure.url,
        "AZURE_STORAGE_SAS_TOKEN": "sig=mine",
    }.items():
        monkeypatch.setenv(name, value)
    urls = ["hf://datasets/me/set/a.png", "abfss://box@account.dfs.core.windows.net/a.png"]
    decode(urls, "gs://bucket", storage=STORAGE | {"endpoint": gcs.url})
    assert [heard(each) for each in (gcs, hub, azure)] == [True, False, False]
    assert (heard(hub, "hf_login"), heard(gcs, "hf_login"), heard(azure, "mine")) == (True, False, False)
    decode(urls[1:], storage={"account": "account"})
    assert heard(azure, "mine")


def test_the_name_of_a_bucket_cannot_choose_the_host(server, decode):
    with pytest.raises(sl.ShardError, match="no valid name of a bucket"):
        decode(["s3://127.0.0.1#/a.png"], storage={"endpoint": server.url, **KEYS})
    assert not server.requests


def test_the_hubs_login_is_not_sent_if_the_environment_forbids_that(host, monkeypatch):
    pytest.importorskip("huggingface_hub")
    hub = host()
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "yes")
    contents("hf://datasets/me/set/a.png", endpoint=hub.url)
    assert not heard(hub)
    contents("hf://datasets/me/set/a.png", endpoint=hub.url, token=True)
    assert heard(hub)


@pytest.mark.parametrize(
    "moved",
    [
        Reply(400, b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-north-1</Region></Error>"),
        Reply(301, b"<Error><Endpoint>bucket.s3-eu-north-1.amazonaws.com</Endpoint></Error>"),
    ],
)
def test_s3_learns_the_region_from_an_errors_body(server, moved):
    saved(server.root, "bucket/a.bin", b"data")
    server.rule = lambda request: None if "/eu-north-1/" in request.headers["Authorization"] else moved
    assert contents("s3://bucket/a.bin", endpoint=server.url, retries=0, **KEYS) == [b"data"]


def test_gcs_bills_the_requesters_project(server, monkeypatch):
    saved(server.root, "bucket/a.bin", b"data")
    server.rule = mocks.bucket(server, lambda request: request.headers["x-goog-user-project"] == "lab")
    options = {"endpoint": server.url, "token": "dummy"}
    assert contents("gs://bucket/", requester_pays="lab", **options) == [b"data"]
    with pytest.raises(ValueError, match="project that pays"):
        contents("gs://bucket/", requester_pays=True, **options)
    with pytest.raises(sl.StorageError, match="gs:// does not use the storage's sas_token"):
        contents("gs://bucket/", sas_token="dummy", **options)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "lab")
    assert contents("gs://bucket/", requester_pays=True, **options) == [b"data"]


def test_a_urls_secrets_are_used_but_never_shown(host, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.chdir(tmp_path)
    server = host()
    url = f"{server.url.replace('//', f'//me:{SECRET * 12}@')}/it's a.png?sig={SECRET}"
    data, manifest = sl.files([url], cache=tmp_path / "cache"), saved(tmp_path, "m.jsonl", jsonl([{"x": url}]))
    assert data.head() == [{"path": url}]
    with sl.Loader(data.decode({"path": sl.Image()}), batch_size=1) as loader:
        next(iter(loader))
        assert loader.origins() == [(0, f"{server.url}/it's a.png", 0)]
        shown = [repr(data), repr(sl.wrap([[url], {url: url}])), repr(sl.read(manifest)), repr(loader.state_dict())]
    assert heard(server)
    shown += [f"{path} {path.read_bytes()}" for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    shown += [run("inspect", manifest, *flags).output for flags in ([], ["--json"])]
    shown += [run("convert", manifest, url, "--json", code=2).output]
    for mistake in [
        lambda: sl.wrap(url),
        lambda: sl.mix(url, weights=[1]),
        lambda: sl.Writer(url),
        lambda: sl.Writer(Path(url)),
        lambda: sl.read(Path(url)),
        lambda: sl.Loader(url, batch_size=1),
        lambda: data.save(url),
        lambda: data.save(url.partition("?")[0] + ".parquet"),
        lambda: data.decode(url),
        lambda: list(sl.wrap([{"x": "a.wav"}]).decode({"x": sl.Audio(root=url)})),
        lambda: list(sl.wrap([{"x": {"bytes": b"", "path": url}}]).decode({"x": sl.Image()})),
    ]:
        with pytest.raises((TypeError, ValueError, sl.StreamloadError)) as caught:
            mistake()
        shown.append(told(caught.value, caplog))
    assert [text for text in shown if SECRET in text] == []


def test_control_characters_from_data_are_shown_escaped(tmp_path, caplog):
    name = "a\x1b[2J\x9b\r\u202e"
    path = saved(tmp_path, f"{name}.jsonl", jsonl([{name: {name: 1}}]) + b"oops\n")
    with pytest.raises(sl.ShardError, match=r"a\\x1b\[2J") as damaged:
        list(sl.read(path))
    with pytest.raises(ValueError, match="does not tell its format") as unknown:
        sl.read(saved(tmp_path, name, b""))
    data = sl.read(path, on_error="skip")
    assert len(list(sl.Loader(data, batch_size=1, collate=list))) == 1
    assert caplog.messages
    with pytest.raises(KeyError) as own:
        list(data.map(lambda row: row[0]))
    for text in [
        str(damaged.value),
        str(unknown.value),
        *repr(data).split("\n"),
        *caplog.messages,
        *own.value.__notes__,
    ]:
        assert text.isprintable()
