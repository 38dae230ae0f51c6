"""Padding is never a class, packed samples never see each other, and a cut is counted."""

from collections import namedtuple

import numpy as np
import pytest
import torch

import streamload as sl
from tests.support import write

Example = namedtuple("Example", "x labels")
PADDED = [[1, 2, 3], [4, -100, -100]]


def one(rows, collate=None):
    (batch,) = sl.Loader(rows, batch_size=2, collate=collate)
    return batch


def packed(rows, by=None, collate=None, **options):
    sampler = sl.PackSampler(by or list(rows[0]), **{"length": 8, "batch_size": 1} | options)
    return list(sl.Loader(rows, sampler=sampler, collate=collate))


@pytest.mark.parametrize("name", ["labels", "shift_labels"])
@pytest.mark.parametrize("dtype", ["int64", "int32", "int8", "uint8", "uint16", "uint64"])
def test_labels_are_padded_with_the_ignored_class(name, dtype):
    rows = [{name: np.array(each, dtype), "ids": np.array(each, dtype)} for each in ([1, 2, 3], [4])]
    for rule in (None, sl.Pad(), sl.Pad(lengths=True), sl.Pad(axes=-1), sl.Pad(length=3), sl.Concat("ids")):
        batch = one(rows, rule and {name: rule})
        assert batch[name].tolist() == PADDED and batch["ids"].tolist() == [[1, 2, 3], [4, 0, 0]]
        assert batch[name].dtype == getattr(torch, dtype if dtype.startswith("int") else "int64")
    assert one(rows, {name: sl.Pad(value=0)})[name].tolist() == [[1, 2, 3], [4, 0, 0]]


def test_labels_go_by_their_name_in_the_batch(tmp_path):
    values = [[1, 2, 3], [4]]
    assert one([{"a": {"labels": each}} for each in values])["a"]["labels"].tolist() == PADDED
    assert one([Example(0, each) for each in values]).labels.tolist() == PADDED
    assert one(sl.wrap([{"y": each} for each in values]).rename({"y": "labels"}))["labels"].tolist() == PADDED
    assert one(sl.wrap(values).map(lambda each: {"labels": each}, late=True))["labels"].tolist() == PADDED
    stored = write(tmp_path, [{"a": {"labels": each}} for each in values], shards=1)
    assert one(stored, {"a.labels": sl.Pad()})["a.labels"].tolist() == PADDED


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_holes_of_jagged_labels_are_ignored_too(side):
    rows = [{"labels": [np.uint8([1, 2]), np.uint8([3])]}, {"labels": [np.uint8([4, 5])]}]
    assert one(rows, {"labels": sl.Pad(axes=(0, 1), side=side)})["labels"][0].tolist() == [[1, 2], [3, -100]]


def test_floats_are_no_classes_and_a_dtype_must_hold_the_ignored_one():
    assert one([{"labels": [0.5, 1.5]}, {"labels": [2.5]}])["labels"].tolist() == [[0.5, 1.5], [2.5, 0]]
    with pytest.raises(sl.FieldError, match="uint8, which cannot hold the pad value -100"):
        one([{"labels": [1]}], {"labels": sl.Pad(dtype=torch.uint8)})


def test_shifted_labels_keep_every_target_but_none_in_the_next_document():
    rows = [{"ids": [2, 3, 4], "shift_labels": np.uint8([3, 4, 5])}, {"ids": [6], "shift_labels": np.uint8([7])}]
    assert packed(rows, align=2)[0]["shift_labels"].tolist() == [[3, 4, 5, -100, 7, -100, -100, -100]]
    assert packed(rows[:1], length=2, too_long="cut")[0]["shift_labels"].tolist() == [[3, 4]]
    assert packed(rows, length=4, eos=3)[0]["shift_labels"].tolist() == [[3, -100, 5, 7]]


