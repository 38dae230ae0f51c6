"""Takes a batch apart: its first samples without their padding, and how full it is."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streamload.collate.fields import IGNORED_LABEL
from streamload.data.columns import Array
from streamload.looking.stored_media import by_name
from streamload.looking.values import SAMPLES, Value, dotted, flat, plain

_LENGTHS = re.compile(r"(.*?)[._]?(?:lengths?|lens)")
_OF_THE_BATCH = re.compile(r"(.*\.)?(cu_seq_?lens|max_length|max_seqlen)(_[qk])?")


class Fill(NamedTuple):
    """Which steps of a batch's rows are real."""

    name: str
    segments: Array
    """`[rows, steps]`: 0 on padding, and else a number that changes from one packed sample to the next."""
    is_guessed: bool = False


class Batch(NamedTuple):
    size: int
    fields: dict[str, Any]
    samples: list[dict[str, Value]]
    shared: dict[str, Value]
    """The fields that do not have an entry for each row."""
    fills: list[Fill]


def take_apart(batch: Any) -> Batch:
    fields = {dotted(path): value for path, value in _fields(batch, ())}
    own = {name: value for name, value in fields.items() if not _OF_THE_BATCH.fullmatch(name)}
    sized = {name: value for name, value in own.items() if _shape(value)}
    if packing := _packing(fields):  # Its lists have an entry for each segment, and not for each row.
        size = len(packing.segments)
        rows = {name: value for name, value in sized.items() if len(value) == size and len(_shape(value)) > 1}
    else:
        size = _size(sized)
        rows = {name: value for name, value in sized.items() if size in _row_axes(value)}
        rows = {name: value if len(value) == size else value.swapaxes(0, 1) for name, value in rows.items()}
    heads = {name: [value[row] for row in range(min(size, SAMPLES))] for name, value in rows.items()}
    fills = [packing] if packing else []
    if size and not packing:
        for fill in [*_by_lengths(rows, sized, heads), *_by_masks(rows, heads)] or _by_pad_values(rows):
            fills += [] if any(np.array_equal(fill.segments, each.segments) for each in fills) else [fill]
    samples = [flat({name: values[row] for name, values in heads.items()}) for row in range(min(size, SAMPLES))]
    shared = {name: value for name, value in own.items() if name not in heads}
    return Batch(size, fields, samples, flat(shared) if shared else {}, fills)


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))


def _row_axes(value: Any) -> tuple[int, ...]:
    """The sizes that may be the number of rows: the first, or for sequences with time first the second."""
    return (shape := _shape(value))[: 2 if len(shape) < 4 else 1]


def _numbers(value: Any, axes: int, kinds: str = "biuf") -> Array | None:
    """The value as an array, if it has so many axes and is not empty."""
    array = plain(value) if len(_shape(value)) == axes else None
    return (
        array
        if isinstance(array, np.ndarray) and array.ndim == axes and array.size and array.dtype.kind in kinds
        else None
    )


