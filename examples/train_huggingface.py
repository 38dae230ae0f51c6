"""Hugging Face's Trainer on packed batches, resumed from its own checkpoint. Needs `transformers` and `accelerate`."""

import tempfile

from transformers import AutoModelForCausalLM, LlamaConfig, TrainingArguments

import streamload as sl
from streamload.integrations.huggingface import LoaderTrainer


def trainer(folder):
    documents = [{"input_ids": (ids := list(range(i % 20, i % 20 + 5 + i % 9))), "labels": ids} for i in range(400)]
    sampler = sl.PackSampler(["input_ids", "labels"], length=64, batch_size=2)
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, use_cache=False
    )
    return LoaderTrainer(
        model=AutoModelForCausalLM.from_config(config),
        args=TrainingArguments(folder, max_steps=20, save_steps=10, learning_rate=1e-2, report_to="none"),
        train_dataset=sl.Loader(documents, sampler=sampler, shuffle=True),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trainer(folder).train()
        resumed = trainer(folder)
        resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-10")
        print(f"resumed at step 10 and trained on {resumed.loader.stats().batches} more batches")
