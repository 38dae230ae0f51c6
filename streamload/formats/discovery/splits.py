"""Which split each file belongs to, by the naming rules of the Hugging Face Hub, and the choice of one split."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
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
_ENDING = r"(?:set|data|(?-i:(?<=[a-z])[A-Z]))?(?![^-._ 0-9/,}])"  # as in `test.csv`, `testset/` or `testA/`
KEYWORD = re.compile(rf"(?<![^-._ 0-9/={{,])({'|'.join(SPLIT_OF)})(?={_ENDING})", re.IGNORECASE | re.ASCII)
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


NO_SPLIT, TRAIN = Membership(), Membership(("train",))


@dataclass(slots=True, eq=False, kw_only=True)
class Member:
    """A file, by its name below the folder that was given."""

    name: str = ""
    membership: Membership = NO_SPLIT
    chosen: bool = True


class _Mark(NamedTuple):
    """The name of a file or a folder that has a keyword."""

    folder: str
    name: str
    """It ends in a slash for a folder."""
    keywords: tuple[str, ...]
    split: str
    """`train_val` is a split of its own, `train+validation`, which stands for `train` only where nothing else does."""
    words: tuple[str, ...]
    """Its other words. With none, as in `test/` or `train_set-01.csv`, it plainly names a split."""


def tell(files: Sequence[Member], names: Sequence[str] = ()) -> None:
    """Sets the files' memberships by their own names, or by these."""
    for each, membership in zip(files, _by_name(names or [each.name for each in files]), strict=True):
        each.membership = membership


def _by_name(names: Sequence[str]) -> list[Membership]:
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


def split_names(files: Iterable[Member]) -> list[str]:
    """The splits that the files surely have."""
    return list(
        dict.fromkeys(name for each in files if not each.membership.doubtful for name in each.membership.splits)
    )


def refuse_several(files: Sequence[Member], where: str) -> None:
    """Raises if the files of a folder or glob, for which no split was chosen, mix held-out data with other data."""
    names = split_names(files)
    if not names or any(map(KEYWORD.search, re.findall(r"\{[^{}]*\}", where))):  # `{train,dev}` is a choice
        return
    strays = [each.name for each in files if not each.membership]
    several = len({each.membership.splits for each in files if each.membership and not each.membership.doubtful}) > 1
    if several or (strays and SPLIT_OF.get(names[0], "train") != "train"):
        raise ValueError(
            f"{where} has the split{'s' * (len(names) > 1)} {some(names, 50)}"
            + (f", and also {some(strays)}" if strays else "")
            + f'. Choose one with split=, or give split="{ALL}" to read them together. Or name the files'
        )


def select(groups: Sequence[tuple[str, Sequence[Member]]], split: str, where: str) -> None:
    """Leaves only the split's files chosen. A group is the name of a folder, and the files that were found in it."""
    files = [each for _, group in groups for each in group]
    if split == ALL and ALL not in split_names(files):
        return
    if doubtful := [each.name for each in files if each.membership.doubtful]:
        raise ValueError(
            f"in {where}, it is not clear that the name {some(doubtful, 1)} tells a split. "
            f'Name the files that you want with a glob or a list, or give split="{ALL}" for all of them'
        )
    # A folder that tells no split is all "train", unless it is one of a list such as `["train", "test"]`.
    roots = [Member(name=f"{root}/") for root, _ in groups]
    tell(roots)
    are_splits = len(split_names(roots)) > 1
    for root, (_, group) in zip(roots, groups, strict=True):
        if not any(each.membership for each in group):
            for each in group:
                each.membership = root.membership if are_splits and root.membership else TRAIN
        exact = split in split_names(group)
        for each in group:
            each.chosen = split in (each.membership.splits if exact else each.membership.aliases)
    if not any(each.chosen for each in files):
        raise ValueError(f"{where} has no split {split!r}; its splits are {some(split_names(files), 50)}")


def _stated(name: str) -> Membership:
    """The split of a name that leaves no doubt: `data/extra-00000-of-00001.parquet`, or one in `split=extra/`."""
    if name.startswith("data/") and (numbered := _NUMBERED.fullmatch(name, 5)):
        return Membership((numbered[1],))
    if "split=" in name and (partition := _PARTITION.match(name)):
        return Membership((partition[1],), (SPLIT_OF.get(partition[1], partition[1]),), partition[0].count("/"))
    return NO_SPLIT


