"""The Hub's buckets, and `HF_HUB_OFFLINE`. huggingface_hub's own client checks the mocks, and makes the downloads."""

import json
from itertools import islice

import pytest

import streamload as sl
from streamload.storage.store import Store
from tests.storage import mocks
from tests.storage.reading import contents, noise, with_files

hf = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")

BOX, SET = "hf://buckets/me/box", "hf://datasets/me/set.v1"
TRAIN = list(range(40))


def write(path, ids):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"id": each}) + "\n" for each in ids))


def ids(path, **options):
    return [row["id"] for row in sl.read(path, **options)]


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    for name, first in {"train/a": 0, "train/b": 10, "train/c": 20, "train/d é": 30, "test/a": 90}.items():
        write(server.root / f"{name}.jsonl", range(first, first + 10))
    # The library has read the environment when it was imported.
    home = tmp_path / "hf"
    settings = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_TOKEN_PATH": home / "token", "ENDPOINT": server.url}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, str(value))
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + template[template.index("/{") :])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    hf.close_session()  # An earlier one may go through a proxy.
    yield server
    hf.close_session()


@pytest.fixture
def box(hub, serve):
    hub.content = serve()
    hub.rule = mocks.hub_bucket(hub, hub.content, "hf_dummy")
    return hub


@pytest.fixture
def go_offline(hub, serve, monkeypatch):
    """Runs the library's download with these options, and then sets the variable. No request may follow."""
    hub.rule = mocks.hub(hub, serve(), "hf_dummy")

    def go(download=hf.snapshot_download, **options):
        path = download and download("me/set.v1", repo_type="dataset", endpoint=hub.url, token="hf_dummy", **options)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        hub.requests.clear()
        return path

    yield go
    assert not hub.requests


def test_a_bucket_has_the_files_that_the_hubs_own_client_finds(box):
    write(box.root / "train2" / "e.jsonl", [99])
    api = hf.HfApi(box.url, "hf_dummy")
    filesystem = hf.HfFileSystem(endpoint=box.url, token="hf_dummy", skip_instance_cache=True)
    for folder in ("", "/train"):
        [listing] = Store().list(BOX + folder)
        assert [each.name for each in listing.entries] == [f"hf://{name}" for name in filesystem.find(BOX + folder)]
    theirs = {f"{BOX}/{each.path}": each for each in api.list_bucket_tree("me/box", "train", recursive=True)}
    assert len(theirs) == 5
    for entry in listing.entries:
        stated = api.get_bucket_file_metadata("me/box", theirs[entry.name].path)
        assert entry.size == stated.size == theirs[entry.name].size
        assert entry.version == stated.xet_file_data.file_hash == theirs[entry.name].xet_hash
    names = filesystem.ls(f"{BOX}/train", detail=False, refresh=True)
    assert contents(f"{BOX}/train/*") == [filesystem.cat_file(name, 0, 1000) for name in names]
    assert ids(f"{BOX}/train") == TRAIN


def test_a_buckets_file_is_resolved_once_and_only_the_hub_sees_the_token(box):
    (box.root / "a.bin").write_bytes(data := noise(700_000))
    assert contents(f"{BOX}/a*", part_size=50_000) == [data]
    assert [each.path for each in box.requests if "resolve" in each.path] == ["/buckets/me/box/resolve/a.bin"]
    assert not any("Authorization" in request.headers for request in box.content.requests)
    with pytest.raises(sl.StorageError, match=r"401.*no credentials"):
        ids(f"{BOX}/train/", storage={"anonymous": True})


def test_a_buckets_file_that_changes_under_a_job_is_an_error(box):
    def change_and_read(file):
        write(box.root / "train" / "b.jsonl", range(50, 60))
        return file.read(0, file.size)

    listed = sl.read(f"{BOX}/train")
    with pytest.raises(sl.StorageError, match=r"b\.jsonl changed while"):
        with_files(Store(), f"{BOX}/train/b.jsonl", change_and_read)
    with pytest.raises(sl.StorageError, match=r"b\.jsonl changed while"):
        list(listed)


