"""Media and Python work on many cores, beside DataLoader, with the GIL limit of trial.py. Linux only.

photos  JPEG files of 500 by 375 in tars, to random 224 crops in batches of 128. DataLoader has them as files.
flac    Recordings at 48 kHz in tars, to padded float16 batches of 32 at 16 kHz, with the same libraries in both.
speech  The job speech-zstd of trial.py.
arrays  A map in processes that makes an array of 600 kB for each sample.
python  A map in processes of pure Python, of about 1 ms.

With --train, a model on the GPU takes each batch, and its rate on batches that are there already is the measure.
"""

import argparse
import io
import random
import sys
import tarfile
import time
import warnings
from contextlib import closing
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path

import corpora
import media_images
import numpy as np
import soundfile
import soxr
import torch
import trial
from jobs import Generated, workers_share
from torch.utils.data import DataLoader

import streamload as sl

JOBS = ["photos", "flac", "arrays", "python", "speech"]
MEAN, STD, REPEATS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 60
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build(root):
    if not (folder := root / "photos").exists():
        media_images.build(folder / "files", media_images.PICTURES, 6144)
        paths = sorted(folder.glob("files/*/*.jpg"))
        for shard in range(16):
            members = ((f"{number}.jpg", path.read_bytes()) for number, path in enumerate(paths[shard::16]))
            (folder / f"{shard:02}.tar").write_bytes(corpora.tar(members))
    if not (folder := root / "flac").exists():
        folder.mkdir()
        sounds = [soundfile.read(path, 20 * 8000)[0] for path in sorted(corpora.PROMPTS.rglob("*.wav"))]
        rng = np.random.default_rng(0)
        for shard in range(16):
            noisy = (soxr.resample(rng.normal(each, 1e-3), 8000, 48_000).clip(-1, 1) for each in sounds[shard % 2 :: 2])
            saves = (partial(soundfile.write, data=each, samplerate=48_000, format="FLAC") for each in noisy)
            members = ((f"{number}.flac", corpora.saved(save)) for number, save in enumerate(saves))
            (folder / f"{shard:02}.tar").write_bytes(corpora.tar(members))


def shards(root, pattern):
    return sorted(map(str, root.glob(pattern))) * REPEATS


def array(index):
    return np.full((3, 224, 224), index, np.float32)


def python(index):
    return sum(number * number % 7 for number in range(index % 7, 12_000))


def streamload(root, job, workers, processes=0):
    options, field = {"batch_size": 32}, 0
    if job == "photos":
        field, image = "jpg", sl.Image(size=224, crop="random", flip=True)
        data = sl.read(shards(root, "photos/*.tar"), columns=[field]).decode({field: image}, processes=processes)
        options = {"batch_size": 128}
        if DEVICE == "cuda":
            options["collate"] = {field: sl.Stack(normalize=(MEAN, STD), dtype=torch.float16)}
    elif job == "flac":
        field, options["dtype"] = "flac", torch.float16
        data = sl.read(shards(root, "flac/*.tar"), columns=[field])
        data = data.decode({field: sl.Audio(rate=16_000)}, processes=processes)
    elif job == "speech":
        field, data = "mel", sl.read(shards(root, "speech/??.arrow"), columns=["mel"])
        options = {"sampler": sl.BucketSampler(field, batch_size=32), "dtype": torch.float16}
    else:
        data = sl.wrap(range(10**6)).map(array if job == "arrays" else python, processes=workers)
    with sl.Loader(data, shuffle=True, device=DEVICE, workers=workers, **options) as loader:
        yield from (batch[field] if field else batch for batch in loader)


class Items:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.function(index)


def padded(clips):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, clips)), batch_first=True).half()


def recordings(path):
    with tarfile.open(path) as tar:
        files = [tar.extractfile(member).read() for member in tar]
    for start in range(0, len(files) - 31, 32):
        decoded = (soundfile.read(io.BytesIO(each), dtype="float32") for each in files[start : start + 32])
        yield padded([soxr.resample(samples, rate, 16_000) for samples, rate in decoded])


