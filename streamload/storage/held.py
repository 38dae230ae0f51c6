"""Keeps the latest pages of remote files, so that several readers of one file fetch its index and its ranges once."""

import threading
from itertools import groupby

from streamload.storage.file import Bytes, File

_PAGE, _MOST_PAGES = 1 << 14, 1 << 12


class Pages:
    """The pages that were used last, 64 MB at most, by their file and number. Any thread may use it."""

    def __init__(self) -> None:
        self._pages: dict[tuple[str, int], bytes] = {}
        self._lock = threading.Lock()

    def get(self, url: str, numbers: range) -> dict[int, bytes]:
        with self._lock:
            return {number: self._pages[url, number] for number in numbers if (url, number) in self._pages}

    def keep(self, url: str, pages: dict[int, bytes]) -> None:
        with self._lock:
            for number, page in pages.items():
                self._pages.pop((url, number), None)
                self._pages[url, number] = page
            while len(self._pages) > _MOST_PAGES:
                del self._pages[next(iter(self._pages))]


class HeldFile(File):
    """A remote file that is read in whole pages, and asks its store only for those that are not held."""

    def __init__(self, file: File, url: str, pages: Pages) -> None:
        self.name, self.size, self.version = file.name, file.size, file.version
        self._file, self._key, self._pages = file, f"{url} {file.size} {file.version}", pages

    def read(self, start: int, stop: int) -> Bytes:
        numbers = range(start // _PAGE, -(-min(stop, self.size) // _PAGE))
        pages = self._pages.get(self._key, numbers)
        runs = [list(run) for is_held, run in groupby(numbers, pages.__contains__) if not is_held]
        fetched = self._file.read_many([(run[0] * _PAGE, min((run[-1] + 1) * _PAGE, self.size)) for run in runs])
        for run, data in zip(runs, fetched, strict=True):
            pages |= {number: bytes(data[at * _PAGE : (at + 1) * _PAGE]) for at, number in enumerate(run)}
        self._pages.keep(self._key, pages)
        return memoryview(b"".join([pages[number] for number in numbers]))[start % _PAGE :][: max(0, stop - start)]
