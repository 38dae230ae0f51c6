"""The C code under sanitizers and for another processor, and the package without it."""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from streamload.data.columns import BFLOAT16
from streamload.media.crops import Box, Cut
from tests.kernels.floats import by_torch, hard_float32, same_bits

ROOT = Path(__file__).parents[2]
NATIVE = ROOT / "streamload" / "kernels" / "native"
FLAGS = ["-std=c11", "-O3", "-g", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror", f"-I{NATIVE}"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
TARGETS = {
    "plain C": (["gcc", *SANITIZERS], [], "plain"),
    "NEON": (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"], "fastest"),
}


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}; see .ci/servers")


def without_the_extension(folder):
    """A copy of the package and its tests, which Python imports when it runs in that folder."""
    for name in ("streamload", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="needs gcc")
@pytest.mark.parametrize("instructions", TARGETS)
def test_the_other_instruction_sets_give_torchs_bits_and_find_overflow(tmp_path, instructions):
    compiler, emulator, choice = TARGETS[instructions]
    require(compiler[0], *emulator)
    sources = [Path(__file__).with_name("cast_main.c"), NATIVE / "casts.c", NATIVE / "halves.c"]
    subprocess.run([*compiler, *FLAGS, *sources, "-o", tmp_path / "cast"], check=True)

    def cast(values, dtype):
        command = [*emulator, tmp_path / "cast", choice, values.dtype.name, dtype.name]
        done = subprocess.run(
            command, input=values.tobytes(), capture_output=True, env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
        )
        assert done.stderr.decode() == instructions
        return None if done.returncode else np.frombuffer(done.stdout, dtype)

    for dtype, largest in ((np.dtype(np.float16), 0x477FEFFF), (BFLOAT16, 0x7F7F7FFF)):
        values, every = hard_float32(dtype), np.arange(1 << 16, dtype=np.uint16).view(dtype)
        assert same_bits(cast(values, dtype), by_torch(values, dtype))
        assert same_bits(cast(every, values.dtype), by_torch(every, np.float32))
        for place in range(5):
            bits = np.full(5, largest, np.uint32)
            assert cast(bits.view(np.float32), dtype) is not None
            bits[place] += 1 + (place % 2 << 31)
            assert cast(bits.view(np.float32), dtype) is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs gcc")
def test_scaling_in_plain_c_gives_the_same_levels(tmp_path):
    require("gcc")
    options = ["-DSTREAMLOAD_PLAIN_C", "-shared", "-fPIC", NATIVE / "scale.c", "-lm", "-o", tmp_path / "scale.so"]
    subprocess.run(["gcc", *FLAGS, *options], check=True)
    scale = ctypes.CDLL(tmp_path / "scale.so").scale_pixels
    scale.argtypes = [ctypes.c_void_p] * 3
    pixels = np.random.default_rng(0).integers(0, 256, (45, 131, 3), np.uint8)
    view = np.array([pixels.ctypes.data, *pixels.shape, *pixels.strides[:2]], np.uintp)
    for size, window in (((7, 9), Box(0, 0, 7, 9)), ((64, 48), Box(5, 3, 50, 41)), ((45, 200), Box(0, 0, 45, 200))):
        scaling, out = np.array([*size, *window, True], np.uintp), np.empty((3, *window[2:]), np.uint8)
        scale(view.ctypes.data, scaling.ctypes.data, out.ctypes.data)
        assert np.array_equal(out, Cut((45, 131), Box(0, 0, 45, 131), size, window, True).planes(pixels))


@pytest.mark.skipif(sys.platform != "linux", reason="needs gcc")
@pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="it builds for the stable ABI")
@pytest.mark.timeout(600)
def test_the_tests_of_the_extension_pass_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    require("gcc")
    built = without_the_extension(tmp_path) / "streamload" / "kernels" / "_native.abi3.so"
    python = [f"-I{sysconfig.get_path('include')}", "-DPy_LIMITED_API=0x030B0000", "-shared", "-fPIC"]
    subprocess.run(["gcc", *FLAGS, *SANITIZERS, *python, *NATIVE.glob("*.c"), "-lm", "-o", built], check=True)
    # The sanitizer must be loaded first, and it can only pass on torch's and Arrow's C++ exceptions if it finds them.
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    tests = [
        f"tests/kernels/test_{name}.py"
        for name in ("casts", "spans", "parquet_runs", "integers", "files", "headers", "arrow_metadata", "media")
    ]
    script = (
        "import sys, pytest; from streamload.kernels import _native; "
        f"assert _native.__file__ == {str(built)!r}; sys.exit(pytest.main(sys.argv[1:]))"
    )
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            script,
            "-q",
            "-s",
            *tests,
            "tests/kernels/test_recycler.py",
            "tests/formats/test_parquet_lists.py",
        ],
        cwd=tmp_path,
        env={**os.environ, **environment, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_timeout"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:5000]


def test_without_the_extension_it_warns_once_and_says_so(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"tokens": [1, 2]}\n{"tokens": [3]}\n')
    script = (
        "import sys; sys.modules['streamload.kernels._native'] = None\n"
        "import streamload as sl; from streamload.cli import main\n"
        "print([batch['tokens'].tolist() for _ in range(2) for batch in sl.Loader('a.jsonl', batch_size=2)])\n"
        "main(['bench', 'a.jsonl'])"
    )
    done = subprocess.run([sys.executable, "-Walways", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith("[[[1, 2], [3, 0]], [[1, 2], [3, 0]]]")
    assert "Kernel: numpy" in done.stdout
    assert done.stderr.count("native kernel is not built") == 1
