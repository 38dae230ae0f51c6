"""Keeps the latest pages of remote files, so that several readers of one file fetch its index and its ranges once."""

import threading
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import nullcontext
from itertools import groupby

from streamload.concurrency.cpu_slots import waiting
from streamload.storage.file import Bytes, File

_PAGE, _MOST_PAGES = 1 << 14, 1 << 12


class Pages:
    """The pages that were used last, 64 MB at most, and those on their way. Any thread may use it."""

    def __init__(self) -> None:
        self._pages: OrderedDict[tuple[str, int], Future[bytes]] = OrderedDict()
        self._lock = threading.Lock()

    def claim(self, file: str, numbers: range) -> tuple[dict[int, Future[bytes]], set[int]]:
        """These pages, and the numbers of those that the caller must fetch."""
        with self._lock:
            own = {number for number in numbers if (file, number) not in self._pages}
            pages = {
                number: Future[bytes]() if number in own else self._pages.pop((file, number)) for number in numbers
            }
            self._pages.update(((file, number), page) for number, page in pages.items())
            while len(self._pages) > _MOST_PAGES:
                self._pages.popitem(last=False)
        return pages, own


class HeldFile(File):
    """A remote file that is read in whole pages, and asks its store only for those that are not held."""

    def __init__(self, file: File, url: str, pages: Pages) -> None:
        self.name, self.size, self.version = file.name, file.size, file.version
        self._file, self._key, self._pages = file, f"{url} {file.size} {file.version}", pages

    def read(self, start: int, stop: int) -> Bytes:
        numbers = range(start // _PAGE, -(-min(stop, self.size) // _PAGE))
        pages, own = self._pages.claim(self._key, numbers)
        runs = [list(run) for is_own, run in groupby(numbers, own.__contains__) if is_own]
        try:
            fetched = self._file.read_many([(run[0] * _PAGE, (run[-1] + 1) * _PAGE) for run in runs])
        except BaseException as error:  # Other readers may wait for them.
            for number in own:
                pages[number].set_exception(error)
            raise
        for run, data in zip(runs, fetched, strict=True):
            for at, number in enumerate(run):
                pages[number].set_result(bytes(data[at * _PAGE : (at + 1) * _PAGE]))
        with nullcontext() if all(page.done() for page in pages.values()) else waiting():
            whole = b"".join([page.result() for page in pages.values()])
        return memoryview(whole)[start % _PAGE :][: max(0, stop - start)]
