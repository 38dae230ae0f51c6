"""The shards of one folder or glob, with the split and the partition folders of each."""

from dataclasses import dataclass, replace

from streamload.errors import NotFoundError
from streamload.formats.delimited import CsvReader
from streamload.formats.discovery import card, hub, lerobot, splits
from streamload.formats.discovery.indexes import split_off_indexed
from streamload.formats.discovery.maker import ShardMaker
from streamload.formats.discovery.names import FOR_MEDIA, MEDIA, Format, kind_of
from streamload.formats.discovery.roots import Files, Root, is_hidden, shown, some
from streamload.formats.discovery.selection import PLAIN, choose
from streamload.formats.discovery.splits import Membership
from streamload.formats.discovery.tables import Tables
from streamload.formats.reader import Shard
from streamload.storage.store import Listing, Store


@dataclass(slots=True, eq=False)
class Found(splits.Member):
    """A shard, and what its place tells about it."""

    shard: Shard
    folders: tuple[str, ...] = ()
    """The folders above it that may be partitions."""
    pattern: str | None = "*"
    """The glob that picked it, or None if it was given by name."""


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
        found = [Found(shard, name=shard.name or root.name(shard.entry)) for shard in live]
        if callable(self.format):
            for each in found:
                each.shard = self.maker.shard(each.shard.entry)
        beside = {name: entry for entry in rest.entries if not is_hidden(name := root.name(entry))}
        if choose(beside, self.store, self.format, shown(path), strict=True):
            found += self._find_files(rest, path)
        if not found:
            raise NotFoundError(f"{shown(path)} lies in a table, and has none of its live files")
        found.sort(key=lambda each: each.name)
        splits.tell(found)
        return found

    def _find_files(self, listing: Listing, path: str) -> list[Found]:
        root, where = Root.of(path, listing), shown(path)
        if listing.kind == "folder":
            found = self._in_folder(listing, where)
        else:
            # `*` asks for what a folder gives, and `part-*` for each of its matches.
            asked = bool(where.rpartition("/")[2].strip("*."))
            chosen = choose(_visible_matches(listing, root), self.store, self.format, where, asked=asked)
            shards = self.maker.chosen(list(chosen.values()), whole_folder=False)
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
            splits.tell(found)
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
        if declared := hub.declared_splits(files, self.store, where):
            files = {name: entry for name, entry in files.items() if name in declared}
        listed: list[Shard] = []
        if callable(self.format):
            rest = {name: entry for name, entry in files.items() if not is_hidden(name)}
        else:
            listed, rest = split_off_indexed(files, self.store)
            listed = [shard for shard in listed if self.format in (None, kind_of(shard.entry.name))]
        if not listed and (config := card.default_config(files, self.store, where)):
            return self._of_card(config, files, root, where)
        chosen = choose(rest, self.store, self.format, where, strict=bool(listed))
        shards = listed + self.maker.chosen(list(chosen.values()), whole_folder=True)
        found = [Found(shard, name=root.name(shard.entry)) for shard in shards]
        if not declared:
            splits.tell(found)
            return found
        for each in found:
            each.membership = Membership((declared.get(each.name, each.name.partition("/")[0]),))
        return found

    def _of_card(self, config: card.Config, files: Files, root: Root, where: str) -> list[Found]:
        picked = config.pick(files, self.store, self.format, self.split, where)
        found = []
        for shard in self.maker.chosen([entry for name, entry in files.items() if name in picked], whole_folder=True):
            own = picked[name := root.name(shard.entry)]
            if config.csv and issubclass(shard.reader, CsvReader):
                shard = replace(shard, info=config.csv)
            pattern = own.get(self.split or "") or next(iter(own.values()))
            found.append(Found(shard, name=name, membership=Membership(tuple(own)), pattern=pattern))
        if "" in found[0].membership.splits:
            splits.tell(found, [each.name.removeprefix(config.data_dir) for each in found])
            if not any(each.membership for each in found):
                return [replace(each, membership=splits.TRAIN) for each in found]
        return found

    def _without_strays(self, found: list[Found], where: str) -> list[Found]:
        """The splits of plain files without the other tables beside them, which in Common Voice repeat their rows."""
        told, strays = [each for each in found if each.membership], [each.name for each in found if not each.membership]
        if not told or not strays or not all(kind_of(name) in PLAIN for name in strays):
            return found
        # A keyword within a longer name, as in `test_pilot.txt` among other books, is no reason to leave anything out.
        if any(each.name.partition(".")[0] not in each.membership.aliases for each in told):
            return found
        names = splits.split_names(told)
        if self.split is None and len(names) < 2:
            raise ValueError(
                f"{where} has {some(each.name for each in told)}, and also {some(strays)}, which may hold other "
                'things. Choose with split=, give split="all" for all these files, or name the files with a glob'
            )
        return told if self.split and len(names) > 1 else found


def _visible_matches(listing: Listing, root: Root) -> Files:
    """A glob's matches without the hidden files, unless it matches nothing else."""
    shared = Root.shared_by(listing.entries)
    visible = [entry for entry in listing.entries if not is_hidden(shared.name(entry))]
    return {root.name(entry): entry for entry in visible or listing.entries}
