"""Builds the native kernel. All else about the package is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

native = Extension(
    "streamload.kernels._native",
    sources=sorted(glob("streamload/kernels/native/*.c")),
    depends=glob("streamload/kernels/native/*.h"),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    # Many builds of Python pass -O2, at which older compilers make no vector code of plain loops.
    extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-fvisibility=hidden"],
    optional=True,  # Without a compiler the package still installs, and runs on numpy.
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
