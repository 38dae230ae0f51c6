"""Packing of groups, `segment_ids`, and packing behind late steps."""

import io
from collections import Counter

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from tests.support import batches, write


def segments(batch, field="tokens"):
    """The values of each segment that is no padding, by `segment_ids`, which must agree with the other fields."""
    found, borders = [], set(batch["cu_seq_lens_q"].tolist())
    for line, (values, numbers) in enumerate(zip(batch[field], batch["segment_ids"], strict=True)):
        for number in range(1, numbers.max() + 1):
            (places,) = torch.where(numbers == number)
            assert batch["position_ids"][line, places].tolist() == list(range(len(places)))
            assert line * len(numbers) + int(places[0]) in borders
            found.append(values[places].tolist())
        assert not batch["tokens"][line][numbers == 0].any()
    return found


def grouped(lengths):
    groups = [[[10 * i + j + 1] * n for j, n in enumerate(own)] for i, own in enumerate(lengths)]
    return [{"id": i, "tokens": own, "labels": own} for i, own in enumerate(groups)]


def packer(**options):
    return sl.PackSampler(
        ["tokens", "labels"], **{"length": 8, "batch_size": 3} | options, groups=True, segment_ids=True, keep="id"
    )


@settings(max_examples=60)
@given(
    lengths=st.lists(st.lists(st.integers(1, 10), min_size=1, max_size=3), min_size=1, max_size=40),
    too_long=st.sampled_from(["cut", "drop"]),
    options=st.fixed_dictionaries({"align": st.sampled_from([1, 2]), "max_segments": st.sampled_from([None, 6])}),
    ending=st.sampled_from(["normal", "fill", "ranks"]),
    shuffle=st.booleans(),
)
def test_a_groups_sequences_follow_each_other_in_one_batch(lengths, too_long, options, ending, shuffle):
    rows, shuffle = grouped(lengths), shuffle and ending != "ranks"
    kept = [i for i, own in enumerate(lengths) if too_long == "cut" or max(own) <= 8]
    if len(kept) < 2 and ending == "ranks":
        return
    sampler = packer(too_long=too_long, last_batch="fill" if ending == "fill" else "normal", **options)
    # Without a shuffle, ranks cut their last batches smaller.
    loader = sl.Loader(
        rows, sampler=sampler, shuffle=shuffle, pool=3000, ranks=sl.Ranks(virtual=1 + (ending == "ranks"))
    )
    seen = Counter()
    for batch in loader:
        found, owners = segments(batch), list(batch["id"])
        assert [origin.row for origin in loader.origins()] == owners
        assert segments(batch, "labels") == [[-100, *each[1:]] for each in found]
        assert options["max_segments"] is None or len(batch["cu_seq_lens_q"]) == 7
        while found:
            group = [each[:8] for each in rows[owners[0]]["tokens"]]
            assert found[: len(group)] == group and owners[: len(group)] == owners[:1] * len(group)
            seen[owners[0]] += 1
            del found[: len(group)], owners[: len(group)]
    stats = loader.stats()
    assert sorted(seen) == kept and stats.rows == seen.total() == len(kept) + stats.repeated
    assert stats.truncated == sum(times for i, times in seen.items() if max(lengths[i]) > 8)
    assert stats.dropped == len(rows) - len(kept)


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
@pytest.mark.parametrize("lengths", [[[2, 2]] * 6, [[2, 3], [1, 1], [4, 4]] * 2], ids=["alike", "jagged"])
def test_stored_groups_are_packed_like_those_of_a_list(tmp_path, format, lengths):
    rows = grouped(lengths)
    assert batches(sl.Loader(write(tmp_path, rows, format), sampler=packer())) == batches(
        sl.Loader(rows, sampler=packer())
    )


def test_groups_fill_their_batches():
    lengths = np.random.default_rng(0).integers(20, 400, (600, 2)).tolist()
    list(loader := sl.Loader(grouped(lengths), sampler=packer(length=1024, batch_size=4), shuffle=True))
    assert loader.stats().padding < 0.08


def test_a_mix_weighs_a_group_by_all_its_tokens():
    sources = [sl.wrap(grouped([[1, 1]] * 500)).filter(lambda row: row["id"] >= 100), grouped([[4, 4], [3, 5]] * 200)]
    assert [each.weight for each in sl.mix(sources, weights="size", by="tokens").branches] == [0.2, 0.8]
    data = sl.mix(sources, weights=[1, 1], by="tokens")
    list(loader := sl.Loader(data, sampler=packer()))
    short, long = loader.stats().sources.values()
    assert (short.samples, short.tokens) == (400, 800) and long.tokens == 8 * long.samples == pytest.approx(800, abs=8)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (grouped([[1], [5, 5, 5, 5]]), {"too_long": "drop"}, r"item 1 .* \[5, 5, 5, 5\] steps, which can never fit"),
        (grouped([[1, 1, 1]]), {"max_segments": 5}, "never fit one batch .* max_segments=5"),
        (grouped([[1], [2, 9]]), {}, "item 1 .* has a sequence of 9 steps, more than length=8"),
        (grouped([[1], [2, 0]]), {}, "item 1 .* has an empty sequence"),
        ([{"id": 0, "tokens": [1, 2], "labels": [1, 2]}], {}, "'tokens' must be a list of sequences"),
        ([{"id": 0, "tokens": [[1], [2, 3]], "labels": [[1, 2], [3]]}], {}, r"sequences of \[1, 2\] and \[2, 1\]"),
        ([{**grouped([[2, 2]])[0], "attention_mask": [[1, 1], [1, 0]]}], {}, "is not all ones"),
    ],
)
def test_a_group_that_cannot_be_packed_is_named(rows, options, message):
    with pytest.raises(sl.FieldError, match=message):
        list(sl.Loader(rows, sampler=packer(**options)))


