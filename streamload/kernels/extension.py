"""Loads the C extension, which an installation without a compiler lacks."""

import warnings
from functools import cache
from typing import TYPE_CHECKING

__all__ = ["available", "description", "native", "warn_once_if_missing"]

try:
    from streamload.kernels import _native as native
except ImportError:
    if not TYPE_CHECKING:
        native = None

# A checkout keeps its old build when its sources change. The number rises with each change to a function's arguments.
if native and getattr(native, "INTERFACE", 1) != 6:
    raise ImportError("streamload's native kernel is older than its sources; run `python setup.py build_ext --inplace`")


def available() -> bool:
    return native is not None


def description() -> str:
    """Which kernel is in use, as `streamload bench` shows it."""
    return f"native ({native.INSTRUCTIONS})" if available() else "numpy"


@cache
def warn_once_if_missing() -> None:
    if not available():
        warnings.warn(
            "streamload's native kernel is not built, so it runs on numpy, which gives the same batches but is slower. "
            "Install it again where there is a C compiler, with `pip install -e .` if you import it from a checkout.",
            RuntimeWarning,
            stacklevel=3,
        )
