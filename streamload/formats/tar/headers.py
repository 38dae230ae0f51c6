"""Finds the members of a tar archive, and their names, many at a time."""

from dataclasses import dataclass

import numpy as np

from streamload.data.columns import Array, Indices

BLOCK = 512
_REGULAR = np.frombuffer(b"07\0", np.uint8)
_LONG_NAME, _PAX, _SPARSE = b"LxS"
_EXTENSIONS = b"LKxg"
_LONGEST_NAME = 4096
_NO_SPARSE = "it holds a sparse file; pack it again without --sparse"


@dataclass(frozen=True, slots=True)
class Members:
    """Regular files, with positions in bytes from the start of the walk."""

    names: Array
    starts: Indices
    sizes: Indices


def walk(buffer: bytes, start: int, position: int, stop: int, found: list[int]) -> tuple[int, int | None]:
    """Adds to `found` the headers from `position` on, which lie before `stop`. Positions count from `start`.

    Gives the next header's position, and the last member's size: None where the next header has no size.
    """
    size = 0
    if _pax_size(buffer, start, found) is None:
        position, size = _leap(np.frombuffer(buffer, np.uint8, offset=start), position, stop, found)
    field, end, add = start + position + 124, start + stop + 124, found.append
    while field < end:
        try:
            size = int(buffer[field : field + 11], 8)
        except ValueError:
            size = _unusual_size(buffer[field : field + 12])
        if size < 0:
            return field - 124 - start, None
        if buffer[field + 32] not in _EXTENSIONS and (told := _pax_size(buffer, start, found)) is not None:
            size = told
        add(field - 124 - start)
        field += (size + 1023) & -512
    return field - 124 - start, size


def _pax_size(buffer: bytes, start: int, found: list[int]) -> int | None:
    """The size that a PAX header at the end of `found` gives the next member. It overrides that member's own."""
    for header in reversed(found):
        at = start + header
        if buffer[at + 156] not in _EXTENSIONS:
            break
        text = buffer[at + BLOCK : at + BLOCK + _unusual_size(buffer[at + 124 : at + 136])]
        if buffer[at + 156] == _PAX and b" size=" in text and (size := _pax_value(text, b"size")):
            return _pax_number(size)
    return None


