"""Finds which of a loader's sources are those of a state, and what has become of their shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from streamload.checkpoint.identity import Identity
from streamload.data.columns import Indices
from streamload.sources.shard_list import REMOVED, Listed, has_other_contents, match_shards, unpack_list

_NAMED_SHARDS = 3
_CONTENTS = "kind", "shards", "shard_sizes", "shard_contents", "items", "item_contents", "file_names"
_KEPT_APART = "name", "transforms", "columns", "shard_list", "samples_taken", "row_limits", "chosen_items"


@dataclass(kw_only=True)
class SourceChange:
    """What has become of one source. `old` and `new` are its numbers, and None on the side that lacks it."""

    old: int | None
    new: int | None
    label: str
    """How a sentence names it."""
    numbers: Indices | None = None
    """If both sides list their shards: the new number of each old one, or `REMOVED`."""
    added: list[int] = field(default_factory=list)
    """The numbers of the new shards."""
    other_transforms: bool = False
    other_columns: bool = False
    other_take: bool = False
    other_data: str | None = None
    """What differs in a way that gives the old place no meaning."""
    unlisted: bool = False
    """Its shards differ, and the state does not list them."""
    read_before: str | None = None
    """Names the shards that begin anew here, though the state has them with another size or in another source."""
    sentences: list[str] = field(default_factory=list)

    @property
    def has_removed(self) -> bool:
        return self.numbers is not None and REMOVED in self.numbers


def source_changes(saved: Identity, current: Identity) -> list[SourceChange]:
    """A change for each of the loader's sources in turn, and then one for each source that it no longer has."""
    olds, news = saved["sources"], current["sources"]
    pairs = _pair_up(olds, news)
    changes, known = [], {shard.name for source in olds for shard in _listed(source) or ()}
    for new, source in enumerate(news):
        change = SourceChange(old=pairs.get(new), new=new, label=_label(news, new))
        if change.old is None:
            change.sentences.append(f"{change.label} is new.")
        else:
            _compare(change, olds[change.old], source)
        shards = _listed(source) or []
        joining = shards if change.old is None else [shards[number] for number in change.added]
        if again := [shard for shard in joining if shard.name in known]:
            change.read_before = _some(again)
        changes.append(change)
    for old in sorted(set(range(len(olds))) - set(pairs.values())):
        label = _label(olds, old).replace("source", "the former source", 1)
        changes.append(SourceChange(old=old, new=None, label=label, sentences=[f"{label} is gone."]))
    return changes


def _label(sources: Sequence[Identity], number: int) -> str:
    name = sources[number].get("name")
    return "the data" if name is None and len(sources) == 1 else f"source {number if name is None else name!r}"


def _pair_up(olds: Sequence[Identity], news: Sequence[Identity]) -> dict[int, int]:
    """The old number of each new source that has one. Names count most, then contents, and then places."""
    paths = [[{shard.name for shard in _listed(source) or ()} for source in side] for side in (olds, news)]

    def same_name(old: int, new: int) -> bool:
        return olds[old].get("name") is not None and olds[old]["name"] == news[new].get("name")

    def lacks_name(old: int, new: int) -> bool:
        return None in (olds[old].get("name"), news[new].get("name"))

    def same_contents(old: int, new: int) -> bool:
        alike = not _differing_keys(olds[old], news[new], _CONTENTS)
        # A length alone does not show that a data set under another name is the same.
        is_proof = any(olds[old].get(key) for key in ("shards", "item_contents", "file_names"))
        return alike and (is_proof or (lacks_name(old, new) and olds[old].get("items") is not None))

    rules: list[Callable[[int, int], bool]] = [
        lambda old, new: same_name(old, new) and same_contents(old, new),
        same_name,
        lambda old, new: same_contents(old, new) and old == new,
        same_contents,
        lambda old, new: not paths[0][old].isdisjoint(paths[1][new]),
        lambda old, new: old == new and lacks_name(old, new) and olds[old]["kind"] == news[new]["kind"],
    ]
    pairs: dict[int, int] = {}
    unpaired = list(range(len(olds)))
    for rule in rules:
        for new in range(len(news)):
            if new not in pairs and (old := next((old for old in unpaired if rule(old, new)), None)) is not None:
                pairs[new] = old
                unpaired.remove(old)
    return pairs


