"""The shards of one folder or glob, with the split and the partition folders of each."""

import os
import warnings
from dataclasses import dataclass, replace

from streamload.errors import NotFoundError
from streamload.formats.discovery import hub, lerobot, splits, tables
from streamload.formats.discovery.indexes import refuse_unfinished, split_off_indexed
from streamload.formats.discovery.maker import ShardMaker
from streamload.formats.discovery.names import FOR_MEDIA, MEDIA, Format, kind_of
from streamload.formats.discovery.roots import Files, Root, is_hidden, shown, some
from streamload.formats.discovery.selection import PLAIN, choose
from streamload.formats.discovery.splits import Membership
from streamload.formats.reader import Shard
from streamload.formats.written.manifest import UNFINISHED
from streamload.storage.store import Listing, Store


@dataclass(slots=True)
class Found:
    """A shard, and what its place tells about it."""

    shard: Shard
    name: str = ""
    membership: Membership = splits.NO_SPLIT
    folders: tuple[str, ...] = ()
    """The folders above it that may be partitions."""
    partitioned: bool = True
    """Whether folders such as `label=0/` stand for fields that the shard lacks."""


@dataclass(frozen=True)
class FolderSearch:
    """Looks through listings for the shards of one call of `read`."""

    store: Store
    maker: ShardMaker
    format: Format
    split: str | None

    def find(self, listing: Listing, path: str) -> list[Found]:
        root, where = Root.of(path, listing), shown(path)
        if listing.kind == "folder":
            found = self._in_folder(listing, where)
        else:
            chosen = choose(_visible_matches(listing, root), self.format, where)
            tables.check_parts(chosen.values(), self.store)
            found = [Found(shard) for shard in self.maker.chosen(list(chosen.values()), whole_folder=False)]
        if not found:
            names = some(sorted((root.name(entry) for entry in listing.entries), key=is_hidden)) or "nothing"
            has_media = any(MEDIA.search(root.name(entry)) for entry in listing.entries)
            advice = FOR_MEDIA if has_media else "If these are shards, give their format="
            raise NotFoundError(f"no shard in {where}, which has {names}. {advice}")
        for each in found:
            each.name = root.name(each.shard.entry)
            if each.partitioned and "=" in each.name:
                each.folders = tuple(each.name.split("/")[:-1])
        if not any(each.membership for each in found):
            for each, membership in zip(found, splits.by_name([each.name for each in found]), strict=True):
                each.membership = membership
        guessed = self.split is None and listing.kind == "folder" and self.format in (None, *PLAIN)
        return _without_strays(found, where) if guessed else found

    def _in_folder(self, listing: Listing, where: str) -> list[Found]:
        root = Root.above(listing.root)
        files = {root.name(entry): entry for entry in listing.entries}
        if snapshot := hub.snapshot_folder(files, where):
            root = Root(root.depth + snapshot.count("/"))
            files = {name.removeprefix(snapshot): entry for name, entry in files.items() if name.startswith(snapshot)}
        files, steps = lerobot.keep_steps(files, self.store, self.split)
        # Iceberg stores every column in its files, and its folders may be named for a hash or a day.
        unpartitioned = tuple(tables.check_folder(files, self.store))
        shards, declared = self._shards(files, where)
        if not any("_delta_log/" in name for name in files):
            tables.check_parts([shard.entry for shard in shards], self.store)
        names = [root.name(shard.entry) for shard in shards]
        memberships = _memberships(names, declared)
        return [
            Found(
                replace(shard, lerobot=steps[name]) if name in steps else shard,
                membership=membership,
                partitioned=not name.startswith(unpartitioned),
            )
            for shard, name, membership in zip(shards, names, memberships, strict=True)
        ]

    def _shards(self, files: Files, where: str) -> tuple[list[Shard], hub.Declared | None]:
        """A folder's shards, and the splits that its own files declare."""
        if declared := hub.declared_splits(files, self.store, where):
            wanted = {name for names in declared.values() for name in names}
            files = {name: entry for name, entry in files.items() if name in wanted}
        listed: list[Shard] = []
        if callable(self.format):
            rest = {name: entry for name, entry in files.items() if not is_hidden(name)}
        else:
            listed, rest = split_off_indexed(files, self.store)
            listed = [shard for shard in listed if self.format in (None, kind_of(shard.entry.name))]
        if not listed and "README.md" in rest:
            names = [name for name in rest if name != "README.md" and (self.format or kind_of(name))]
            declared = hub.card_splits(rest["README.md"], names, self.store, where)
        if declared and not listed:
            # The splits may differ in their formats.
            parts = [
                choose({name: rest[name] for name in each if name in rest}, self.format, where)
                for each in declared.values()
            ]
            wanted = {name for part in parts for name in part}
            chosen = {name: entry for name, entry in rest.items() if name in wanted}
        else:
            chosen = choose(rest, self.format, where, strict=bool(listed))
        return listed + self.maker.chosen(list(chosen.values()), whole_folder=True), declared


def _without_strays(found: list[Found], where: str) -> list[Found]:
    """Leaves out the other tables and notes that lie beside splits of plain files, as in Common Voice."""
    strays = [each.name for each in found if not each.membership]
    if len(strays) in (0, len(found)) or not all(kind_of(name) in PLAIN for name in strays):
        return found
    # A keyword within a longer name, as in `test pilot.txt` among other books, is no reason to leave anything out.
    if any(each.name.partition(".")[0] not in each.membership.aliases for each in found if each.membership):
        return found
    names = splits.split_names(each.membership for each in found)
    if len(names) < 2:
        raise ValueError(
            f"{where} has the split {some(names)}, and also {some(strays)}, which may hold other things. "
            "Choose with split=, or name the files with a glob"
        )
    warnings.warn(
        f"{where} has the splits {some(names)}. Files in none of them are left out: {some(strays)}", stacklevel=5
    )
    return [each for each in found if each.membership]


def _memberships(names: list[str], declared: hub.Declared | None) -> list[Membership]:
    if not declared or "" in declared:
        return splits.by_name(names)
    members = {split: set(files) for split, files in declared.items()}
    return [Membership(tuple(split for split, files in members.items() if name in files)) for name in names]


def _visible_matches(listing: Listing, root: Root) -> Files:
    """A glob's matches without the hidden files, unless it matches nothing else."""
    shared, visible = Root.shared_by(listing.entries), []
    for entry in listing.entries:
        if not is_hidden(shared.name(entry)):
            visible.append(entry)
        elif os.path.basename(entry.name).startswith(UNFINISHED):
            refuse_unfinished(entry)
    return {root.name(entry): entry for entry in visible or listing.entries}
