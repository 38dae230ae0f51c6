"""Random stretches of long files, against DataLoader at its best worker count. Linux only.

The flac files are 10 minutes of tones in noise at 16 kHz. The videos repeat the footage in Debian's python3-imageio
for 5 minutes: H.264 at 640 x 360 and 30 frames a second, with B-frames, a keyframe every 2 seconds, and stereo AAC.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import av
import numpy as np
import soundfile
import torch
from media_video import FOOTAGE
from memory import megabytes

RATE, FPS, SIZE, FILES = 16_000, 8, 224, 16
CORES = len(os.sched_getaffinity(0))


def tones(seconds, rate, channels):
    rng, times = np.random.default_rng(0), np.arange(seconds * rate) / rate
    return (0.2 * np.sin(1500 * times) + rng.normal(0, 0.002, (channels, len(times)))).astype(np.float32)


def write_flac(path):
    soundfile.write(path, tones(600, RATE, 1)[0], RATE, format="FLAC")


def write_video(path):
    with av.open(FOOTAGE) as source:
        frames = [frame.to_ndarray(width=640, height=360, format="yuv420p") for frame in source.decode(video=0)]
    with av.open(path, "w", format="mp4") as out:
        picture = out.add_stream("h264", 30, options={"g": "60", "preset": "veryfast"}, width=640, height=360)
        sound, samples = out.add_stream("aac", 44_100, layout="stereo"), tones(300, 44_100, 2)
        for pixels, part in zip(itertools.cycle(frames + frames[::-1]), np.split(samples, 300 * 30, axis=1)):
            out.mux(picture.encode(av.VideoFrame.from_ndarray(pixels, "yuv420p")))
            frame = av.AudioFrame.from_ndarray(part.copy(), "fltp", "stereo")
            frame.sample_rate = 44_100
            out.mux(sound.encode(frame))
        out.mux([*picture.encode(), *sound.encode()])


def seeking_read(path):
    with soundfile.SoundFile(path) as file:
        file.seek(np.random.randint(file.frames - 4 * RATE + 1))
        return {"sound": file.read(4 * RATE, "float32")}


def careful_clip(path):
    """It opens the file once, seeks, stops after the clip, scales only the kept frames, and uses one thread."""
    with av.open(path) as file:
        picture, sound = file.streams.video[0], file.streams.audio[0]
        picture.thread_count = 1
        start = np.random.uniform(0, float(picture.duration * picture.time_base) - 2)
        wanted = ((start + np.arange(2 * FPS) / FPS) * float(picture.average_rate)).astype(int).tolist()
        ticks, width = int(1 / (picture.average_rate * picture.time_base)), round(picture.width * SIZE / picture.height)
        reformatter, resampler = av.video.reformatter.VideoReformatter(), av.AudioResampler("flt", "mono", RATE)
        clip, parts, kept, first, heard = np.empty((2 * FPS, 3, SIZE, SIZE), np.uint8), [], 0, None, False
        file.seek(wanted[0] * ticks, stream=picture)
        for packet in file.demux(picture, sound):
            if packet.stream is picture:
                for frame in packet.decode() if kept < len(wanted) else ():
                    if kept < len(wanted) and frame.pts // ticks >= wanted[kept]:
                        pixels = reformatter.reformat(frame, width, SIZE, "rgb24", threads=1).to_ndarray()
                        clip[kept], kept = pixels[:, (width - SIZE) // 2 :][:, :SIZE].transpose(2, 0, 1), kept + 1
            elif not heard and packet.size and packet.pts * packet.time_base > start - 0.1:
                for frame in packet.decode():
                    first, heard = frame.time if first is None else first, frame.time > start + 2
                    parts += [each.to_ndarray()[0] for each in resampler.resample(frame)]
            if heard and kept == len(wanted):
                break
    samples = np.concatenate(parts)[max(0, round((start - first) * RATE)) :][: 2 * RATE]
    return {"clip": clip, "sound": np.pad(samples, (0, 2 * RATE - len(samples)))}


def decoders(job):
    import streamload as sl

    if job == "flac":
        return {"sound": sl.Audio(duration=4, start="random")}
    clip = sl.Video(fps=FPS, duration=2, start="random", size=SIZE)
    return {"clip": clip, "sound": sl.Audio(rate=RATE, duration=2, start="random")}


JOBS = {"flac": (write_flac, seeking_read, 32, 3200), "mp4": (write_video, careful_clip, 4, 192)}
"""How a file is made, the peer's function, the batch size, and the samples in an epoch."""


class Items(torch.utils.data.Dataset):
    def __init__(self, paths, load):
        self.paths, self.load = paths, load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index])


def measure(job, paths, workers, epochs):
    """Samples a second in the best epoch, CPU milliseconds for each, and the peak in MB. Ours if `workers` is None."""
    _, load, batch_size, _ = JOBS[job]
    if workers is None:
        import streamload as sl

        data = sl.wrap([dict.fromkeys(decoders(job), path) for path in paths]).decode(decoders(job))
        loader = sl.Loader(data, batch_size=batch_size, shuffle=True)
    else:
        torch.set_num_threads(1)
        loader = torch.utils.data.DataLoader(
            Items(paths, load), batch_size, True, num_workers=workers, persistent_workers=workers > 0
        )
    before, seconds = sum(os.times()[:4]), []
    for _ in range(epochs):
        start = time.perf_counter()
        assert sum(len(batch["sound"]) for batch in loader) == len(paths)
        seconds.append(time.perf_counter() - start)
    del loader  # A worker's time is counted once it has ended.
    return len(paths) / min(seconds), 1000 * (sum(os.times()[:4]) - before) / epochs / len(paths), megabytes("VmHWM")


def run(*request):
    command = [sys.executable, __file__, "--measure"]
    return json.loads(
        subprocess.run(command, input=json.dumps(request).encode(), stdout=subprocess.PIPE, check=True).stdout
    )


def build(folder, job):
    """Copies of one file."""
    paths = [folder / f"{number}.{job}" for number in range(FILES)]
    if not paths[-1].exists():
        folder.mkdir(parents=True, exist_ok=True)
        JOBS[job][0](paths[0])
        for path in paths[1:]:
            shutil.copy(paths[0], path)
    return [str(path) for path in paths] * (JOBS[job][3] // FILES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        warnings.simplefilter("ignore")
        print(json.dumps(measure(*json.load(sys.stdin))))
        sys.exit()
    for job in options.jobs:
        paths = build(options.data / "long_files", job)
        workers = max([CORES, CORES + CORES // 2, 2 * CORES], key=lambda count: run(job, paths, count, 2))
        # The two take turns, since a machine's speed drifts.
        rounds = [[run(job, paths, each, 2) for each in (workers, None)] for _ in range(options.rounds)]
        (theirs, their_cpu, _), (ours, our_cpu, peak) = np.median(rounds, axis=0)
        print(
            f"{job}: streamload {ours:,.1f} a second ({our_cpu:.2f} ms of CPU each); DataLoader with {workers} workers "
            f"{theirs:,.1f} ({their_cpu:.2f} ms); {ours / theirs:.2f} times as fast. Peak memory: {peak:.0f} MB, and "
            f"{run(job, paths * 10, None, 1)[2]:.0f} MB with ten times the data",
            flush=True,
        )
