"""`probe`, and a user's function as a decoder."""

import io
from collections import namedtuple

import numpy as np
import pytest
import soundfile
import torch

import streamload as sl
from tests.media.test_video import make
from tests.storage.server import Reply, Server
from tests.support import batches, through_json


def seconds_of(number):
    return (8001 + 801 * number) / 8000


@pytest.fixture
def sounds(tmp_path):
    for number in range(40):
        soundfile.write(tmp_path / f"{number:02}.wav", np.zeros(8001 + 801 * number), 8000)
    return tmp_path


def test_probed_seconds_serve_filters_and_buckets_and_resume(sounds):
    audio = {"path": sl.Audio(duration=10, offset=0)}

    def loader():
        data = sl.files(sounds).probe(audio).filter(lambda row: row["path_seconds"] < 4).decode(audio)
        sampler = sl.BucketSampler("path_seconds", max_tokens=8.0)
        return sl.Loader(data, sampler=sampler, collate={"path": sl.Pad(lengths=True)}, shuffle=True)

    found = list(loader())
    assert sorted(n for batch in found for n in batch["path_lengths"].tolist()) == list(range(8001, 32_000, 801))
    assert all(batch["path"].numel() <= 64_000 for batch in found)
    assert all(torch.allclose(batch["path_seconds"].float() * 8000, batch["path_lengths"].float()) for batch in found)
    first, second = loader(), loader()
    head = batches(first, 2)
    second.load_state_dict(through_json(first.state_dict()))
    assert head + batches(second) == batches(loader())


def test_half_precision_batches_do_not_round_what_filters_and_samplers_see(sounds):
    def order(dtype):
        data = sl.files(sounds).probe({"path": sl.Audio()})
        sampler = sl.BucketSampler("path_seconds", max_tokens=2 * seconds_of(20) - 1e-4)
        return [batch["path"] for batch in sl.Loader(data, sampler=sampler, dtype=dtype)]

    assert order(torch.bfloat16) == order(None)


def test_probe_tells_the_whole_file_and_keeps_the_length(sounds):
    data = sl.files(sounds).probe({"path": sl.Audio(rate=100, offset=0.5, duration=0.1)})
    assert [row["path_seconds"] for row in data] == list(map(seconds_of, range(40)))
    assert len(sl.Loader(data, batch_size=8)) == 5 and data.count() == 40 and len(list(data.take(3))) == 3
    assert "probe(path=Audio)" in repr(data)


def test_a_turned_video_is_probed_upright_in_tuples_and_lists():
    turned, pair = make(matrix=(0, 1, -1, 0), count=5), namedtuple("Pair", "clip label")
    (row,) = sl.wrap([pair(turned, 3)]).probe({"clip": sl.Video()})
    assert row == {"clip": turned, "label": 3, "clip_height": 96, "clip_width": 64, "clip_seconds": pytest.approx(0.2)}
    (row,) = sl.wrap([{"clips": [turned, make()]}]).probe({"clips": sl.Video()})
    assert row["clips_height"].tolist() == [96, 64]


def test_a_bad_header_is_named_or_skipped(sounds):
    (sounds / "07.wav").write_bytes(b"RIFF and nothing")
    with pytest.raises(sl.ShardError, match=r"07\.wav, in field 'path' of file 7"):
        list(sl.files(sounds).probe({"path": sl.Audio()}))
    loader = sl.Loader(sl.files(sounds).probe({"path": sl.Audio()}, on_error="skip"), batch_size=13)
    assert [len(batch["path"]) for batch in loader] == [13, 13, 13] and loader.stats().skipped == 1


def test_probing_remote_files_fetches_their_starts_and_head_only_a_few(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(2_000_000), 8000)
    with Server(tmp_path) as server:
        data = sl.wrap([{"a": f"{server.url}/long.wav?{n}"} for n in range(100)]).probe({"a": sl.Audio()})
        assert [row["a_seconds"] for row in data.head(2)] == [250, 250]
        assert server.sent < 300_000


def test_probe_refuses_what_has_no_header(sounds):
    with pytest.raises(TypeError, match=r"must be Audio\(\), Image\(\) or Video\(\), not"):
        sl.files(sounds).probe({"path": np.load})
    with pytest.raises(ValueError, match="probe before decode"):
        sl.files(sounds).decode({"path": sl.Audio()}).probe({"path": sl.Audio()})


def npz(number):
    np.savez(out := io.BytesIO(), x=np.full((2, 3), number, np.float32), y=np.arange(4) + number)
    return out.getvalue()


@pytest.mark.parametrize("processes", [0, 1])
def test_a_function_decodes_bytes_paths_and_urls(processes, tmp_path):
    (tmp_path / "1.npz").write_bytes(npz(1))
    (tmp_path / "2.npz").write_bytes(npz(2))
    with Server(tmp_path) as server:
        values = [npz(0), str(tmp_path / "1.npz"), b"junk", f"{server.url}/2.npz", f"{server.url}/missing.npz"]
        data = sl.wrap([{"f": each} for each in values]).decode({"f": np.load}, on_error="skip", processes=processes)
        (batch,) = loader = sl.Loader(data, batch_size=5)
    assert batch["f"]["x"][:, 0, 0].tolist() == [0, 1, 2] and batch["f"]["y"].shape == (3, 4)
    assert loader.stats().skipped == 2


def test_a_functions_dict_is_collated_also_in_stored_rows(tmp_path):
    data = sl.wrap([{"f": npz(number)} for number in range(3)]).save(tmp_path / "saved").decode({"f": np.load})
    (batch,) = sl.Loader(data, batch_size=3)
    assert batch["f"]["x"][:, 0, 0].tolist() == [0, 1, 2]


def test_a_functions_error_names_the_file(tmp_path):
    (tmp_path / "a.npz").write_bytes(npz(0))
    with pytest.raises(sl.ShardError, match=r"a\.npz, in field 'path' of file 0.*<lambda> raised KeyError"):
        list(sl.files(tmp_path).decode({"path": lambda file: np.load(file)["z"]}))
    with pytest.raises(sl.ShardError, match="returned None"):
        list(sl.files(tmp_path).decode({"path": lambda file: None}))
    with pytest.raises(TypeError, match="or a function of an open file"):
        sl.files(tmp_path).decode({"path": sl.Image})


def test_a_function_reads_ranges_through_the_cache_and_cannot_hide_the_stores_error(tmp_path):
    def last_bytes(file):
        file.seek(-3, io.SEEK_END)
        return list(file.read())

    (tmp_path / "big.raw").write_bytes(bytes(5_000_000) + b"abc")
    with Server(tmp_path) as server:
        data = sl.files(f"{server.url}/big.raw", cache=tmp_path / "cache").decode({"path": last_bytes})
        assert list(data) == list(data) == [{"path": [97, 98, 99]}]
        assert server.sent < 20_000
        server.rule = lambda request: (
            None if request.headers.get("Range", "bytes=0-").startswith("bytes=0-") else Reply(403)
        )
        with pytest.raises(sl.StorageError, match="403"):
            list(sl.files(f"{server.url}/big.raw").decode({"path": last_bytes}, on_error="skip"))
