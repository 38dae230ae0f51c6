"""A loopback file server with delays and faults, for the tests and for benchmarks/remote.py."""

import argparse
import os
import random
import re
import socket
import ssl
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    port: int
    time: float = field(default_factory=time.monotonic)
    sent: int = 0

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2]))


@dataclass
class Reply:
    """Sent in place of a file."""

    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Send:
    """A file, by default the one asked for. After `after` bytes of the body, or before the headers, it may fail."""

    path: Path | None = None
    headers: dict = field(default_factory=dict)
    fault: str | None = None
    after: int | None = None


def random_faults(share, seed=0):
    """A rule that fails, cuts or stalls this share of the requests."""
    rng = random.Random(seed)

    def rule(request):
        if rng.random() >= share:
            return None
        after = rng.choice([None, 0, rng.randrange(2000), rng.randrange(200_000)])
        return rng.choice(
            [Reply(rng.choice([429, 500, 502, 503])), Send(fault="cut", after=after), Send(fault="stall", after=after)]
        )

    return rule


class Server(ThreadingHTTPServer):
    """`rule` sees each request first, and may return a `Reply` or a `Send`."""

    request_queue_size = 512
    daemon_threads = False

    def __init__(self, root, *, delay=0.0, rate=None, rule=None, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.delay, self.rate, self.rule, self.tls = Path(root), delay, rate, rule, tls
        self.ranges = self.lengths = self.validators = True
        self.longest_range, self.slice = None, 1 << 18
        self.requests, self.connections = [], set()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"

    def __enter__(self):
        self.thread = threading.Thread(target=self.serve_forever, args=(0.01,))
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.thread.join()
        for connection in list(self.connections):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.server_close()

    def get_request(self):
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        self.connections.add(connection)
        return connection, address

    def close_request(self, connection):
        super().close_request(connection)
        self.connections.discard(connection)

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError | ssl.SSLError):
            super().handle_error(*arguments)

    @property
    def sent(self):
        return sum(request.sent for request in self.requests)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.record = Request(self.command, self.path, self.headers, self.client_address[1])
        self.server.requests.append(self.record)
        time.sleep(self.server.delay)
        answer = (self.server.rule and self.server.rule(self.record)) or Send()
        if isinstance(answer, Send):
            self.send_file(answer)
        else:
            self.send_reply(answer)

    do_HEAD = do_POST = do_PUT = do_GET

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def send_reply(self, reply):
        self.start(reply.status, {"Content-Length": len(reply.body), **reply.headers})
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    def send_file(self, send):
        server = self.server
        path = send.path or server.root / self.record.path.lstrip("/")
        if send.fault and send.after is None:
            return self.fail(send.fault)
        if not path.is_file():
            return self.send_reply(Reply(404))
        stat, status, headers = path.stat(), 200, {}
        start, stop = 0, stat.st_size
        if server.validators:
            headers["ETag"] = f'"{stat.st_mtime_ns:x}"'
            headers["Last-Modified"] = formatdate(stat.st_mtime, usegmt=True)
        if server.ranges:
            headers["Accept-Ranges"] = "bytes"
        if server.ranges and (match := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            start = int(match[1]) if match[1] else max(0, stop - int(match[2]))
            stop = min(stop, int(match[2]) + 1) if match[1] and match[2] else stop
            stop = min(stop, start + (server.longest_range or stop))
            if start >= stop:
                return self.send_reply(Reply(416, headers={"Content-Range": f"bytes */{stat.st_size}"}))
            status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{stat.st_size}"
        headers |= {"Content-Length": stop - start} if server.lengths else {"Transfer-Encoding": "chunked"}
        self.start(status, headers | send.headers)
        if self.command == "HEAD":
            return None
        self.send_body(path, start, min(stop - 1, start + send.after) if send.fault else stop)
        if send.fault:
            return self.fail(send.fault)
        return None if server.lengths else self.wfile.write(b"0\r\n\r\n")

    def send_body(self, path, start, stop):
        server, began = self.server, time.monotonic()
        with open(path, "rb") as file:
            for offset in range(start, stop, server.slice):
                count = min(server.slice, stop - offset)
                if server.rate:
                    time.sleep(max(0, began + (offset + count - start) / server.rate - time.monotonic()))
                self.record.sent += count
                if server.lengths and server.tls:
                    self.connection.sendfile(file, offset, count)
                elif server.lengths:
                    os.sendfile(self.connection.fileno(), file.fileno(), offset, count)
                else:
                    file.seek(offset)
                    self.wfile.write(b"%x\r\n%b\r\n" % (count, file.read(count)))

    def fail(self, fault):
        self.close_connection = True
        if fault == "stall":
            self.rfile.read(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serves a folder, and prints its URL, until its input is closed.")
    parser.add_argument("folder")
    parser.add_argument("--delay", type=float, default=0, help="seconds before each reply")
    parser.add_argument("--rate", type=float, help="bytes a second for each connection")
    parser.add_argument("--faults", type=float, default=0, help="the share of requests that fail, are cut or stall")
    given = parser.parse_args()
    with Server(given.folder, delay=given.delay, rate=given.rate, rule=random_faults(given.faults)) as served:
        print(served.url, flush=True)
        sys.stdin.read()
