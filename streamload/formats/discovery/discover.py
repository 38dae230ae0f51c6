"""From the paths that a user gives to shards, without opening them."""

from collections.abc import Sequence
from dataclasses import replace

from streamload.arguments import choice
from streamload.errors import NotFoundError, StorageError, printable_errors
from streamload.formats.discovery import lerobot, partitions, series, splits
from streamload.formats.discovery.folders import FolderSearch, Found
from streamload.formats.discovery.maker import ShardMaker
from streamload.formats.discovery.names import READERS, Format, kind_of
from streamload.formats.discovery.roots import Root, parts, shown, some
from streamload.formats.discovery.tables import Tables
from streamload.formats.reader import Shard
from streamload.formats.tables.file import TableFileReader
from streamload.storage.store import Listing, Store


@printable_errors()
def discover(paths: Sequence[str], store: Store, format: Format, split: str | None = None) -> list[Shard]:
    """The shards that the paths stand for, in order. It does blocking I/O."""
    if format is not None and not callable(format):
        choice("format", format, *READERS)
    if not paths:
        raise NotFoundError("no path was given")
    maker, tables = ShardMaker(store, format), Tables(store)
    search = FolderSearch(store, maker, tables, format, split)
    found: list[Found] = []
    named: list[Found] = []
    groups = [("", named)]
    for path in paths:
        listings = tables.pinned(path) or _listings(path, store, format)
        maker.written.refuse_unfinished(path, listings)
        searched: list[Found] = []
        for listing in listings:
            root = Root.of(path, listing)
            if listing.kind == "named":
                shards = [tables.named(shard) for entry in listing.entries for shard in maker.named(entry)]
                group = [Found(shard, name=root.name(shard.entry), pattern=None) for shard in shards]
                named += group
            else:
                group = search.find(listing, path)
                groups.append((root.own_name(listing.entries[0]), group))
                searched += group
            found += group
        if split is None:
            splits.refuse_several(searched, shown(path))
    _place_named(named)
    if split is not None:
        splits.select(groups, split, some(map(shown, paths)))
    patterns = {each.shard.entry.name: each.pattern for each in found if each.chosen and each.pattern}
    series.refuse_gaps([each.shard.entry.name for each in found], patterns)
    # The types come from all the shards, so that the splits agree in them.
    for each, partition in zip(found, partitions.typed([each.folders for each in found]), strict=True):
        in_table = each.shard.reader is TableFileReader  # Its log has told its partition.
        each.shard = replace(each.shard, name=each.name, partition=each.shard.partition if in_table else partition)
    return [each.shard for each in found if each.chosen]


def _listings(path: str, store: Store, format: Format) -> list[Listing]:
    try:
        return store.list(path)
    except (NotFoundError, StorageError) as error:
        if listing := lerobot.unlisted(path, store):
            return [listing]
        if not isinstance(error, NotFoundError) or format != "megatron" or kind_of(path):
            raise
        return store.list(path + ".bin")  # Megatron names a data set by its prefix


def _place_named(named: list[Found]) -> None:
    """Finds the splits and partitions of the files that were given by name, which have no root but what they share."""
    root = Root.shared_by(each.shard.entry for each in named)
    splits.tell(named, [root.name(each.shard.entry) for each in named])
    folders = [partitions.innermost(parts(each.shard.entry.name)[:-1]) for each in named]
    # A lone `lr=0.1/` above the files is more likely the name of a run than a partition.
    if len(set(folders)) > 1:
        for each, above in zip(named, folders, strict=True):
            each.folders = above
