"""Fine-tunes on the assistant's turns of packed chats, alone or under torchrun. Needs `transformers`.

It downloads SmolLM2's tokenizer. The model is a tiny new Llama.
"""

import os

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import streamload as sl

STEPS, ACCUMULATION = 10, 2
# The tokenizer's own template, with the markers from which it makes the assistant's mask.
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ turn.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)


def chat(number):
    question, answer = f"Count to {number}.", " ".join(map(str, range(1, number + 1)))
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def summed_loss(model, labels, **inputs):
    """The sum over the labelled tokens. Only they need logits, which are most of a small model's work."""
    # Without a cache or an attention mask, the model keeps the samples of a row apart by position_ids.
    hidden = model.model(**inputs, use_cache=False).last_hidden_state[:, :-1]
    labelled = labels[:, 1:] != -100
    return torch.nn.functional.cross_entropy(model.lm_head(hidden[labelled]), labels[:, 1:][labelled], reduction="sum")


def add_up(tensor):
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def train(chats):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")

    def tokenize(row):
        tokens = tokenizer.apply_chat_template(
            row["messages"], chat_template=TEMPLATE, return_dict=True, return_assistant_tokens_mask=True
        )
        ids, mask = tokens["input_ids"], tokens["assistant_masks"]
        return {"input_ids": ids, "labels": [id_ if own else -100 for id_, own in zip(ids, mask, strict=True)]}

    sampler = sl.PackSampler(["input_ids", "labels"], length=64, batch_size=2)
    loader = sl.Loader(sl.wrap(chats).map(tokenize), sampler=sampler, shuffle=True, steps=ACCUMULATION)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-2), []
    with loader:
        for step in range(STEPS):
            batches, rows = [], []
            for batch in loader:
                batches.append(batch)
                rows += [origin.row for origin in loader.origins()] if step == 0 else []
            # Batches differ in their labelled tokens, so a mean of their means would weigh tokens unequally.
            tokens = add_up(sum((batch["labels"][:, 1:] != -100).sum() for batch in batches))
            total = torch.zeros(())
            for batch in batches:
                loss = summed_loss(model, **batch) / tokens
                loss.backward()
                total += loss.detach()
            if step == 0:
                alone = ({name: torch.tensor([each]) for name, each in tokenize(chats[row]).items()} for row in rows)
                unpacked = sum(model(**sample, num_items_in_batch=tokens).loss.item() for sample in alone)
                assert abs(total - unpacked) < 1e-5 * unpacked, "packing has changed the loss"
            for parameter in model.parameters():
                add_up(parameter.grad)  # DistributedDataParallel would average, so multiply its loss by the world size.
            optimizer.step()
            optimizer.zero_grad()
            losses.append(add_up(total).item())
    print(f"loss fell from {losses[0]:.2f} to {losses[-1]:.2f}, with {loader.stats().padding:.1%} padding")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    torch.manual_seed(0)  # All ranks begin with the same weights.
    train([chat(1 + i % 7) for i in range(100)])
    if dist.is_initialized():
        dist.destroy_process_group()
