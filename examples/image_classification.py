"""Trains a small classifier on a folder that has a folder of images for each class.

Give it your own folder, or it makes one from Zalando's Fashion-MNIST: apt-get install dataset-fashion-mnist
"""

import gzip
import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch import nn

import streamload as sl

FASHION = Path("/usr/share/datasets/fashion-mnist")
NAMES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]


def write_folder(folder, count=2000):
    images, labels = (gzip.decompress(path.read_bytes()) for path in sorted(FASHION.glob("t10k-*")))
    for number, pixels in enumerate(np.frombuffer(images[16:], np.uint8).reshape(-1, 28, 28)[:count]):
        path = Path(folder, NAMES[labels[8 + number]], f"{number}.jpg")
        path.parent.mkdir(exist_ok=True)
        PIL.Image.fromarray(pixels).save(path)
    return folder


def train(folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = sl.files(folder, label="parent")
    training, held_out = data.split(0.2)
    options = {"batch_size": 32, "collate": {"path": sl.Stack(normalize=(0.3, 0.35))}, "device": device}
    # For photos, take Image(size=224, crop="random", flip=True) and a larger model.
    loader = sl.Loader(training.decode({"path": sl.Image(size=28, flip=True)}), shuffle=True, **options)
    model = nn.Sequential(nn.Conv2d(3, 16, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 13 * 13, len(data.classes)))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=3e-3)
    losses = []
    for _ in range(2):
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["path"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    batches = sl.Loader(held_out.decode({"path": sl.Image(size=28)}), **options)
    right = torch.cat([model(batch["path"]).argmax(1) == batch["label"] for batch in batches]).float().mean()
    print(
        f"loss fell from {losses[0]:.2f} to {np.mean(losses[-10:]):.2f}, and {right:.0%} of held-out images are right"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        train(sys.argv[1] if len(sys.argv) > 1 else write_folder(scratch))