def _leap(data: Array, position: int, stop: int, found: list[int]) -> tuple[int, int]:
    """Walks at once over the blocks marked as headers, for as long as each one's size leads to the next.

    It stops before a PAX header that may give a size.
    """
    blocks = data[position : position + -(-(stop - position) // BLOCK) * BLOCK].reshape(-1, BLOCK)
    marked = np.flatnonzero(blocks[:, 257:261].view("<u4")[:, 0] == int.from_bytes(b"usta", "little"))
    digits = blocks[marked, 124:135] - np.uint8(ord("0"))
    sizes = digits @ 8 ** np.arange(10, -1, -1)
    nexts = marked + (sizes + 2 * BLOCK - 1) // BLOCK
    sound = (marked == np.append(0, nexts)[:-1]) & (digits < 8).all(axis=1)
    extended = np.flatnonzero(blocks[marked, 156] == _PAX)
    if len(extended):
        texts = blocks[np.minimum(marked[extended] + 1, len(blocks) - 1)]
        may_have_size = (sizes[extended] > BLOCK) | (marked[extended] + 1 == len(blocks))
        if (at := texts.tobytes().find(b" size=")) >= 0:
            may_have_size[at // BLOCK] = True
        sound[extended[may_have_size]] = False
    if not (count := int(np.append(sound, False).argmin())):
        return position, 0
    found += (position + marked[:count] * BLOCK).tolist()
    return position + int(nexts[count - 1]) * BLOCK, int(sizes[count - 1])


def _unusual_size(field: bytes) -> int:
    """Parses a size that is binary or oddly padded. It gives -1 if the field holds no size."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.split(b"\0")[0].strip()
    return int(digits, 8) if digits and not digits.strip(b"01234567") else -1


def _octal(fields: Array) -> Indices:
    """Parses an octal number from each row of bytes."""
    digits = fields - np.uint8(ord("0"))
    valid = digits < 8
    if len(valid) and valid.tobytes() == valid[0].tobytes() * len(valid):  # as one writer lays them all out
        places = np.flatnonzero(valid[0])
        return digits[:, places] @ 8 ** np.arange(len(places))[::-1]
    after: Indices = np.cumsum(valid[:, ::-1], axis=1)[:, ::-1] - valid
    numbers: Indices = ((digits * valid).astype(np.int64) << 3 * after).sum(axis=1)
    return numbers


def _among(kinds: Array, wanted: Array) -> Array:
    table = np.zeros(256, bool)
    table[wanted] = True
    return table[kinds]


def _strings(fields: Array) -> Array:
    """Each row of bytes as a string that ends at its first zero byte."""
    strings = np.ascontiguousarray(fields).view(f"S{fields.shape[1]}").ravel()
    if np.strings.str_len(strings).sum() != np.count_nonzero(fields):
        return np.array([each.partition(b"\0")[0] for each in strings.tolist()], strings.dtype)
    return strings


def members(data: Array, found: list[int], offset: int) -> Members:
    """Checks the headers at `found`, and lists their regular files. `offset` places `data` for messages."""
    places = np.array(found, np.int64)
    headers = data[: len(data) // BLOCK * BLOCK].reshape(-1, BLOCK)[places // BLOCK]
    claimed = headers[:, 148:156].copy()
    headers[:, 148:156] = ord(" ")
    # Half a header cannot overflow 16 bits, and narrow sums are the fast ones.
    sums = headers.reshape(-1, 2, BLOCK // 2).sum(axis=2, dtype=np.uint16).sum(axis=1, dtype=np.int64)
    if len(wrong := np.flatnonzero(sums != _octal(claimed))):
        raise ValueError(f"the tar header at byte {offset + places[wrong[0]]} has a wrong checksum")
    kinds, sizes = headers[:, 156], _octal(headers[:, 124:136])
    for index in np.flatnonzero(headers[:, 124] == 0x80).tolist():
        sizes[index] = min(_unusual_size(headers[index, 124:136].tobytes()), 1 << 62)
    if (kinds == _SPARSE).any():
        raise ValueError(_NO_SPARSE)
    names = _strings(headers[:, :100])
    # GNU tar keeps other things where ustar keeps the folder.
    if (split := (headers[:, 345] != 0) & (headers[:, 262] == 0) & (headers[:, 257] == ord("u"))).any():
        names = np.where(split, np.strings.add(np.strings.add(_strings(headers[:, 345:500]), b"/"), names), names)
    regular = np.flatnonzero(_among(kinds, _REGULAR))
    long_names, told_sizes = _extensions(data, places + BLOCK, sizes, kinds)
    sizes[list(told_sizes)] = list(told_sizes.values())
    if long_names:
        names = names.astype(f"S{max(names.itemsize, *map(len, long_names.values()))}")
        names[list(long_names)] = list(long_names.values())
    return Members(names[regular], places[regular] + BLOCK, sizes[regular])


def _extensions(data: Array, starts: Indices, sizes: Indices, kinds: Array) -> tuple[dict[int, bytes], dict[int, int]]:
    """The names and sizes that GNU and PAX headers give, by the index of the member that they belong to."""
    extended = np.flatnonzero((kinds == _LONG_NAME) | (kinds == _PAX))
    if not len(extended):
        return {}, {}
    owners = np.flatnonzero(~_among(kinds, np.frombuffer(_EXTENSIONS, np.uint8)))
    extended = extended[extended < (owners[-1] if len(owners) else 0)]
    names, told_sizes, view = {}, {}, data.data
    columns = (owners[np.searchsorted(owners, extended)], starts[extended], sizes[extended], kinds[extended])
    for owner, start, size, kind in zip(*(column.tolist() for column in columns), strict=True):
        text = bytes(view[start : start + size])
        if kind == _LONG_NAME:
            names[owner] = text.partition(b"\0")[0]
        elif b" GNU.sparse." in text:
            raise ValueError(_NO_SPARSE)
        else:
            if b" path=" in text and (path := _pax_value(text, b"path")) is not None:
                names[owner] = path
            if b" size=" in text and (told := _pax_value(text, b"size")):
                told_sizes[owner] = _pax_number(told)
    if any(len(name) > _LONGEST_NAME for name in names.values()):
        raise ValueError(f"a member's name is longer than {_LONGEST_NAME} bytes")
    return names, told_sizes


def _pax_value(text: bytes, key: bytes) -> bytes | None:
    value, position = None, 0
    while position < len(text) and text[position]:
        space = text.find(b" ", position)
        length = text[position:space]
        if not length.isdigit() or (stop := position + int(length)) <= space or text[stop - 1 : stop] != b"\n":
            raise ValueError("a PAX header cannot be read")
        if text.startswith(key + b"=", space + 1):
            value = text[space + len(key) + 2 : stop - 1]
        position = stop
    return value


def _pax_number(text: bytes) -> int:
    if not text.isdigit():
        raise ValueError("a PAX header has a size that is no number")
    return min(int(text), 1 << 62)
