"""The shards of one folder or glob, with the split and the partition folders of each."""

import glob
import os
from dataclasses import dataclass, replace

from streamload.errors import NotFoundError, StreamloadError
from streamload.formats.delimited import CsvReader
from streamload.formats.discovery import card, hub, lerobot, splits
from streamload.formats.discovery.indexes import refuse_unfinished, refuse_unfinished_matches, split_off_indexed
from streamload.formats.discovery.leftovers import refuse_records
from streamload.formats.discovery.maker import ShardMaker
from streamload.formats.discovery.names import FOR_MEDIA, MEDIA, Format, kind_of
from streamload.formats.discovery.roots import Files, Root, is_hidden, shown, some
from streamload.formats.discovery.selection import PLAIN, choose
from streamload.formats.discovery.splits import Membership
from streamload.formats.discovery.tables import Tables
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
    pattern: str = "*"
    """The glob that picked it."""


@dataclass(frozen=True)
class FolderSearch:
    """Looks through listings for the shards of one call of `read`."""

    store: Store
    maker: ShardMaker
    tables: Tables
    format: Format
    split: str | None

    def find(self, listing: Listing, path: str) -> list[Found]:
        wants_tables = self.format in (None, "parquet") or callable(self.format)
        live, rest = self.tables.split_off(listing, path) if wants_tables else (None, listing)
        if live is None:
            return self._find_files(listing, path)
        root = Root.of(path, listing)
        found = [Found(shard, shard.name or root.name(shard.entry)) for shard in live]
        for each in found if callable(self.format) else ():
            [each.shard] = self.maker.chosen([each.shard.entry], whole_folder=False)
        beside = {name: entry for entry in rest.entries if not is_hidden(name := root.name(entry))}
        if choose(beside, self.format, shown(path), strict=True):
            found += self._find_files(rest, path)
        if not found:
            raise NotFoundError(f"{shown(path)} lies in a table, and has none of its live files")
        found.sort(key=lambda each: each.name)
        _tell_by_name(found)
        return found

    def _find_files(self, listing: Listing, path: str) -> list[Found]:
        root, where = Root.of(path, listing), shown(path)
        if listing.kind == "folder":
            found = self._in_folder(listing, where)
        else:
            # `*` asks for what a folder gives, and `part-*` for each of its matches.
            chosen = self._choose(_visible_matches(listing, root), where, bool(where.rpartition("/")[2].strip("*.")))
            shards = self.maker.chosen(list(chosen.values()), whole_folder=False)
            if any(shard.checksums for shard in shards):  # Beside a Writer's shards, a folder may have none yet.
                refuse_unfinished_matches(path, self.store)
            found = [Found(shard, pattern=where) for shard in shards]
        if not found:
            names = some(sorted((root.name(entry) for entry in listing.entries), key=is_hidden)) or "nothing"
            has_media = any(MEDIA.search(root.name(entry)) for entry in listing.entries)
            advice = FOR_MEDIA if has_media else "If these are shards, give their format="
            raise NotFoundError(f"no shard in {where}, which has {names}. {advice}")
        for each in found:
            each.name = root.name(each.shard.entry)
            if "=" in each.name:
                each.folders = tuple(each.name.split("/")[:-1])
        if not any(each.membership for each in found):
            _tell_by_name(found)
        if self.split in (None, splits.ALL) and listing.kind == "folder" and self.format in (None, *PLAIN):
            return self._without_strays(found, where)
        return found

    def _in_folder(self, listing: Listing, where: str) -> list[Found]:
        root = Root.above(listing.root)
        files = {root.name(entry): entry for entry in listing.entries}
        if snapshot := hub.snapshot_folder(files, where):
            root = Root(root.depth + snapshot.count("/"))
            files = {name.removeprefix(snapshot): entry for name, entry in files.items() if name.startswith(snapshot)}
        files, steps = lerobot.keep_steps(files, self.store, self.split)
        found = self._shards(files, root, where)
        for each in found:
            if each.name in steps:
                each.shard = replace(each.shard, lerobot=steps[each.name])
        return found

    def _shards(self, files: Files, root: Root, where: str) -> list[Found]:
        """A folder's shards, with the splits that its own files declare."""
        declared = hub.declared_splits(files, self.store, where) or {}
        if split_of := {name: split for split, names in declared.items() for name in names}:
            files = {name: entry for name, entry in files.items() if name in split_of}
        listed: list[Shard] = []
        if callable(self.format):
            rest = {name: entry for name, entry in files.items() if not is_hidden(name)}
        else:
            listed, rest = split_off_indexed(files, self.store)
            listed = [shard for shard in listed if self.format in (None, kind_of(shard.entry.name))]
        if not listed and (config := card.default_config(files, self.store, where)):
            return self._of_card(config, files, root, where)
        chosen = choose(rest, self.format, where, strict=True) if listed else self._choose(rest, where)
        shards = listed + self.maker.chosen(list(chosen.values()), whole_folder=True)
        found = [Found(shard, root.name(shard.entry)) for shard in shards]
        if not split_of:
            _tell_by_name(found)
        for each in found if split_of else ():
            each.membership = Membership((split_of.get(each.name, each.name.partition("/")[0]),))
        return found

    def _of_card(self, config: card.Config, files: Files, root: Root, where: str) -> list[Found]:
        picked: dict[str, dict[str, str]] = {}  # for each file, its splits, and the pattern by which it is in each
        for (split, pattern), names in config.files.items():
            matches = {name: files[name] for name in names}
            if glob.has_magic(pattern):
                # Unlike a folder, a card's pattern takes in `_a.parquet`, but no tool's own files.
                own_kinds = (None,) if kind_of(pattern) else (None, "json")
                shards = {name for name in names if split and kind_of(name) not in own_kinds}
                visible = {name: files[name] for name in names if name in shards or not is_hidden(name)}
                matches = self._choose(visible, where, bool(split))
            if not matches and (not split or self.split in (None, splits.ALL, split)):
                raise (StreamloadError if names else NotFoundError)(
                    f"the card of {where} names {pattern}"
                    + (f" for the split {split}" if split else "")
                    + (f", which gives {some(names)} and no shard" if names else ", which is missing")
                    + ". Fetch or unpack the shards, choose other ones with split= or a glob, or give their format="
                )
            for name in matches:
                picked.setdefault(name, {})[split] = pattern
        if not picked:
            declared = some(dict.fromkeys(split for split, _ in config.files))
            raise NotFoundError(f"{where} has none of the shards that its card names for the splits {declared}")
        found = []
        for shard in self.maker.chosen([entry for name, entry in files.items() if name in picked], whole_folder=True):
            own = picked[name := root.name(shard.entry)]
            if config.csv and issubclass(shard.reader, CsvReader):
                shard = replace(shard, info=config.csv)
            pattern = own.get(self.split or "") or next(iter(own.values()))
            found.append(Found(shard, name, Membership(tuple(own)), pattern=pattern))
        if "" in found[0].membership.splits:
            _tell_by_name(found, config.data_dir, Membership(("train",)))
        return found

    def _choose(self, files: Files, where: str, asked: bool = False) -> Files:
        chosen = choose(files, self.format, where, asked=asked)
        if self.format is None:
            refuse_records(chosen, files, self.store, where)
        return chosen

    def _without_strays(self, found: list[Found], where: str) -> list[Found]:
        """The splits of plain files without the other tables beside them, which in Common Voice repeat their rows."""
        strays = [each.name for each in found if not each.membership]
        if len(strays) in (0, len(found)) or not all(kind_of(name) in PLAIN for name in strays):
            return found
        # A keyword within a longer name, as in `test_pilot.txt` among other books, is no reason to leave anything out.
        if any(each.name.partition(".")[0] not in each.membership.aliases for each in found if each.membership):
            return found
        names = splits.split_names(each.membership for each in found)
        if self.split is None:
            raise ValueError(
                f"{where} has the split{'s' * (len(names) > 1)} {some(names)}, and also {some(strays)}, which may hold "
                f'other things. Choose one with split=, give split="all" for '
                f"{'the splits together' if len(names) > 1 else 'all these files'}, or name the files with a glob"
            )
        return [each for each in found if each.membership or len(names) < 2]


def _tell_by_name(found: list[Found], below: str = "", default: Membership = splits.NO_SPLIT) -> None:
    told = splits.by_name([each.name.removeprefix(below) for each in found])
    for each, membership in zip(found, told if any(told) else [default] * len(told), strict=True):
        each.membership = membership


def _visible_matches(listing: Listing, root: Root) -> Files:
    """A glob's matches without the hidden files, unless it matches nothing else."""
    shared, visible = Root.shared_by(listing.entries), []
    for entry in listing.entries:
        if not is_hidden(shared.name(entry)):
            visible.append(entry)
        elif os.path.basename(entry.name).startswith(UNFINISHED):
            refuse_unfinished(entry)
    return {root.name(entry): entry for entry in visible or listing.entries}
