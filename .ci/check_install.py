"""Checks that the installed streamload has its native kernel and its version, and gives a right batch.

The kernel is optional to the build, so a wheel whose C code failed to compile would otherwise pass unnoticed.
"""

import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

import streamload as sl
from streamload.kernels import extension

assert Path(sl.__file__).resolve().parents[1] != Path(__file__).resolve().parents[1], "this imports the checkout"
assert extension.available(), "the native kernel is missing"
assert version("streamload") == sl.__version__, f"the wheel is {version('streamload')}, the code {sl.__version__}"

with tempfile.TemporaryDirectory() as folder:
    shard = Path(folder, "rows.jsonl")
    shard.write_text('{"tokens": [1, 2], "x": [0.5]}\n{"tokens": [3], "x": [1.5, 2.5]}\n')
    (batch,) = sl.Loader(sl.read(shard), batch_size=2, dtype=torch.float16)
assert batch["tokens"].tolist() == [[1, 2], [3, 0]]
assert batch["x"].dtype == torch.float16
assert batch["x"].tolist() == [[0.5, 0], [1.5, 2.5]]
print(f"streamload {sl.__version__}, kernel: {extension.description()}")
