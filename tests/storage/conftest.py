import getpass
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.storage.reading import eventually
from tests.storage.server import Reply, Server

# Where .ci/servers puts the programs that Debian lacks.
PROGRAMS = Path(os.environ.get("STREAMLOAD_SERVERS") or Path.home() / ".cache" / "streamload-servers")


@pytest.fixture
def serve(tmp_path):
    """Starts servers on the test's folder `served`."""
    (tmp_path / "served").mkdir()
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Server(tmp_path / "served", **options))


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture(autouse=True)
def metadata(serve, monkeypatch, tmp_path):
    """Hides this machine's credentials, and stands in for every cloud's metadata service."""
    for name in list(os.environ):
        if re.match(r"AWS_|GOOGLE_|GCE_|CLOUDSDK_|STORAGE_|AZURE_|IDENTITY_|MSI_|HF_|HUGGING|.*_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    mock = serve(rule=lambda request: Reply(404))
    host = mock.url.removeprefix("http://")
    (tmp_path / "home").mkdir()
    for name, value in {
        "HOME": str(tmp_path / "home"),
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": mock.url,
        "AWS_ENDPOINT_URL": mock.url,
        "GCE_METADATA_HOST": host,
        "GCE_METADATA_IP": host,
        "IDENTITY_ENDPOINT": mock.url,
        "IDENTITY_HEADER": "dummy",
        "AZURE_POD_IDENTITY_AUTHORITY_HOST": mock.url,
        "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
        "HF_ENDPOINT": mock.url,
    }.items():
        monkeypatch.setenv(name, value)

    def loopback_only(host, *arguments, resolve=socket.getaddrinfo, **keywords):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return resolve(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    return mock


def program(name):
    folders = [PROGRAMS / "bin", PROGRAMS / "node_modules" / ".bin", Path(sys.executable).parent]
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin"]))
    return found or pytest.skip(f"{name} is not installed; see .ci/servers")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, port, folder):
    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen([*map(str, command)], cwd=folder, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            eventually(lambda: listening() or process.poll() is not None, 60)
            assert listening(), (folder / "log").read_text()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    paths = SimpleNamespace(public=folder / "cert.pem", private=folder / "key.pem")
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -days 2"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", paths.public, "-keyout", paths.private]
    subprocess.run([program("openssl"), *request.split(), *names], check=True, capture_output=True)
    paths.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    paths.context.load_cert_chain(paths.public, paths.private)
    return paths


@pytest.fixture(scope="session")
def nginx(tmp_path_factory, certificate):
    folder, plain, secure = tmp_path_factory.mktemp("nginx"), free_port(), free_port()
    (folder / "root").mkdir()
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; user {getpass.getuser()}; pid {folder}/pid; error_log stderr; events {{}}
        http {{
            access_log off; gzip on; gzip_types *; {temporary}
            server {{
                listen 127.0.0.1:{plain}; listen 127.0.0.1:{secure} ssl; root {folder}/root; autoindex on;
                ssl_certificate {certificate.public}; ssl_certificate_key {certificate.private};
            }}
        }}""")
    with running([program("nginx"), "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"], secure, folder):
        yield SimpleNamespace(root=folder / "root", url=f"http://127.0.0.1:{plain}", tls=f"https://127.0.0.1:{secure}")


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    port = free_port()
    with running([program("moto_server"), "-H", "127.0.0.1", "-p", port], port, tmp_path_factory.mktemp("moto")) as url:
        yield url


@pytest.fixture(scope="session")
def rclone(tmp_path_factory):
    """A second implementation of S3, which checks signatures."""
    command, port, folder = program("rclone"), free_port(), tmp_path_factory.mktemp("rclone")
    if b"s3 " not in subprocess.run([command, "serve", "--help"], capture_output=True, check=False).stdout:
        pytest.skip("this rclone is older than 1.65, and cannot serve S3; see .ci/servers")
    (folder / "root").mkdir()
    options = ["--addr", f"127.0.0.1:{port}", "--auth-key", "dummy-id,dummy-secret", "--dir-cache-time", "0s"]
    with running([command, "serve", "s3", folder / "root", *options], port, folder) as url:
        storage = {"endpoint": url, "access_key_id": "dummy-id", "secret_access_key": "dummy-secret"}
        yield SimpleNamespace(root=folder / "root", storage=storage)


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    port, key = free_port(), "ZHVtbXkta2V5"
    command = [program("env"), f"AZURITE_ACCOUNTS=account:{key}", program("azurite-blob"), "--blobPort", port]
    options = ["--blobHost", "127.0.0.1", "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    with running([*command, *options], port, tmp_path_factory.mktemp("azurite")) as url:
        yield SimpleNamespace(endpoint=f"{url}/account", key=key)
