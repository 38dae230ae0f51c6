"""Speech recognition from a manifest of audio files, in batches of at most 20 seconds.

Give it a JSONL manifest with `audio_filepath` and `text`, and `offset` and `duration` for parts of long files. Without
one it makes up recordings, in which each letter is a tone.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch

import streamload as sl

ALPHABET, WINDOW, HOP = "_ 'abcdefghijklmnopqrstuvwxyz", 400, 320


def spell(sample):
    return {
        "offset": None,
        "duration": None,
        **sample,
        "letters": np.array([ALPHABET.index(c) for c in sample["text"].lower() if c in ALPHABET[1:]], int),
    }


def batches(manifest):
    speech = sl.read(manifest)
    part = {name: name for name in ("offset", "duration") if name in speech.head(1)[0]}
    audio = sl.Audio(rate=16_000, root=manifest.parent, **part)
    return sl.Loader(
        speech.map(spell).decode({"audio_filepath": audio}),
        sampler=sl.BucketSampler(sl.duration("audio_filepath"), max_tokens=20.0),
        collate={"audio_filepath": sl.Pad(lengths=True), "letters": sl.Pad(lengths=True)},
        shuffle=True,
    )


def train(loader):
    model = torch.nn.Sequential(
        torch.nn.Conv1d(WINDOW // 2 + 1, 64, 5, padding=2), torch.nn.GELU(), torch.nn.Conv1d(64, len(ALPHABET), 1)
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.003), []
    for batch in loader:
        spectra = torch.stft(
            batch["audio_filepath"], WINDOW, HOP, window=torch.hann_window(WINDOW), return_complex=True
        )
        scores = model(spectra.abs().log1p()).permute(2, 0, 1).log_softmax(-1)  # [time, batch, letters]
        frames = batch["audio_filepath_lengths"] // HOP + 1
        loss = torch.nn.functional.ctc_loss(
            scores, batch["letters"], frames, batch["letters_lengths"], zero_infinity=True
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"loss fell from {np.mean(losses[:5]):.2f} to {np.mean(losses[-5:]):.2f}, in {len(losses)} batches")


def write_recordings(manifest, rate=8000):
    """Writes flac files of one to five words, and their manifest."""
    rng, words = np.random.default_rng(0), ["please", "hold", "the", "line", "and", "dial", "your", "number", "again"]
    with manifest.open("w") as file:
        for number in range(600):
            text = " ".join(rng.choice(words, rng.integers(1, 6)))
            pitches = np.repeat([120 * ALPHABET.index(c) for c in text], rng.integers(400, 1000, len(text)))
            sound = 0.3 * np.sin(2 * np.pi * pitches.cumsum() / rate) + rng.normal(0, 0.02, len(pitches))
            soundfile.write(manifest.with_name(f"{number}.flac"), sound, rate)
            print(json.dumps({"audio_filepath": f"{number}.flac", "text": text}), file=file)
    return manifest


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(batches(Path(sys.argv[1]) if sys.argv[1:] else write_recordings(Path(folder, "manifest.jsonl"))))
