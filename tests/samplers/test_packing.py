"""Documents, alignment, a fixed number of segments and kept fields, against plain Python."""

import struct
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from tests.support import through_json

EOS = 1


def documents(lengths):
    """No token but `EOS` comes twice, and the last document lacks it."""
    stops = np.cumsum(lengths).tolist()
    found = [[*range(stop - size + 2, stop + 1), EOS] for stop, size in zip(stops, lengths, strict=True)]
    found[-1][-1] = stops[-1] + 1
    return found


def flat_file(path, found, header=b""):
    path.write_bytes(header + np.concatenate(found).astype("<u2").tobytes())
    return sl.read(path, format=None if header else "uint16")


def segments(batch, sampler):
    """The tokens of each segment that is not padding, after checking all that must hold for a batch."""
    tokens, borders = batch["tokens"].flatten().tolist(), batch["cu_seq_lens_q"].tolist()
    sizes = np.diff(borders).tolist()
    assert borders == batch["cu_seq_lens_k"].tolist()
    assert set(borders) >= set(range(0, sampler.batch_size * sampler.length + 1, sampler.length))
    assert batch["position_ids"].flatten().tolist() == [place for size in sizes for place in range(size)]
    if sampler.max_segments:
        assert (len(sizes), batch["max_length_q"]) == (sampler.max_segments, sampler.length)
    found = []
    for start, stop in pairwise(borders):
        if own := [token for token in tokens[start:stop] if token]:
            assert tokens[start:stop] == own + [0] * (-len(own) % sampler.align)
            found.append(own)
    return found


def reference(found, sampler):
    """The segments of each batch, when the documents are split in their order."""
    length, batches, rows = sampler.length, [], [[]]

    def used(row):
        return sum(len(piece) + -len(piece) % sampler.align for piece in row)

    for rest in found:
        while rest:
            room = length - used(rows[-1])
            tried = [*rows[:-1], [*rows[-1], rest[:room]]] if room else [*rows, [rest[:length]]]
            count = sum(len(row) + (used(row) < length) for row in tried) + sampler.batch_size - len(tried)
            if len(tried) > sampler.batch_size or count > (sampler.max_segments or count):
                batches, rows = [*batches, rows], [[]]
            else:
                rows, rest = tried, rest[room or length :]
    return [[piece for row in rows for piece in row] for rows in [*batches, rows]]


@st.composite
def samplers(draw, **fixed):
    align, batch_size = draw(st.sampled_from([1, 2, 4])), draw(st.integers(1, 4))
    options = {
        "length": 4 * draw(st.integers(1, 6)),
        "split": draw(st.booleans()),
        "too_long": draw(st.sampled_from(["cut", "drop"])),
        "max_segments": draw(st.none() | st.integers(batch_size + 1, batch_size + 6)),
        "eos": EOS,
    }
    return sl.PackSampler("tokens", batch_size=batch_size, align=align, **options | fixed)


LENGTHS = st.lists(st.integers(1, 12) | st.sampled_from([24, 300]), min_size=20, max_size=60)


@settings(max_examples=30)
@given(lengths=LENGTHS, sampler=samplers(split=True), pool=st.sampled_from([2000, "1MB"]), flat=st.booleans())
def test_split_documents_are_packed_as_plain_python_packs_them(tmp_path_factory, lengths, sampler, pool, flat):
    found = documents(lengths)
    rows = [{"tokens": sum(found[start : start + 3], [])} for start in range(0, len(found), 3)]  # noqa: RUF017
    data = flat_file(tmp_path_factory.mktemp("flat") / "a.bin", found) if flat else rows
    got, expected = (
        [segments(b, sampler) for b in sl.Loader(data, sampler=sampler, pool=pool)],
        reference(found, sampler),
    )
    assert [token for batch in got for piece in batch for token in piece] == np.concatenate(found).tolist()
    assert not any(EOS in piece[:-1] for batch in got for piece in batch)
    if pool == "1MB":  # In small pools, rows that have waited too long get a batch early.
        assert got == expected


@settings(max_examples=40)
@given(
    lengths=LENGTHS,
    sampler=samplers() | samplers(split=True, eos=None),
    shuffle=st.booleans(),
    worlds=st.tuples(st.integers(1, 3), st.integers(1, 3)),
)
def test_a_flat_file_loses_and_breaks_nothing_over_a_resize(tmp_path_factory, lengths, sampler, shuffle, worlds):
    found = documents([*lengths, *[3] * 200])
    data, got, states = flat_file(tmp_path_factory.mktemp("flat") / "a.bin", found), [], None
    for world, count in zip(worlds, (1, 10**6), strict=True):
        saved = []
        for rank in range(world):
            ranks = sl.Ranks(rank, world, uneven="exact")
            loader = sl.Loader(data, sampler=sampler, shuffle=shuffle, pool=2000, ranks=ranks)
            if states:
                loader.load_state_dict(through_json(states))
            if not (states and len(states) == world and states[rank]["epoch"]):
                got += [
                    piece for _, batch in zip(range(count), loader, strict=False) for piece in segments(batch, sampler)
                ]
            saved.append(loader.state_dict())
        states = saved
    if sampler.split:
        assert sorted(np.concatenate(got)) == sorted(np.concatenate(found))
    else:
        kept = [each[: sampler.length] for each in found if sampler.too_long == "cut" or len(each) <= sampler.length]
        assert sorted(got) == sorted(kept)


