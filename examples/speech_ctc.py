"""Speech recognition with a budget of frames per batch, and the lengths that the CTC loss needs."""

import tempfile

import numpy as np
import torch

import streamload as sl

LETTERS, BANDS = 12, 40


def write_shards(folder):
    """Made-up speech: each letter has its own spectrum, held for a few frames."""
    rng = np.random.default_rng(0)
    spectra = rng.normal(size=(LETTERS + 1, BANDS))
    with sl.Writer(folder, shard_size="1MB") as writer:
        for _ in range(800):
            letters = rng.integers(1, LETTERS + 1, rng.integers(2, 20))
            sounds = np.stack([letters, np.zeros_like(letters)], axis=1).ravel()
            frames = spectra[np.repeat(sounds, rng.integers(1, 4, len(sounds)))]
            writer.write({"mel": (frames + rng.normal(0, 0.3, frames.shape)).astype(np.float32), "letters": letters})


def train(folder):
    loader = sl.Loader(
        sl.read(folder),
        sampler=sl.BucketSampler("mel", max_tokens=1000),
        collate=sl.Collate({"mel": sl.Pad(lengths=True), "letters": sl.Pad(value=-1, lengths=True)}, batch_first=False),
        shuffle=True,
        device="auto",
        dtype=torch.float16,
    )
    model = torch.nn.Linear(BANDS, LETTERS + 1).to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    losses = []
    for _ in range(2):
        for batch in loader:
            scores = model(batch["mel"].to(model.weight)).log_softmax(-1)  # [time, batch, letters]
            loss = torch.nn.functional.ctc_loss(
                scores, batch["letters"].T.to(scores.device), batch["mel_lengths"], batch["letters_lengths"]
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    print(f"loss fell from {losses[0]:.2f} to {losses[-1]:.2f}, with {loader.stats().padding:.0%} padding")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_shards(folder)
        train(folder)
