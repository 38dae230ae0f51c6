"""Which split each shard belongs to, by the naming rules of the Hugging Face Hub."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from streamload.formats.discovery.roots import some

_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF = {keyword: split for split, keywords in _KEYWORDS.items() for keyword in keywords}
_KEYWORD = re.compile(rf"(?<![^-._ 0-9/])({'|'.join(_SPLIT_OF)})(?![^-._ 0-9/])")
_NUMBERED = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_PARTITION = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)/")


@dataclass(frozen=True, slots=True)
class Membership:
    """The splits that a shard belongs to. It is false where nothing tells."""

    splits: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    """Other names that ask for it, where no split has that name."""

    def __bool__(self) -> bool:
        return bool(self.splits or self.aliases)


NO_SPLIT = Membership()


def by_name(names: Sequence[str]) -> list[Membership]:
    """What the shards' names tell. The first rule that finds a split holds for all of them."""
    everything = "/".join(names)
    if not any(word in everything for word in (*_SPLIT_OF, "-of-", "split=")):
        return [NO_SPLIT] * len(names)
    for rule in (_in_data_folder, _in_folder_name, _in_file_name):
        if any(found := [rule(name) for name in names]):
            break
    else:
        return found
    if rule is _in_file_name:
        # Beside `train-00000-of-00001`, `unsupervised-00000-of-00001` is a split too, as it is in `data/`.
        for position, name in enumerate(names):
            if numbered := _NUMBERED.fullmatch(name.rpartition("/")[2]):
                found[position] = Membership((numbered[1],), found[position].splits + found[position].aliases)
    return found


def split_names(memberships: Iterable[Membership]) -> list[str]:
    return list(dict.fromkeys(split for each in memberships for split in each.splits))


def select(groups: Sequence[Sequence[Membership]], split: str, where: str) -> list[list[bool]]:
    """For each folder or glob, which shards are in the split. One that tells no split is all "train"."""
    chosen, known = [], []
    for given in groups:
        group = given if any(given) else [Membership(("train",))] * len(given)
        names = split_names(group)
        chosen.append([split in (each.splits if split in names else each.aliases) for each in group])
        known += names or [alias for each in group for alias in each.aliases]
    if not any(map(any, chosen)):
        raise ValueError(f"{where} has no split {split!r}; its splits are {some(dict.fromkeys(known), 50)}")
    return chosen


def _in_data_folder(name: str) -> Membership:
    numbered = _NUMBERED.fullmatch(name, 5) if name.startswith("data/") else None
    return Membership((numbered[1],)) if numbered else NO_SPLIT


def _in_folder_name(name: str) -> Membership:
    return _of_folder(name[: name.rfind("/") + 1])


@lru_cache(maxsize=64)
def _of_folder(folder: str) -> Membership:
    if "=" not in folder:
        return _keywords(folder)
    if value := dict(_PARTITION.findall(folder)).get("split"):
        return Membership((value,), (_SPLIT_OF.get(value, value),))
    return _keywords(_PARTITION.sub("", folder))


def _in_file_name(name: str) -> Membership:
    return _keywords(name.rpartition("/")[2])


def _keywords(text: str) -> Membership:
    if not (found := _KEYWORD.findall(text)):
        return NO_SPLIT
    return Membership(tuple(dict.fromkeys(_SPLIT_OF[keyword] for keyword in found)), tuple(found))