@settings(max_examples=30)
@given(lengths=LENGTHS, data=st.data())
def test_the_last_batch_is_dropped_or_filled_and_kept_fields_follow_the_segments(lengths, data):
    found = documents([size + 1 for size in lengths])
    rows = [{"tokens": each, "id": f"doc {number}"} for number, each in enumerate(found)]
    owners = {token: row["id"] for row in rows for token in row["tokens"]}
    options, got = vars(data.draw(samplers(keep="id"))), {}
    for last_batch in ("normal", "drop", "fill"):
        sampler = sl.PackSampler(**options | {"last_batch": last_batch})
        got[last_batch] = []
        if last_batch == "drop" and len(got["normal"]) < 2:  # An epoch without a batch is an error.
            continue
        for batch in sl.Loader(rows, sampler=sampler):
            got[last_batch].append(pieces := segments(batch, sampler))
            assert all(piece[0] == EOS or owners[piece[0]] == id for piece, id in zip(pieces, batch["id"], strict=True))
    if normal := got["normal"]:
        assert got["drop"] in (normal, normal[:-1])
        assert got["fill"][:-1] == normal[:-1]
        own, extra = got["fill"][-1][: len(normal[-1])], got["fill"][-1][len(normal[-1]) :]
        assert own == normal[-1]
        assert extra == ([piece for batch in normal for piece in batch] * sampler.batch_size)[: len(extra)]


def test_repeats_fill_the_last_batch_up_to_max_segments():
    sampler = sl.PackSampler("tokens", length=4, batch_size=4, max_segments=6, last_batch="fill")
    (batch,) = sl.Loader([{"tokens": [2, 3, 4]}], sampler=sampler)
    assert batch["tokens"].tolist() == [[2, 3, 4, 0], [2, 3, 4, 0], [0] * 4, [0] * 4]


def test_shuffled_slices_stay_whole_under_max_segments(tmp_path):
    data = sl.mix([flat_file(tmp_path / "a.bin", [range(100, 900)]), [{"tokens": [2] * 3}] * 100], weights=[1, 1])
    sampler = sl.PackSampler("tokens", length=8, batch_size=4, split=True, align=2, max_segments=5)
    got = [piece for batch in sl.Loader(data, sampler=sampler, shuffle=True) for piece in segments(batch, sampler)]
    assert sorted(piece for piece in got if piece[0] > 2) == np.arange(100, 900).reshape(-1, 8).tolist()


@pytest.mark.parametrize("kind", [list, bytes, np.array, torch.tensor])
def test_all_packed_fields_are_cut_where_the_first_has_eos(kind):
    rows = [{"tokens": kind(each), "labels": kind([7] * len(each))} for each in ([2, 1, 1, 3], [], [4, 1])]
    (batch,) = sl.Loader(rows, sampler=sl.PackSampler(["tokens", "labels"], length=10, batch_size=1, eos=1, align=2))
    assert batch["tokens"].tolist() == [[2, 1, 1, 0, 3, 0, 4, 1, 0, 0]]
    assert batch["labels"].tolist() == [[-100, 7, *[-100] * 5, 7, -100, -100]]


def test_an_llm_c_file_is_read_in_parts_that_fit_the_limit(tmp_path):
    found = documents([50] * 400)
    flat_file(tmp_path / "a.bin", found, struct.pack("<iiI", 20240520, 1, 20000).ljust(1024, b"\0"))
    data = sl.read(tmp_path / "a.bin", limits=sl.Limits(sample=4000)).rename({"tokens": "ids"})

    def load(**options):
        return list(sl.Loader(data, sampler=sl.PackSampler("ids", batch_size=8, **options), pool=16000))

    assert [row for batch in load(length=50, eos=EOS) for row in batch["ids"].tolist()] == found
    assert sum(int((batch["ids"] > 0).sum()) for batch in load(length=50, eos=0, split=True)) == 20000
    with pytest.raises(sl.ShardError, match="Is eos=0 the token"):
        load(length=50, eos=0)
    with pytest.raises(sl.FieldError, match="a document of 50 steps"):
        load(length=49, eos=EOS)
    with pytest.raises(sl.FieldError, match="are uint16"):
        load(length=50, eos=128001)


