"""`Dataset.decode` and `duration`: how values reach a decoder, whatever it decodes."""

import functools
import http.server
import sys
import threading

import numpy as np
import pytest

import streamload as sl
from streamload.media.decoder import Decoder
from tests.support import batches, ids, through_json


class Raw(Decoder):
    """A file's bytes, with a second for each. One that begins with 255 is bad."""

    def __init__(self, root=None, noisy=False):
        super().__init__(root)
        self._noisy = noisy

    @property
    def random(self):
        return self._noisy

    def decode(self, encoded, fields, draws):
        if (values := np.frombuffer(encoded.read(), np.uint8))[0] == 255:
            raise ValueError("it is no sound")
        return values + int(100 * draws.number(0)) if self._noisy else values.copy()

    def seconds(self, encoded, fields):
        return float(len(self.decode(encoded, fields, None)))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a b").mkdir()
    for i in range(20):
        (tmp_path / "a b" / f"{i}#.raw").write_bytes(bytes([i] * (1 + i % 7)))
    return tmp_path


@pytest.fixture
def serve(folder):
    def start():
        class Handler(http.server.SimpleHTTPRequestHandler):
            def log_message(self, *_):
                tokens.append(self.headers["Authorization"])

        tokens = []
        servers.append(http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}", tokens

    servers = []
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def rows():
    return [{"id": i, "x": f"a b/{i}#.raw"} for i in range(20)]


def test_every_form_of_a_value_gives_the_same(folder, serve):
    path, data, (url, _) = folder / "a b" / "3#.raw", bytes([3] * 4), serve()
    forms = [data, bytearray(data), path, str(path), path.as_uri(), "a b/3#.raw", f"{url}/a%20b/3%23.raw"]
    forms += [{"bytes": data, "path": "gone.raw"}, {"bytes": None, "path": str(path)}]
    for root in (folder, url):
        decoded = sl.wrap([{"x": each} for each in forms]).decode({"x": Raw(root)})
        assert [row["x"].tolist() for row in decoded] == [[3] * 4] * len(forms)


def test_the_token_goes_to_the_data_sets_own_server_alone(folder, serve):
    (own, own_tokens), (other, other_tokens) = serve(), serve()
    (folder / "a.jsonl").write_text("".join(f'{{"x": "{url}/a%20b/1%23.raw"}}\n' for url in (own, other)))
    assert len(list(sl.read(f"{own}/a.jsonl", storage={"token": "secret"}).decode({"x": Raw()}))) == 2
    assert (set(own_tokens), set(other_tokens)) == ({"Bearer secret"}, {None})


@pytest.mark.parametrize("by_duration", [False, True])
def test_a_bad_file_is_named_or_skipped_and_counted(folder, by_duration):
    def loader(**options):
        sampler = sl.BucketSampler(sl.duration("x"), batch_size=4) if by_duration else sl.BatchSampler(4)
        return sl.Loader(sl.wrap(data).decode({"x": Raw(folder)}, **options), sampler=sampler)

    data = rows()
    (folder / data[5]["x"]).write_bytes(b"\xff")
    with pytest.raises(sl.ShardError, match=r"5#\.raw, in field 'x' of item 5 of the wrapped list: it is no sound"):
        list(loader())
    (folder / data[2]["x"]).unlink()
    with pytest.raises(FileNotFoundError, match=r"2#\.raw"):
        list(loader())
    data[9]["x"] = None
    assert sorted(ids(skipping := loader(on_error="skip"))) == [i for i in range(20) if i not in (2, 5, 9)]
    assert skipping.stats().skipped == 3


def test_a_budget_in_seconds_follows_each_sources_decoder(folder):
    inline = sl.wrap([{"id": 20 + i, "x": bytes([1] * (1 + i % 7))} for i in range(20)]).decode({"x": Raw()})
    data = sl.mix([sl.wrap(rows()).decode({"x": Raw(folder)}), inline], weights=[1, 1], stop="all")
    found = list(sl.Loader(data, sampler=sl.BucketSampler(sl.duration("x"), max_tokens=14)))
    assert set(ids(found)) == set(range(40)) and {batch["x"].numel() for batch in found} <= set(range(1, 15))
    assert len(found) < 20


def test_random_choices_repeat_and_resume_and_are_shared_by_a_samples_fields(folder):
    data = sl.wrap([{**row, "y": row["x"]} for row in rows()]).decode(dict.fromkeys("xy", Raw(folder, noisy=True)))
    whole, broken, restored = (sl.Loader(data, batch_size=3, shuffle=True, workers=n) for n in (1, 2, 3))
    expected, first = batches(whole), batches(broken, 2)
    restored.load_state_dict(through_json(broken.state_dict()))
    assert first + batches(restored) == expected != batches(whole)
    assert all(batch["x"] == batch["y"] for batch in expected)


def test_a_window_of_encoded_values_is_stacked():
    data = sl.wrap([{"x": bytes([i, i])} for i in range(3)]).windows(2).decode({"x": Raw()})
    assert [row["x"].tolist() for row in data] == [[[0, 0], [1, 1]], [[1, 1], [2, 2]]]


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"streamload\[media\]"):
        sl.Video()