def _compare(change: SourceChange, old: Identity, new: Identity) -> None:
    keys, label = [key for key in new if key not in _KEPT_APART], change.label
    old_shards, new_shards = _listed(old), _listed(new)
    if old_shards and new_shards:
        change.numbers = match_shards(old_shards, new_shards)
        change.added = np.setdiff1d(np.arange(len(new_shards)), change.numbers).tolist()
        if change.added:
            change.sentences.append(f"{label} has gained {_some([new_shards[each] for each in change.added])}.")
        if removed := [old_shards[each] for each in np.flatnonzero(change.numbers == REMOVED)]:
            change.sentences.append(f"{label} no longer has {_some(removed)}.")
        if removed and change.added:
            change.sentences.append(
                "If the new shards hold rows of the old ones, as after a table's compaction, those come again."
            )
        if not np.array_equal(change.numbers, np.arange(len(new_shards))):
            keys = [key for key in keys if not key.startswith("shard")]  # Those are hashes of the whole list.
            if not change.sentences:
                change.sentences.append(f"{label} lists its shards in another order.")
    if change.old is not None and (taken := [_taken(old), _taken(new)])[0] != taken[1]:
        change.other_take = True
        change.sentences.append(f"{label} had {taken[0]} samples, and has {taken[1]} samples.")
        if _can_follow_take(old, new):
            keys = [key for key in keys if key not in ("format", "subsets")]
        else:
            change.other_data = "take"
    differing = _differing_keys(old, new, keys)
    if old_shards and new_shards and change.numbers is not None:
        differing += ["shard_contents"] * has_other_contents(old_shards, new_shards, change.numbers)
    if differing:
        change.unlisted = not old_shards and bool({"shards", "shard_sizes"} & set(differing))
        change.other_data = differing[0].replace("_", " ")
        change.sentences.append(f"{label} differs in its {change.other_data}.")
    change.other_transforms = bool(_differing_keys(old, new, ["transforms"]))
    change.other_columns = bool(_differing_keys(old, new, ["columns"]))
    for key in _differing_keys(old, new, ["transforms", "columns"]):
        change.sentences.append(f"the {key} of {label} were {old[key]} and are {new[key]}.")
    if _differing_keys(old, new, ["name"]):
        change.sentences.append(f"{label} was named {old['name']!r}.")
    elif change.old != change.new and new.get("name") is None:
        change.sentences.append(f"{label} was source {change.old}.")
    elif change.old != change.new:
        change.sentences.append(f"{label} has moved from place {change.old} to place {change.new}.")


def _taken(source: Identity) -> str:
    counts = [each[5:-1] for each in source.get("subsets", ()) if each.startswith("take(")]
    count = min(map(int, counts), default=source.get("samples_taken") or "all")
    return "all its" if count == "all" else f"its first {count}"


def _can_follow_take(old: Identity, new: Identity) -> bool:
    """Whether both sides tell where their samples end, and differ in nothing else that chooses among them."""
    splits = [[each for each in side.get("subsets", ()) if not each.startswith("take(")] for side in (old, new)]
    is_told = _taken(old) == "all its" or old.get("row_limits") is not None or old.get("chosen_items") is not None
    return is_told and splits[0] == splits[1] and new["kind"] != "iterable"


def _differing_keys(old: Identity, new: Identity, keys: Sequence[str]) -> list[str]:
    return [key for key in keys if None not in (old.get(key), new.get(key)) and old[key] != new[key]]


def _listed(source: Identity) -> list[Listed] | None:
    return unpack_list(source["shard_list"]) if "shard_list" in source else None


def _some(shards: Sequence[Listed]) -> str:
    names = ["/".join(shard.name.split("/")[-2:]) for shard in shards[:_NAMED_SHARDS]] + ["…"] * (
        len(shards) > _NAMED_SHARDS
    )
    return f"{len(shards)} shard{'s' * (len(shards) > 1)} ({', '.join(names)})"
