"""What `by=` measures is a length, and `max_tokens` bounds the padded batch."""

import numpy as np
import pytest

import streamload as sl
from tests.support import ids

ROWS = [{"id": i, "seconds": 1.5 + i, "text": "ab " * (1 + i), "tokens": [1] * (1 + i)} for i in range(12)]
USES = {
    "sampler": lambda data, by: sl.Loader(data, sampler=sl.BucketSampler(by, max_tokens=40)),
    "mix": lambda data, by: sl.Loader(sl.mix([data, data], weights=[1, 1], by=by), batch_size=4),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    "by",
    [
        lambda row: (row["seconds"], len(row["text"])),
        lambda row: [row["seconds"], len(row["text"])],
        lambda row: np.array([len(row["tokens"]), len(row["text"])]),
        lambda row: np.shape(row["tokens"]),
        lambda row: (row["tokens"], row["text"]),
        lambda row: row["seconds"] > 3,
        lambda row: {row["seconds"]},
    ],
)
def test_a_function_that_gives_no_plain_length_is_refused(use, by):
    with pytest.raises(sl.FieldError, match=r"function given as by= gives no length .*return one number"):
        list(USES[use](ROWS, by))


@pytest.mark.parametrize(
    "by", [lambda row: row["tokens"], lambda row: row["text"].split(), lambda row: tuple(row["tokens"])]
)
def test_a_function_may_give_a_sequence(by):
    assert [len(batch["id"]) for batch in USES["sampler"](ROWS, by)] == [6, 4, 2]


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_also_a_short_one_that_the_sample_has(kind):
    rows = [{"id": i, "tokens": kind([1, 2])} for i in range(30)]
    assert [len(batch["id"]) for batch in USES["sampler"](rows, lambda row: row["tokens"])] == [20, 10]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("by", ["path", lambda row: row["path"]])
@pytest.mark.parametrize("path", ["my clips/{}.WAV", "s3://bucket/{}.npy", "feats.ark:{}"])
def test_a_path_is_not_measured_by_its_letters(use, by, path):
    data = sl.wrap([{"path": path.format(i)} for i in range(8)]).map(lambda row: {"wave": [0.5]}, late=True)
    with pytest.raises(sl.FieldError, match=r"is a file's name.*stored length"):
        list(USES[use](data, by))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("value", ["clip-7", b"encoded"])
def test_nor_is_anything_that_a_late_map_replaces(use, value):
    data = sl.wrap([{"audio": value}] * 8).map(lambda row: {"audio": np.zeros(900)}, late=True)
    with pytest.raises(sl.FieldError, match=r"'audio' of .* letters or bytes, and then a late map replaced it"):
        list(USES[use](data, "audio"))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    "late", [lambda row: {"id": row["id"], "words": [1]}, lambda row: row | {"text": list(row["text"].encode())}]
)
def test_text_may_be_measured_before_a_late_map_tokenises_it_to_another_field_or_the_same_length(use, late):
    assert len(set(ids(USES[use](sl.wrap(ROWS).map(late, late=True), "text")))) >= 11


@pytest.mark.parametrize("use", USES)
def test_an_id_is_not_measured_in_place_of_what_a_late_map_loads_for_it(use):
    data = sl.wrap([{"id": i, "key": f"utt{i}", "smiles": "c1cc1" + "C" * i} for i in range(12)])
    with pytest.raises(sl.FieldError, match=r"letters of 'utt\d+', but late steps made 'wave'.*stored length"):
        list(USES[use](data.map(lambda row: {"wave": np.ones(900 + row["id"])}, late=True), "key"))
    for tokens in (lambda text: [0, *text.encode(), 0], lambda text: [0] * 512):
        tokenised = data.map(lambda row, tokens=tokens: row | {"tokens": tokens(row["smiles"])}, late=True)
        assert len(set(ids(USES[use](tokenised, "smiles")))) >= 11


def test_channels_that_vary_do_not_hide_the_length():
    rows, collate = recordings(lambda n: (1 + n % 2, n)), {"x": sl.Pad(axes=(0, 1)), "y": None}
    found = list(sl.Loader(rows, sampler=sl.BucketSampler("x", max_tokens=100), collate=collate))
    assert 60 < max(len(batch["x"]) * batch["x"].shape[-1] for batch in found) <= 100
    with pytest.raises(sl.FieldError, match=r"a longer axis than the first varies; return one number"):
        list(sl.Loader(rows, sampler=sl.BucketSampler(lambda row: row["x"], max_tokens=100), collate=collate))


def recordings(shape):
    lengths = np.random.default_rng(0).integers(3, 30, 60).tolist()
    return [{"id": i, "x": np.ones(shape(n)), "y": np.ones(shape(33 - n)), "end": 1} for i, n in enumerate(lengths)]


@pytest.mark.parametrize(
    ("shape", "rule", "axis"),
    [
        (lambda n: (2, n), sl.Pad(axes=-1), -1),
        (lambda n: (2, n), sl.Pad(axes=1, multiple=16), -1),
        (lambda n: (2, n), sl.Concat("x", "y", axes=-1), -1),
        (lambda n: (n, 3), sl.Pad(axes=(0, 1), multiple=(16, 1)), 1),
        (lambda n: n, sl.Pad(multiple=16), 1),
        (lambda n: n, sl.Pad(length=40), 1),
        (lambda n: n, sl.Concat("x", "y", "end"), 1),
    ],
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_budget_holds_for_the_padded_batch(shape, rule, axis, shuffle):
    sampler = sl.BucketSampler("x", max_tokens=100)
    found = list(sl.Loader(recordings(shape), sampler=sampler, collate={"x": rule, "y": None}, shuffle=shuffle))
    assert sorted(ids(found)) == list(range(60))
    assert 60 < max(len(batch["x"]) * batch["x"].shape[axis] for batch in found) <= 100


def test_an_axis_that_is_named_or_comes_before_a_late_map_must_be_the_one_that_varies():
    rows = recordings(lambda n: (2, n))
    for data, axis in ((rows, 0), (sl.wrap(rows).map(dict, late=True), None)):
        sampler = sl.BucketSampler("x", max_tokens=100, axis=axis)
        with pytest.raises(sl.FieldError, match=r"every row counts as 2 long.*axis=-1"):
            list(sl.Loader(data, sampler=sampler, collate={"x": sl.Pad(axes=-1), "y": None}))