def test_a_samples_own_positions_are_packed():
    rows = [{"ids": [7] * len(each), "position_ids": np.int8(each)} for each in ([0, 5, 9], [2, 3])]
    (batch,) = packed(rows)
    assert (batch["position_ids"].tolist(), batch["position_ids"].dtype) == ([[0, 5, 9, 2, 3, 0, 1, 2]], torch.int64)
    plain = [{"ids": [7] * 3, "position_ids": [0, 1, 2]}, {"ids": [7] * 2}]
    assert packed(plain, "ids")[0]["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0, 1, 2]]


@pytest.mark.parametrize(
    ("field", "values", "named", "message"),
    [
        ("position_ids", [[0, 1], [0, 5]], False, "'position_ids' of item 1 .*name it in by"),
        ("position_ids", [[0, 1], [2, 3]], True, "'position_ids' of item 1 .*see each other"),
        ("attention_mask", [[1, 1], [0, 1]], True, "'attention_mask' of item 1 .*not all ones"),
        ("attention_mask", [[1, 1], [0, 1]], False, "'attention_mask' of item 1 .*not all ones"),
        ("max_length_q", [[1, 1], [1, 1]], True, "makes the field 'max_length_q' itself"),
    ],
)
def test_own_fields_that_packing_cannot_honour_are_refused(field, values, named, message):
    with pytest.raises((sl.FieldError, ValueError), match=message):
        packed([{"ids": [7, 7], field: each} for each in values], None if named else "ids")


@pytest.mark.parametrize("target", ["labels", "shift_labels"])
def test_a_tokenizers_fields_give_the_same_loss_packed_as_alone(target):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, initializer_range=0.5, **sizes))
    rows = [
        {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids, "shift_labels": [*ids[1:], -100]}
        for ids in ([3, 4, 5, 6], [7, 8, 9], [10, 11])
    ]
    by = list(dict.fromkeys(["input_ids", "attention_mask", "labels", target]))

    def total_loss(batch):
        return model(**batch, use_cache=False, num_items_in_batch=1).loss.item()

    alone = sum(total_loss({name: torch.tensor([row[name]]) for name in by}) for row in rows)
    (batch,), (padded,) = packed(rows, by, length=12), sl.Loader(sl.wrap(rows).select(*by), batch_size=3)
    assert "attention_mask" not in batch
    assert total_loss(batch) == pytest.approx(alone, rel=1e-5) == total_loss(padded)


CUT = [{"ids": [1] * n, "labels": [-100] * (n - 1) + [1]} for n in (2, 9, 4, 5) * 10]


@pytest.mark.parametrize(
    ("data", "options", "count"),
    [
        (CUT, {"batch_size": 4}, 0),
        (CUT, {"batch_size": 4, "collate": {"ids": sl.Pad(length=4), "labels": sl.Pad(max_length=4)}}, 20),
        (CUT, {"batch_size": 4, "collate": sl.Collate({"ids": sl.Pad(axes=-1, max_length=5)}, sort_by="ids")}, 10),
        (CUT, {"batch_size": 4, "collate": {"both": sl.Concat("ids", "labels", max_length=4)}}, 30),
        ([{"a": row} for row in CUT], {"batch_size": 4, "collate": {"a.ids": sl.Pad(length=4)}}, 20),
        (sl.wrap(CUT).map(dict, late=True), {"batch_size": 4, "collate": {"ids": sl.Pad(length=4)}}, 20),
        ([CUT[:20], CUT[20:]], {"collate": {"ids": sl.Pad(length=4)}}, 20),
        (CUT, {"sampler": sl.PackSampler(["ids", "labels"], length=4, batch_size=2, too_long="cut")}, 20),
        (CUT, {"sampler": sl.PackSampler("ids", length=4, batch_size=2, too_long="drop")}, 0),
        (CUT, {"sampler": sl.PackSampler("ids", length=4, batch_size=2, split=True)}, 0),
    ],
)
def test_each_sample_that_is_cut_counts_once(data, options, count):
    list(loader := sl.Loader(data, **options))
    assert loader.stats().truncated == count and f"truncated {count}" in str(loader.stats())


def test_cuts_count_once_their_batch_is_delivered():
    loader = sl.Loader(CUT, batch_size=2, collate={"ids": sl.Pad(length=4)})
    assert [loader.stats().truncated for _ in loader] == list(range(1, 21))
