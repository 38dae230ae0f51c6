"""Mistakes with media that would otherwise give wrong batches in silence, or an error without its cause."""

import io
import json

import numpy as np
import PIL.Image
import pytest
import soundfile
import torch

import streamload as sl
from tests.media.test_files import made


def wav(rate=8000, samples=80):
    soundfile.write(file := io.BytesIO(), np.zeros(samples), rate, format="WAV")
    return file.getvalue()


@pytest.fixture(params=["read", "wrap"])
def manifest(request, tmp_path):
    """Makes a data set of these rows, each with a recording's path in `path`."""

    def make(rows):
        rows = [{"path": str(made(tmp_path, ["a.wav"], wav()) / "a.wav"), **row} for row in rows]
        (tmp_path / "m.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return sl.read(tmp_path / "m.jsonl") if request.param == "read" else sl.wrap(rows)

    return make


def by_length(data, by):
    return sl.Loader(data, sampler=sl.BucketSampler(by, max_tokens=160))


def test_a_field_is_not_measured_before_it_is_decoded():
    data = sl.wrap([{"a": {"bytes": wav(), "samples": 80}}] * 4).decode({"a": sl.Audio()})
    for by in ("a", "a.bytes"):
        with pytest.raises(ValueError, match=r"before it is decoded.*sl\.duration\('a'\)"):
            by_length(data, by)
    with pytest.raises(ValueError, match="mix measures 'a' before"):
        sl.mix([data, data], weights=[1, 1], by="a")
    assert [batch["a"].shape for batch in by_length(data, "a.samples")] == [(2, 80)] * 2
    assert len(list(sl.Loader(data, sampler=sl.GroupSampler("a", batch_size=4)))) == 1


@pytest.mark.parametrize("by", ["audio", sl.duration("audio")])
def test_a_sampler_is_said_to_run_before_late_steps(by):
    data = sl.wrap([{"a": wav()}]).decode({"a": sl.Audio()})
    with pytest.raises(ValueError, match=r"runs before decode.*name 'a'"):
        by_length(data.rename({"a": "audio"}), by)
    with pytest.raises(sl.FieldError, match="runs before any decode or late map"):
        list(by_length(data.map(lambda sample: {"audio": sample["a"]}), by))


def test_an_offset_that_was_removed_is_an_error_and_one_that_is_never_seen_a_warning(manifest):
    data, cut = manifest([{}] * 5 + [{"offset": 0.005}]), {"path": sl.Audio(offset="offset")}
    for without in (data.select("path"), data.rename({"offset": "start"}), data.select("path").filter(bool)):
        with pytest.raises(ValueError, match="reads the field 'offset'"):
            without.decode(cut)
    assert [batch["path"].shape[1] for batch in sl.Loader(data.decode(cut), batch_size=1)] == [80] * 5 + [40]
    assert len(data.select("path").map(lambda row: row | {"offset": 0.005}).decode(cut).head(1)[0]["path"]) == 40
    loader = sl.Loader(data.decode({"path": sl.Audio(offset="ofset")}), batch_size=2)
    with pytest.warns(UserWarning, match="'ofset'.*the samples have 'path', 'offset'") as caught:
        list(loader), list(loader)
    assert len(caught) == 1


def test_skipping_every_file_is_not_silent(caplog):
    lost = sl.wrap([{"a": "nowhere.wav"}] * 3).decode({"a": sl.Audio()}, on_error="skip")
    for steps in (None, 2):
        with pytest.raises(sl.ShardError, match=r"skipped every sample.*root="):
            list(sl.Loader(lost, batch_size=2, steps=steps))
    assert "root=" in caplog.messages[0]
    with pytest.warns(UserWarning, match="skipped every sample"):
        assert list(lost) == []


def test_fields_that_are_not_decoded_are_typed_as_without_decode(manifest):
    data = manifest(
        [{"n": 1, "seconds": 1, "offset": 0}, {"n": 2, "seconds": 0.5}, {"n": 3, "seconds": 2, "offset": 0}]
    )
    for finish in (lambda each: each, lambda each: each.rename({"seconds": "s"})):
        plain, decoded = (
            list(sl.Loader(finish(each), sampler=sl.BucketSampler("n", batch_size=1)))
            for each in (data, data.decode({"path": sl.Audio()}))
        )
        assert [batch["offset"] for batch in decoded] == [[0], [None], [0]]
        for expected, batch in zip(plain, decoded, strict=True):
            assert all(repr(batch[name]) == repr(expected[name]) for name in expected if name != "path")
    selected = data.decode({"path": sl.Audio()}).select("path", "seconds")
    loader = sl.Loader(selected, sampler=sl.BucketSampler("n", batch_size=1))
    assert [batch["seconds"].dtype for batch in loader] == [torch.float64] * 3


def test_a_dotted_path_gives_a_tensor(manifest, tmp_path):
    data = manifest([{"a": {"p": str(tmp_path / "a.wav")}}] * 4).decode({"a.p": sl.Audio()})
    for each in (data, data.map(dict)):
        assert [batch["a.p"].shape for batch in sl.Loader(each, batch_size=2)] == [(2, 80)] * 2


@pytest.mark.parametrize("path", ["", "*/*.wav", "cat/1.wav"])
def test_read_on_media_names_files(tmp_path, path):
    with pytest.raises((ValueError, FileNotFoundError), match=r"sl\.files"):
        sl.read(made(tmp_path, ["cat/1.wav", "cat/2.wav"], wav()) / path)


def test_a_value_that_cannot_be_decoded_is_explained():
    with pytest.raises(sl.ShardError, match=r"of the type Image.*decode=False"):
        list(sl.wrap([{"a": PIL.Image.new("RGB", (2, 2))}]).decode({"a": sl.Image()}))
    with pytest.raises(sl.ShardError, match=r"it is missing; the sample has 'cls', 'flac'$"):
        list(sl.wrap([{"wav": wav(), "cls": 0}, {"flac": b"", "cls": 1}]).decode({"wav": sl.Audio()}))


@pytest.mark.parametrize("other", [(3, 3, 4, 4), (2, 3, 4, 5)])
def test_clips_that_differ_are_told_how_to_be_normalized(other):
    clips = [{"a": torch.zeros(shape, dtype=torch.uint8)} for shape in ((2, 3, 4, 4), other)]
    with pytest.raises(sl.FieldError, match="frames="):
        list(sl.Loader(clips, batch_size=2, collate={"a": sl.Stack(normalize=(0.5, 0.5))}))


def test_different_rates_draw_one_warning():
    data = sl.wrap([{"a": wav(rate)} for rate in (8000, 48000, 16000)])
    with pytest.warns(UserWarning, match="8000 and 48000 Hz") as caught:
        list(sl.Loader(data.decode({"a": sl.Audio()}), batch_size=1, workers=1))
    assert len(caught) == 1 and len(list(data.decode({"a": sl.Audio(rate=8000)}))) == 3
