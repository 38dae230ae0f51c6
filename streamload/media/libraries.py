"""Finds the C functions of the codecs that Pillow and soundfile have loaded, for the kernel to call without the GIL.

Each table is None where they cannot be found, as in a Pillow that has libjpeg linked in. Python calls the codecs then.
"""

import ctypes
import struct
from collections.abc import Iterable
from functools import cache

_LIBJPEG = (
    *("std_error", "CreateDecompress", "mem_src", "read_header", "start_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "finish_decompress", "destroy_decompress"),
)
_LIBSNDFILE = "open_virtual", "readf_float", "error", "command", "close"


def _table(addresses: Iterable[int | None]) -> bytes:
    return b"".join(struct.pack("P", address) for address in addresses)


@cache
def libjpeg() -> bytes | None:
    import PIL.features
    import PIL.Image

    version = PIL.features.version("libjpeg_turbo") or "0"
    if [int(part) for part in version.split(".")[:2]] < [2, 1]:  # Before that, skipping rows could crash.
        return None
    try:
        pillow = ctypes.CDLL(PIL.Image.core.__file__)  # type: ignore[attr-defined]  # Its libraries are searched too.
        return _table(ctypes.cast(pillow[f"jpeg_{name}"], ctypes.c_void_p).value for name in _LIBJPEG)
    except (AttributeError, OSError):
        return None


@cache
def libsndfile() -> bytes | None:
    import soundfile

    try:
        ffi, library = soundfile._ffi, soundfile._snd
        return _table(int(ffi.cast("uintptr_t", getattr(library, f"sf_{name}"))) for name in _LIBSNDFILE)
    except AttributeError:
        return None
