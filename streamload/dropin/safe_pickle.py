"""Pickles plain values, arrays and tensors, and nothing that could run code when a checkpoint is loaded."""

import io
import pickle
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch

from streamload.data.dtypes import as_array, as_tensor


def _array(content: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    return np.frombuffer(bytearray(content), np.dtype(dtype)).reshape(shape)


def _number(array: Any) -> Any:
    return array[()]


def _tensor(array: Any) -> torch.Tensor:
    return as_tensor(array)


_ALLOWED = {
    *((__name__, each.__name__) for each in (_array, _number, _tensor)),
    *(("collections", name) for name in ("OrderedDict", "deque", "defaultdict", "Counter")),
    *(("builtins", name) for name in ("list", "dict", "set", "int", "float", "complex", "range", "bytearray")),
}


class _Pickler(pickle.Pickler):
    """Raises `PicklingError` for what `_Unpickler` would refuse."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and (array := as_array(value.detach().cpu())) is not None:
            return _tensor, (array,)
        if isinstance(value, np.generic):
            return _number, (np.asarray(value),)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject and not value.dtype.names:
            return _array, (
                value.tobytes(),
                value.dtype.str if value.dtype.kind != "V" else value.dtype.name,
                value.shape,
            )
        named = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else type(value)
        if (named.__module__, named.__name__) not in _ALLOWED:
            raise pickle.PicklingError(f"it holds a {named.__name__}")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """Finds no name but those that are allowed."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def dumps(value: Any) -> bytes:
    """Equal values give equal bytes. This module's name is among them, so it is part of the stored format."""
    pickler = _Pickler(buffer := io.BytesIO(), protocol=4)
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
