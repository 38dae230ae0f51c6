"""JPEG photos to shuffled batches of random 224 crops, flipped at random, against DataLoader with Pillow and SPDL.

The job `views` takes two such crops of each photo. `probe` reads only the upright sizes, against the rate of `crops`.

    apt-get install mate-backgrounds ffmpeg

The photos are 500 by 375 views of the MATE desktop's nature pictures, by Charles Barbin, Lennart Poettering, Marco
Cogoni and others; the package's copyright file names them all. Every contender gives uint8 tensors and labels, with
boxes drawn alike and a bilinear filter that antialiases. They take turns, each in its own process. Linux only.
"""

import argparse
import ctypes.util
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import PIL.ExifTags
import PIL.Image
import torch

import streamload as sl
from streamload.media.crops import Crop
from streamload.media.draws import Draws

SIDE, BATCH, CORES = 224, 32, len(os.sched_getaffinity(0))
CROP, PICTURES = Crop(SIDE, "random"), Path("/usr/share/backgrounds/mate/nature")
JOBS = {
    "crops": (1, "streamload", "dataloader", "spdl"),
    "views": (1, "streamload_views", "dataloader_views"),
    "probe": (5, "streamload_probe", "streamload", "dataloader_probe"),
}
"""How often an epoch lists each photo, our contender, and those that it is compared with."""


def build(folder, pictures, count):
    if len(list(folder.glob("*/*.jpg"))) == count:
        return
    if not (paths := sorted(pictures.glob("*.jpg"))):
        sys.exit(f"{pictures} has no photos: apt-get install mate-backgrounds")
    rng = random.Random(0)
    for first, path in enumerate(paths):
        (folder / path.stem).mkdir(parents=True, exist_ok=True)
        whole = PIL.Image.open(path).resize((800, 600))
        for number in range(first, count, len(paths)):
            left, top = rng.randrange(300), rng.randrange(225)
            view = whole.crop((left, top, left + 500, top + 375))
            view.save(folder / path.stem / f"{number}.jpg", quality=95)


def labelled(folder):
    classes = sorted(folder.iterdir())
    return [(str(path), label) for label, each in enumerate(classes) for path in sorted(each.iterdir())]


def streamload(folder, _, repeats=1, views=None):
    decoder = sl.Image(size=SIDE, crop="random", flip=True, views=views)
    data = sl.files([folder] * repeats, label="parent").decode({"path": decoder})
    loader = sl.Loader(data, batch_size=BATCH, shuffle=True)
    return lambda: (batch["path"] for batch in loader)


def streamload_views(folder, _, repeats):
    return streamload(folder, _, repeats, views=2)


def streamload_probe(folder, _, repeats):
    data = sl.files([folder] * repeats, label="parent").probe({"path": sl.Image()})
    loader = sl.Loader(data, batch_size=BATCH, shuffle=True)
    return lambda: (batch["path_height"] for batch in loader)


