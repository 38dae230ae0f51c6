"""Finds the tensors in a batch that a user's code has made."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold a tensor's memory. Sparse and nested ones have no `record_stream` of their own."""
    layout = tensor.layout
    if layout == torch.strided and not tensor.is_nested:
        return [tensor]
    if layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if layout == torch.jagged:
        return [each for each in (tensor.values(), tensor.offsets(), tensor.lengths()) if each is not None]  # type: ignore[attr-defined]
    return [tensor.values()]


def moves_itself(value: Any) -> bool:
    """Whether it is an object of the user's with a `to` method, which knows best what belongs on the device."""
    plain = isinstance(value, torch.Tensor | Mapping | list | tuple | type)
    return not plain and callable(getattr(value, "to", None))


def field_name(key: Any) -> str:
    return f"field {key!r}"


def mapped(value: Any, change: Callable[[Any, str], Any], name: str = "the batch") -> Any:
    """A copy in which `change` has replaced each tensor and each object that moves itself. It gets their names too."""
    if isinstance(value, torch.Tensor) or moves_itself(value):
        return change(value, name)
    if isinstance(value, PackedSequence):  # Its batch sizes belong on the CPU.
        data, sizes, *indices = value
        return PackedSequence(change(data, name), sizes, *mapped(indices, change, name))
    if isinstance(value, Mapping):
        members = {key: mapped(member, change, field_name(key)) for key, member in value.items()}
        if not isinstance(value, MutableMapping):
            return members
        value = copy.copy(value)
        value.update(members)
    elif isinstance(value, list | tuple):
        items = [mapped(member, change, name) for member in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif _is_record(value):
        return with_attributes_mapped(value, change)
    return value


def _is_record(value: Any) -> bool:
    """Whether it is an object whose attributes are the fields of a batch."""
    found = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value) or hasattr(value, "pin_memory")
    return found and not isinstance(value, type)


def with_attributes_mapped(value: Any, change: Callable[[Any, str], Any]) -> Any:
    """A copy of an object, with `mapped` applied to each of its attributes."""
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()) if hasattr(value, name)]
    value = copy.copy(value)
    for name in [*getattr(value, "__dict__", ()), *(name for name in slots if not name.startswith("__"))]:
        object.__setattr__(value, name, mapped(getattr(value, name), change, field_name(name)))
    return value
