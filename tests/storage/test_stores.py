import json
import logging
import re
import sys
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

import pytest

from streamload.errors import NotFoundError, StorageError
from streamload.storage.services import credentials
from streamload.storage.store import Store
from tests.storage import mocks
from tests.storage.reading import contents, entries, in_thread, noise, run, streamed, told, with_files
from tests.storage.server import Reply, Send
from tests.storage.stores import KEYS, STORES, on_azurite

NAMES = ["a-0.bin", "a-1.bin", "a-2.bin", "b.json", "empty.bin", "x/c+d é=1.bin", "x/plain", "x/y/e.bin", "xy/f.bin"]
PATTERNS = ["", "/", "/x/", "/*.bin", "/a-[01]*", "/a-{2,0}.bin", "/**/*.bin", "/x*/*", "/x/**", "/{x,xy}/*.bin"]
DATA = noise(700_000)


@pytest.fixture
def folder(tmp_path):
    for index, name in enumerate(NAMES):
        (tmp_path / "local" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "local" / name).write_bytes(b"" if "empty" in name else DATA[: 700_000 >> index])
    return tmp_path / "local"


@pytest.fixture
def bucket(server):
    (server.root / "bucket").mkdir()
    (server.root / "bucket" / "a.bin").write_bytes(DATA)
    server.rule = mocks.bucket(server)
    return server


@pytest.mark.parametrize("publish", STORES)
def test_a_store_lists_and_reads_like_a_local_folder(publish, folder, request, tmp_path):
    url, options = publish(folder, request.getfixturevalue)
    store = Store(options)
    for pattern in PATTERNS if "http" in url[:4] else [*PATTERNS, "/x", "/x/plain", "/a-?.bin"]:
        if url.startswith("http") and not pattern:
            continue
        remote, local = store.list(url + pattern), Store().list(f"{folder}{pattern}")
        assert [listing.kind for listing in remote] == [listing.kind for listing in local]
        assert [listing.root.replace(url, str(folder)) for listing in remote] == [listing.root for listing in local]
        names = [unquote(entry.name).replace(url, str(folder)) for listing in remote for entry in listing.entries]
        assert names == [entry.name for listing in local for entry in listing.entries]
    expected = contents(str(folder))
    for cache in (None, tmp_path / "cache", tmp_path / "cache"):
        assert contents(f"{url}/", cache, **options) == expected
    assert contents(f"{url}/{{{','.join(NAMES)}}}", **options) == expected
    assert store.read(store.sibling(entries(store, f"{url}/a-0.bin")[0], NAMES[5])) == expected[5]
    for missing in ("absent.bin", "absent-*.bin", "absent/", "absent"):
        with pytest.raises(NotFoundError, match="absent"):
            contents(f"{url}/{missing}", **options)


def test_a_listing_spares_the_request_to_open(bucket):
    with_files(Store({"endpoint": bucket.url, **KEYS}), "s3://bucket/a*", lambda file: file.size)
    [listing] = bucket.requests
    assert listing.query["prefix"] == "a"


def test_a_later_pass_reads_an_object_that_was_replaced_since_the_listing(bucket):
    store = Store({"endpoint": bucket.url, **KEYS})
    [entry] = entries(store, "s3://bucket/")

    async def one_pass():
        async with store.connect() as session:
            return await in_thread(streamed, await session.open(entry))

    assert run(one_pass) == DATA
    (bucket.root / "bucket" / "a.bin").write_bytes(b"new")
    assert run(one_pass) == b"new"


def test_wildcards_pass_over_hidden_files_and_folders_do_not(bucket):
    (bucket.root / "bucket" / ".git").mkdir()
    for name in (".a.bin", ".git/b.bin"):
        (bucket.root / "bucket" / name).touch()
    store = Store({"endpoint": bucket.url, "anonymous": True})
    assert [len(entries(store, f"s3://bucket/{path}")) for path in ("*.bin", "**/*.bin", ".*.bin", "")] == [1, 1, 1, 3]


