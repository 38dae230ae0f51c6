"""Which split each file belongs to, by the naming rules of the Hugging Face Hub, and the choice of one split."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from streamload.formats.discovery.names import kind_of
from streamload.formats.discovery.roots import some

ALL = "all"
_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
    "holdout": ("holdout", "heldout", "held_out", "held-out"),
}
SPLIT_OF = {keyword: split for split, keywords in _KEYWORDS.items() for keyword in keywords}
KEYWORD = re.compile(rf"(?<![^-._ 0-9/={{,])({'|'.join(SPLIT_OF)})(?![^-._ 0-9/,}}])", re.IGNORECASE | re.ASCII)
_WORD = re.compile(r"[^\W\d_]+")
_FILLERS = frozenset(["set", "data", "dataset", "split", "part", "shard", "files", "images", "imgs"])
_SUFFIX = re.compile(r"\.|\d-of-\d")
_NUMBERED = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_PARTITION = re.compile(r"(?:.*/)?split=([^/]+)/")


@dataclass(frozen=True, slots=True)
class Membership:
    """The splits that a file belongs to. It is false where nothing tells."""

    splits: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    """Other names that ask for it, where no split has that name."""
    depth: int = 0
    """How many folders lead down to the split's own, that one included. It is 0 where the file's name tells."""
    doubtful: bool = False
    """The keyword may be just a word, as in `bullet_train/` among other folders."""

    def __bool__(self) -> bool:
        return bool(self.splits or self.aliases)


NO_SPLIT = Membership()


class _Mark(NamedTuple):
    """A keyword in the name of a file or of a folder above it."""

    keyword: str
    split: str
    folder: str
    part: str
    """The name that has it, which ends in a slash for a folder."""
    words: tuple[str, ...]
    """The other words of that name. With none, as in `test/` or `train_set-01.csv`, it plainly names a split."""


def by_name(names: Sequence[str]) -> list[Membership]:
    """What the files' names tell, below the folder that was given."""
    everything = "/".join(names).lower()
    if not any(word in everything for word in (*SPLIT_OF, "-of-", "split=")):
        return [NO_SPLIT] * len(names)
    stated = [_stated(name) for name in names]
    found = _by_keywords(names)
    if any(stated):
        # What lies beside the stated splits may be another one, but is no part of them.
        taken = {name for each in stated for name in each.splits + each.aliases}
        return [
            own or (NO_SPLIT if other.doubtful or taken.intersection(other.splits) else other)
            for own, other in zip(stated, found, strict=True)
        ]
    if any(found) and not any(each.depth or each.doubtful for each in found):
        # Beside `train-00000-of-00001`, `unsupervised-00000-of-00001` is a split too, as it is in `data/`.
        for position, name in enumerate(names):
            if numbered := _NUMBERED.fullmatch(name.rpartition("/")[2]):
                found[position] = Membership((numbered[1],), found[position].splits + found[position].aliases)
    return found


def split_names(memberships: Iterable[Membership]) -> list[str]:
    return list(dict.fromkeys(split for each in memberships for split in each.splits))


def refuse_several(told: Sequence[tuple[str, Membership]], where: str) -> None:
    """Raises if the files of a folder or glob, for which no split was chosen, mix held-out data with other data."""
    sure = [each for _, each in told if each and not each.doubtful]
    if not sure or any(map(KEYWORD.search, re.findall(r"\{[^{}]*\}", where))):  # `{train,dev}` is a choice
        return
    names, strays = split_names(sure), [name for name, each in told if not each]
    if len({each.splits for each in sure}) > 1 or (strays and SPLIT_OF.get(names[0], "train") != "train"):
        raise ValueError(
            f"{where} has the split{'s' * (len(names) > 1)} {some(names, 50)}"
            + (f", and also {some(strays)}" if strays else "")
            + f'. Choose one with split=, or give split="{ALL}" to read them together'
        )


def select(
    groups: Sequence[Sequence[tuple[str, Membership]]], roots: Sequence[str], split: str, where: str
) -> list[list[bool]]:
    """For each folder or glob, which of its files are in the split. `roots` has the names of those folders."""
    if split == ALL and not any(ALL in each.splits for group in groups for _, each in group):
        return [[True] * len(group) for group in groups]
    # A folder that tells no split is all "train", unless it is one of a list such as `["train", "test"]`.
    wholes = by_name([f"{root}/" for root in roots])
    if len(split_names(each for each in wholes if not each.doubtful)) < 2:
        wholes = [NO_SPLIT] * len(roots)
    chosen, known = [], []
    for told, whole in zip(groups, wholes, strict=True):
        if doubtful := [name for name, each in told if each.doubtful]:
            raise ValueError(
                f"in {where}, it is not clear that the name {some(doubtful, 1)} tells a split. "
                "Leave out split= to read all the files, or name those that you want with a glob"
            )
        group = [each for _, each in told]
        group = group if any(group) else [whole or Membership(("train",))] * len(group)
        names = split_names(group)
        chosen.append([split in (each.splits if split in names else each.aliases) for each in group])
        known += names
    if not any(map(any, chosen)):
        raise ValueError(f"{where} has no split {split!r}; its splits are {some(dict.fromkeys(known), 50)}")
    return chosen


