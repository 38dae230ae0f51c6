"""Checks of TRL's `SFTTrainer` against a model that sees one sample at a time. They hold on any number of ranks."""

from itertools import islice

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import streamload as sl
from streamload.integrations.huggingface import LoaderMixin

SAMPLES = [
    {"input_ids": (ids := [1 + (i * j + i) % 31 for j in range(4 + i % 9)]), "labels": [-100] * (i % 3) + ids[i % 3 :]}
    for i in range(23)
]
BATCHING = {
    "padded": {"batch_size": 3},
    "packed": {"sampler": sl.PackSampler(["input_ids", "labels"], length=20, batch_size=2)},
}


class Trainer(LoaderMixin, SFTTrainer):
    def _send_telemetry(self):
        """Tests report to nobody."""


def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    # With large weights, it shows in the loss if samples see each other.
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.5))


def loader(kind, samples=SAMPLES, **options):
    return sl.Loader(samples, **BATCHING[kind], **options)


def trainer(folder, train=None, evaluate=None, extra=None, **options):
    words = Tokenizer(models.WordLevel({str(i): i for i in range(32)}, "0"))
    return Trainer(
        model(),
        SFTConfig(str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **options),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2"),
        train_dataset=train,
        eval_dataset=evaluate,
        **extra or {},
    )


def mean_loss(own, samples):
    """The mean over the samples' labelled tokens."""
    tensors = [{name: torch.tensor([each]) for name, each in sample.items()} for sample in samples]
    tokens = sum((each["labels"][:, 1:] != -100).sum() for each in tensors)
    return sum(own(**each, num_items_in_batch=tokens).loss for each in tensors)


def check_training(folder, kind, **options):
    """The first step has the loss and gradient of its samples, and a resumed run ends with the same weights."""
    options |= {"max_steps": 5, "gradient_accumulation_steps": 2, "logging_steps": 1, "bf16": False}
    unbroken = trainer(folder, loader(kind, shuffle=True), save_steps=3, **options)
    unbroken.train()
    samples, world = [], unbroken.args.world_size
    for rank in range(world):
        with loader(kind, shuffle=True, ranks=sl.Ranks(rank, world, uneven="exact")) as own:
            samples += [SAMPLES[origin.row] for _ in islice(own, 2) for origin in own.origins()]
    (loss := mean_loss(plain := model(), samples)).backward()
    norm, logged = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1), unbroken.state.log_history[0]
    assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)

    resumed = trainer(folder, loader(kind, shuffle=True), save_strategy="no", **options)
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-3"))
    assert resumed.loader.stats().batches == 4
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))


def check_evaluation(folder, **options):
    """Loaders that the constructor or `evaluate` was given are scored alike, also if one rank has no batch."""
    few = sl.wrap(SAMPLES).filter(lambda sample: sample in SAMPLES[:3])
    loaders = {kind: loader(kind, few) for kind in BATCHING}
    own = trainer(folder, None, loaders, bf16=False, **options)
    expected = pytest.approx(mean_loss(model(), SAMPLES[:3]).item(), rel=1e-4)
    for metrics in (own.evaluate(), own.evaluate(loaders)):
        assert metrics["eval_padded_loss"] == expected and metrics["eval_packed_loss"] == expected