def png(shade):
    PIL.Image.new("L", (4, 2 + shade % 3), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def chats(count):
    """Sample `i` has the token `i + 1`, and images of that shade."""
    return [{"tokens": [i + 1] * (2 + i % 4), "images": [png(i + 1)] * (i % 3) * (i > 8)} for i in range(count)]


def with_patches(data, **options):
    data = data.decode({"images": sl.Image(mode="L")}, **options)
    return data.map(lambda row: {**row, "patches": [image[0] for image in row["images"]]})


def vision(data, **options):
    sampler = sl.PackSampler("tokens", length=10, batch_size=2, keep="patches", segment_ids=True)
    return sl.Loader(data, sampler=sampler, collate={"patches": sl.Cat(lengths=True)}, **options)


@pytest.mark.parametrize("mixed", [False, True])
def test_patches_follow_their_segments_and_a_skipped_sample_leaves_with_its_tokens(mixed):
    rows, seen = chats(60), []
    for bad in (10, 23, 59):
        rows[bad]["images"] = [b"no image"]
    data = with_patches(sl.wrap(rows), on_error="skip")
    loader = vision(sl.mix([data, [{"tokens": [200] * 3}] * 60], weights=[1, 1]) if mixed else data)
    for batch in loader:
        found, parts = segments(batch), batch["patches"].split(batch["patches_lengths"].tolist())
        assert batch["patches"].dtype == torch.uint8 and batch["patches"].shape[1:] == (4,)
        assert all((row[: int(row.count_nonzero())] > 0).all() for row in batch["segment_ids"])
        for (token, *_), patches, origin in zip(found, parts, loader.origins(), strict=True):
            assert len(patches) == (0 if token == 200 else len(rows[origin.row]["images"]) * (2 + token % 3))
            assert (patches == token).all()
        seen += [each for each in found if each[0] != 200]
    assert sorted(seen) == [row["tokens"] for i, row in enumerate(rows) if i not in (10, 23, 59)]
    assert loader.stats().skipped == 3
    if mixed:
        assert (loader.stats().sources[0].samples, loader.stats().sources[1].samples) == (57, loader.stats().rows - 57)


@pytest.mark.parametrize("format", ["parquet", "list", "mix"])
def test_a_null_or_missing_list_of_images_is_an_empty_one(tmp_path, format):
    rows = chats(30)[::-1]
    data = {
        "parquet": sl.read(write(tmp_path, [{**row, "images": row["images"] or None} for row in rows], shards=1)),
        "list": sl.wrap([{name: value for name, value in row.items() if value} for row in rows]),
        "mix": sl.mix(
            [[{"tokens": [1]}], rows], weights=[0, 1], schedule={0: [1, 1], 1: [0, 1]}, stop="all", repeats={0: 1}
        ),
    }[format]
    loader = vision(with_patches(data, on_error="skip"))
    assert sum(len(batch["patches"]) for batch in loader) == sum(
        len(each["patches"]) for each in vision(with_patches(sl.wrap(rows)))
    )
    assert (loader.stats().rows, loader.stats().skipped) == (30 + (format == "mix"), 0)
    with pytest.raises(sl.FieldError, match="decode reads the field 'imgs', but the samples have"):
        list(vision(data.decode({"imgs": sl.Image()})))


def test_a_late_map_runs_once_for_a_group_and_may_change_its_values():
    def shift(row, rng):
        by = int(rng.integers(1000))
        return {**row, "id": by, "tokens": [[token + by for token in each] for each in row["tokens"]]}

    rows = grouped([[2, 3]] * 5)
    for batch in sl.Loader(sl.wrap(rows).map(shift, random=True, late=True), sampler=packer()):
        assert batch["id"][::2] == batch["id"][1::2]
        assert [each[1] for each in segments(batch)] == [
            own[1] + by for own, by in zip(segments(batch, "labels"), batch["id"], strict=True)
        ]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"fn": lambda row: {"tokens": row["tokens"] * 2, "patches": []}}, "packed with 2 steps, but has 4 after"),
        ({"fn": lambda columns: {"tokens": columns["tokens"][:1]}, "batched": True}, "changed the number of rows"),
        ({"fn": dict}, "there is no field 'patches'"),
    ],
)
def test_a_late_map_that_spoils_the_packing_is_an_error(step, message):
    with pytest.raises(sl.FieldError, match=message):
        list(vision(sl.wrap(chats(9)).map(**step, late=True)))


@pytest.mark.parametrize("shape", [(2, 2), (2, 5), (2, 100), (4, 100)])
def test_equally_long_sequences_without_groups_are_an_error(shape):
    rows = [{"tokens": np.ones(shape, int).tolist()}] * 6
    with pytest.raises(sl.FieldError, match="groups=True"):
        batches(sl.Loader(rows, sampler=sl.PackSampler("tokens", length=8, batch_size=2)))


@pytest.mark.parametrize(("steps", "dtype"), [([2, 3, 2, 2], int), ([4] * 4, int), ([2] * 4, np.float32)])
def test_frames_are_not_taken_for_groups(steps, dtype):
    rows = [{"frames": np.ones((count, 2), dtype)} for count in steps]
    (batch,) = sl.Loader(rows, sampler=sl.PackSampler("frames", length=8, batch_size=2))
    assert batch["frames"].shape == (2, 8, 2) and batch["frames"].sum() == 2 * sum(steps)