def _stated(name: str) -> Membership:
    """The split of a name that leaves no doubt: `data/extra-00000-of-00001.parquet`, or one in `split=extra/`."""
    if name.startswith("data/") and (numbered := _NUMBERED.fullmatch(name, 5)):
        return Membership((numbered[1],))
    if "split=" in name and (partition := _PARTITION.match(name)):
        return Membership((partition[1],), (SPLIT_OF.get(partition[1], partition[1]),), partition[0].count("/"))
    return NO_SPLIT


def _by_keywords(names: Sequence[str]) -> list[Membership]:
    marks = [list(_marks(name)) for name in names]
    distinct = {mark for own in marks for mark in own}
    alike: defaultdict[tuple[str, tuple[str, ...]], set[str]] = defaultdict(set)
    for mark in distinct:
        alike[mark.folder, mark.words].add(mark.split)
    # Names that differ in nothing but their keywords, as `wiki_train` and `wiki_test` do.
    paired = {mark for mark in distinct if len(alike[mark.folder, mark.words]) > 1}
    # `subset=test/` is a split beside `subset=train/`, but `env=test/` beside `env=dev/` is none.
    values = {
        mark for mark in distinct if "=" in mark.part and mark.part.endswith("/")
        if mark not in paired or "train" not in alike[mark.folder, mark.words]
    }  # fmt: skip
    paired -= values
    marks = [_deciding([mark for mark in own if mark not in values], paired) for own in marks]
    sure = bool(paired) or _are_splits(names, marks)
    # Beside `train/`, `train.csv` and `train_stats.jsonl` only describe it.
    folders = {own[0].split for own in marks if own and own[0].part.endswith("/") and not own[0].words}
    return [
        NO_SPLIT
        if not own or (own[0].split in folders and not own[0].part.endswith("/")) or (not sure and " " in own[0].part)
        else replace(_membership(own), doubtful=not sure)
        for own in marks
    ]


@lru_cache(maxsize=64)
def _marks(name: str) -> tuple[_Mark, ...]:
    """The keywords in a file's or a folder's path, from the outside in."""
    cut = name.rfind("/", 0, -1) + 1
    folder, part = name[:cut], name[cut:]
    marks = list(_marks(folder)) if folder else []
    for match in KEYWORD.finditer(part):
        words = _words(part[: match.start()]) + _words(_SUFFIX.split(part[match.end() :])[0])
        marks.append(_Mark(match[0].lower(), SPLIT_OF[match[0].lower()], folder, part, words))
    return tuple(marks)


def _words(text: str) -> tuple[str, ...]:
    return tuple(word for word in _WORD.findall(text.lower()) if word not in _FILLERS)


def _deciding(marks: list[_Mark], paired: set[_Mark]) -> list[_Mark]:
    """Those of a path's keywords that tell its split. `training_data/test.csv` is held out beside a `train.csv`."""
    if pairs := [mark for mark in marks if mark in paired]:
        return [next((mark for mark in pairs if mark.split != "train"), pairs[0])]
    return [mark for mark in marks if mark.folder == marks[0].folder]


def _membership(marks: list[_Mark]) -> Membership:
    # `train_val` is a split of its own, which stands for `train` only where nothing else does.
    splits = tuple(dict.fromkeys(mark.split for mark in marks))
    depth = marks[0].folder.count("/") + 1 if marks[0].part.endswith("/") else 0
    return Membership(("+".join(splits),), (*splits, *(mark.keyword for mark in marks)), depth)


def _are_splits(names: Sequence[str], marks: list[list[_Mark]]) -> bool:
    """Whether keywords that come in no pairs tell splits, and are not just words in the names of some files."""
    found = {own[0] for own in marks if own}
    plain = {mark for mark in found if not mark.words}
    if not found or all(marks) or any(mark.split != "train" for mark in plain):
        return True
    strays = (name.rpartition("/") for name, own in zip(names, marks, strict=True) if not own)
    bare = {(folder + slash, _words(_SUFFIX.split(base)[0])) for folder, slash, base in strays if base}
    if any(mark.split != "train" and (mark.folder, mark.words) in bare for mark in found):
        return True  # `corpus_test.txt` beside `corpus.txt`
    # Documents, photos and classes may be named for anything, and shards seldom are.
    shards = any(kind_of(name) not in (None, "text") for name in names)
    if shards and any(not mark.part.endswith("/") or any(each.split != "train" for each in found) for mark in plain):
        return True
    likely = {mark for mark in found if " " not in mark.part} | plain if shards else plain
    depth = min(mark.folder.count("/") for mark in found) + 1
    return 2 * len(likely) >= len({tuple(name.split("/")[:depth]) for name in names})
