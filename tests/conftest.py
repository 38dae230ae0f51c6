import gc
import multiprocessing
import operator
import os
import sys
import tempfile
import time
import tomllib
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import streamload
from streamload.kernels import extension
from tests.support import THOROUGH, loader_threads

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
# Without a compiler the tests run on numpy, and this warning would fail whichever of them made the first loader.
with warnings.catch_warnings(action="ignore"):
    extension.warn_once_if_missing()

PARAM = type(pytest.param())


def pytest_configure(config):
    """Gives tests and their subprocesses the entry points of pyproject.toml, as an editable install may be older."""
    site, version = tempfile.TemporaryDirectory(), streamload.__version__
    config.add_cleanup(site.cleanup)
    (info := Path(site.name, f"streamload-{version}.dist-info")).mkdir()
    (info / "METADATA").write_text(f"Name: streamload\nVersion: {version}\n")
    groups = tomllib.loads(config.inipath.read_text())["project"]["entry-points"]
    sections = (f"[{group}]\nstreamload = {entries['streamload']}\n" for group, entries in groups.items())
    (info / "entry_points.txt").write_text("".join(sections))
    sys.path.insert(0, site.name)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site.name, os.environ.get("PYTHONPATH")]))


def position(item):
    """The sum of a case's positions in its `parametrize` marks. Every n-th sum lies on a diagonal of their table."""
    total = 0
    for mark in item.iter_markers("parametrize"):
        names, cases = mark.args
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        own = [item.callspec.params[name] for name in names]
        rows = (case.values if isinstance(case, PARAM) else case if len(names) > 1 else [case] for case in cases)
        total += next(number for number, row in enumerate(rows) if all(map(operator.is_, row, own)))
    return total


def pytest_collection_modifyitems(config, items):
    """Keeps a usual run short. With STREAMLOAD_THOROUGH=1, nothing is left out."""

    def is_kept(item):
        sampled = item.get_closest_marker("sampled")
        return THOROUGH or not (item.get_closest_marker("thorough") or (sampled and position(item) % sampled.args[0]))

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


@pytest.fixture(scope="module")
def process_pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool
