from collections import namedtuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import streamload as sl
from tests.support import plain, write

Pair = namedtuple("Pair", "x y")
ROWS = [{"a": [1, 2, 3], "b": [4], "y": 0}, {"a": [5], "b": [6, 7], "y": 1}]


def one(rows, collate=None, **options):
    (batch,) = sl.Loader(rows, batch_size=len(rows), collate=collate, **options)
    return batch


@settings(max_examples=150)
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=30),
    step=st.sampled_from([(), (3,), (300,), (2, 2)]),
    stored=st.sampled_from([np.int32, np.uint16, np.float32, np.float64]),
    dtype=st.sampled_from([None, torch.float16, torch.bfloat16]),
    size=st.sampled_from([{}, {"length": 8}, {"max_length": 9}, {"multiple": 8}, {"max_length": 9, "multiple": 4}]),
    side=st.sampled_from(["right", "left"]),
    batch_first=st.booleans(),
    user_code=st.booleans(),
)
def test_padding_equals_a_plain_reference(lengths, step, stored, dtype, size, side, batch_first, user_code):
    rng = np.random.default_rng(0)
    arrays = [(rng.random((length, *step)) * 1000).astype(stored) for length in lengths]
    rules = {"x": sl.Pad(value=-3, side=side, mask="mask", lengths=True, **size), **({"n": len} if user_code else {})}
    loader = sl.Loader(
        [{"x": x} for x in arrays], batch_size=4, collate=sl.Collate(rules, batch_first=batch_first), dtype=dtype
    )
    for index, batch in enumerate(loader):
        rows = [x[: size.get("length", size.get("max_length"))] for x in arrays[4 * index : 4 * index + 4]]
        width = size.get("length", -(-max(map(len, rows)) // size.get("multiple", 1)) * size.get("multiple", 1))
        expected = torch.from_numpy(np.full((len(rows), width, *step), -3, np.int64 if stored is np.uint16 else stored))
        mask = torch.zeros(len(rows), width, dtype=torch.bool)
        for row, values in enumerate(rows):
            place = slice(len(values)) if side == "right" else slice(width - len(values), None)
            expected.numpy()[row, place], mask[row, place] = values, True
        expected = expected.to(dtype) if dtype and expected.is_floating_point() else expected
        assert batch["x"].is_contiguous()
        assert batch["x"].dtype == expected.dtype
        assert torch.equal(batch["x"], expected if batch_first else expected.transpose(0, 1))
        assert torch.equal(batch["mask"], mask if batch_first else mask.T)
        assert batch["x_lengths"].tolist() == list(map(len, rows))


def test_fields_without_a_rule_are_stacked_padded_or_listed():
    rows = [
        {"int": 1, "float": 0.5, "bool": True, "ragged": [1, 2], "text": "a", "words": ["x"], "maybe": None},
        {"int": 2, "float": 1, "bool": False, "ragged": [], "text": "b", "words": [], "maybe": 3},
    ]
    assert plain(one(rows)) == {
        "int": ("torch.int64", (2,), [1, 2]),
        "float": ("torch.float64", (2,), [0.5, 1.0]),
        "bool": ("torch.bool", (2,), [True, False]),
        "ragged": ("torch.int64", (2, 2), [[1, 2], [0, 0]]),
        "text": ["a", "b"],
        "words": [["x"], []],
        "maybe": [None, 3],
    }


@pytest.mark.parametrize("name", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_numpy_integers_keep_their_dtype(name):
    batch = one([np.dtype(name).type(1)] * 2, dtype=torch.float16)
    assert batch.dtype == getattr(torch, "int64" if name in ("uint16", "uint32") else name)
    assert batch.tolist() == [1, 1]


@pytest.mark.parametrize("name", ["float16", "float32", "float64", "complex64", "complex128"])
def test_numpy_floats_keep_their_dtype(name):
    assert plain(one([np.dtype(name).type(1.5)])) == (f"torch.{name}", (1,), [1.5])


def test_bfloat16_tensors_come_through():
    rows = [torch.tensor([1.5, 2e30], dtype=torch.bfloat16), torch.tensor([3.0], dtype=torch.bfloat16)]
    assert torch.equal(one(rows), pad_sequence(rows, batch_first=True))


def test_tuples_keep_their_form_and_additions_go_last():
    rows = [(torch.ones(2), 0), (torch.ones(1), 1)]
    x, y, lengths = one(rows, {0: sl.Pad(lengths=True)})
    assert (x.tolist(), y.tolist(), lengths.tolist()) == ([[1, 1], [1, 0]], [0, 1], [2, 1])
    named = one([Pair(*row) for row in rows], {"x": sl.Pad(value=9)})
    assert isinstance(named, Pair)
    assert named.x.tolist() == [[1, 1], [1, 9]]


def test_nested_samples_are_collated_member_by_member():
    rows = [{"seen": {"ids": [1] * n, "pair": (n, "text")}} for n in (1, 2)]
    for rules in ({"seen.ids": sl.Pad(value=7)}, {"seen": {"ids": sl.Pad(value=7)}}):
        seen = one(rows, rules)["seen"]
        assert seen["ids"].tolist() == [[1, 7], [1, 1]]
        assert (seen["pair"][0].tolist(), seen["pair"][1]) == ([1, 2], ["text", "text"])


def test_a_dotted_path_reaches_into_a_stored_struct(tmp_path):
    rows = [{"audio": {"wave": [0.5] * n, "rate": 8}} for n in (2, 1)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    sampler = sl.BucketSampler("audio.wave", batch_size=2)
    (batch,) = sl.Loader(tmp_path, sampler=sampler, collate={"audio.wave": sl.Pad()})
    assert batch["audio.wave"].tolist() == [[0.5, 0], [0.5, 0.5]]
    assert [each["rate"] for each in batch["audio"]] == [8, 8]


def test_concat_joins_then_pads():
    batch = one(ROWS, {"all": sl.Concat("a", "b", "y", value=-1, max_length=4, lengths="n"), "b": None})
    assert list(batch) == ["a", "y", "all", "n"]
    assert (batch["all"].tolist(), batch["n"].tolist()) == ([[1, 2, 3, 4], [5, 6, 7, 1]], [4, 4])


def test_sorting_can_be_undone_and_targets_move_out():
    inputs, targets = one(ROWS, sl.Collate({"b": sl.Pad(lengths=True)}, sort_by="b", targets=["y"]))
    assert inputs["b_lengths"].tolist() == [2, 1]
    assert plain(targets) == {"y": ("torch.int64", (2,), [1, 0])}
    assert inputs["a"][inputs["unsort"]].tolist() == [[1, 2, 3], [5, 0, 0]]


def test_several_axes_are_padded_with_one_mask():
    rows = [{"x": np.ones((2, 1, 3), np.float32)}, {"x": np.ones((2, 2, 1), np.float32)}]
    batch = one(rows, {"x": sl.Pad(axes=(1, -1), multiple=(1, 4), mask="mask", lengths=True)})
    assert batch["x"].shape == (2, 2, 2, 4)
    assert batch["mask"].int().tolist() == [[[1, 1, 1, 0], [0] * 4], [[1, 0, 0, 0], [1, 0, 0, 0]]]
    assert torch.equal(batch["x"][:, 0].bool(), batch["mask"])
    assert batch["x_lengths"].tolist() == [[1, 3], [2, 1]]


def test_lists_of_unequal_lists_are_padded_on_both_axes():
    batch = one([{"x": [[1, 2], [3]]}, {"x": [[4]]}], {"x": sl.Pad(axes=(0, 1), mask="mask")})
    assert batch["x"].tolist() == [[[1, 2], [3, 0]], [[4, 0], [0, 0]]]
    assert torch.equal(batch["mask"], batch["x"] > 0)


def test_functions_see_uncast_samples_and_their_results_are_cast():
    rows = [{"x": np.array([2049.0], np.float32)}]
    rules = {"seen": lambda samples: samples[0]["x"].item(), "made": lambda samples: torch.ones(1)}
    batch = one(rows, rules, dtype=torch.float16)
    assert (batch["seen"], batch["x"].item(), batch["made"].dtype) == (2049, 2048, torch.float16)
    packed, ids = one(rows, lambda samples: (pack_sequence([torch.ones(2)]), torch.ones(1).long()), dtype=torch.half)
    assert (packed.data.dtype, ids.dtype) == (torch.float16, torch.int64)


def test_a_rules_dtype_wins_over_the_loaders():
    batch = one(
        [{"x": [1e6], "y": 1}], {"x": sl.Pad(dtype=torch.float32), "y": sl.Stack(dtype=torch.int8)}, dtype=torch.half
    )
    assert (batch["x"].dtype, batch["y"].dtype) == (torch.float32, torch.int8)


@pytest.mark.parametrize("width", [1, 5000])
@pytest.mark.parametrize("value", [70000.0, -70000.0])
def test_an_overflow_names_field_and_row_but_infinity_passes(value, width):
    rows = [{"x": np.full(width, each, np.float32)} for each in (np.inf, np.nan, 65504, value)]
    assert one(rows[:3], dtype=torch.float16)["x"][0, 0] == torch.inf
    with pytest.raises(sl.FieldError, match=rf"'x' of item 3 .*{value} overflows float16"):
        one(rows, dtype=torch.float16)


@pytest.mark.parametrize(
    ("rows", "collate", "message"),
    [
        ([{"x": [1]}, {"x": [1, 2]}], {"x": sl.Stack()}, r"'x' of item 1 .*\(2,\).*item 0.*\(1,\)"),
        ([{"x": np.ones((1, 2))}, {"x": np.ones((1, 3))}], None, r"'x' of item 1 .*\(1, 3\).*axes"),
        ([{"x": 1}, {"x": "one"}], None, "'x' of item 1 .*'one'"),
        ([{"x": [1]}, {}], {"x": sl.Pad()}, "'x' of item 1 .*missing"),
        ([{"x": 1}], {"x": sl.Pad()}, "'x' of item 0 .*single number"),
        ([{"x": 1}], {"y": sl.Stack()}, "no field 'y'.*'x'"),
        ([{"x": np.ones(1, np.uint8)}], {"x": sl.Pad(value=-100)}, "uint8.*-100"),
        ([{"x": 300}], {"x": sl.Stack(dtype=torch.uint8)}, "300 overflows uint8"),
        ([{"x": [1], "m": 1}], {"x": sl.Pad(mask="m")}, "adds 'm'"),
        ([{"x": [1], "unsort": 1}], sl.Collate(sort_by="x"), "adds 'unsort'"),
        ([{"x": 1}, (1,)], None, "item 1 .*tuple of 1.*dict"),
    ],
)
def test_values_that_do_not_fit_are_named(rows, collate, message):
    with pytest.raises(sl.FieldError, match=message):
        one(rows, collate)


def test_an_error_in_a_rule_names_the_rule():
    with pytest.raises(ZeroDivisionError) as caught:
        one(ROWS, {"broken": lambda samples: 1 / 0})
    assert "'broken'" in caught.value.__notes__[0]


def test_dtypes_stay_as_in_the_first_pool():
    rows = [{"x": 0.5, "note": None}] * 40 + [{"x": 1, "note": 5}] * 400
    seen = {(batch["x"].dtype, type(batch["note"]), *batch) for batch in sl.Loader(rows, batch_size=4, pool=2000)}
    assert seen == {(torch.float64, list, "x", "note")}


def test_floats_after_batches_of_integers_are_never_truncated():
    rows = [{"x": 1}] * 400 + [{"x": 0.5}]
    with pytest.raises(sl.FieldError, match=r"'x' of item 400.*floating dtype"):
        list(sl.Loader(rows, batch_size=4, pool=2000))
    *_, last = sl.Loader(rows, batch_size=4, pool=2000, collate={"x": sl.Stack(dtype=torch.float32)})
    assert last["x"].tolist() == [0.5]


def test_a_batch_is_the_users_to_keep_and_to_change():
    rows = [{"x": np.full(3, i)} for i in range(100)]
    loader = sl.Loader(rows, batch_size=2)
    held = list(loader)
    held[0]["x"] += 1000
    assert torch.cat([batch["x"][:, 0] for batch in held]).tolist() == [1000, 1001, *range(2, 100)]
    assert next(iter(loader))["x"][0, 0] == 0


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[1.0], [0.5] * 30 + [None, 2.0]], r"row 1 of .*: it has a null at \[30\], which is how pandas saves NaN"),
        ([[[1.0, 2.0]], [[1.0, 2.0], [3.0, None]]], r"row 1 of .*: it has a null at \[1, 1\]"),
        ([[[4]], [[1, 2], [3]]], r"row 1 of .*: its members differ in length; Pad\(axes=\(0, 1\)\)"),
    ],
)
def test_a_row_that_is_no_array_is_refused_with_the_cause(tmp_path, values, message):
    with pytest.raises(sl.FieldError, match=message):
        list(
            sl.Loader(
                write(tmp_path, [{"x": value} for value in values], shards=1), batch_size=2, collate={"x": sl.Pad()}
            )
        )


@pytest.mark.parametrize("values", [[[1], [None, 2]], [[[0.5]], [[1.5], [None, 2.5]]], [[[1]], [None, [2]]]])
def test_lists_with_nulls_in_them_stay_lists_as_in_json(tmp_path, values):
    (batch,) = sl.Loader(write(tmp_path, [{"x": value} for value in values], shards=1), batch_size=2)
    assert repr(batch["x"]) == repr(values)


def test_nulls_among_floats_become_nan_as_the_error_advises(tmp_path):
    data = sl.read(write(tmp_path, [{"x": [1.0]}, {"x": [None, 2.0]}], shards=1))
    (batch,) = sl.Loader(data.map(lambda row: np.array(row["x"], np.float32)), batch_size=2)
    torch.testing.assert_close(batch, torch.tensor([[1.0, 0.0], [torch.nan, 2.0]]), equal_nan=True)
