"""Flac at mixed rates to padded 16 kHz batches, against the bare libraries and Lhotse, and peak memory. Linux only.

Each contender has a process of its own, the same manifest with durations, and the same budget in seconds.
Lhotse resamples with torchaudio if that is installed, and else with scipy.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
import soxr
from memory import megabytes

RATE, BUDGET, RATES = 16_000, 200.0, (16_000, 22_050, 44_100, 48_000)
CORES = len(os.sched_getaffinity(0))


def corpus(root, files):
    """Tones in noise of 2 to 16 seconds, which flac halves as it does speech. Those at 44.1 kHz are stereo."""
    folder = root / f"flac-{files}"
    if not (manifest := folder / "manifest.jsonl").exists():
        folder.mkdir(parents=True, exist_ok=True)
        rng, lines = np.random.default_rng(0), []
        for index in range(files):
            rate, path = RATES[index % len(RATES)], folder.resolve() / f"{index}.flac"
            seconds = np.arange(int(rng.uniform(2, 16) * rate))[:, None] / rate
            noise = rng.normal(0, 0.002, (len(seconds), 2 if rate == 44_100 else 1))
            soundfile.write(path, 0.2 * np.sin(seconds * rng.uniform(600, 3000)) + noise, rate)
            lines.append(json.dumps({"audio": str(path), "duration": len(seconds) / rate}) + "\n")
        manifest.write_text("".join(lines))
    return manifest


def streamload(manifest, repeats, workers):
    import streamload as sl

    loader = sl.Loader(
        sl.read([manifest] * repeats).decode({"audio": sl.Audio(rate=RATE)}),
        sampler=sl.BucketSampler("duration", max_tokens=BUDGET),
        collate={"audio": sl.Pad(lengths=True)},
        shuffle=True,
    )
    return lambda: (batch["audio_lengths"] for batch in loader)


def bare(manifest, repeats, workers):
    """soundfile and soxr in threads, on batches that were planned beforehand."""
    rows, plans = [json.loads(line) for line in manifest.read_text().splitlines()] * repeats, [[]]
    for row in sorted(rows, key=lambda row: row["duration"]):
        if (len(plans[-1]) + 1) * row["duration"] > BUDGET:
            plans.append([])
        plans[-1].append(row["audio"])

    def load(path):
        samples, rate = soundfile.read(path, dtype="float32")
        samples = samples if samples.ndim == 1 else (samples[:, 0] + samples[:, 1]) / 2
        return samples if rate == RATE else soxr.resample(samples, rate, RATE)

    def batch(paths):
        clips = [load(path) for path in paths]
        padded = np.zeros((len(clips), max(map(len, clips))), np.float32)
        for row, clip in zip(padded, clips, strict=True):
            row[: len(clip)] = clip
        return np.array([len(clip) for clip in clips])

    threads = ThreadPoolExecutor(workers)
    return lambda: threads.map(batch, plans)


def lhotse(manifest, repeats, workers):
    import torch
    from lhotse import CutSet, Recording
    from lhotse.dataset import DynamicBucketingSampler
    from lhotse.dataset.collation import collate_audio

    class Padded(torch.utils.data.Dataset):
        def __getitem__(self, cuts):
            return collate_audio(cuts, mono_downmix=True)

    torch.set_num_threads(1)
    paths = [json.loads(line)["audio"] for line in manifest.read_text().splitlines()] * repeats
    cuts = CutSet.from_cuts(
        Recording.from_file(path, str(index)).resample(RATE).to_cut() for index, path in enumerate(paths)
    )
    sampler = DynamicBucketingSampler(cuts, max_duration=BUDGET, num_buckets=10, shuffle=True)
    loader = torch.utils.data.DataLoader(
        Padded(), sampler=sampler, batch_size=None, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: (lengths for _, lengths in loader)


def measure(manifest, name, workers, repeats, rounds):
    """Prints the seconds of audio in an epoch, the median seconds that one takes after the first, and the peak MB."""
    warnings.simplefilter("ignore")
    epoch, times = globals()[name](Path(manifest), int(repeats), int(workers)), []
    for _ in range(1 + int(rounds)):
        start = time.perf_counter()
        samples = sum(int(lengths.sum()) for lengths in epoch())
        times.append(time.perf_counter() - start)
    print(samples / RATE, statistics.median(times[1:] or times), megabytes("VmHWM"))


def run(*arguments):
    command = [sys.executable, __file__, "--measure", *map(str, arguments)]
    return map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split())


def compare(manifest, rounds):
    expected, speeds = sum(json.loads(line)["duration"] for line in manifest.read_text().splitlines()), {}
    contenders = {"streamload": [CORES], "bare": [CORES, 2 * CORES], "lhotse": [0, CORES, 2 * CORES]}
    for name, counts in contenders.items():
        for workers in counts:
            audio, seconds, _ = run(manifest, name, workers, 1, rounds)
            assert abs(audio / expected - 1) < 1e-3, f"{name} gave {audio} seconds of audio, not {expected}"
            speeds[name] = max(speeds.get(name, 0), audio / seconds)
            print(f"{name}, {workers} workers: {audio / seconds:,.0f} seconds of audio a second", flush=True)
    for name in ("bare", "lhotse"):
        print(f"streamload has {speeds['streamload'] / speeds[name]:.2f} of the best speed of {name}")
    for repeats in (1, 10):
        *_, peak = run(manifest, "streamload", CORES, repeats, 0)
        print(f"streamload, {repeats} times the data: a peak of {peak:.0f} MB, with imports", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--files", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--measure", nargs=5, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure)
    else:
        compare(corpus(options.data, options.files), options.rounds)
