"""Speech recognition with CTC, on log-mel features with SpecAugment, in batches of at most 20 seconds.

Give it a JSONL manifest with `audio_filepath` and `text`, or it makes one of Asterisk's English prompts:
apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-wav
"""

import gzip
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import streamload as sl

ALPHABET = "_ 'abcdefghijklmnopqrstuvwxyz"  # The first is CTC's blank.
RATE, WINDOW, HOP, BANDS = 16_000, 400, 160, 40
CORNERS = 700 * (np.geomspace(1, 1 + RATE / 2 / 700, BANDS + 2) - 1)  # In Hz, evenly spaced in mels.
FILTERS = np.stack([np.interp(np.fft.rfftfreq(WINDOW, 1 / RATE), CORNERS[i : i + 3], [0, 1, 0]) for i in range(BANDS)])


def features(sample):
    sound = np.pad(sample["audio_filepath"], WINDOW // 2)
    frames = np.lib.stride_tricks.sliding_window_view(sound, WINDOW)[::HOP] * np.hanning(WINDOW)
    mel = np.log(np.abs(np.fft.rfft(frames)) ** 2 @ FILTERS.T + 1e-6).astype(np.float32)  # [time, bands]
    letters = [ALPHABET.index(letter) for letter in sample["text"].lower() if letter in ALPHABET[1:]]
    return {"mel": (mel - mel.mean(0)) / (mel.std() + 1e-6), "letters": np.array(letters, int)}


def spec_augment(sample, rng):
    """Blanks two stretches of time and two of bands. `rng` differs with the epoch, and repeats after a resume."""
    for view in [sample["mel"], sample["mel"].T] * 2:
        width = rng.integers(len(view) // 10 + 1)
        start = rng.integers(len(view) - width + 1)
        view[start : start + width] = 0
    return sample


def batches(manifest):
    speech = sl.read(manifest).decode({"audio_filepath": sl.Audio(rate=RATE, root=manifest.parent)})
    return sl.Loader(
        speech.map(features).map(spec_augment, random=True),
        sampler=sl.BucketSampler(sl.duration("audio_filepath"), max_tokens=20.0),
        collate={"mel": sl.Pad(lengths=True), "letters": sl.Pad(lengths=True)},
        shuffle=True,
    )


def train(loader):
    model = nn.Sequential(nn.Conv1d(BANDS, 128, 11, stride=2, padding=5), nn.GELU(), nn.Conv1d(128, len(ALPHABET), 1))
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.003), []
    for batch in loader:
        scores = model(batch["mel"].mT).permute(2, 0, 1).log_softmax(-1)  # [time, batch, letters]
        lengths = (batch["mel_lengths"] + 1) // 2, batch["letters_lengths"]
        loss = nn.functional.ctc_loss(scores, batch["letters"], *lengths, zero_infinity=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    first, last = np.mean(losses[:5]), np.mean(losses[-5:])
    print(f"loss fell from {first:.2f} to {last:.2f}, with {loader.stats().padding:.0%} padding")


def write_manifest(manifest):
    """Lists the short prompts whose transcripts have only words."""
    with gzip.open("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz", "rt") as transcripts:
        prompts = re.findall(r"^(\S+): ([A-Za-z ',.]{4,100})$", transcripts.read(), re.MULTILINE)
    with manifest.open("w") as file:
        for name, text in prompts:
            if (path := Path("/usr/share/asterisk/sounds/en_US_f_Allison", f"{name}.wav")).exists():
                print(json.dumps({"audio_filepath": str(path), "text": text}), file=file)
    return manifest


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(batches(Path(sys.argv[1]) if sys.argv[1:] else write_manifest(Path(folder, "manifest.jsonl"))))
