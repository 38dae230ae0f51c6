"""Shuffled robot steps with a history of 2 and an action chunk of 16, against LeRobotDataset in a DataLoader.

LeRobot writes the corpora, which are simulated. Each contender runs in a process of its own, and is timed over a
whole pass, after a short one that warms it up. Ours gives frames as bytes, and LeRobot's as floats. Linux only.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
import warnings
from itertools import islice
from pathlib import Path

import numpy as np

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1", SVT_LOG="1")
warnings.simplefilter("ignore")

FPS, SIDE, JOINTS, BATCH = 30, 224, 14, 32
# To keep the run short, LeRobot is timed on no more random steps than this, and memory with cameras on so many batches.
MOST_PEER_STEPS, MOST_CAMERA_BATCHES = 1600, 25
CAMERAS = ["observation.images.top", "observation.images.wrist"]
# The cameras, the episodes, the steps of each, and the target.
CORPORA = {"robot_cameras": (CAMERAS, 8, 100, 1.5), "robot_states": ([], 100, 200, 10)}


def offsets(cameras):
    return {**{name: [-1, 0] for name in [*cameras, "observation.state"]}, "action": list(range(16))}


def write(root):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    cameras, episodes, steps, _ = CORPORA[root.name]
    features = {name: {"dtype": "float32", "shape": (JOINTS,), "names": None} for name in offsets([])}
    for name in cameras:
        features[name] = {"dtype": "video", "shape": (SIDE, SIDE, 3), "names": ["height", "width", "channels"]}
    unfinished, rng = root.with_suffix(".unfinished"), np.random.default_rng(0)
    shutil.rmtree(unfinished, ignore_errors=True)
    data = LeRobotDataset.create("local/robot", FPS, features, root=unfinished)
    for episode in range(episodes):
        scene = rng.integers(0, 256, (SIDE // 4, SIDE // 4, 3), np.uint8).repeat(8, 0).repeat(8, 1)
        for step in range(steps):
            frame = {name: rng.normal(size=JOINTS).astype(np.float32) for name in offsets([])}
            frame |= {name: scene[step:, step * number :][:SIDE, :SIDE] for number, name in enumerate(cameras)}
            data.add_frame({**frame, "task": f"task {episode % 3}"})
        data.save_episode()
    data.finalize()
    unfinished.rename(root)


def ours(root, repeats=1):
    import streamload as sl

    cameras = CORPORA[root.name][0]
    data = sl.read([root] * repeats).windows(offsets(cameras))
    data = data.decode({name: sl.Video() for name in cameras}) if cameras else data
    return sl.Loader(data, batch_size=BATCH, shuffle=True)


def theirs(root):
    """The steps a second for each count of workers, with LeRobot's default decoder if that can be imported."""
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torch.utils.data import DataLoader

    try:
        import torchcodec.decoders  # noqa: F401

        backend = "torchcodec"
    except (ImportError, OSError, RuntimeError):
        backend = "pyav"
    torch.set_num_threads(1)  # Peers are faster so.
    deltas = {name: [each / FPS for each in own] for name, own in offsets(CORPORA[root.name][0]).items()}
    data, cores = LeRobotDataset("local/robot", root, delta_timestamps=deltas, video_backend=backend), cpus()
    # No workers comes last, since a decoder that this process has opened does not survive a fork.
    for workers in (cores, 2 * cores, 0):
        batches = [[index] for index in range(workers or 1)]
        loader = DataLoader(data, batch_sampler=batches, num_workers=workers, persistent_workers=workers > 0)
        list(loader)
        batches[:] = torch.randperm(len(data))[:MOST_PEER_STEPS].view(-1, BATCH).tolist()
        yield f"{workers} workers, {backend}", steps_per_second(loader)


def cpus():
    return len(os.sched_getaffinity(0))


def steps_per_second(loader):
    start, steps = time.perf_counter(), 0
    for batch in loader:
        assert batch["action"].shape[1:] == (16, JOINTS)
        steps += len(batch["action"])
    return steps / (time.perf_counter() - start)


def our_rate(root):
    loader = ours(root)
    next(iter(loader))
    return steps_per_second(loader)


def peak_megabytes(root, repeats):
    for _ in islice(ours(root, repeats), MOST_CAMERA_BATCHES if CORPORA[root.name][0] else None):
        pass
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


TASKS = {
    "write": write,
    "ours": our_rate,
    "theirs": lambda root: dict(theirs(root)),
    "once": lambda root: peak_megabytes(root, 1),
    "tenfold": lambda root: peak_megabytes(root, 10),
}


def run(python, task, root):
    return json.loads(subprocess.check_output([python, __file__, "--task", task, root]).splitlines()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--lerobot", default=sys.executable, help="a Python interpreter that has lerobot")
    parser.add_argument("--task", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        print(json.dumps(TASKS[arguments.task[0]](Path(arguments.task[1]))))
        sys.exit()
    for corpus, (*_, target) in CORPORA.items():
        root = arguments.data / corpus
        if not root.exists():
            run(arguments.lerobot, "write", root)
        rate, peers = run(sys.executable, "ours", root), run(arguments.lerobot, "theirs", root)
        print(f"{corpus}: {rate:,.0f} steps a second, {rate / max(peers.values()):.1f} times the best; target {target}")
        for name, peer in peers.items():
            print(f"  LeRobotDataset, {name}: {peer:,.0f}")
        once, tenfold = (run(sys.executable, task, root) for task in ("once", "tenfold"))
        print(f"  peak memory {once:.0f} MB, and {tenfold:.0f} MB with ten times the data", flush=True)