def test_the_cache_and_a_state_notice_a_buckets_changed_file(box, tmp_path):
    assert ids(f"{BOX}/test", cache=tmp_path / "cache") == list(range(90, 100))
    box.content.requests.clear()
    assert ids(f"{BOX}/test", cache=tmp_path / "cache") == list(range(90, 100))
    assert [request.headers["Range"] for request in box.content.requests] == ["bytes=0-63"]
    state = sl.Loader(sl.read(f"{BOX}/test"), batch_size=4).state_dict()
    write(box.root / "test" / "a.jsonl", range(80, 90))
    assert ids(f"{BOX}/test", cache=tmp_path / "cache") == list(range(80, 90))
    with pytest.raises(sl.StateError, match="shard versions"):
        sl.Loader(sl.read(f"{BOX}/test"), batch_size=4).load_state_dict(state)


def test_offline_a_download_is_read_and_goes_on_from_a_state_saved_online(go_offline):
    def loader():
        return sl.Loader(sl.read(SET, split="train"), batch_size=4, shuffle=True)

    with loader() as online:
        batches = iter(online)
        list(islice(batches, 3))
        state, rest = online.state_dict(), [batch["id"].tolist() for batch in batches]
    go_offline()
    with loader() as offline:
        offline.load_state_dict(state)
        assert [batch["id"].tolist() for batch in offline] == rest
    assert len(rest) == 7
    assert ids(f"{SET}@{mocks.COMMIT}/train/[ab].jsonl") == ids(f"{SET}/train/{{a,b}}.jsonl") == TRAIN[:20]
    paths = sl.files(f"{SET}/test/*").decode({"path": lambda file: file.read(10)})
    assert [row["path"] for row in paths] == [b'{"id": 90}']
    with pytest.raises(sl.NotFoundError, match="no file matches"):
        sl.read(f"{SET}/../../refs/main", format="text")


def test_offline_a_partial_download_serves_only_what_it_has_whole(go_offline):
    folder = go_offline(ignore_patterns="train/c.jsonl")
    assert ids(SET, split="test") == list(range(90, 100))
    lacking = r"train/c\.jsonl was not downloaded.*HF_HUB_OFFLINE.*hf download me/set\.v1 --repo-type dataset"
    for path in ("train", "train/*.jsonl", "train/c.jsonl"):
        with pytest.raises(sl.StorageError, match=lacking):
            sl.read(f"{SET}/{path}", on_error="skip")
    with pytest.raises(sl.StorageError, match=lacking):
        sl.files(f"{SET}/train")
    with open(f"{folder}/test/a.jsonl", "r+b") as file:
        file.truncate(11)
    with pytest.raises(sl.StorageError, match="only in part"):
        sl.read(SET, split="test")


def test_offline_a_download_that_cannot_be_checked_is_listed_with_a_warning(go_offline, caplog):
    go_offline(hf.hf_hub_download, filename="train/a.jsonl")
    assert ids(f"{SET}/train/a.jsonl") == TRAIN[:10]
    assert not caplog.text
    assert ids(f"{SET}/train") == TRAIN[:10]
    assert "some may be lacking" in caplog.text
    for path in ("train/b.jsonl", "test/*"):
        with pytest.raises(sl.NotFoundError, match="HF_HUB_OFFLINE"):
            sl.read(f"{SET}/{path}", on_error="skip")


@pytest.mark.parametrize(("url", "advice"), [(SET, "hf download me/set.v1"), (BOX, "hf buckets sync")])
def test_offline_what_was_never_downloaded_fails_at_once(go_offline, url, advice):
    go_offline(None)
    with pytest.raises(sl.StorageError, match=f"HF_HUB_OFFLINE is set.*{advice}"):
        sl.read(f"{url}/train/a.jsonl")
