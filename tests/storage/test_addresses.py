"""Each store is asked at the address that its own client would use. Nothing is sent but to loopback."""

import importlib.util
import shutil
import subprocess
import sys

import pytest

from streamload.storage.options import Options
from streamload.storage.services import Services
from streamload.storage.urls import Url
from tests.storage.conftest import program
from tests.storage.reading import contents
from tests.storage.stores import KEYS

SAS = "BlobEndpoint=https://other.blob.core.windows.net/;SharedAccessSignature=sig=other"
MINE = "abfss://box@mine.dfs.core.windows.net/a"


def address(url, **options):
    return Services(Options.parse(options)).of(Url.parse(url)).locate(Url.parse(url))


@pytest.fixture
def aws_config(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    (tmp_path / "home" / ".aws").mkdir()
    return tmp_path / "home" / ".aws" / "config"


@pytest.fixture
def no_botocore(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setitem(sys.modules, "botocore.session", None)


@pytest.mark.parametrize("access", [KEYS, {"anonymous": True}, {}])
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("", "https://box.s3.us-east-1.amazonaws.com/a"),
        ("region = cn-north-1", "https://box.s3.cn-north-1.amazonaws.com.cn/a"),
        ("endpoint_url = https://store.test", "https://store.test/box/a"),
        ("endpoint_url = https://store.test\ns3 =\n  addressing_style = virtual", "https://box.store.test/a"),
        ("services = own\n[services own]\ns3 =\n  endpoint_url = https://own.test/s3", "https://own.test/s3/box/a"),
        ("s3 =\n  addressing_style = path", "https://s3.us-east-1.amazonaws.com/box/a"),
        ("use_dualstack_endpoint = true", "https://box.s3.dualstack.us-east-1.amazonaws.com/a"),
        (
            "endpoint_url = https://store.test\nignore_configured_endpoint_urls = true\ndefaults_mode = auto",
            "https://box.s3.us-east-1.amazonaws.com/a",
        ),
    ],
)
def test_the_aws_profile_decides_the_address_with_any_credentials(aws_config, metadata, access, config, expected):
    aws_config.write_text(f"[default]\n{config}\n")
    assert address("s3://box/a", **access) == expected
    assert not metadata.requests


def test_options_win_over_the_profile(aws_config):
    aws_config.write_text("[default]\nendpoint_url = https://store.test\ns3 =\n  addressing_style = virtual\n")
    assert address("s3://box/a", endpoint="https://b.test", virtual_hosted=False) == "https://b.test/box/a"
    assert address("s3://My box/a", virtual_hosted=False) == "https://store.test/My box/a"


def test_without_botocore_a_profiles_endpoint_is_not_passed_over(aws_config, no_botocore):
    assert address("s3://box/a", region="eu-west-1", **KEYS) == "https://box.s3.eu-west-1.amazonaws.com/a"
    aws_config.write_text("[default]\nendpoint_url = https://store.test\n")
    assert address("s3://box/a", endpoint="https://b.test", **KEYS) == "https://b.test/box/a"
    with pytest.raises(ImportError, match=r"streamload\[s3\]"):
        address("s3://box/a", **KEYS)


def test_a_kind_of_bucket_that_is_not_built_in_is_refused_by_name(aws_config):
    with pytest.raises(ValueError, match=r"S3 Express.*filesystem="):
        address("s3://data--usw2-az1--x-s3/a", anonymous=True)


@pytest.mark.parametrize(
    "text",
    [SAS, "AccountName=other;AccountKey=ZHVtbXk=", "BlobEndpoint=http://127.0.0.1:1/other;SharedAccessSignature=s=1"],
)
def test_azure_settings_of_another_account_are_not_used(monkeypatch, text):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", "https://other.blob.core.windows.net")
    for url, options in [(MINE, {}), (MINE, {"connection_string": text}), ("az://box/a", {"account": "mine"})]:
        assert address(url, **options) == "https://mine.blob.core.windows.net/box/a"


def test_azure_settings_of_the_same_account_or_of_any_are_used():
    expected = "https://other.blob.core.windows.net/box/a?sig=other"
    assert address("az://box/a", connection_string=SAS) == expected
    assert address(MINE.replace("mine", "other"), connection_string=SAS) == expected
    with pytest.raises(ValueError, match=r"account 'mine'.*'other'"):
        address(MINE, endpoint="https://other.blob.core.windows.net")


@pytest.mark.parametrize("way", ["REQUESTS_CA_BUNDLE", "ca_file", "profile"])
@pytest.mark.parametrize("is_folder", [False, True])
def test_certificates_are_trusted_from_a_file_or_a_folder(serve, certificate, aws_config, monkeypatch, way, is_folder):
    server = serve(tls=certificate.context)
    (server.root / "box").mkdir()
    (server.root / "box" / "a.bin").write_bytes(b"data")
    (path := server.root / "trusted").mkdir()
    copy = shutil.copy(certificate.public, path)
    subprocess.run([program("openssl"), "rehash", path], check=True)
    trusted = str(path if is_folder else copy)
    if way == "REQUESTS_CA_BUNDLE":
        monkeypatch.setenv(way, trusted)
    aws_config.write_text(f"[default]\nca_bundle = {trusted}\n" * (way == "profile"))
    options = {way: trusted} if way == "ca_file" else {}
    assert contents("s3://box/a.bin", endpoint=server.url, **KEYS, **options) == [b"data"]


@pytest.mark.parametrize(
    ("url", "options", "remedy"),
    [
        ("az://box/a.bin?se=2030&sig=hush", {}, "sas_token"),
        ("s3://box/a.bin?X-Amz-Signature=hush", {}, "https://"),
        ("pipe:curl http://127.0.0.1/a.tar?hush", {}, "URLs themselves"),
        ("http://127.0.0.1/a.tar::http://127.0.0.1/b.tar", {}, "in a list"),
        ("gs://box/a.bin", {"token": "anon"}, "anonymous=True"),
        ("gs://box/a.bin", {"token": "/keys/hush.json"}, "service_account="),
        ("s3://box/a.bin", {"addressing_style": "path"}, "virtual_hosted"),
        ("hf://datasets/a/b/a.bin", {"token": False}, "anonymous=True"),
    ],
)
def test_another_tools_habit_gets_the_remedy_and_shows_no_secret(metadata, url, options, remedy):
    with pytest.raises(ValueError, match=remedy) as caught:
        contents(url, endpoint=metadata.url, verify=True, **options)
    assert "hush" not in str(caught.value)
