"""Groups a tar archive's members into samples, by WebDataset's rules."""

from dataclasses import dataclass

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.formats.tar.headers import Members


@dataclass(frozen=True, slots=True)
class Samples:
    """Consecutive samples of a tar: their keys, their fields' names, and where their members lie."""

    keys: list[str]
    fields: list[str]
    sample: Indices
    """For each member, the index of its key. `field`, `starts` and `sizes` also have an entry for each member."""
    field: Indices
    starts: Indices
    sizes: Indices

    def head(self, count: int) -> "Samples":
        """The first `count` samples."""
        stop = int(np.searchsorted(self.sample, count))
        members = (each[:stop] for each in (self.sample, self.field, self.starts, self.sizes))
        return Samples(self.keys[:count], self.fields, *members)


def _decoded(strings: Array) -> list[str]:
    return b"\0".join(strings.tolist()).decode(errors="surrogateescape").split("\0")


def group(members: Members) -> Samples:
    """A name splits into key and field at the first dot of its last part. Neighbours with one key are a sample."""
    names = members.names.astype(f"S{np.strings.str_len(members.names).max(initial=0) + 1}")
    base = np.strings.rfind(names, b"/") + 1
    dots = np.strings.find(names, b".", base)
    wanted = dots > base  # neither hidden nor without a suffix
    for index in np.flatnonzero(np.strings.startswith(names, b"__")).tolist():
        wanted[index] &= not names[index].partition(b"/")[0].endswith(b"__")
    names, dots, width = names[wanted], dots[wanted, None], names.itemsize
    if not len(names):
        return Samples([], [], *[np.zeros(0, np.int64)] * 4)
    letters, columns = names.view(np.uint8).reshape(-1, width), np.arange(width)
    keys = (letters * (columns < dots)).view(names.dtype).ravel()
    longest = max(1, int((np.strings.str_len(names) - dots[:, 0]).max()) - 1)
    suffixes = np.take_along_axis(letters, np.minimum(dots + 1 + columns[:longest], width - 1), axis=1)
    spellings, first, spelling = np.unique(suffixes.view(f"S{longest}").ravel(), return_index=True, return_inverse=True)
    lowered = [each.lower() for each in _decoded(spellings)]
    fields = {name: code for code, name in enumerate(dict.fromkeys(lowered[index] for index in np.argsort(first)))}
    field = np.array([fields[name] for name in lowered])[spelling]
    opens = np.append(True, keys[1:] != keys[:-1])
    sample = np.cumsum(opens) - 1
    return Samples(_decoded(keys[opens]), list(fields), sample, field, members.starts[wanted], members.sizes[wanted])


class SeenKeys:
    """Finds a sample whose members lie apart, at 12 bytes a sample.

    A key that comes again with the same fields is another sample, as in archives merged from several.
    """

    def __init__(self) -> None:
        self._runs: list[tuple[Array, Array]] = []

    def add(self, samples: Samples) -> str | None:
        """Notes these samples, and gives the first key that was seen before with other fields, if any."""
        if not samples.keys:
            return None
        keys = np.fromiter(map(hash, samples.keys), np.int64, len(samples.keys))
        codes = np.array([hash(name) & 0xFFFFFFFF for name in samples.fields], np.uint32)
        fields = np.add.reduceat(
            codes[samples.field], np.flatnonzero(np.diff(samples.sample, prepend=-1)), dtype=np.uint32
        )
        order = np.argsort(keys, kind="stable")
        keys, fields = keys[order], fields[order]
        apart = np.zeros(len(keys), bool)
        for earlier_keys, earlier_fields in [*self._runs, (keys, fields)]:
            places = np.minimum(np.searchsorted(earlier_keys, keys), len(earlier_keys) - 1)
            apart |= (earlier_keys[places] == keys) & (earlier_fields[places] != fields)
        if apart.any():
            return samples.keys[int(order[apart].min())]
        while self._runs and len(self._runs[-1][0]) <= 2 * len(keys):
            earlier_keys, earlier_fields = self._runs.pop()
            keys, fields = np.append(earlier_keys, keys), np.append(earlier_fields, fields)
            order = np.argsort(keys, kind="stable")
            keys, fields = keys[order], fields[order]
        self._runs.append((keys, fields))
        return None