def test_an_object_without_an_extension_needs_no_right_to_list(bucket):
    (bucket.root / "bucket" / "a.bin").rename(bucket.root / "bucket" / "a")
    bucket.rule = mocks.bucket(bucket, lambda request: not request.query)
    assert contents("s3://bucket/a", endpoint=bucket.url, **KEYS) == [DATA]


def test_a_page_that_is_no_listing_is_an_error(server):
    server.rule = lambda request: Reply(200, b"<html></html>")
    with pytest.raises(StorageError, match="not a listing"):
        contents("s3://bucket/", endpoint=server.url, anonymous=True)


def test_s3_signatures_are_those_of_botocore(bucket):
    auth = pytest.importorskip("botocore.auth")
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    (bucket.root / "bucket" / "a +é~(1).bin").write_bytes(b"data")
    contents("s3://bucket/a +*", endpoint=bucket.url, region="eu-west-1", token="t/+", requester_pays=True, **KEYS)
    signer = auth.S3SigV4Auth(Credentials(*KEYS.values()), "s3", "eu-west-1")
    assert len(bucket.requests) == 2
    for seen in bucket.requests:
        headers = {name: value for name, value in seen.headers.items() if name.lower().startswith("x-amz-")}
        request = AWSRequest("GET", bucket.url + seen.target, headers)
        request.context["timestamp"] = seen.headers["x-amz-date"]
        signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        assert seen.headers["Authorization"].endswith(
            f"x-amz-request-payer;x-amz-security-token, Signature={signature}"
        )


def test_a_wrong_s3_secret_is_refused(rclone):
    with pytest.raises(StorageError, match=r"s3://bucket/a\.bin: HTTP 403"):
        contents("s3://bucket/a.bin", **{**rclone.storage, "secret_access_key": "wrong"})


def test_the_region_of_a_bucket_is_discovered(bucket):
    moved = Reply(301, headers={"x-amz-bucket-region": "eu-north-1"})
    bucket.rule = lambda request: None if "/eu-north-1/" in request.headers["Authorization"] else moved
    assert contents("s3://bucket/a.bin", endpoint=bucket.url, retries=0, **KEYS) == [DATA]


def signers(server):
    return [
        re.search(r"Credential=([^/]+)/\d+/([^/]+)", seen.headers["Authorization"]).groups() for seen in server.requests
    ]


def write_profile(home, endpoint, key):
    (home / ".aws").mkdir(exist_ok=True)
    (home / ".aws" / "config").write_text(f"[profile lab]\nregion = ap-south-1\nendpoint_url = {endpoint}\n")
    (home / ".aws" / "credentials").write_text(f"[lab]\naws_access_key_id = {key}\naws_secret_access_key = dummy\n")


def test_s3_credentials_come_from_the_environment_or_a_profile(bucket, monkeypatch, tmp_path):
    pytest.importorskip("botocore")
    write_profile(tmp_path / "home", bucket.url, "from-profile")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", bucket.url)
        patch.setenv("AWS_ACCESS_KEY_ID", "from-environment")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        assert contents("s3://bucket/a.bin") == [DATA]
    assert set(signers(bucket)) == {("from-environment", "us-east-1")}
    bucket.requests.clear()
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert contents("s3://bucket/a.bin", profile="lab") == [DATA]
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert contents("s3://bucket/a.bin") == [DATA]
    assert set(signers(bucket)) == {("from-profile", "ap-south-1")}
    with pytest.raises(ValueError, match="absent"):
        Store({"profile": "absent", "endpoint": bucket.url}).list("s3://bucket/a.bin")


def test_keys_that_are_rotated_mid_run_are_picked_up(bucket, tmp_path):
    pytest.importorskip("botocore")
    write_profile(tmp_path / "home", bucket.url, "old")

    def rotate(file):
        write_profile(tmp_path / "home", bucket.url, "new")
        expired = Reply(400, b"<Error><Code>ExpiredToken</Code></Error>")
        bucket.rule = lambda request: expired if "=old/" in request.headers["Authorization"] else None
        return streamed(file)

    assert with_files(Store({"profile": "lab", "endpoint": bucket.url}), "s3://bucket/a.bin", rotate) == [DATA]


