"""What stands for a fragment where other shards have a stored object."""

from dataclasses import dataclass

from streamload.storage.file import Bytes, Entry, File


@dataclass(frozen=True, slots=True)
class FragmentEntry(Entry):
    """A fragment's name and size. No store opens it, so it is never `remote`, wherever its library finds it."""

    stamp: str = ""
    """Tells its rows from others that the same name and size could stand for, as under another filter."""
    is_file: bool = False
    """Its `url` is a file on this machine."""


class FragmentFile(File):
    """An opened `FragmentEntry`, which has no bytes to give."""

    def __init__(self, entry: FragmentEntry) -> None:
        self.name, self.size, self.version = entry.name, entry.size or 0, None

    def read(self, start: int, stop: int) -> Bytes:
        raise TypeError("a fragment is read by its library")
