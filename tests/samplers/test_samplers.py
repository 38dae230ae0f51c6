from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from tests.support import ids, samples, write


def id_batches(data, sampler, **options):
    return [batch["id"].tolist() for batch in sl.Loader(data, sampler=sampler, **options)]


@pytest.mark.parametrize(
    ("count", "last_batch", "last"),
    [(10, "normal", [8, 9]), (10, "drop", [4, 5, 6, 7]), (10, "fill", [8, 9, 0, 1]), (1, "fill", [0, 0, 0, 0])],
)
def test_the_last_batch_is_short_dropped_or_filled(count, last_batch, last):
    loader = sl.Loader(samples(count), sampler=sl.BatchSampler(4, last_batch=last_batch))
    given_ids = ids(loader)
    assert given_ids[-len(last) :] == last
    assert len(given_ids) - loader.stats().repeated + loader.stats().dropped == count


def test_an_epoch_that_drop_empties_is_an_error():
    with pytest.raises(sl.StreamloadError, match="without a batch"):
        id_batches(samples(3), sl.BatchSampler(4, last_batch="drop"))


def test_a_pool_smaller_than_a_batch_makes_no_short_batch():
    assert id_batches(samples(100), sl.BatchSampler(30), pool=1) == [
        list(range(i, min(i + 30, 100))) for i in (0, 30, 60, 90)
    ]


def test_each_group_has_at_most_one_short_batch():
    rows = samples(603)
    made = id_batches(rows, sl.GroupSampler("group", 8), pool=20_000, shuffle=True)
    assert all(len({rows[i]["group"] for i in batch}) == 1 for batch in made)
    assert max(Counter(rows[batch[0]]["group"] for batch in made if len(batch) < 8).values()) == 1


def test_a_group_is_filled_with_its_own_rows():
    sampler = sl.GroupSampler([0, 1, 0, 0, 0, 0], 3, last_batch="fill")
    assert id_batches(samples(6), sampler) == [[0, 2, 3], [1, 1, 1], [4, 5, 4]]


def test_a_rare_group_does_not_wait_for_ever():
    made = id_batches(samples(2000), sl.GroupSampler(lambda row: row["id"] == 0, 4), pool=10_000)
    assert made.index([0]) < len(made) / 4
    assert sorted(i for batch in made for i in batch) == list(range(2000))


def test_no_more_than_a_pool_of_rows_waits():
    made = id_batches(samples(2000), sl.GroupSampler("id", 2), pool=10_000)
    assert made == [[i] for i in range(2000)]


@settings(max_examples=40)
@given(budget=st.integers(1, 100), size=st.none() | st.integers(1, 9), bounded=st.booleans())
def test_a_token_budget_a_batch_size_and_boundaries_all_hold(budget, size, bounded):
    rows = samples(120)
    sampler = sl.BucketSampler("tokens", max_tokens=budget, batch_size=size, boundaries=[5, 11] if bounded else None)
    made = id_batches(rows, sampler, shuffle=True, pool=20_000)
    assert sorted(i for batch in made for i in batch) == list(range(120))
    for lengths in ([len(rows[i]["tokens"]) for i in batch] for batch in made):
        assert len(lengths) * max(lengths) <= budget or len(lengths) == 1
        assert len(lengths) <= (size or 120)
        assert not bounded or len({(length > 5) + (length > 11) for length in lengths}) == 1


def test_bucketing_pads_little_and_is_not_ordered_by_length():
    loader = sl.Loader(samples(2000, 200), sampler=sl.BucketSampler("tokens", batch_size=16), shuffle=True)
    widths = [batch["tokens"].shape[1] for batch in loader]
    assert loader.stats().padding < 0.02
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.3


def test_a_number_can_stand_for_the_length():
    rows = [{"id": i, "seconds": seconds} for i, seconds in enumerate([4.0, 1.5, 9.0, 1.0])]
    assert id_batches(rows, sl.BucketSampler("seconds", max_tokens=5)) == [[3, 1], [0], [2]]


def test_ranks_take_similar_lengths_at_each_step():
    rng = np.random.default_rng(0)
    rows = [{"x": np.zeros(int(length) + 1, np.int8)} for length in rng.exponential(60, 8000)]
    sampler = sl.BucketSampler("x", batch_size=16)
    loaders = [sl.Loader(rows, sampler=sampler, shuffle=True, ranks=sl.Ranks(rank, 4)) for rank in range(4)]
    widths = np.array([[batch["x"].shape[1] for batch in loader] for loader in loaders])
    assert widths.max(axis=0).sum() / widths.mean(axis=0).sum() < 1.1