def test_expiring_keys_are_renewed_before_a_refusal_and_never_logged(bucket, metadata, monkeypatch, caplog):
    pytest.importorskip("botocore")
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(credentials, "_ASK_EVERY_SECONDS", 0.01)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{metadata.url}/keys")
    expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    metadata.rule = lambda request: mocks.as_json(
        {"AccessKeyId": f"k{len(metadata.requests)}", "SecretAccessKey": "hush", "Token": "hush", "Expiration": expiry}
    )
    bucket.delay = 0.02
    assert contents("s3://bucket/a.bin", endpoint=bucket.url) == [DATA]
    assert signers(bucket)[0] != signers(bucket)[-1]
    assert "hush" not in caplog.text


def test_without_credentials_a_public_bucket_is_read_and_a_private_one_says_why_not(bucket, monkeypatch):
    pytest.importorskip("botocore")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    assert contents("s3://bucket/a.bin", endpoint=bucket.url) == [DATA]
    bucket.rule = mocks.bucket(bucket, lambda request: False)
    with pytest.raises(StorageError, match=r"403.*AccessDenied.*no credentials"):
        contents("s3://bucket/a.bin", endpoint=bucket.url)


def test_a_failing_token_function_is_an_error_without_its_message(bucket, caplog):
    secret = "hunter" + "2"

    def token():
        raise OSError(secret)

    with pytest.raises(StorageError, match=r"gs://bucket/a\.bin: getting credentials failed with OSError") as caught:
        contents("gs://bucket/a.bin", endpoint=bucket.url, token=token)
    assert secret not in told(caught.value, caplog)


@pytest.mark.parametrize("given", ["option", "environment"])
def test_gcs_trades_a_service_account_for_a_token(bucket, metadata, monkeypatch, tmp_path, given):
    pytest.importorskip("google.auth")
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "p", "client_email": "a@p.invalid", "private_key": key.decode()}
    (path := tmp_path / "key.json").write_text(json.dumps({**account, "token_uri": f"{metadata.url}/token"}))
    metadata.rule = lambda request: mocks.as_json({"access_token": "granted", "expires_in": 3600})
    bucket.rule = mocks.bucket(bucket, lambda request: request.headers["Authorization"] == "Bearer granted")
    if given == "environment":
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    options = {"service_account": path} if given == "option" else {}
    assert contents("gs://bucket/", endpoint=bucket.url, **options) == [DATA]
    assert [request.path for request in metadata.requests] == ["/token"]


def test_azure_uses_a_managed_identity(bucket, metadata):
    pytest.importorskip("azure.identity")
    metadata.rule = lambda request: mocks.as_json({"access_token": "granted", "expires_on": int(time.time()) + 3600})
    bucket.rule = mocks.bucket(bucket, lambda request: request.headers["Authorization"] == "Bearer granted")
    assert contents("az://bucket/a.bin", endpoint=bucket.url) == [DATA]


def test_azure_takes_a_key_or_a_signature_from_the_environment(azurite, folder, request, monkeypatch):
    url, _ = on_azurite(folder, request.getfixturevalue)
    container, expected = url.removeprefix("az://"), contents(f"{folder}/*.bin")
    with pytest.raises(StorageError, match="403"):
        contents(f"{url}/*.bin", endpoint=azurite.endpoint, account="account", account_key="d3Jvbmc=")
    with monkeypatch.context() as patch:
        patch.setenv("AZURE_STORAGE_ACCOUNT_KEY", azurite.key)
        assert (
            contents(f"abfss://{container}@account.dfs.core.windows.net/*.bin", endpoint=azurite.endpoint) == expected
        )
    from azure.storage.blob import generate_container_sas

    expiry = datetime.now(UTC) + timedelta(hours=1)
    sas = generate_container_sas("account", container, azurite.key, permission="rl", expiry=expiry)
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", sas)
    assert contents(f"{url}/*.bin", endpoint=azurite.endpoint) == expected


