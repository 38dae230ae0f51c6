"""Folders of empty files, for the tests of discovery, which opens no shard."""

from streamload.formats.discovery.discover import discover
from streamload.storage.store import Store
from tests.formats.shards import saved


def made(folder, *files):
    for name in files:
        saved(folder, name, b"")
    return folder


def found(path, format=None, split=None):
    return discover([str(path)], Store(), format, split)


def names(path, **options):
    return [shard.name for shard in found(path, **options)]
