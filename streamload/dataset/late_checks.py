"""Refuses names of fields that cannot mean what they seem to, given where `decode` and late steps run."""

from collections.abc import Iterable, Mapping

from streamload.data.block import Key
from streamload.data.measure import By
from streamload.media.decoder import Decoder
from streamload.media.duration import Duration
from streamload.recipe import Branch, Recipe
from streamload.sources.shards import ShardSource
from streamload.transforms.decode import Decode
from streamload.transforms.inline import Rename, Select
from streamload.transforms.map import Map


def check_measured(data: Recipe, by: By | None, what: str) -> None:
    """Raises if a length is taken of a field that is still encoded then. `what` names that which measures it."""
    if by is None or callable(by):
        return
    for branch in data.branches:
        name = by
        for each in (each for each in branch.transforms if each.late):
            if isinstance(each, Rename):
                name = dict(each.names).get(name, name)
            for field, _ in each.decoders if isinstance(each, Decode) else ():
                if name in (field, f"{field}.bytes", f"{field}.path", f"{field}.array"):
                    seconds = (
                        "" if what.startswith("mix") else f", or for a recording's seconds, sl.duration({field!r})"
                    )
                    raise ValueError(
                        f"{what} measures {by!r} before it is decoded, so it would count a path's letters or the "
                        f"encoded bytes; give it a stored field that has the length{seconds}"
                    )


def check_not_renamed_late(data: Recipe, by: By, what: str) -> None:
    """Raises if a sampler names a field by the name that it only gets after the sampler has run."""
    name = by.field if isinstance(by, Duration) else by
    for branch in data.branches:
        for each in (each for each in branch.transforms if each.late):
            if isinstance(each, Select) or (isinstance(each, Map) and not each.filters):
                break  # It may have left out a stored field of that name.
            if isinstance(each, Rename):
                if name in dict(each.names):
                    break
                if olds := [old for old, new in each.names if new == name]:
                    raise ValueError(
                        f"{what} runs before decode and late maps, and before the rename that follows them, so there "
                        f"is no field {name!r} yet; name {olds[0]!r}, or rename first"
                    )


def check_decoders_fields(data: Recipe, decoders: Mapping[Key, Decoder]) -> None:
    """Raises if a field that a decoder looks at is known to have been left out, or if two would make one field."""
    made = [*decoders, *(name for decoder in decoders.values() for name in decoder.changes)]
    if twice := [name for name in made if made.count(name) > 1]:
        raise ValueError(f"two decoders would change the field {twice[0]!r}; give each a copy of its own")
    for decoder in decoders.values():
        for name in decoder.fields:
            # In a mix, one source may well do without it.
            if all(causes := [_removed_by(branch, name) for branch in data.branches]):
                raise ValueError(
                    f"{type(decoder).__name__} reads the field {name!r}, but {causes[0]} leaves no field of that "
                    "name; keep it until after decode"
                )


def check_not_decoded(data: Recipe, fields: Iterable[Key]) -> None:
    """Raises if one of the fields has no file left to probe."""
    decodes = [each for branch in data.branches for each in branch.transforms if isinstance(each, Decode)]
    if decoded := [name for each in decodes for name, _ in each.decoders if name in fields]:
        raise ValueError(f"probe reads the files' headers, but {decoded[0]!r} is decoded by then; probe before decode")


def box_fields(data: Recipe) -> set[str]:
    """The names under which the boxes of `Image(boxes=)` reach collation."""
    found: set[str] = set()
    for branch in data.branches:
        names: set[str] = set()
        for each in branch.transforms:
            if isinstance(each, Decode):
                names.update(*(decoder.changes for _, decoder in each.decoders))
            elif isinstance(each, Rename):
                names = {str(dict(each.names).get(name, name)) for name in names}
        found |= names
    return found


def _removed_by(branch: Branch, name: str) -> str | None:
    """The step after which no sample can have this field, if that is known."""

    def among(fields: Iterable[Key]) -> bool:
        return any(name == field or name.startswith(f"{field}.") for field in fields)

    for each in reversed(branch.transforms):
        if isinstance(each, Map) and not each.filters:
            return None
        if isinstance(each, Select):
            return None if among(each.fields) else each.identity()
        if isinstance(each, Rename):
            if among(new for _, new in each.names):
                return None
            if name in dict(each.names):
                return each.identity()
    columns = branch.source.options.columns if isinstance(branch.source, ShardSource) else None
    return f"the choice of the columns {list(columns)}" if columns and not among(columns) else None