def test_azure_pages_through_a_listing(server):
    def page(request):
        name, marker = ("b.bin", "") if request.query.get("marker") == "2!+" else ("a.bin", "2!+")
        blobs = f"<Blobs><Blob><Name>{name}</Name></Blob></Blobs>"
        return Reply(200, f"<EnumerationResults>{blobs}<NextMarker>{marker}</NextMarker></EnumerationResults>".encode())

    server.rule = page
    found = entries(Store({"endpoint": server.url, "anonymous": True}), "az://box/")
    assert [entry.name for entry in found] == ["az://box/a.bin", "az://box/b.bin"]


@pytest.mark.parametrize("revision", ["", "@refs/pr/1", "@refs%2Fpr%2F1"])
def test_the_hub_is_asked_once_a_file_at_one_commit_and_alone_sees_the_token(serve, monkeypatch, revision):
    pytest.importorskip("huggingface_hub")
    hub, content = serve(), serve()
    hub.rule = mocks.hub(hub, content, "hf_dummy")
    signed = content.rule
    content.rule = lambda request: signed(request) or Send(headers={"ETag": f'"edge-{len(content.requests)}"'})
    (hub.root / "a.bin").write_bytes(DATA)
    (hub.root / "b.bin").write_bytes(DATA)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    assert contents(f"hf://datasets/me/set.v1{revision}/{{a,b}}.bin") == [DATA, DATA]
    assert [mocks.COMMIT in request.path for request in hub.requests] == [False, True]
    assert not any("Authorization" in request.headers for request in content.requests)
    with pytest.raises(StorageError, match=r"401.*GatedRepo"):
        contents("hf://datasets/me/set.v1/a.bin", anonymous=True)


def test_faults_of_the_hubs_content_host_cost_no_further_redirect(serve):
    hub, content = serve(), serve()
    hub.rule, faults = mocks.hub(hub, content), iter([None, None, Reply(503), None, Send(fault="cut", after=10)])
    signed = content.rule
    content.rule = lambda request: signed(request) or next(faults, None)
    (hub.root / "a.bin").write_bytes(DATA)
    assert contents("hf://datasets/me/set.v1/a.bin", endpoint=hub.url, anonymous=True, part_size=50_000) == [DATA]
    assert [request.headers["Range"] for request in hub.requests] == [None]


def test_the_hubs_download_url_is_resolved_once_too(serve, monkeypatch):
    hub = serve()
    hub.rule = mocks.hub(hub, serve())
    (hub.root / "a.bin").write_bytes(DATA)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    assert contents(f"{hub.url}/datasets/me/set.v1/resolve/main/a.bin") == [DATA]
    assert len(hub.requests) == 1


def test_a_file_that_the_hub_serves_itself_is_read_by_ranges(serve):
    hub = serve()
    hub.rule = mocks.hub(hub, serve())
    (hub.root / "a.json").write_bytes(DATA)
    store = Store({"endpoint": hub.url, "anonymous": True})
    assert with_files(store, "hf://datasets/me/set.v1/a.json", lambda file: file.read(900, 1000)) == [DATA[900:1000]]
    assert [request.headers["Range"] for request in hub.requests] == [None, "bytes=0-63", "bytes=900-999"]


@pytest.mark.parametrize(
    ("path", "module", "extra"),
    [
        ("s3://bucket/a.bin", "botocore.session", "s3"),
        ("gs://bucket/a.bin", "google.auth.transport.requests", "gcs"),
        ("az://bucket/a.bin", "azure.identity", "azure"),
        ("hf://datasets/me/set/a.bin", "huggingface_hub", "hf"),
    ],
)
def test_a_missing_extra_gives_the_line_that_installs_it(server, monkeypatch, path, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=re.escape(f"pip install 'streamload[{extra}]'")):
        Store({"endpoint": server.url}).list(path)
