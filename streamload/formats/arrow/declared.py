"""What an Arrow schema says that its columns hold, as far as all shards of a source must agree in it."""

import json
from collections.abc import Iterator, Set
from contextlib import suppress
from typing import Any

from pyarrow import types

from streamload.formats.reader import ColumnType

_KINDS = {
    "numbers": (types.is_integer, types.is_floating, types.is_boolean),
    "text": (types.is_string, types.is_large_string, types.is_string_view),
    "decimals": (types.is_decimal,),
    "times": (types.is_temporal,),
}


def declared_types(schema: Any, names: Set[str]) -> dict[str, ColumnType]:
    """The types of those of these columns that hold single values, and of Hugging Face's class labels at any depth."""
    declared: dict[str, ColumnType] = {}
    fields = {field.name: field.type for field in schema if field.name in names}
    for name, kind in fields.items():
        stored = kind.value_type if types.is_dictionary(kind) else kind
        for word, tests in _KINDS.items():
            if any(test(stored) for test in tests):
                declared[name] = word
    if b"ClassLabel" in (note := (schema.metadata or {}).get(b"huggingface", b"")):
        with suppress(LookupError, TypeError, ValueError, AttributeError):  # The columns do not depend on the note.
            features = json.loads(note)["info"]["features"]
            for name in fields:
                declared.update(_class_labels(name, features.get(name, {})))
    return declared


def _class_labels(path: str, feature: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    if isinstance(feature, list):
        yield from _class_labels(path, feature[0])
    elif feature.get("_type") == "ClassLabel":
        yield path, tuple(map(str, feature["names"]))
    elif isinstance(feature.get("_type"), str):  # The kinds of lists have their members under "feature".
        yield from _class_labels(path, feature.get("feature") or {})
    else:
        for name, member in feature.items():
            yield from _class_labels(f"{path}.{name}", member)