def _by_keywords(names: Sequence[str]) -> list[Membership]:
    found = [_marks(name) for name in names]
    # Names that differ in nothing but their keywords, as `wiki_train` and `wiki_test` do, are rivals.
    rivals: defaultdict[tuple[str, tuple[str, ...]], set[str]] = defaultdict(set)
    for mark in set().union(*found):
        rivals[mark.folder, mark.words].add(mark.split)
    marks = [_deciding(own, rivals) for own in found]
    if {mark.split for mark in marks if mark} == {"train"}:  # A lone `training_data/` may hold a `test.csv` too.
        marks = [own[-1] if own and _is_held_out(own[-1]) else mark for own, mark in zip(found, marks, strict=True)]
    distinct = set(filter(None, marks))
    sure = any(len(rivals[mark.folder, mark.words]) > 1 for mark in distinct) or _are_splits(names, marks)
    folders = {mark.split for mark in distinct if mark.name.endswith("/") and not mark.words}
    told: dict[_Mark | None, Membership] = {}
    for mark in distinct:
        depth = (mark.folder + mark.name).count("/") if mark.name.endswith("/") else 0
        is_title = not sure and " " in mark.name
        describes = not depth and mark.split in folders  # as `train.csv` does beside `train/`
        if not is_title and not describes:
            # Beside `training_test`, `training_val` does not stand for `train`.
            shared = "+".join(rivals[mark.folder, mark.words] - {mark.split}).split("+")
            own = [keyword for keyword in mark.keywords if SPLIT_OF[keyword] not in shared]
            told[mark] = Membership((mark.split,), (*own, *(SPLIT_OF[each] for each in own)), depth, not sure)
    return [told.get(mark, NO_SPLIT) for mark in marks]


@lru_cache(maxsize=64)
def _marks(path: str) -> tuple[_Mark, ...]:
    """The names with keywords in a file's or a folder's path, from the outside in."""
    cut = path.rfind("/", 0, -1) + 1
    folder, name = path[:cut], path[cut:]
    above = _marks(folder) if folder else ()
    *pieces, end = KEYWORD.split(name)
    if not (keywords := tuple(keyword.lower() for keyword in pieces[1::2])):
        return above
    split = "+".join(dict.fromkeys(SPLIT_OF[keyword] for keyword in keywords))
    return (*above, _Mark(folder, name, keywords, split, _words(*pieces[::2], _SUFFIX.split(end)[0])))


def _is_held_out(mark: _Mark) -> bool:
    return mark.split != "train" and not mark.words


def _words(*texts: str) -> tuple[str, ...]:
    return tuple(word for word in _WORD.findall(" ".join(texts).lower()) if word not in _FILLERS)


def _deciding(marks: Sequence[_Mark], rivals: Mapping[tuple[str, tuple[str, ...]], set[str]]) -> _Mark | None:
    """The name in a path that tells its split. `training_data/test.csv` is held out beside a `train.csv`."""
    paired, lone = [], []
    for mark in marks:
        splits = rivals[mark.folder, mark.words]
        # `subset=test/` is a split beside `subset=train/`, but `env=test/` beside `env=dev/` is none.
        is_partition = "=" in mark.name and mark.name.endswith("/")
        if len(splits) > 1 and ("train" in splits or not is_partition):
            paired.append(mark)
        elif not is_partition:
            lone.append(mark)
    held_out = [mark for mark in paired if mark.split != "train"]
    return next(iter(held_out or paired or lone), None)


def _are_splits(names: Sequence[str], marks: Sequence[_Mark | None]) -> bool:
    """Whether keywords that have no rivals tell splits, and are not just words in the names of some files."""
    found = set(filter(None, marks))
    if not found or all(marks):
        return True
    held_out = {mark for mark in found if mark.split != "train"}
    plain = {mark for mark in found if not mark.words}
    strays = (name.rpartition("/") for name, mark in zip(names, marks, strict=True) if not mark)
    bare = {(folder + slash, _words(_SUFFIX.split(base)[0])) for folder, slash, base in strays if base}
    if any(mark in plain or (mark.folder, mark.words) in bare for mark in held_out):
        return True  # `test.txt`, or `corpus_test.txt` beside `corpus.txt`
    # Documents, photos and classes may be named for anything, and shards seldom are.
    shards = any(kind_of(name) not in (None, "text") for name in names)
    if shards and any(held_out or not mark.name.endswith("/") for mark in plain):
        return True
    likely = plain | {mark for mark in found if shards and " " not in mark.name}
    depth = min(mark.folder.count("/") for mark in found) + 1
    return 2 * len(likely) >= len({tuple(name.split("/")[:depth]) for name in names})
