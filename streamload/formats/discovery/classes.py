"""The class of each file, which is the name of a folder above it."""

import posixpath
from collections.abc import Sequence

from streamload.formats.discovery.roots import some
from streamload.formats.discovery.splits import NO_SPLIT, Membership, split_names


def apart_from_classes(
    names: Sequence[str], told: list[Membership], classes: Sequence[str] | None, labelled: bool
) -> list[Membership]:
    """The memberships, or none if the folders that they go by are classes, as the vehicle is in `bus/ train/`."""
    pairs = [(name.split("/"), each) for name, each in zip(names, told, strict=True) if each]
    if not labelled or not all(each.depth == len(path) - 1 > 0 for path, each in pairs):
        return told
    folders = {path[-2] for path, _ in pairs}
    are_classes = (
        folders.issubset(classes or ())
        or any(each.doubtful for each in told)
        or {name.lower() for name in folders} in ({"train"}, {"valid"})
    )
    return [NO_SPLIT] * len(told) if are_classes else told


def class_names(
    names: Sequence[str],
    told: Sequence[Membership],
    chosen: Sequence[bool],
    empty: Sequence[str],
    label: str,
    where: str,
    *,
    stated: bool,
) -> tuple[list[str], set[str]]:
    """The class of each file of a folder or glob, and all its classes: those of other splits and empty ones too.

    A class is "" where no folder gives one. `stated` says that the user has listed the classes.
    """
    paths = [name.split("/")[:-1] for name in names]
    # Files in no split lie beside the splits' folders, unless a lone `train` is just one folder among others.
    strays = not all(told) and (not all(chosen) or len(split_names(told)) > 1)
    depth = max(each.depth for each in told) if strays or all(told) else 0
    starts = [0 if each.doubtful else each.depth if each and depth else depth for each in told]
    if not any(path[start:] for path, start in zip(paths, starts, strict=True)):
        above = [path[:-1] if start else path for path, start in zip(paths, starts, strict=True)]
        if len(set(map(tuple, above))) > 1:  # `cat/train/`, `cat/test/`
            paths, starts = above, [0] * len(paths)
        elif all(chosen):  # The splits' own folders are all that there is.
            starts = [0] * len(paths)
    below = [tuple(path[start:]) for path, start in zip(paths, starts, strict=True)]
    mine = {path: name for name, path, wanted in zip(names, below, chosen, strict=True) if wanted}
    if () in mine and (any(below) or depth):
        raise ValueError(
            f"{where} has files in no class's folder, such as {mine[()]}. Move them, leave out label=, or name the "
            "others with a glob such as */*.jpg"
        )
    if label == "parent" and not stated:
        _refuse_nested(mine, where)
    levels = {len(path) for path in mine}
    own = ["" if not path else path[0] if label == "top" else path[-1] for path in below]
    counted = [
        (path[: start + 1] if label == "top" else path, name)
        for path, start, name, each, wanted in zip(paths, starts, own, told, chosen, strict=True)
        if name and (wanted or (each and (label == "top" or len(path) - start in levels)))
    ]
    parents = {"/".join(path[:-1]) for path, _ in counted}
    beside = {posixpath.basename(folder) for folder in empty if posixpath.dirname(folder) in parents}
    return own, {name for _, name in counted} | beside


def _refuse_nested(examples: dict[tuple[str, ...], str], where: str) -> None:
    """Raises where the files' own folders can hardly be the classes: they lie at several depths, or share a name."""
    first: dict[str, tuple[str, ...]] = {}
    shallowest = min(examples, key=len, default=())
    for path in sorted(filter(None, examples)):
        other = shallowest if len(path) > len(shallowest) else first.setdefault(path[-1], path)
        if other != path:
            deeper = max(other, path, key=len)
            raise ValueError(
                f"{where} has {some([examples[other], examples[path]])}, so label='parent' would make a class of "
                f"{deeper[-1]!r}. For {deeper[0]!r}, as ImageFolder has it, give label='top'. If the files' own "
                "folders are meant, list their names in classes="
            )
