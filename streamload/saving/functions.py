"""Tells whether a user's function has changed between two runs. A pickle would not do: it differs between processes."""

import dis
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_MODEL_NAME = "name_or_path"
"""The attribute by which a tokenizer or a model of transformers tells which it is."""


def code_and_values(function: Any) -> tuple[list[Any], dict[str, Any]]:
    """What a function does, with those of its module that it calls, and the numbers and strings that they refer to.

    Lists, dicts and whatever the code assigns to are left out, as they change while it runs.
    """
    own: list[FunctionType] = []
    referred: dict[str, Any] = {}
    _gather(function, own, referred)
    steps = [step for each in own for code in _codes(each.__code__) for step in dis.get_instructions(code)]
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    attributes = {_MODEL_NAME, *(step.argval for step in steps if step.opname == "LOAD_ATTR")} - assigned
    values = {name: value for name, value in referred.items() if name not in assigned}
    for name, value in list(values.items()):
        members = {} if isinstance(value, ModuleType) else getattr(value, "__dict__", {})
        values |= {f"{name}.{each}": members[each] for each in attributes if each in members}
    kind = getattr(function, "__name__", type(function).__name__)
    return [_code(each.__code__) for each in own] or [kind], {k: v for k, v in values.items() if _is_plain(v)}


def _gather(function: Any, own: list[FunctionType], referred: dict[str, Any]) -> None:
    """Finds the plain functions behind a callable, and all that they refer to by name."""
    found: dict[str, Any] = {}
    if isinstance(function, partial):
        found = {f"argument {at}": each for at, each in enumerate(function.args, 1)} | function.keywords
        _gather(function.func, own, referred)
    elif isinstance(function, MethodType):
        found = {"self": function.__self__}
        _gather(function.__func__, own, referred)
    elif not isinstance(function, FunctionType):
        if isinstance(call := type(function).__call__, FunctionType):
            _gather(MethodType(call, function), own, referred)
    elif function not in own:
        own.append(function)
        code, defaults = function.__code__, function.__defaults__ or ()
        names = (name for each in _codes(code) for name in each.co_names if name in function.__globals__)
        found = {name: function.__globals__[name] for name in names if not name.startswith("__")}
        found |= zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
        found |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                found[name] = cell.cell_contents
        for each in found.values():
            is_wrapped = each is getattr(function, "__wrapped__", None)
            if isinstance(each, FunctionType) and (is_wrapped or each.__globals__ is function.__globals__):
                _gather(each, own, referred)
    referred |= found


def _is_plain(value: Any) -> bool:
    """Absolute paths are not, since data and logs may move."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float) or (isinstance(value, str) and not os.path.isabs(value))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    yield from (inner for each in code.co_consts if isinstance(each, CodeType) for inner in _codes(each))


def _code(code: Any) -> Any:
    """What code does, without its name and its place in a file."""
    if isinstance(code, CodeType):
        return code.co_code.hex(), code.co_names, list(map(_code, code.co_consts))
    return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)