def view_of(image):
    """What torchvision's RandomResizedCrop and RandomHorizontalFlip do."""
    top, left, height, width = CROP.cut(image.size[::-1], Draws(random.getrandbits(64))).box
    image = image.crop((left, top, left + width, top + height)).resize((SIDE, SIDE), PIL.Image.BILINEAR)
    return image.transpose(PIL.Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


def with_pillow(path):
    """With what ImageFolder and PILToTensor do."""
    return torch.from_numpy(np.array(view_of(PIL.Image.open(path).convert("RGB")))).permute(2, 0, 1)


def views_with_pillow(path):
    """It decodes once, and converts no colours that are right already."""
    image = PIL.Image.open(path)
    image = image if image.mode == "RGB" else image.convert("RGB")
    return torch.from_numpy(np.stack([view_of(image), view_of(image)])).permute(0, 3, 1, 2)


def height_with_pillow(path):
    with PIL.Image.open(path) as image:
        return image.width if image.getexif().get(PIL.ExifTags.Base.Orientation, 1) > 4 else image.height


def dataloader(folder, workers, repeats, load=with_pillow):
    items = labelled(folder) * repeats

    class Photos(torch.utils.data.Dataset):
        def __len__(self):
            return len(items)

        def __getitem__(self, index):
            path, label = items[index]
            return load(path), label

    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(Photos(), BATCH, shuffle=True, num_workers=workers, persistent_workers=True)
    return lambda: (images for images, _ in loader)


dataloader_views = partial(dataloader, load=views_with_pillow)
dataloader_probe = partial(dataloader, load=height_with_pillow)


def spdl(folder, workers, repeats):
    """FFmpeg crops and scales before it converts the colours. It is told the size, and leaves channels last."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    items = labelled(folder) * repeats

    def load(group):
        frames = []
        for path, _ in group:
            top, left, height, width = CROP.cut((375, 500), Draws(random.getrandbits(64))).box
            flip = "hflip," if random.random() < 0.5 else ""
            steps = f"crop={width}:{height}:{left}:{top},scale={SIDE}:{SIDE}:flags=bilinear,{flip}format=rgb24"
            frames.append(spdl.io.decode_packets(spdl.io.demux_image(path), filter_desc=steps))
        images = spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)
        return images, torch.tensor([label for _, label in group])

    def epoch():
        builder = PipelineBuilder().add_source(random.sample(items, len(items))).aggregate(BATCH)
        pipeline = builder.pipe(load, concurrency=workers).add_sink(4).build(num_threads=workers)
        with pipeline.auto_stop():
            yield from (images for images, _ in pipeline)

    torch.set_num_threads(1)
    return epoch


def cpu_seconds():
    """Of this process and its living children."""
    children = [pid for task in Path("/proc/self/task").glob("*/children") for pid in read(task).split()]
    ticks = sum(sum(map(int, read(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()[11:13])) for pid in children)
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


def read(path):
    try:
        return path.read_text()
    except (FileNotFoundError, ProcessLookupError):  # The thread has ended.
        return ""


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def serve(epoch, shape):
    """Runs an epoch for each line on the input, and answers in JSON."""
    for _ in sys.stdin:
        start, cpu, count = time.perf_counter(), cpu_seconds(), 0
        for images in epoch():
            assert images.shape[1:] == shape
            count += len(images)
        speed, cpu = count / (time.perf_counter() - start), (cpu_seconds() - cpu) / count
        print(json.dumps({"count": count, "speed": speed, "cpu": cpu, "peak": megabytes("VmHWM")}), flush=True)


def start(folder, name, workers=0, repeats=1):
    command = [sys.executable, __file__, "--serve", folder, name, str(workers), str(repeats)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(process):
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(folder, count, rounds, repeats, ours, *others):
    counts = dict.fromkeys(others, (CORES, CORES * 3 // 2, 2 * CORES)) | {ours: (0,), "streamload": (0,)}
    keys = [(name, workers) for name in (ours, *others) for workers in dict.fromkeys(counts[name])]
    processes = {key: start(folder, *key, repeats) for key in keys}
    # The first round warms up.
    _, *results = ({key: ask(process) for key, process in processes.items()} for _ in range(rounds + 1))
    for process in processes.values():
        process.communicate()
    assert {each["count"] for result in results for each in result.values()} == {count * repeats}

    def median(key, figure):
        return statistics.median(result[key][figure] for result in results)

    for name in (ours, *others):
        best = max((key for key in processes if key[0] == name), key=lambda key: median(key, "speed"))
        ratio = statistics.median(result[ours, 0]["speed"] / result[best]["speed"] for result in results)
        line = f"{name}: {median(best, 'speed'):,.0f} images a second, {median(best, 'cpu') * 1e3:.2f} ms of CPU each"
        line += f", best with {best[1]} workers" if best[1] else ""
        print(line + (f"; {ours} is {ratio:.2f} times as fast" if name != ours else ""))


def memory(folder, name):
    peaks = []
    for repeats in (1, 10):
        with start(folder, name, repeats=repeats) as process:
            peaks.append(ask(process)["peak"])
    print(f"{name}'s peak memory: {peaks[0]:.0f} MB, and {peaks[1]:.0f} MB with ten times the data")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--pictures", type=Path, default=PICTURES)
    parser.add_argument("--images", type=int, default=1152)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--serve", nargs=4, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        folder, name, workers, repeats = given.serve
        shape = {"views": (2, 3, SIDE, SIDE), "probe": ()}.get(name.partition("_")[2], (3, SIDE, SIDE))
        serve(globals()[name](Path(folder), int(workers), int(repeats)), shape)
        sys.exit()
    if "crops" in given.jobs and not ctypes.util.find_library("avcodec"):
        sys.exit("SPDL needs FFmpeg's shared libraries: apt-get install ffmpeg")
    folder = given.data / f"photos-{given.images}"
    build(folder, given.pictures, given.images)
    for job in given.jobs:
        compare(folder, given.images, given.rounds, *JOBS[job])
        memory(folder, JOBS[job][1])
