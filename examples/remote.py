"""Streams shards from a URL through a disk cache.

    python examples/remote.py [URL]

Without a URL, it writes a few shards and serves them from this machine.
"""

import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

import streamload as sl


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def sample_server(folder):
    rng = np.random.default_rng(0)
    with sl.Writer(folder, shard_size="1MB") as writer:
        for number in range(5000):
            writer.write({"id": number, "tokens": rng.integers(0, 50_000, rng.integers(10, 500), dtype=np.int32)})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def main():
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = sys.argv[1] if sys.argv[1:] else stack.enter_context(sample_server(scratch / "shards"))
        data = sl.read(url, cache=sl.Cache(scratch / "cache", limit="2GB"))
        loader = stack.enter_context(sl.Loader(data, batch_size=64, shuffle=True))
        for epoch in range(2):
            start = time.perf_counter()
            rows = sum(len(next(iter(batch.values()))) for batch in loader)
            print(f"epoch {epoch}: {rows:,} rows in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
