import gc
import time
import warnings
import zlib

import pytest
from hypothesis import HealthCheck, settings

from streamload.kernels import extension
from tests.support import THOROUGH, loader_threads

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
# Without a compiler the tests run on numpy, and this warning would fail whichever of them made the first loader.
with warnings.catch_warnings(action="ignore"):
    extension.warn_once_if_missing()


def pytest_collection_modifyitems(config, items):
    """Keeps a usual run short. With STREAMLOAD_THOROUGH=1, nothing is left out."""

    def is_kept(item):
        sampled = item.get_closest_marker("sampled")
        is_drawn = not sampled or not zlib.crc32(item.name.encode()) // 7 % sampled.args[0]
        return THOROUGH or (is_drawn and not item.get_closest_marker("thorough"))

    config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
    items[:] = filter(is_kept, items)
    # Collecting has imported torch and the trainers, whose millions of objects would slow each garbage collection.
    gc.freeze()


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    deadline = time.monotonic() + 5
    while loader_threads() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    assert not loader_threads()
