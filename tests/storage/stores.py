"""Puts a local folder's files on each kind of store. Each function gives the folder's URL and the options."""

import shutil
import uuid

import pytest

from tests.storage import mocks

KEYS = {"access_key_id": "dummy-id", "secret_access_key": "dummy-secret"}


def copy(folder, root):
    name = uuid.uuid4().hex
    shutil.copytree(folder, root / name)
    return name


def on_nginx(folder, fixture):
    nginx = fixture("nginx")
    return f"{nginx.url}/{copy(folder, nginx.root)}", {}


def on_nginx_with_tls(folder, fixture):
    nginx = fixture("nginx")
    return f"{nginx.tls}/{copy(folder, nginx.root)}", {"ca_file": fixture("certificate").public}


def on_moto(folder, fixture):
    endpoint, name = fixture("moto"), uuid.uuid4().hex
    session = pytest.importorskip("botocore.session").Session()
    keys = {f"aws_{key}": value for key, value in KEYS.items()}
    client = session.create_client("s3", "us-east-1", endpoint_url=endpoint, **keys)
    client.create_bucket(Bucket=name)
    client.put_object(Bucket=name, Key="data/")
    for key in mocks.files_below(folder):
        client.put_object(Bucket=name, Key=f"data/{key}", Body=(folder / key).read_bytes())
    client.close()
    return f"s3://{name}/data", {"endpoint_url": endpoint, **keys}


def on_rclone(folder, fixture):
    rclone = fixture("rclone")
    return f"s3://{copy(folder, rclone.root)}", rclone.storage


def on_azurite(folder, fixture):
    azurite, name = fixture("azurite"), uuid.uuid4().hex
    text = f"AccountName=account;AccountKey={azurite.key};BlobEndpoint={azurite.endpoint}"
    with pytest.importorskip("azure.storage.blob").ContainerClient.from_connection_string(text, name) as container:
        container.create_container()
        for key in mocks.files_below(folder):
            container.upload_blob(key, (folder / key).read_bytes())
    return f"az://{name}", {"connection_string": text}


def on_gcs_mock(folder, fixture):
    server = fixture("server")
    server.rule = mocks.bucket(server, lambda request: request.headers["Authorization"] == "Bearer dummy")
    return f"gs://{copy(folder, server.root)}", {"endpoint": server.url, "token": "dummy"}


def on_hub_mock(folder, fixture):
    server = fixture("server")
    server.rule = mocks.hub(server, fixture("serve")(), "dummy")
    shutil.copytree(folder, server.root, dirs_exist_ok=True)
    fixture("monkeypatch").setenv("HF_ENDPOINT", server.url)
    return "hf://datasets/me/set.v1", {"token": "dummy"}


def on_hub_bucket_mock(folder, fixture):
    server = fixture("server")
    server.rule = mocks.hub_bucket(server, fixture("serve")(), "dummy")
    shutil.copytree(folder, server.root, dirs_exist_ok=True)
    return "hf://buckets/me/box", {"endpoint": server.url, "token": "dummy"}


STORES = [on_nginx, on_nginx_with_tls, on_moto, on_rclone, on_azurite, on_gcs_mock, on_hub_mock, on_hub_bucket_mock]
