"""The class of each file, which is the name of a folder above it."""

import posixpath
from collections import Counter
from collections.abc import Sequence

from streamload.formats.discovery.samples import Group, Place
from streamload.formats.discovery.splits import NO_SPLIT, split_names


def forget_splits_that_are_classes(places: Sequence[Place], classes: Sequence[str]) -> None:
    """The files' own folders may be classes that are named like splits, as the vehicle is in `bus/ train/`."""
    told = [place for place in places if place.membership]
    if not all(place.membership.depth == len(place.folders) > 0 for place in told):
        return
    names = {place.folders[-1] for place in told}
    is_lone_word = {name.lower() for name in names} in ({"train"}, {"valid"})
    if is_lone_word or names.issubset(classes) or not split_names(told):
        for place in told:
            place.membership = NO_SPLIT


def find_classes(group: Group, label: str, stated: Sequence[str]) -> set[str]:
    """Gives each place its class, and returns all classes: those of other splits and empty ones too."""
    below = _below_splits(group.places)
    chosen = {folders: place.name for place, folders in below.items() if place.chosen}
    if () in chosen and any(place.folders for place in group.places):
        raise ValueError(
            f"{group.where} has files in no class's folder, such as {chosen[()]}. Move them, leave out label=, or "
            "name the others with a glob such as */*.jpg"
        )
    if () in chosen:  # Files that lie directly in the folder that was given are of its class.
        for place in group.places:
            place.label = group.root
        return {group.root}
    levels, counts = set(map(len, chosen)), Counter(each[-1] for each in chosen)
    if label == "parent" and not stated and (len(levels) > 1 or len(counts) < len(chosen)):
        worst = max(sorted(chosen), key=lambda each: (len(each), counts[each[-1]]))
        raise ValueError(
            f"{group.where} has folders of files at several depths, or of one name in several places. For "
            f"{chosen[worst]}, label='parent' would make a class of {worst[-1]!r}. For {worst[0]!r}, as ImageFolder "
            "has it, give label='top'. If the files' own folders are meant, list their names in classes="
        )
    classes, parents = set(), set()
    for place, folders in below.items():
        if folders and (place.chosen or (place.membership and (label == "top" or len(folders) in levels))):
            place.label = folders[0] if label == "top" else folders[-1]
            classes.add(place.label)
            parents.add("/".join(place.folders[: -len(folders) if label == "top" else -1]))
    return classes | {posixpath.basename(each) for each in group.empty if posixpath.dirname(each) in parents}


def _below_splits(places: Sequence[Place]) -> dict[Place, tuple[str, ...]]:
    """Each place's folders without its split's own, and those that hold that."""
    whole = {place: place.folders for place in places}
    names = split_names(places)
    # A lone `train` that was not asked for is just one folder among others.
    is_lone = len(names) == 1 and any(place.chosen and not place.membership for place in places)
    if not names or is_lone:
        return whole
    # Files in no split lie beside the splits' folders.
    deepest = max(place.membership.depth for place in places)
    depths = {place: place.membership.depth if place.membership else deepest for place in places}
    below = {place: place.folders[depth:] for place, depth in depths.items()}
    if any(below.values()):
        return below
    above = {place: place.folders[:-1] for place in places}
    if len(set(above.values())) > 1:  # `cat/train/`, `cat/test/`
        return above
    return whole if all(place.chosen for place in places) else below
