"""Evaluates, trains and resumes with Hugging Face trainers, and notes what they scored and when."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import TrainingArguments

import streamload as sl
from streamload.integrations.huggingface import LoaderTrainer
from tests.integrations import sft

folder = Path(sys.argv[1])
ROWS = [{"x": [float(i)] * (1 + i // 3), "labels": i} for i in range(37)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, x, labels, **_):
        self.seen += [labels.tolist()] if self.training else []
        return {"loss": labels.float().mean() + 0 * self.weight.sum(), "logits": x}


def loader(rows=ROWS, **options):
    return sl.Loader(rows, dtype=torch.float32, **(options or {"batch_size": 4}))


def trainer_with(scored, train=None, evaluate=None, kind=LoaderTrainer, **options):
    def compute_metrics(prediction, compute_result=True):
        assert prediction.predictions[:, 0].tolist() == prediction.label_ids.tolist()
        scored.extend(prediction.label_ids.tolist())
        return {"rows": len(scored)} if compute_result else {}

    arguments = TrainingArguments(
        str(folder), use_cpu=True, ddp_backend="gloo", report_to="none", disable_tqdm=True, **options
    )
    return kind(
        model=Model(), args=arguments, train_dataset=train, eval_dataset=evaluate, compute_metrics=compute_metrics
    )


def evaluated(data, **options):
    trainer = trainer_with(scored := [], evaluate=data, **options)
    metrics = trainer.evaluate()
    return {"scored": scored, "loss": metrics["eval_loss"], "rows": metrics["eval_rows"]}


class TensorParallel(LoaderTrainer):
    def get_tp_size(self):
        return 2


def epochs(train, **options):
    strategies = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
    trainer = trainer_with([], train, loader(), **strategies, **options)
    trainer.train()
    return [[each["step"], each["epoch"]] for each in trainer.state.log_history if "eval_loss" in each]


def trained(checkpoint=None):
    train = loader(sl.wrap(ROWS).filter(bool), sampler=sl.BucketSampler("x", batch_size=3), shuffle=True, pool=2000)
    trainer = trainer_with([], train, max_steps=10, gradient_accumulation_steps=2, save_steps=100 if checkpoint else 2)
    trainer.train(resume_from_checkpoint=checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    return trainer.model.seen


result = {
    "batches": evaluated(loader()),
    "budget": evaluated(loader(sampler=sl.BucketSampler("x", max_tokens=30))),
    "drop": evaluated(loader(batch_size=4, shuffle=True, ranks=sl.Ranks(uneven="drop"))),
    "whole": evaluated(loader(batch_size=4, ranks=sl.Ranks(0, 1))),
    "by batch": evaluated(loader(sampler=sl.BucketSampler("x", max_tokens=30)), batch_eval_metrics=True),
    "tensor parallel": evaluated(loader(), kind=TensorParallel),
    "one rank": evaluated(loader(sl.wrap(ROWS).filter(lambda row: row["labels"] > 25))),
    "predicted": trainer_with([]).predict(loader(batch_size=4, shuffle=True)).label_ids.tolist(),
    "resumed": [trained(checkpoint) for checkpoint in (None, 2, 4, 6)],
    "epochs": epochs(loader(), num_train_epochs=3),
    "uncounted epochs": epochs(loader(sl.wrap(ROWS).filter(bool)), max_steps=7, gradient_accumulation_steps=2),
}
(parallel := trainer_with([], loader(), kind=TensorParallel, num_train_epochs=1, save_strategy="no")).train()
result["trained in parallel"] = [label for batch in parallel.model.seen for label in batch]
for kind in sft.BATCHING:
    sft.check_training(folder / kind, kind, ddp_backend="gloo")
sft.check_evaluation(folder, ddp_backend="gloo")
(folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(result))
dist.barrier()
dist.destroy_process_group()
