"""Which split each shard belongs to, by the naming rules of the Hugging Face Hub."""

import re
from collections.abc import Sequence
from typing import TypeAlias

Splits: TypeAlias = dict[str, list[int]]
"""For each split, the positions of its shards."""

_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF = {keyword: split for split, keywords in _KEYWORDS.items() for keyword in keywords}
_KEYWORD = re.compile(rf"(?<![^-._ 0-9/])({'|'.join(_SPLIT_OF)})(?![^-._ 0-9/])")
_NUMBERED = re.compile(r"(?:^|/)(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*$")


def splits_by_name(names: Sequence[str]) -> Splits:
    """The splits that the shards' names tell. The first rule that finds any holds for all."""
    for rule in (_in_data_folder, _in_folder_name, _in_file_name):
        splits: Splits = {}
        for position, name in enumerate(names):
            for split in rule(name):
                splits.setdefault(split, []).append(position)
        if splits:
            return splits
    return {}


def _in_data_folder(name: str) -> set[str]:
    numbered = name.startswith("data/") and _NUMBERED.fullmatch(name[4:])
    return {numbered[1]} if numbered else set()


def _in_folder_name(name: str) -> set[str]:
    return {_SPLIT_OF[keyword] for keyword in _KEYWORD.findall(name.rpartition("/")[0])}


def _in_file_name(name: str) -> set[str]:
    return {_SPLIT_OF[keyword] for keyword in _KEYWORD.findall(name.rpartition("/")[2])}
