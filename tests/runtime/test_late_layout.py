"""The fields of late maps keep their dtype and axes from batch to batch."""

import numpy as np
import pytest
import torch

import streamload as sl
from tests.support import batches, through_json


def detections(wrap):
    def with_boxes(index):
        boxes = {5: [[0.5, 1, 2, 3]], 9: [[1, 1, 2, 2], [0, 0, 1, 1]]}.get(index, [])
        return {"boxes": wrap(boxes), "target": {"classes": [7] * len(boxes)}}

    return sl.wrap(list(range(14))).map(with_boxes, late=True)


@pytest.mark.parametrize("wrap", [list, np.array, torch.tensor])
@pytest.mark.parametrize("collate", [None, {"boxes": sl.Pad(mask="real")}, {"boxes": sl.Pad(axes=(0, 1))}])
def test_a_batch_without_any_boxes_is_a_tensor_like_the_others(wrap, collate):
    found = list(sl.Loader(detections(wrap), batch_size=2, collate=collate, dtype=torch.float32))
    assert [len(batch["boxes"][0]) for batch in found] == [0, 0, 1, 0, 2, 0, 0]
    assert {(batch["boxes"].dtype, batch["boxes"].ndim) for batch in found} == {(torch.float32, 3)}
    assert {(batch["target"]["classes"].dtype, batch["target"]["classes"].ndim) for batch in found} == {
        (torch.int64, 2)
    }


def test_a_restore_keeps_the_types():
    whole = batches(sl.Loader(detections(list), batch_size=2))
    for step in (1, 3, 4, 6):
        loader, restored = (sl.Loader(detections(list), batch_size=2) for _ in range(2))
        batches(loader, step)
        restored.load_state_dict(through_json(loader.state_dict()))
        assert batches(restored) == whole[step:]


def test_a_field_that_only_later_samples_have_is_not_lost():
    data = sl.wrap(list(range(4))).map(lambda i: {"id": i} | ({"note": "x"} if i == 3 else {}), late=True)
    assert [batch.get("note") for batch in sl.Loader(data, batch_size=2)] == [None, [None, "x"]]


def test_floats_after_integers_are_kept_with_a_warning():
    data = sl.wrap([1, 0.5, 2]).map(lambda score: {"score": score}, late=True)
    with pytest.warns(UserWarning, match="changes its type"):
        found = [batch["score"] for batch in sl.Loader(data, batch_size=1)]
    assert [each.item() for each in found] == [1, 0.5, 2] and found[2].dtype == torch.float64
