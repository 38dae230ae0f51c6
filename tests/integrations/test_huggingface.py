"""Hugging Face trainers on one rank. `tests/distributed/job_huggingface.py` has them on two."""

import json

import numpy as np
import pytest
import torch

import streamload as sl

pytest.importorskip("trl")
from transformers import TrainingArguments

from streamload.integrations.huggingface import LoaderTrainer
from tests.integrations import sft

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = [{"x": [float(i)] * (1 + i * 7 % 5), "labels": i} for i in range(40)]


class Echo(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x, labels, **_):
        return {"loss": self.weight.sum(), "logits": x, "nested": {"first": x[:, 0]}}


def trainer(folder, model=None, compute_metrics=None, **options):
    arguments = TrainingArguments(str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **options)
    return LoaderTrainer(model or Echo(), arguments, compute_metrics=compute_metrics)


def bucketed(data=ROWS):
    return sl.Loader(data, sampler=sl.BucketSampler("x", max_tokens=12), shuffle=True, pool=3000)


def shards(folder):
    """They are not listed by name, and are large enough for lines to be read from the middle."""
    paths = [folder / "b.jsonl", folder / "a.jsonl"]
    for path, rows in zip(paths, (ROWS[:25], ROWS[25:]), strict=True):
        path.write_text("".join(json.dumps(row) + " " * 20_000 + "\n" for row in rows))
    return sl.read(paths)


def files(folder):
    for i in range(20):
        (folder / f"{i:02}.txt").write_text(str(i))
    return sl.files(folder).map(lambda file: ROWS[int(file["path"][-6:-4])])


def twice(columns):
    return {"x": [x for x in columns["x"] for _ in "ab"], "labels": np.add.outer(2 * columns["labels"], [0, 1]).ravel()}


DATA = {
    "shards": shards,
    "files": files,
    "regrouped": lambda folder: shards(folder).map(twice, batched=True),
    "windows": lambda _: sl.wrap([{"x": np.arange(9.0) + 9 * i, "labels": i} for i in range(5)]).windows(2, along="x"),
}


@pytest.mark.parametrize("kind", DATA)
def test_predictions_come_in_stored_order(kind, tmp_path):
    data, given = DATA[kind](tmp_path), []
    own = trainer(tmp_path, compute_metrics=lambda each: given.append(each) or {}, include_for_metrics=["loss"])
    for output in (own.predict(bucketed(data)), *given):
        logits, nested = output.predictions
        assert output.label_ids.tolist() == [sample["labels"] for sample in data]
        assert logits[:, 0].tolist() == nested["first"].tolist() == [sample["x"][0] for sample in data]
    assert len(given[0].losses) == data.count()


def test_items_that_are_batches_come_in_stored_order(tmp_path):
    items = [{"x": torch.ones(3, 2), "labels": torch.arange(3) + 3 * i} for i in range(9)]
    assert trainer(tmp_path).predict(sl.Loader(items, shuffle=True)).label_ids.tolist() == list(range(27))


def test_batches_that_are_not_joined_have_their_rows_in_stored_order(tmp_path):
    output = trainer(tmp_path, eval_do_concat_batches=False).predict(bucketed())
    assert list(map(len, output.label_ids)) == [len(batch["x"]) for batch in bucketed()]
    assert np.concatenate(output.label_ids).tolist() == list(range(40))
    found = [row[row > 0].tolist() for logits, _ in output.predictions for row in logits]
    assert found[1:] == [row["x"] for row in ROWS[1:]]


def test_metrics_by_batch_see_each_row_and_leave_the_predictions_in_stored_order(tmp_path):
    seen = []

    def compute_metrics(given, compute_result):
        seen.extend(given.label_ids.tolist())
        return {"rows": len(seen)} if compute_result else {}

    output = trainer(tmp_path, None, compute_metrics, batch_eval_metrics=True).predict(bucketed())
    assert output.label_ids.tolist() == sorted(seen) == list(range(40)) and output.metrics["test_rows"] == 40


