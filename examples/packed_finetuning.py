"""Trains a causal language model on packed rows, with text tokenised on the fly. Needs `transformers`.

It downloads GPT-2's tokenizer. The model is a tiny new one; pass a name such as distilbert/distilgpt2 to tune that.
"""

import json
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import streamload as sl


def write_documents(path):
    text = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text()
    path.write_text("".join(json.dumps({"text": paragraph}) + "\n" for paragraph in text.split("\n\n")))


def train(path, name):
    tokenizer = AutoTokenizer.from_pretrained(name or "openai-community/gpt2")

    def tokenize(columns):
        ids = [[*tokens, tokenizer.eos_token_id] for tokens in tokenizer(columns["text"])["input_ids"]]
        return {"input_ids": ids, "labels": ids}

    loader = sl.Loader(
        sl.read(path).map(tokenize, batched=True),
        sampler=sl.PackSampler(["input_ids", "labels"], length=128, batch_size=2, too_long="cut"),
        shuffle=True,
        steps=20,
    )
    tiny = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    model = AutoModelForCausalLM.from_pretrained(name) if name else AutoModelForCausalLM.from_config(tiny)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4 if name else 1e-2)
    losses = []
    with loader:
        for batch in loader:
            # Without a cache or an attention mask, the model keeps the samples of a row apart by position_ids.
            loss = model(**batch, use_cache=False).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    print(f"loss fell from {losses[0]:.2f} to {losses[-1]:.2f}, with {loader.stats().padding:.1%} padding")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_documents(Path(folder, "documents.jsonl"))
        train(Path(folder, "documents.jsonl"), sys.argv[1] if len(sys.argv) > 1 else None)
