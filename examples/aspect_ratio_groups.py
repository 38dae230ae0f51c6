"""Batches wide and tall images apart, and decodes them only after batching. Needs Pillow."""

import io
import tempfile

import numpy as np
import torch
from PIL import Image

import streamload as sl


def write_shards(folder):
    rng = np.random.default_rng(0)
    with sl.Writer(folder) as writer:
        for _ in range(300):
            height, width = rng.permutation([rng.integers(24, 32), rng.integers(56, 64)]).tolist()
            png = io.BytesIO()
            Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(png, "PNG")
            writer.write({"png": png.getvalue(), "wide": width > height})


def decode(sample, rng):
    pixels = np.asarray(Image.open(io.BytesIO(sample["png"]))).transpose(2, 0, 1)
    return {"image": pixels[:, :, ::-1] if rng.random() < 0.5 else pixels}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_shards(folder)
        for name, sampler in [("mixed", sl.BatchSampler(16)), ("grouped", sl.GroupSampler("wide", 16))]:
            loader = sl.Loader(
                sl.read(folder).map(decode, random=True, late=True),
                sampler=sampler,
                collate={"image": sl.Pad(axes=(1, 2), mask="pixel_mask", dtype=torch.float16)},
                shuffle=True,
            )
            shapes = [tuple(batch["image"].shape) for batch in loader]
            print(f"{name}: batches such as {shapes[0]}, with {loader.stats().padding:.0%} padding")