@pytest.mark.parametrize(("format", "shards"), [("parquet", 1), ("parquet", 50), ("jsonl.zst", 20)])
def test_every_stretch_of_a_shuffled_epoch_draws_from_all_over_sorted_data(tmp_path, format, shards):
    folder = write(tmp_path, [{"id": i, "text": "word " * 20} for i in range(40_000)], format, shards, group=100)
    loader = sl.Loader(folder, batch_size=500, shuffle=True, pool=800_000)
    first, second = ([batch["id"] for batch in loader] for _ in range(2))
    assert min(len((batch // 4000).unique()) for batch in first) >= 8
    assert not torch.equal(first[0], second[0])


def windows_of(length, size, stride, dilation, partial):
    span = (size - 1) * dilation + 1
    found = [list(range(start, start + span, dilation)) for start in range(0, length - span + 1, stride)]
    if partial and (not found or found[-1][-1] < length - 1) and len(found) * stride < length:
        found.append(list(range(len(found) * stride, length, dilation)))
    return found


WINDOWS = {
    "size": st.integers(1, 6),
    "stride": st.integers(1, 7),
    "dilation": st.integers(1, 3),
    "partial": st.booleans(),
}


@settings(max_examples=40)
@given(lengths=st.lists(st.integers(0, 25), min_size=1, max_size=8), **WINDOWS)
def test_windows_inside_samples_equal_a_plain_reference(lengths, size, stride, dilation, partial):
    rows = [{"id": i, "x": np.arange(n), "words": list(map(str, range(n)))} for i, n in enumerate(lengths)]
    data = sl.wrap(rows).windows(size, stride=stride, dilation=dilation, partial=partial, along=["x", "words"])
    expected = [(i, w, w) for i, n in enumerate(lengths) for w in windows_of(n, size, stride, dilation, partial)]
    loader = sl.Loader(data, batch_size=3, collate={"x": sl.Pad(value=-1)})
    got = [zip(b["id"].tolist(), b["x"].tolist(), b["words"], strict=True) for b in loader]
    assert [(i, [v for v in x if v >= 0], list(map(int, w))) for batch in got for i, x, w in batch] == expected


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=6),
    format=st.sampled_from(["parquet", "jsonl"]),
    by=st.sampled_from([None, "episode"]),
    shuffle=st.booleans(),
    **WINDOWS,
)
def test_windows_over_rows_cross_blocks_but_not_shards_or_episodes(
    tmp_path_factory, lengths, format, by, shuffle, size, stride, dilation, partial
):
    episodes = np.repeat(range(len(lengths)), lengths).tolist()
    rows = [{"id": i, "episode": episode, "seen": [i, i]} for i, episode in enumerate(episodes)]
    folder = write(tmp_path_factory.mktemp("rows"), rows, format, shards=2, group=4)
    sequences = {}
    for row in rows:
        sequences.setdefault((row["id"] >= len(rows) // 2, row["episode"] if by else 0), []).append(row["id"])
    expected = [
        [s[i] for i in w] for s in sequences.values() for w in windows_of(len(s), size, stride, dilation, partial)
    ]
    sampler = sl.SequenceSampler(size, batch_size=3, stride=stride, dilation=dilation, partial=partial, by=by)
    got = []
    for batch in sl.Loader(folder, sampler=sampler, collate={"id": sl.Pad(mask="real")}, shuffle=shuffle, pool=2000):
        assert torch.equal(batch["seen"], batch["id"][..., None].expand(-1, -1, 2))
        got += [window[real].tolist() for window, real in zip(batch["id"], batch["real"], strict=True)]
    assert (sorted(got) if shuffle else got) == expected


@pytest.mark.parametrize(("weights", "share"), [(None, 0.5), ({"rare": 1, "common": 3}, 0.25)])
def test_balanced_draws_follow_the_weights(weights, share):
    rows = [{"id": i, "kind": "common" if i % 20 else "rare"} for i in range(1000)]
    loader = sl.Loader(rows, sampler=sl.BalancedSampler("kind", 32, weights=weights, samples=4001), pool=50_000)
    drawn = ids(loader)
    assert len(drawn) == 4001
    assert np.mean([i % 20 == 0 for i in drawn]) == pytest.approx(share, abs=0.03)
    assert loader.stats().repeated == len(drawn) - len(set(drawn))


def test_balanced_samples_are_shared_by_the_ranks():
    sampler = sl.BalancedSampler("group", 8, samples=101)
    loaders = [sl.Loader(samples(60), sampler=sampler, ranks=sl.Ranks(rank, 3, uneven="exact")) for rank in range(3)]
    assert sum(len(ids(loader)) for loader in loaders) == 101


def segments(batch):
    borders = batch["cu_seq_lens_q"].tolist()
    return [slice(start, stop) for start, stop in pairwise(borders)]


@pytest.mark.parametrize("split", [False, True])
def test_a_packed_batch_describes_its_segments(split):
    rows = [{"tokens": row["tokens"], "labels": row["tokens"], "other": 1} for row in samples(300)]
    loader = sl.Loader(
        rows, sampler=sl.PackSampler(["tokens", "labels"], length=50, batch_size=3, split=split), pool=30_000
    )
    seen = []
    for batch in loader:
        assert batch["tokens"].shape == batch["labels"].shape == batch["position_ids"].shape == (3, 50)
        assert "other" not in batch
        assert batch["cu_seq_lens_k"].dtype == torch.int32
        assert {0, 50, 100, 150} <= set(batch["cu_seq_lens_k"].tolist())
        assert batch["max_length_q"] == batch["max_length_k"] == batch["cu_seq_lens_q"].diff().max()
        for part in segments(batch):
            tokens, labels, positions = (
                batch[key].flatten()[part].tolist() for key in ("tokens", "labels", "position_ids")
            )
            assert len(set(tokens)) == 1
            assert positions == list(range(len(tokens)))
            assert labels == [-100] + [token or -100 for token in tokens[1:]]
            seen += [tokens] if tokens[0] else []
    whole = [row["tokens"] for row in rows]
    assert np.concatenate(seen).tolist() == np.concatenate(whole).tolist() if split else sorted(seen) == whole
    assert loader.stats().padding < 0.08


def test_a_sample_too_long_to_pack_is_an_error_cut_or_dropped():
    def packed(**options):
        sampler = sl.PackSampler("x", length=3, batch_size=1, **options)
        return [batch["x"][0].tolist() for batch in sl.Loader([{"x": [1, 2, 3, 4]}, {"x": [5]}], sampler=sampler)]

    with pytest.raises(sl.FieldError, match=r"'x' of item 0 .* 4 steps"):
        packed()
    assert packed(too_long="cut") == [[1, 2, 3], [5, 0, 0]]
    assert packed(too_long="drop") == [[5, 0, 0]]


@pytest.mark.parametrize(
    ("last_batch", "last"), [("normal", [[3, 3], [0, 0]]), ("drop", [[1, 1], [2, 2]]), ("fill", [[3, 3], [1, 1]])]
)
def test_the_last_packed_batch_is_padded_dropped_or_filled(last_batch, last):
    sampler = sl.PackSampler("x", length=2, batch_size=2, last_batch=last_batch)
    assert list(sl.Loader([{"x": [i, i]} for i in (1, 2, 3)], sampler=sampler))[-1]["x"].tolist() == last


@pytest.mark.filterwarnings("ignore")
def test_a_causal_model_has_the_same_loss_on_packed_samples_as_on_each_alone():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, use_cache=False, initializer_range=0.5, **sizes)).eval()
    documents = [torch.randint(1, 50, (length,)) for length in (5, 9, 3, 12, 7, 4)]
    sampler = sl.PackSampler(["input_ids", "labels"], length=24, batch_size=2)
    (batch,) = sl.Loader([{"input_ids": each, "labels": each} for each in documents], sampler=sampler)

    def losses(logits, labels):
        each = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
        return each[labels[:, 1:] != -100]

    packed = losses(model(**batch).logits, batch["labels"])
    alone = torch.cat([losses(model(each[None]).logits, each[None]) for each in documents])
    torch.testing.assert_close(packed.sort().values, alone.sort().values, atol=1e-4, rtol=1e-4)


def test_a_sampler_that_plans_rows_outside_its_pool_is_named():
    class Wild(sl.Sampler):
        async def plans(self, pool):
            yield sl.Plan([len(pool)])

    with pytest.raises(ValueError, match="Wild planned rows"):
        id_batches(samples(3), Wild())
