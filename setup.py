"""Builds the native kernel. All else about the package is in pyproject.toml."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

# Free-threaded Python has no stable ABI.
stable = not sysconfig.get_config_var("Py_GIL_DISABLED")
native = Extension(
    "streamload.kernels._native",
    sources=sorted(glob("streamload/kernels/native/*.c")),
    depends=glob("streamload/kernels/native/*.h"),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if stable else [("Py_GIL_DISABLED", "1")],
    py_limited_api=stable,
    # Many builds of Python pass -O2, at which older compilers make no vector code of plain loops.
    # A fused multiply-add would round a crop's box otherwise than Python does.
    extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-fvisibility=hidden", "-ffp-contract=off"],
    libraries=[] if sys.platform == "win32" else ["m"],
    optional=True,  # Without a compiler the package still installs, and runs on numpy.
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}} if stable else {})
