"""Speech recognition from a manifest of audio files, in batches of at most 20 seconds.

Give it a JSONL manifest with `audio_filepath` and `text`, and `offset` and `duration` for parts of long files. Without
one it uses the telephone prompts of Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-wav.
"""

import gzip
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import streamload as sl

ALPHABET, WINDOW, HOP = "_ 'abcdefghijklmnopqrstuvwxyz", 400, 320


def spell(sample):
    return {
        **sample,
        "letters": np.array([ALPHABET.index(c) for c in sample["text"].lower() if c in ALPHABET[1:]], int),
    }


def batches(manifest):
    audio = sl.Audio(rate=16_000, offset="offset", duration="duration", root=manifest.parent)
    return sl.Loader(
        sl.read(manifest).map(spell).decode({"audio_filepath": audio}),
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


def list_prompts(manifest):
    """Writes a manifest of the short spoken prompts. The transcripts of tones are in brackets."""
    sounds = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
    transcripts = gzip.decompress(Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz").read_bytes())
    with manifest.open("w") as file:
        for name, text in re.findall(r"^([\w/-]+): (\w.{,40})$", transcripts.decode(), re.MULTILINE):
            if (path := sounds / f"{name}.wav").exists():
                print(json.dumps({"audio_filepath": str(path), "text": text}), file=file)
    return manifest


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(batches(Path(sys.argv[1]) if sys.argv[1:] else list_prompts(Path(folder, "prompts.jsonl"))))
