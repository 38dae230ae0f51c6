"""Starts real ranks on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    **os.environ,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(script, world, *arguments):
    options = [f"--nproc-per-node={world}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, Path(__file__).with_name(script), *arguments]
    return subprocess.Popen(list(map(str, command)), env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)


def results(script, world, folder, *arguments):
    """What each rank of a finished job wrote."""
    job = torchrun(script, world, folder, *arguments)
    _, errors = job.communicate()
    assert job.returncode == 0, errors[-20_000:]
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(world)]
