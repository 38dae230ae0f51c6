"""Groups a tar archive's members into samples, by WebDataset's rules."""

import numpy as np

from streamload.data.columns import Indices
from streamload.formats.tar.headers import Member
from streamload.kernels import extension, reference

_MOST_RECENT = 4096


class Samples:
    """Consecutive samples of a tar, with the lists of `_native.group_tar_members`."""

    def __init__(self, members: list[Member], dots_in_keys: bool) -> None:
        if dots_in_keys:  # No name has a zero byte, so that can stand for them meanwhile.
            members = [(kind, name.replace(".", "\0", name.count(".") - 1), a, b) for kind, name, a, b in members]
        group = extension.native.group_tar_members if extension.available() else reference.group_tar_members
        self.keys, self.starts, self.shapes, self.fields = group(members)
        if dots_in_keys:
            self.keys = [key.replace("\0", ".") for key in self.keys]

    def drop_last(self) -> int:
        """Leaves out the last of several samples, and gives the end of the last member that is left."""
        del self.keys[-1], self.starts[-1], self.shapes[-1]
        for members in self.fields.values():
            while members and members[-3] == len(self.keys):
                del members[-3:]
        return max([members[-2] + members[-1] for members in self.fields.values() if members])

    def sizes(self) -> list[int]:
        """The bytes of each sample's members."""
        sizes = [0] * len(self.keys)
        for members in self.fields.values():
            for row, size in zip(members[::3], members[2::3], strict=True):
                sizes[row] += size
        return sizes


class SeenKeys:
    """Finds a sample whose members lie apart, at 16 bytes a sample.

    A key that comes again with the same fields is another sample, as in archives merged from several.
    """

    def __init__(self) -> None:
        self._recent: dict[int, int] = {}
        """The shapes by their keys' hashes. Sorted arrays are smaller, but too slow for a few samples at a time."""
        self._runs: list[tuple[Indices, Indices]] = []

    def add(self, samples: Samples) -> str | None:
        """Notes these samples, and gives the first key that was seen before with other fields, if any."""
        keys = list(map(hash, samples.keys))
        before = list(map(self._recent.setdefault, keys, samples.shapes))
        if self._runs and keys:
            wanted, own, found = np.array([keys, samples.shapes, before])
            for run, shapes in self._runs:
                places = np.minimum(run.searchsorted(wanted), len(run) - 1)
                found = np.where((run[places] == wanted) & (shapes[places] != own), shapes[places], found)
            before = found.tolist()
        if before != samples.shapes:
            return next(key for key, a, b in zip(samples.keys, before, samples.shapes, strict=True) if a != b)
        if len(self._recent) > _MOST_RECENT:
            run, shapes = np.array(list(self._recent)), np.array(list(self._recent.values()))
            while self._runs and len(self._runs[-1][0]) <= 2 * len(run):
                earlier, earlier_shapes = self._runs.pop()
                run, shapes = np.append(earlier, run), np.append(earlier_shapes, shapes)
            order = run.argsort(kind="stable")
            self._runs.append((run[order], shapes[order]))
            self._recent.clear()
        return None
