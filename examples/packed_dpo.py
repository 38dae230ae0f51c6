"""Tunes on packed preference pairs with DPO, against a frozen reference model. Needs `transformers`.

The model is a tiny new Llama, and its tokens are bytes.
"""

import copy

import torch
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import LlamaConfig, LlamaForCausalLM

import streamload as sl

STEPS, BETA = 20, 0.1


def preference(a, b):
    return {"prompt": f"{a} + {b}? ", "chosen": f"{a + b}.", "rejected": "No idea" + "!" * (a % 5)}


def tokenize(row):
    prompt, *answers = (list(row[name].encode()) for name in ("prompt", "chosen", "rejected"))
    return {
        "input_ids": [prompt + answer for answer in answers],
        "labels": [[-100] * len(prompt) + answer for answer in answers],
    }


def packed_scores(model, batch):
    """Each answer's log-probability, as [pairs, 2]. A pair may span two rows, but never two batches."""
    # Without a cache or an attention mask, the model keeps the sequences of a row apart by position_ids.
    logits = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits
    scores = -cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none")
    # segment_ids begin at 1 in each row, and padding is 0. Go on counting from the rows above.
    ids = batch["segment_ids"].long()
    counts = ids.amax(1, keepdim=True)
    numbers = torch.where(ids > 0, ids + counts.cumsum(0) - counts, 0)
    sums = torch.zeros(1 + counts.sum()).index_add(0, numbers[:, 1:].flatten(), scores.flatten())
    return sums[1:].view(-1, 2)


def unpacked_scores(model, samples):
    scores = [
        -model(torch.tensor([ids]), labels=torch.tensor([labels]), num_items_in_batch=1).loss
        for sample in samples
        for ids, labels in zip(sample["input_ids"], sample["labels"], strict=True)
    ]
    return torch.stack(scores).view(-1, 2)


def dpo_loss(scores, reference_scores):
    chosen, rejected = (scores - reference_scores).unbind(1)
    return -logsigmoid(BETA * (chosen - rejected)).mean()


def train(rows):
    sampler = sl.PackSampler(["input_ids", "labels"], length=64, batch_size=4, groups=True, segment_ids=True)
    loader = sl.Loader(sl.wrap(rows).map(tokenize), sampler=sampler, shuffle=True, steps=STEPS)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))
    reference = copy.deepcopy(model).requires_grad_(False).eval()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    with loader:
        for step, batch in enumerate(loader):
            loss = dpo_loss(packed_scores(model, batch), packed_scores(reference, batch))
            if step == STEPS - 1:  # At first the two models are equal, and any scores would give the loss log 2.
                samples = [tokenize(rows[origin.row]) for origin in loader.origins()[::2]]  # An origin for each answer
                unpacked = dpo_loss(unpacked_scores(model, samples), unpacked_scores(reference, samples))
                assert abs(loss - unpacked) < 1e-5 * unpacked, "packing has changed the loss"
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    print(f"loss fell from {losses[0]:.2f} to {losses[-1]:.2f}, with {loader.stats().padding:.1%} padding")


if __name__ == "__main__":
    torch.manual_seed(0)
    train([preference(a, b) for a in range(20) for b in range(20)])
