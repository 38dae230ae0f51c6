"""Trains a tiny new Qwen2-VL on packed samples of none to three images. Needs `transformers` and the extra `media`."""

import io
import tempfile

import numpy as np
import torch
from PIL import Image
from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

import streamload as sl

PATCH, IMAGE, START, END = 4, 256, 257, 258  # Text is bytes. An image has a token for every 2 x 2 patches.


def make_sample(rng):
    ids, images, colours = list(b"Colours?"), [], rng.choice(["red", "green", "blue"], rng.integers(4))
    for colour in colours:
        width, height = rng.integers(1, 4, 2).tolist()  # In tokens, so the length is known without decoding.
        Image.new("RGB", (2 * PATCH * width, 2 * PATCH * height), colour).save(png := io.BytesIO(), "PNG")
        images.append(png.getvalue())
        ids += [START, *[IMAGE] * (width * height), END]
    answer = list(f"{' '.join(colours) or 'none'}.".encode())
    return {"input_ids": ids + answer, "labels": [-100] * len(ids) + answer, "images": images}


def to_patches(sample):
    """Qwen2-VL takes a flat row for each patch, with the four of a token next to each other."""
    patches, grids = [], []
    for image in sample["images"]:
        height, width = image.shape[1] // PATCH, image.shape[2] // PATCH
        cut = image.reshape(3, height // 2, 2, PATCH, width // 2, 2, PATCH).transpose(1, 4, 2, 5, 0, 3, 6)
        patches.append(cut.reshape(height * width, -1).astype(np.float32) / 127.5 - 1)
        grids.append(np.array([[1, height, width]]))  # Cat joins along the first axis, so this stays one row.
    return {**sample, "pixel_values": patches, "image_grid_thw": grids}


def add_positions(batch, rng):
    """Makes position_ids [4, rows, length]: those that keep the samples apart, then time, height and width."""
    flat, grids = batch["position_ids"].flatten(), batch["image_grid_thw"].tolist()
    positions, ends = flat.repeat(4, 1), batch["cu_seq_lens_q"]
    for first, (_, height, width) in zip(torch.where(batch["input_ids"].flatten() == START)[0] + 1, grids, strict=True):
        grid = torch.from_numpy(np.indices((1, height // 2, width // 2)).reshape(3, -1))
        after = first + grid.shape[1]
        positions[1:, first:after] = positions[1, first] + grid
        positions[1:, after : ends[ends > first][0]] -= grid.shape[1] - grid.max() - 1  # Text goes on from the largest.
    inputs = {name: batch[name] for name in ["input_ids", "labels", *["pixel_values", "image_grid_thw"] * bool(grids)]}
    return {**inputs, "position_ids": positions.view(4, *batch["input_ids"].shape)}


def summed_loss_alone(model, sample):
    """The model makes its own 3-D positions here."""
    ids, labels = (torch.tensor(sample[name])[None] for name in ("input_ids", "labels"))
    images = {k: torch.tensor(np.concatenate(sample[k])) for k in ("pixel_values", "image_grid_thw") if sample[k]}
    logits = model(ids, mm_token_type_ids=(ids == IMAGE).int(), use_cache=False, **images).logits
    return torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="sum")


def train(shards):
    data = shards.decode({"images": sl.Image()}).map(to_patches)
    sampler = sl.PackSampler(["input_ids", "labels"], length=96, batch_size=2, keep=["pixel_values", "image_grid_thw"])
    collate = sl.Collate({"pixel_values": sl.Cat(), "image_grid_thw": sl.Cat()}, then=add_positions)
    loader = sl.Loader(data, sampler=sampler, collate=collate, shuffle=True, steps=20)
    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text |= {"vocab_size": 259, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": PATCH}
    config = Qwen2VLConfig(text_config=text, vision_config={**vision, "temporal_patch_size": 1}, image_token_id=IMAGE)
    model = Qwen2VLForConditionalGeneration(config)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    with loader:
        for step, batch in enumerate(loader):
            loss = model(**batch, use_cache=False).loss
            if step == 19:  # New weights would hardly notice wrong positions.
                samples, tokens = list(data), (batch["labels"] != -100).sum()
                unpacked = sum(summed_loss_alone(model, samples[origin.row]) for origin in loader.origins()) / tokens
                assert abs(loss - unpacked) < 1e-5 * unpacked, "packing has changed the loss"
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    print(f"loss fell from {losses[0]:.2f} to {losses[-1]:.2f}, with {loader.stats().padding:.1%} padding")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(sl.wrap([make_sample(np.random.default_rng(i)) for i in range(100)]).save(folder))