def test_an_output_without_a_row_for_each_sample_leaves_all_in_the_order_of_delivery(tmp_path):
    model = Echo()
    model.register_forward_hook(lambda _, __, output: output | {"sum": output["logits"].sum()})
    with pytest.warns(UserWarning, match=r"order of delivery.* an output has \d+ rows for 40 samples"):
        output = trainer(tmp_path, model).predict(bucketed())
    delivered = [label for batch in bucketed() for label in batch["labels"].tolist()]
    assert output.label_ids.tolist() == output.predictions[0][:, 0].tolist() == delivered


@pytest.mark.parametrize("late", [False, True])
def test_rows_that_were_regrouped_out_of_order_bring_a_warning(late, tmp_path):
    loader = sl.Loader(sl.wrap(ROWS).map(twice, batched=True, late=late), batch_size=8, shuffle=True)
    with pytest.warns(UserWarning, match="order of delivery.* a batched map changed their number"):
        assert sorted(trainer(tmp_path).predict(loader).label_ids) == list(range(80))


def test_packed_rows_come_as_they_are_delivered_and_never_with_a_cache(tmp_path):
    def packed():  # Each row has one sample, so the counts do not tell that it is packed.
        samples = [{"input_ids": [i] * 12, "labels": [i] * 12} for i in range(1, 9)]
        return sft.loader("packed", samples, shuffle=True)

    own = trainer(tmp_path, sft.model(), use_cache=True)
    assert own.predict(packed()).label_ids.tolist() == [row for batch in packed() for row in batch["labels"].tolist()]
    loss = own.evaluate(sft.loader("packed", sft.SAMPLES[:3]))["eval_loss"]
    assert loss == pytest.approx(sft.mean_loss(sft.model(), sft.SAMPLES[:3]).item(), rel=1e-4)


@pytest.mark.parametrize("kind", sft.BATCHING)
def test_sft_trains_with_the_loss_of_single_samples_and_resumes(kind, tmp_path):
    sft.check_training(tmp_path, kind)


@pytest.mark.parametrize("skip", [False, True])
def test_sft_evaluates_loaders(skip, tmp_path):
    sft.check_evaluation(tmp_path, dataset_kwargs={"skip_prepare_dataset": skip})


def test_sft_takes_its_steps_from_the_loader_with_a_default_config(tmp_path):
    own = sft.trainer(tmp_path, sft.loader("padded", sft.SAMPLES[:6]), sft.loader("packed"))
    assert own.train().global_step == 6 and own.evaluate()["eval_loss"] > 0


@pytest.mark.parametrize(
    "options",
    [
        {"packing": True},
        {"assistant_only_loss": True},
        {"completion_only_loss": True},
        {"max_length": 512},
        {"extra": {"formatting_func": str}},
        {"extra": {"data_collator": list}},
    ],
)
def test_sft_refuses_options_that_would_do_nothing(options, tmp_path):
    (name,) = options.get("extra", options)
    with pytest.raises(ValueError, match=f"{name} would have no effect on a Loader's batches"):
        sft.trainer(tmp_path, sft.loader("padded"), **options)


def test_sft_needs_labels(tmp_path):
    with pytest.raises(sl.FieldError, match="needs labels, and the batch has only input_ids"):
        sft.trainer(tmp_path).evaluate(sft.loader("padded", sl.wrap(sft.SAMPLES).select("input_ids")))


def test_ranks_keep_their_attributes_but_evaluation_has_no_virtual_ones(tmp_path, monkeypatch):
    loader, own = sl.Loader(ROWS, ranks=sl.Ranks(0, 1, uneven="drop", timeout=7)), trainer(tmp_path)
    assert vars(own._ranks_for(loader)) == vars(loader.ranks)
    monkeypatch.setattr(loader.ranks, "virtual", 4, raising=False)
    exact = own._ranks_for(loader, to_evaluate=True)
    assert vars(exact) == vars(sl.Ranks(0, 1, uneven="exact", timeout=7))


def test_training_data_must_be_a_loader_that_is_given_by_keyword():
    with pytest.raises(TypeError, match="train_dataset must be a Loader"):
        LoaderTrainer(Echo(), train_dataset=ROWS)
    with pytest.raises(TypeError, match="give loaders by keyword"):
        LoaderTrainer(Echo(), None, None, bucketed())
