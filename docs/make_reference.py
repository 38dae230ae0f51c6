"""Writes reference.md from the docstrings of the public names."""

import inspect
import re
from pathlib import Path

import streamload as sl
from streamload.integrations.ray import RayExecutor

PAGE = Path(__file__).with_name("reference.md")
INTERNAL = {"added", "bind", "count_ahead", "cuts", "draw_ahead", "padded_dtype", "shape", "then"}
INTERNAL |= {"packed_lengths", "Packing.begins", "Packing.form", "Packing.samples_before", "Packing.take"}


def _signature(name, value):
    if isinstance(value, property) or value in (sl.Dataset, sl.Pool, sl.Stats, sl.Sampler):
        return name
    if isinstance(value, type) and issubclass(value, Exception):
        return f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
    signature = inspect.signature(value)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def _text(value):
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(value.__doc__))
    return re.sub(r"^ {4}(\w+): ", r"- `\1`: ", re.sub(r"^(Args|Attributes):\n", "", text, flags=re.M), flags=re.M)


def reference():
    parts = ["# Reference\n\n`python docs/make_reference.py` builds this page from the docstrings."]
    values = {name: getattr(sl, name) for name in sl.__all__}
    values["integrations.ray.RayExecutor"] = RayExecutor
    for name in sorted(values, key=lambda name: (name.endswith("Error"), name.lower())):
        value = values[name]
        parts.append(f"## {name}\n\n`{_signature(name, value)}`\n\n{_text(value)}")
        for member, method in vars(value).items() if isinstance(value, type) else ():
            public = not member.startswith("_") and not {member, f"{name}.{member}"} & INTERNAL
            if public and (inspect.isfunction(method) or isinstance(method, property)) and method.__doc__:
                parts.append(f"### `{_signature(f'{name}.{member}', method)}`\n\n{_text(method)}")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