def test_split_reads_a_document_that_is_longer_than_a_border_may_move(tmp_path):
    tokens = np.arange(2, 200_002, dtype=np.int32)
    tokens[150_000] = EOS
    np.save(tmp_path / "a.npy", tokens)
    sampler = sl.PackSampler("tokens", length=1000, batch_size=10, split=True, eos=EOS)
    got = torch.cat(
        [b["tokens"].flatten() for b in sl.Loader(sl.read(tmp_path / "a.npy"), sampler=sampler, pool="1MB")]
    )
    assert got.tolist() == tokens.tolist()


def test_a_mix_weighs_documents_and_keeps_a_field_that_one_source_lacks(tmp_path):
    data = [flat_file(tmp_path / "a.bin", documents([4] * 2000)), [{"tokens": [2] * 8, "id": 0.1}] * 1000]
    sampler = sl.PackSampler("tokens", length=16, batch_size=4, eos=EOS, keep="id")
    loader = sl.Loader(sl.mix(data, weights=[1, 1], by="tokens"), sampler=sampler, steps=30, dtype=torch.float16)
    counts = Counter(id for batch in loader for id in batch["id"])
    assert counts.keys() == {None, 0.1}
    assert counts[None] == pytest.approx(2 * counts[0.1], abs=4)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "uint32"])
def test_packed_labels_are_int64(dtype):
    rows = [{"tokens": np.array([1, 2], dtype), "labels": np.array([1, 2], dtype)}]
    sampler = sl.PackSampler(["tokens", "labels"], length=3, batch_size=1)
    ((_, targets),) = sl.Loader(rows, sampler=sampler, collate=sl.Collate(targets="labels"))
    assert (targets["labels"].dtype, targets["labels"].tolist()) == (torch.int64, [[-100, 2, -100]])


def test_a_packed_model_compiles_once():
    rows = [{"tokens": each, "labels": each} for each in documents(np.random.default_rng(0).integers(1, 30, 300))]
    embedding, graphs = torch.nn.Embedding(8, 8), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    @torch.compile(backend=backend, dynamic=False, fullgraph=True)
    def loss(tokens, labels, position_ids, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k):
        hidden, places = embedding((tokens + position_ids).flatten() % 8), torch.arange(tokens.numel())
        queries, keys = ((places[:, None] >= borders).sum(1) for borders in (cu_seq_lens_q, cu_seq_lens_k))
        scores = (hidden @ hidden.T / (max_length_q + max_length_k)).masked_fill(queries[:, None] != keys, -torch.inf)
        return torch.nn.functional.cross_entropy(scores.softmax(1) @ hidden, labels.flatten().clamp(max=7))

    def load(**options):
        return list(sl.Loader(rows, sampler=sl.PackSampler(["tokens", "labels"], length=48, batch_size=2, **options)))

    assert len({(len(batch["cu_seq_lens_q"]), batch["max_length_q"]) for batch in load()}) > 8
    assert all(loss(**batch).isfinite() for batch in load(max_segments=12))
    assert len(graphs) == 1


@pytest.mark.parametrize("option", [{"eos": 0}, {"align": 2}, {"max_segments": 9}, {"keep": "id"}])
def test_a_state_with_other_options_is_refused(option):
    rows, sizes = [{"tokens": [2], "id": 0}], {"length": 4, "batch_size": 2}
    state = through_json(sl.Loader(rows, sampler=sl.PackSampler("tokens", **sizes)).state_dict())
    with pytest.raises(sl.StateError, match=f"the sampler's {next(iter(option))} was"):
        sl.Loader(rows, sampler=sl.PackSampler("tokens", **sizes, **option)).load_state_dict(state)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"align": 3}, "multiple of align"),
        ({"max_segments": 2}, "above batch_size"),
        ({"keep": "tokens"}, "has already"),
        ({"eos": -1}, "at least 0"),
    ],
)
def test_options_that_cannot_work_are_refused(option, message):
    with pytest.raises(ValueError, match=message):
        sl.PackSampler("tokens", length=4, batch_size=2, **option)


@pytest.mark.parametrize(
    ("tokens", "option", "message"),
    [("text", {"eos": 1}, "token ids"), ([[1, 2]], {"eos": 1}, "token ids"), ([2], {"keep": "id"}, "no field 'id'")],
)
def test_unfit_fields_are_named(tokens, option, message):
    with pytest.raises(sl.FieldError, match=message):
        list(sl.Loader([{"tokens": tokens}], sampler=sl.PackSampler("tokens", length=4, batch_size=2, **option)))


def test_an_eos_that_never_comes_is_a_warning(tmp_path, caplog):
    np.save(tmp_path / "a.npy", np.ones(500, np.uint16))
    list(
        sl.Loader(
            sl.read(tmp_path / "a.npy"), sampler=sl.PackSampler("tokens", length=8, batch_size=2, split=True, eos=7)
        )
    )
    assert "hold no eos=7" in caplog.text
