"""A policy that sees the last 2 states and frames, and predicts the next 16 actions.

Give it a LeRobot v3 folder. Without one, it simulates a few episodes in which a point moves to a target in the picture.
"""

import json
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

import streamload as sl


def simulate(root, camera="observation.images.top", fps=10):
    """Writes the episodes in LeRobot's layout."""
    rng, steps, episodes = np.random.default_rng(0), [], []
    (root / "videos").mkdir()
    with av.open(root / "videos/0.mp4", "w") as video:
        stream = video.add_stream("libx264", fps, {"g": "2"}, width=32, height=32)
        for episode in range(12):
            (place, target), length = rng.uniform(-1, 1, (2, 2)), int(rng.integers(12, 30))
            files = {f"{kind}/{part}_index": 0 for kind in ("data", f"videos/{camera}") for part in ("chunk", "file")}
            start = {f"videos/{camera}/from_timestamp": len(steps) / fps}
            episodes.append({"episode_index": episode, "length": length, **files, **start})
            picture, (x, y) = np.zeros((32, 32, 3), np.uint8), (target * 12 + 12).astype(int)
            picture[y : y + 8, x : x + 8] = 255
            for step in range(length):
                action = place + 0.1 * (target - place)
                when = {"episode_index": episode, "timestamp": step / fps}
                steps.append({"observation.state": place, "action": action, **when})
                video.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
                place = action
        video.mux(stream.encode())
    for path, rows in {"data/0.parquet": steps, "meta/episodes/0.parquet": episodes}.items():
        (root / path).parent.mkdir(parents=True)
        parquet.write_table(pa.Table.from_pylist(rows), root / path)
    paths = {"data_path": "data/{file_index}.parquet", "video_path": "videos/{file_index}.mp4"}
    info = {"codebase_version": "v3.0", "fps": fps, "features": {camera: {"dtype": "video"}}, **paths}
    (root / "meta/info.json").write_text(json.dumps(info))


def train(root):
    steps = sl.read(root)
    first = steps.head(1)[0]
    camera = next(name for name in first if name.startswith("observation.image"))
    decoder = sl.Image(size=16) if isinstance(first[camera], dict) else sl.Video(size=16)
    data = steps.windows({camera: [-1, 0], "observation.state": [-1, 0], "action": range(16)}).decode({camera: decoder})
    loader = sl.Loader(data, batch_size=16, shuffle=True, dtype=torch.float32, steps=40)

    model = torch.nn.Linear(2 * 3 * 16 * 16 + 2 * len(first["observation.state"]), 16 * len(first["action"]))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=4), []
    for batch in loader:
        seen = torch.cat([batch[camera].flatten(1) / 255, batch["observation.state"].flatten(1)], dim=1)
        errors = (model(seen / seen.norm(dim=1, keepdim=True)).view_as(batch["action"]) - batch["action"]).square()
        loss = errors[~batch["action_is_pad"]].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"loss fell from {np.mean(losses[:5]):.3f} to {np.mean(losses[-5:]):.3f}, on {steps.count()} steps")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if len(sys.argv) == 1:
            simulate(Path(folder))
        train(sys.argv[1] if len(sys.argv) > 1 else folder)
