import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

if sys.platform != "linux" or not find_spec("ray"):
    pytest.skip("needs Linux and Ray", allow_module_level=True)

from tests.integrations import ray_cluster


@pytest.mark.timeout(400)
def test_a_cluster_of_two_nodes_loses_a_worker_the_driver_a_node_and_its_head(tmp_path):
    if not ray_cluster.can_isolate():
        pytest.skip("Ray is started only in a network namespace of its own, and none can be made here")
    done = ray_cluster.run_isolated(Path(__file__).with_name("job_ray.py"), tmp_path, capture_output=True, timeout=380)
    assert done.returncode == 0, done.stdout + done.stderr[-8000:]
    assert "a_cluster_that_is_gone_is_an_error" in done.stdout
