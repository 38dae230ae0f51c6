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


def test_an_offset_that_no_sample_has_is_an_error(manifest):
    data, cut = manifest([{}] * 5 + [{"offset": 0.005}]), {"path": sl.Audio(offset="offset")}
    for without in (data.select("path"), data.rename({"offset": "start"}), data.select("path").filter(bool)):
        with pytest.raises(ValueError, match=r"reads the field 'offset'.*keep it until after decode"):
            without.decode(cut)
    assert [batch["path"].shape[1] for batch in sl.Loader(data.decode(cut), batch_size=1)] == [80] * 5 + [40]
    assert len(data.select("path").map(lambda row: row | {"offset": 0.005}).decode(cut).head(1)[0]["path"]) == 40
    for option in ("offset", "duration", "channel"):
        mistyped = data.decode({"path": sl.Audio(**{option: "ofset"})})
        for first in (mistyped, sl.Loader(mistyped, batch_size=2)):
            with pytest.raises(sl.FieldError, match=r"'ofset', but the samples have 'path', 'offset'"):
                next(iter(first))


def test_an_offset_may_be_far_into_a_source_or_in_another_source_of_a_mix():
    whole, part, cut = {"a": wav()}, {"a": wav(), "offset": 0.005}, {"a": sl.Audio(offset="offset")}
    assert len(sl.wrap([whole] * 3000 + [part]).decode(cut).head(1)[0]["a"]) == 80
    together = sl.mix([sl.wrap([whole] * 2), sl.wrap([part] * 2)], weights=[1, 1]).decode(cut)
    assert sorted(len(sample["a"]) for sample in together) == [40, 40, 80, 80]
    apart = sl.mix([sl.wrap([each] * 2).decode(dict(cut)) for each in (whole, part)], weights=[1, 1])
    for data in (apart, sl.wrap(iter([whole] * 2)).decode(cut)):
        with pytest.raises(sl.FieldError, match="reads the field 'offset'"):
            list(sl.Loader(data, batch_size=4))


def test_skipping_every_file_of_a_source_is_an_error():
    def skipping(rows):
        return sl.wrap(rows).decode({"a": sl.Audio()}, on_error="skip")

    bad, good = {"a": "nowhere.wav"}, {"a": wav()}
    lost, rank = skipping([bad] * 4), sl.Ranks(rank=0, world_size=2, uneven="exact")
    mixed = sl.mix([lost, skipping([good] * 4)], weights=[1, 1])
    loaders = [sl.Loader(lost, batch_size=2, **options) for options in ({}, {"steps": 2}, {"ranks": rank})]
    loaders += [sl.Loader(mixed, batch_size=2), sl.Loader(skipping(iter([bad] * 4)), batch_size=2)]
    for each in (lost, *loaders, skipping(iter([bad] * 1100))):
        with pytest.raises(sl.ShardError, match=r"skipped every sample.*root="):
            list(each)
    assert len(list(loader := sl.Loader(skipping([bad] * 70 + [good]), batch_size=2))) == 1
    assert loader.stats().skipped == 70
    assert list(sl.Loader(skipping([bad, good]), batch_size=1, ranks=rank)) == []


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


def test_different_rates_in_one_batch_are_an_error():
    rows = [{"a": wav(rate), "rate": rate} for rate in (8000, 48000) * 2]
    data = sl.wrap(rows).decode({"a": sl.Audio()}, on_error="skip")
    mixed = sl.mix([sl.wrap([row]).decode({"a": sl.Audio()}) for row in rows[:2]], weights=[1, 1])
    listed = sl.wrap([{"a": [wav(8000), wav(48000)]}]).decode({"a": sl.Audio()})
    for each in (data, mixed, listed):
        with pytest.raises(sl.FieldError, match=r"8000 and 48000 Hz in one batch.*Audio\(rate=\)"):
            list(sl.Loader(each, batch_size=2))
    with pytest.warns(UserWarning, match="8000 and 48000 Hz") as caught:
        assert len(list(sl.Loader(data, sampler=sl.GroupSampler("rate", batch_size=2)))) == 2
    assert len(caught) == 1
    assert len(list(sl.Loader(sl.wrap(rows).decode({"a": sl.Audio(rate=8000)}), batch_size=2))) == 2


@pytest.mark.parametrize("options", [{}, {"crop": "random"}, {"flip": True}])
def test_a_mask_that_would_not_follow_its_image_is_an_error(options):
    decoders = {"image": sl.Image(size=4, crop="random", flip=True), "mask": sl.Image(size=4, mode="P", **options)}
    with pytest.raises(sl.FieldError, match="give both the same crop= and flip="):
        list(sl.wrap([{"image": b"", "mask": b""}]).decode(decoders))
