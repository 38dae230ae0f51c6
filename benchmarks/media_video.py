"""Clips of 8 frames at 224, against DataLoader with a careful PyAV loop. Each run has its own process. Linux only.

The videos are cut from the footage in Debian's python3-imageio: 4 seconds of H.264 at 456 x 256, with B-frames.
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np

FOOTAGE = Path("/usr/lib/python3/dist-packages/imageio/resources/images/cockatoo.mp4")
FRAMES, SIZE, BATCH, DISTINCT, LENGTH = 8, 224, 4, 4, 80
JOBS = {"spread evenly": None, "stride 4": 4}


def build(folder, footage, count):
    """The paths of `count` videos, which are copies of a few."""
    paths = [folder / f"{number:05}.mp4" for number in range(max(count, DISTINCT))]
    if not paths[DISTINCT - 1].exists():
        folder.mkdir(parents=True, exist_ok=True)
        with av.open(footage) as source:
            frames = [frame.to_ndarray(width=456, height=256, format="yuv420p") for frame in source.decode(video=0)]
        for path, start in zip(paths, np.linspace(0, len(frames) - LENGTH, DISTINCT, dtype=int), strict=False):
            with av.open(folder / "partial", "w", format="mp4") as out:
                stream = out.add_stream("h264", 20, options={"g": "40", "preset": "veryfast"}, width=456, height=256)
                for frame in frames[start : start + LENGTH]:
                    out.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "yuv420p")))
                out.mux(stream.encode())
            (folder / "partial").rename(path)
    for number, path in enumerate(paths):
        if not path.exists():
            shutil.copy(paths[number % DISTINCT], path)
    return [str(path) for path in paths[:count]]


class CarefulClips:
    """It seeks to the clip, stops after it, converts and scales only the kept frames, and uses one thread."""

    def __init__(self, paths, stride):
        self.paths, self.stride = paths, stride

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with av.open(self.paths[index]) as file:
            stream, reformatter = file.streams.video[0], av.video.reformatter.VideoReformatter()
            stream.thread_count = 1
            if self.stride:
                start = np.random.randint(stream.frames - (FRAMES - 1) * self.stride)
                wanted = list(range(start, start + FRAMES * self.stride, self.stride))
            else:
                wanted = np.linspace(0, stream.frames - 1, FRAMES).round().astype(int).tolist()
            ticks = int(1 / (stream.average_rate * stream.time_base))
            width = round(stream.width * SIZE / stream.height)
            left, clip = (width - SIZE) // 2, np.empty((FRAMES, 3, SIZE, SIZE), np.uint8)
            file.seek(wanted[0] * ticks, stream=stream)
            for frame in file.decode(stream):
                if (number := frame.pts // ticks) in wanted:
                    pixels = reformatter.reformat(frame, width, SIZE, "rgb24", threads=1).to_ndarray()
                    clip[wanted.index(number)] = pixels[:, left : left + SIZE].transpose(2, 0, 1)
                    if number == wanted[-1]:
                        break
        return {"path": clip}


def loader(paths, stride, workers):
    """Ours if `workers` is None."""
    import torch

    if workers is not None:
        torch.set_num_threads(1)
        clips = CarefulClips(paths, stride)
        return torch.utils.data.DataLoader(clips, BATCH, True, num_workers=workers, persistent_workers=workers > 0)
    import streamload as sl

    clips = sl.files(paths).decode({"path": sl.Video(frames=FRAMES, stride=stride, size=SIZE)})
    return sl.Loader(clips, batch_size=BATCH, shuffle=True)


def measure(paths, stride, workers, epochs):
    """Clips a second in the best epoch, CPU milliseconds for a clip with the workers', and the peak in MB."""
    batches, best = loader(paths, stride, workers), math.inf
    before = sum(os.times()[:4])
    for _ in range(epochs):
        start = time.perf_counter()
        assert sum(len(batch["path"]) for batch in batches) == len(paths)
        best = min(best, time.perf_counter() - start)
    del batches  # A worker's time is counted once it has ended.
    cpu = (sum(os.times()[:4]) - before) / epochs / len(paths)
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    return len(paths) / best, 1000 * cpu, peak


def run(*request):
    done = subprocess.run(
        [sys.executable, __file__, "--measure"], input=json.dumps(request).encode(), stdout=subprocess.PIPE
    )
    done.check_returncode()
    return json.loads(done.stdout)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--footage", type=Path, default=FOOTAGE)
    parser.add_argument("--clips", type=int, default=48)
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--workers", type=int, nargs="+", default=[cores, cores + cores // 2, 2 * cores])
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*json.load(sys.stdin))))
        sys.exit()
    tenfold = build(arguments.data / "video_clips", arguments.footage, 10 * arguments.clips)
    paths = tenfold[: arguments.clips]
    for job, stride in JOBS.items():
        peers = {workers: run(paths, stride, workers, 2) for workers in arguments.workers}
        workers = max(peers, key=peers.get)
        (theirs, their_cpu, _), (ours, our_cpu, peak) = peers[workers], run(paths, stride, None, 2)
        print(
            f"{job}: streamload {ours:.1f} clips/s ({our_cpu:.0f} ms of CPU each); DataLoader with {workers} workers "
            f"{theirs:.1f} ({their_cpu:.0f} ms); {ours / theirs:.2f} times as fast",
            flush=True,
        )
    print(f"peak memory: {peak:.0f} MB, and {run(tenfold, stride, None, 1)[2]:.0f} MB with ten times the data")
