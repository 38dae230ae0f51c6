"""A Ray cluster of two nodes that can reach nothing but loopback. The benchmark uses it too.

By default Ray listens on the machine's outside address, reports usage, and asks cloud metadata addresses who it is. So
it runs in a network namespace of its own, with the settings below, which were checked for the pinned release.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

RELEASE = "2.61.0"
# The namespace of processes makes sure that none of Ray's outlives the script.
UNSHARE = ["unshare", *["--map-root-user"] * bool(os.geteuid()), "--net", "--pid", "--kill-child", "--mount-proc"]
_SET_FLAGS, _UP = 0x8914, 1


def can_isolate():
    try:
        return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


def run_isolated(script, *arguments, **options):
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")  # This stops the metadata requests.
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        environment |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]),
        }
        command = [*UNSHARE, sys.executable, script, *arguments]
        return subprocess.run(list(map(str, command)), env=environment, text=True, **options)


def isolated_ray():
    """Imports Ray, and refuses to outside `run_isolated`."""
    if [name for _, name in socket.if_nameindex()] != ["lo"] or not Path.home().joinpath(
        "ray_bootstrap_config.yaml"
    ).exists():
        raise SystemExit("start this with run_isolated")
    with socket.socket() as plug:
        fcntl.ioctl(plug, _SET_FLAGS, struct.pack("16sh22x", b"lo", _UP))
    import ray

    if ray.__version__ != RELEASE:
        raise SystemExit(f"the isolation was checked for Ray {RELEASE}; read its usage_lib again for {ray.__version__}")
    return ray


def add_node(cluster, cpus, **options):
    return cluster.add_node(num_cpus=cpus, node_ip_address="127.0.0.1", object_store_memory=400 << 20, **options)


@contextmanager
def two_nodes(cpus=1):
    isolated_ray()
    from ray.cluster_utils import Cluster

    cluster = Cluster(shutdown_at_exit=False)
    add_node(cluster, cpus, include_dashboard=False)
    add_node(cluster, cpus)
    yield cluster


def join(address):
    isolated_ray().init(address=address, _node_ip_address="127.0.0.1", log_to_driver=False)
