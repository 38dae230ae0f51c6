"""Loopback servers that behave like a distant store: each reply waits, and each connection has a limited speed."""

import getpass
import http.client
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

DELAY, RATE = 0.03, 20_000_000
FAULTY_SERVER = Path(__file__).parents[1] / "tests" / "storage" / "server.py"


class Link(NamedTuple):
    url: str
    process: psutil.Process

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    def probe(self, path, size):
        """The seconds to the first byte of a range, and its bytes a second after that."""
        with closing(http.client.HTTPConnection(self.url.removeprefix("http://"))) as connection:
            start = time.perf_counter()
            connection.request("GET", path, headers={"Range": f"bytes=0-{size - 1}"})
            reply, first = connection.getresponse(), time.perf_counter()
            return first - start, len(reply.read()) / (time.perf_counter() - first)


@contextmanager
def nginx(folder):
    """It uses `sendfile`, so it takes little of the two cores. The wait needs Debian's `libnginx-mod-http-echo`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    # nginx limits the rate between two calls of sendfile, so without small ones a short range would have no limit.
    (config := Path(folder, "nginx.conf")).write_text(f"""
        load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
        daemon off; master_process off; user {getpass.getuser()}; pid {folder}/pid; error_log stderr;
        events {{ worker_connections 4096; }}
        http {{
            access_log off; sendfile on; sendfile_max_chunk 200000; keepalive_requests 100000; {temporary}
            server {{
                listen 127.0.0.1:{port} backlog=4096; root {folder};
                location / {{ echo_sleep {DELAY}; echo_exec @file; }}
                location @file {{ limit_rate {RATE}; }}
            }}
        }}""")
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    with subprocess.Popen([program, "-p", folder, "-c", config, "-e", "stderr"]) as process:
        try:
            while process.poll() is None and not Path(folder, "pid").exists():
                time.sleep(0.01)
            yield Link(f"http://127.0.0.1:{port}", psutil.Process(process.pid))
        finally:
            process.terminate()


@contextmanager
def faulty(folder, share):
    """The tests' server, which can also refuse, cut or stall a share of its replies."""
    command = [sys.executable, FAULTY_SERVER, folder, f"--delay={DELAY}", f"--rate={RATE}", f"--faults={share}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Link(process.stdout.readline().strip(), psutil.Process(process.pid))