def _fields(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The values of a batch that have an entry for each sample, after their keys and places."""
    if isinstance(value := by_name(value), list | tuple) and _is_structure(value, is_top=not path):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _fields(member, (*path, key))
    else:
        yield path, value.unbind() if getattr(value, "is_nested", False) else value


def _is_structure(members: list[Any] | tuple[Any, ...], *, is_top: bool) -> bool:
    """Whether these are fields, as in torch's `[images, labels]` or `[view, view]`, and not a value for each row."""
    if not members or not all(_shape(each) or isinstance(each, Mapping) for each in members):
        return is_top and any(map(_shape, members))
    forms = {(type(each), len(_shape(each)), getattr(each, "dtype", None)) for each in members}
    is_tuple, first = isinstance(members, tuple), _shape(members[0])
    if len(forms) > 1 or (is_top and is_tuple):
        return True
    if not hasattr(members[0], "shape") or len(set(map(len, members))) > 1 or (len(first) == 3 and first[0] in (1, 3)):
        return False
    return len(first) > 3 or is_tuple or (is_top and len(members) < 4)


def _size(fields: dict[str, Any]) -> int:
    """The number of rows: that of the lengths, or else that on which most fields agree."""
    firsts = [len(value) for value in fields.values()]
    votes = firsts + [size for value in fields.values() for size in _row_axes(value)] * 2
    stated = (len(value) for name, value in fields.items() if _LENGTHS.fullmatch(name))
    return next(stated, max(firsts, key=votes.count, default=0))


def _by_lengths(rows: dict[str, Any], sized: dict[str, Any], heads: dict[str, list[Any]]) -> Iterator[Fill]:
    for name, value in list(rows.items()):
        if not (stem := _LENGTHS.fullmatch(name)) or (lengths := _numbers(value, 1, "iu")) is None:
            continue
        if _is_end_to_end(_shape(sized.get(field := stem[1])), lengths):
            rows.pop(field, None)  # One of its axes may be as long as the batch by chance.
            heads[field] = [
                sized[field][start:stop] for start, stop in pairwise([0, *lengths[:SAMPLES].cumsum().tolist()])
            ]
            continue
        for each in [field] if field in rows else rows:
            if fitting := [steps for steps in _shape(rows[each])[1:] if steps >= max(1, lengths.max())]:
                right = np.arange(min(fitting)) < lengths[:, None]
                real = next((side for side in (right, right[:, ::-1]) if _trim(heads, each, side)), None)
                if real is not None or each == field:
                    yield Fill(each, right if real is None else real)


def _is_end_to_end(shape: tuple[int, ...], lengths: Array) -> bool:
    """Whether `Cat` has made a field of this shape, and not `Pad`."""
    is_padded = (shape[:1] == (len(lengths),) and lengths.max() in shape[1:]) or shape[1:2] == (len(lengths),) == (1,)
    return shape[:1] == (lengths.sum(),) and not is_padded


def _by_masks(rows: dict[str, Any], heads: dict[str, list[Any]]) -> Iterator[Fill]:
    for name, value in rows.items():
        if (mask := _numbers(value, 2, "biuf" if "mask" in name else "b")) is not None and np.isin(mask, (0, 1)).all():
            real = mask != bool(re.search("is_pad|padding", name))
            trimmed = [each for each in rows if _shape(rows[each])[:2] == real.shape and _trim(heads, each, real)]
            if trimmed or "mask" in name:
                yield Fill(name, real)


def _trim(heads: dict[str, list[Any]], name: str, real: Array) -> bool:
    """Cuts the other steps off a field's samples, if they lie at one end and hold one value, as padding does."""
    pairs = list(zip(map(plain, heads[name]), real, strict=False))
    if not all(
        isinstance(each, np.ndarray) and len(kept) in each.shape and np.diff(kept).sum() < 2 for each, kept in pairs
    ):
        return False
    axis = pairs[0][0].shape.index(real.shape[1])
    if len(np.unique(np.concatenate([each.compress(~kept, axis).ravel() for each, kept in pairs]))) > 1:
        return False
    heads[name] = [each.compress(kept, axis) for each, kept in pairs]
    return True


def _by_pad_values(rows: dict[str, Any]) -> Iterator[Fill]:
    """By default a batch has neither masks nor lengths, and only zeros at the ends of its rows tell."""
    for name, value in rows.items():
        if (array := _numbers(value, 3, "f") if len(_shape(value)) == 3 else _numbers(value, 2, "iuf")) is not None:
            filled = ((array != 0) & (array != IGNORED_LABEL)).reshape(*array.shape[:2], -1).any(axis=2)
            real = np.logical_or.accumulate(filled[:, ::-1], axis=1)[:, ::-1]
            if filled.sum() > 0.8 * real.sum() and real[:, -1].any() and not real.all():
                yield Fill(name, real, is_guessed=True)


def _packing(fields: dict[str, Any]) -> Fill | None:
    def named(pattern: str, axes: int) -> Array | None:
        arrays = (_numbers(value, axes) for name, value in fields.items() if re.search(pattern, name))
        return next((each for each in arrays if each is not None), None)

    ids, totals, positions = named("segment_ids$", 2), named("cu_seq_?lens", 1), named("position_ids$", 2)
    if totals is None and named("(attention|input)_mask$", 2) is not None:
        return None
    if ids is not None:
        return Fill("segment_ids", ids)
    name = next((name for name, value in fields.items() if len(_shape(value)) == 2), "")
    if (totals is None and positions is None) or (tokens := _numbers(fields.get(name), 2)) is None:
        return None
    is_start = np.zeros(tokens.shape, bool)
    if totals is not None and totals[-1] == tokens.size:
        is_start.flat[totals[totals < tokens.size].astype(int)] = True
    elif positions is not None and positions.shape == tokens.shape:
        is_start = positions == 0
    else:
        return None
    is_start[:, 0] = True
    # Padding is a segment like any other here. It ends a row, and repeats one value, which is 0 unless a rule says so.
    lengths = np.diff(starts := np.flatnonzero(is_start), append=tokens.size)
    least, most = (each.reduceat(tokens.ravel(), starts) for each in (np.minimum, np.maximum))
    is_filled = (least == most) & ((most == 0) | ((lengths > 1) & (least < most).any()))
    numbers = np.where(is_filled & ((starts + lengths) % tokens.shape[1] == 0), 0, np.arange(1, len(starts) + 1))
    return Fill(name, numbers.repeat(lengths).reshape(tokens.shape), is_guessed=True)