def spectrograms(path):
    clips = sorted(trial.Job.on(Path(path).parents[1], "speech").rows(path), key=len)
    return (padded(clips[start : start + 32]) for start in random.sample(range(0, len(clips), 32), len(clips) // 32))


def dataloader(root, job, workers):
    options = {"num_workers": workers, "pin_memory": DEVICE == "cuda", "multiprocessing_context": "fork"}
    if job in ("flac", "speech"):
        paths, batches = (("flac/*.tar", recordings), ("speech/??.arrow", spectrograms))[job == "speech"]
        data = Generated(lambda: (batch for path in workers_share(shards(root, paths)) for batch in batches(path)))
        loader = DataLoader(data, None, prefetch_factor=8, **options)
    elif job == "photos":
        paths = shards(root, "photos/files/*/*.jpg")
        data = Items(lambda index: media_images.with_pillow(paths[index % len(paths)]))
        loader = DataLoader(data, 128, shuffle=True, **options)
    else:
        loader = DataLoader(Items(array if job == "arrays" else python), 32, shuffle=True, **options)
    mean, std = (255 * torch.tensor(each, device=DEVICE).half().view(3, 1, 1) for each in (MEAN, STD))
    for batch in loader:
        batch = batch.to(DEVICE, non_blocking=True)
        yield batch.half().sub_(mean).div_(std) if job == "photos" and DEVICE == "cuda" else batch


def trainer(job):
    """An eager step in mixed precision: ResNet-50 for photos, and for speech a transformer of 12 layers."""
    if job == "photos":
        import torchvision

        torch.backends.cudnn.benchmark = True
        model = torchvision.models.resnet50().to(DEVICE, memory_format=torch.channels_last)
    else:
        torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for each length.
        encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 12)
        model = torch.nn.Sequential(torch.nn.Linear(4 * 80, 256), encoder).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(batch):
        if job == "photos":
            inputs = batch.contiguous(memory_format=torch.channels_last)
        else:
            inputs = batch[:, : batch.shape[1] // 4 * 4].reshape(len(batch), -1, 4 * 80)
        with torch.autocast(DEVICE, torch.bfloat16):
            model(inputs).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return batch

    return step


def measure(contender, window, spy):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with closing(batch for _ in count() for batch in contender()) as batches:
        next(batches)
        trial.rate(batches, window)
        start, cpu = time.perf_counter(), time.process_time()
        figures = {"rate": trial.rate(batches, window)}
        figures["parent"] = (time.process_time() - cpu) / (time.perf_counter() - start)
        return figures | (trial.gil(batches, max(1, round(window))) if spy else {})


def speeds(root, job, given):
    """On two cores each has a new process. With a GPU that would take longer than the measuring."""
    results = {}
    for workers in given.workers:
        ours = partial(streamload, root, job, workers)
        cases = {"streamload": (measure, ours, given.window, given.gil and job not in ("arrays", "python"))}
        if given.processes and job in ("photos", "flac"):
            cases["streamload in processes"] = measure, partial(ours, workers), given.window, False
        if workers > 1 or len(given.workers) == 1:
            cases["DataLoader"] = measure, partial(dataloader, root, job, workers), given.window, False
        found = trial.in_turns(cases, given.rounds, here=DEVICE == "cuda")
        for name, figures in found.items():
            results[f"{name}, {workers} workers"] = figures | {"ours": found["streamload"]["rate"] / figures["rate"]}
    return results


def training(root, job, given):
    step, workers = trainer(job), max(given.workers)
    with closing(streamload(root, job, None)) as batches:
        ready = list(islice(batches, 8 if job == "photos" else 300))
    for batch in ready[:60]:
        step(batch)

    def trained(batches):
        with closing(batches()) as found:
            for seconds in (given.window, 2 * given.window):
                step(next(found))
                torch.cuda.synchronize()
                start, rows = time.perf_counter(), 0
                while time.perf_counter() - start < seconds:
                    rows += len(step(next(found)))
                torch.cuda.synchronize()
            return {"rate": rows / (time.perf_counter() - start)}

    cases = {
        "streamload": (trained, partial(streamload, root, job, None)),
        "ready batches": (trained, lambda: (batch for batch in cycle(ready))),
        "DataLoader": (trained, partial(dataloader, root, job, max(1, workers - 2))),
    }
    found = trial.in_turns(cases, given.rounds, here=True)
    return {name: figures | {"ours": found["streamload"]["rate"] / figures["rate"]} for name, figures in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the folder of trial.py's corpora; else they are built")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS[:4])
    parser.add_argument("--workers", nargs="+", type=int, default=[2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--window", type=float, default=3, help="in seconds")
    parser.add_argument("--processes", action="store_true", help="also decode in processes")
    parser.add_argument("--gil", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--train", action="store_true", help="for the jobs photos and speech; it needs torchvision")
    given = parser.parse_args()
    if given.train and DEVICE != "cuda":
        sys.exit("--train needs a GPU")
    build(root := given.data or corpora.build_large(Path(__file__).parent / "data"))
    for job in given.jobs:
        print(trial.table({job: (training if given.train else speeds)(root, job, given)}), flush=True)
