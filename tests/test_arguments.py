"""What is refused, with which exception and in which words."""

import re

import pytest
import torch

import streamload as sl
from tests.support import samples

ROWS = samples(100)

WRONG_TYPES = [
    (lambda: sl.Loader(ROWS, batch_size=True), "batch_size must be an integer, not True"),
    (lambda: sl.Loader(ROWS, batch_size=2.0), "batch_size must be an integer, not 2.0"),
    (
        lambda: sl.Loader(ROWS, sampler=torch.utils.data.SequentialSampler(ROWS)),
        "sampler must be a streamload Sampler, not <torch",
    ),
    (lambda: sl.Loader(ROWS, dtype="float16"), "dtype must be a torch dtype such as torch.float16, not 'float16'"),
    (lambda: sl.Loader(ROWS, collate={"x": sl.Pad}), "the rule for 'x' is the class Pad; write Pad()"),
    (
        lambda: sl.Loader(ROWS, collate={"x": 1}),
        "the rule for 'x' must be Pad, Stack, List, Concat, Cat, a function or None, not 1",
    ),
    (lambda: sl.Loader(5), "int: it has no length and index, and is not iterable"),
    (lambda: sl.read(5), "paths must be a path, a URL or a list of them, not 5"),
]

WRONG_VALUES = [
    (lambda: sl.Loader(ROWS, batch_size=0), "batch_size must be at least 1, not 0"),
    (lambda: sl.Loader(ROWS, batch_size=2, sampler=sl.BatchSampler(2)), "give batch_size or a sampler, not both"),
    (lambda: sl.Loader(ROWS, pool="much"), "pool must be a number of bytes or a size such as '512MB', not 'much'"),
    (lambda: sl.Loader(ROWS, dtype=torch.int8), "dtype is for floating fields, so it cannot be torch.int8"),
    (lambda: sl.Loader(ROWS, device="gpu"), "device must be a torch device or 'auto', not 'gpu'"),
    (lambda: sl.Loader(ROWS, device="cuda:99"), "there is no CUDA device cuda:99"),
    (lambda: sl.Loader(ROWS, workers=0), "workers must be at least 1, not 0"),
    (lambda: sl.Loader(ROWS, prefetch=-1), "prefetch must be at least 0, not -1"),
    (lambda: sl.Loader(ROWS, timeout=0), "timeout must be finite and above zero, not 0"),
    (lambda: sl.Loader(ROWS, sampler=sl.GroupSampler([0, 1], 2)), "by has 2 group ids for 100 items"),
    (
        lambda: sl.Loader(ROWS, sampler=sl.PackSampler("x", length=2, batch_size=2), collate=list),
        "PackSampler makes its own batches",
    ),
    (lambda: sl.BatchSampler(2, last_batch="pad"), "last_batch must be one of 'normal', 'drop', 'fill', not 'pad'"),
    (lambda: sl.BucketSampler("x"), "BucketSampler needs batch_size, max_tokens or both"),
    (lambda: sl.BucketSampler("x", batch_size=2, boundaries=[5, 3]), "boundaries must rise, not [5, 3]"),
    (
        lambda: sl.SequenceSampler(2, batch_size=2, along="x", by="y"),
        "give along= for windows inside a sample, or by= for windows over rows, not both",
    ),
    (lambda: sl.Pad(length=4, max_length=8), "length fixes the size, so it allows no max_length"),
    (lambda: sl.Pad(value=-1000000000.0, dtype=torch.float16), "torch.float16 cannot hold the pad value -1000000000.0"),
    (lambda: sl.Pad(value=0.5, dtype=torch.int64), "torch.int64 cannot hold the pad value 0.5"),
    (lambda: sl.Ranks(2, 2), "rank must be below world_size=2, not 2"),
    (lambda: sl.Ranks(1), "give both rank and world_size, or neither"),
    (lambda: sl.mix([ROWS], weights=[1, 2]), "give a weight for each of the 1 data sets"),
    (lambda: sl.mix([ROWS], weights=[-1]), "a weight must be finite and not negative, not -1"),
    (
        lambda: sl.wrap(iter(ROWS), order=[0]),
        "order= and processes= need a source that can be indexed, not a list_iterator",
    ),
    (lambda: sl.wrap(ROWS).map(dict, late=True).windows(2), "windows must come before decode or a late map"),
]


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        pytest.param(make, kind, message, id=message)
        for kind, table in [(TypeError, WRONG_TYPES), (ValueError, WRONG_VALUES)]
        for make, message in table
    ],
)
def test_wrong_arguments_are_refused_at_construction(make, kind, message):
    with pytest.raises(kind, match=re.escape(message)) as caught:
        make()
    assert caught.type is kind


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        pytest.param(lambda state: {}, "this is not a state from Loader.state_dict(): {}", id="empty dict"),
        pytest.param(lambda state: None, "this is not a state from Loader.state_dict(): None", id="None"),
        pytest.param(lambda state: [], "the list of states is empty", id="empty list"),
        pytest.param(
            lambda state: {"version": 99, "loader": "", "positions": ""},
            "the state has version 99, and this release of streamload reads up to",
            id="later version",
        ),
        pytest.param(lambda state: {**state, "positions": "AAAA"}, "the state is damaged", id="damaged positions"),
        pytest.param(lambda state: {**state, "loader": ""}, "the state is damaged", id="damaged identity"),
    ],
)
def test_what_is_no_state_is_refused(spoil, message):
    loader = sl.Loader(ROWS, batch_size=8, shuffle=True)
    state = spoil(loader.state_dict())
    with pytest.raises(sl.StateError, match=re.escape(message)):
        loader.load_state_dict(state)
