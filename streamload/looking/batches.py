"""Takes a batch apart: its first samples without their padding, and how full it is."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from streamload.collate.fields import IGNORED_LABEL
from streamload.data.columns import Array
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
    sized = {name: value for name, value in fields.items() if _shape(value) and not _OF_THE_BATCH.fullmatch(name)}
    size = _size(sized, is_packed := any("cu_seq" in name or name.endswith("position_ids") for name in fields))
    rows = {name: value for name, value in sized.items() if size in _shape(value)[: 1 if is_packed else 2]}
    rows = {name: value if len(value) == size else value.swapaxes(0, 1) for name, value in rows.items()}
    heads = {name: [value[row] for row in range(min(size, SAMPLES))] for name, value in rows.items()}
    fills = list(_packing(rows, fields))
    for name, value in rows.items():
        if (stem := _LENGTHS.fullmatch(name)) and len(_shape(value)) == 1 and _kind(lengths := plain(value)) in "iu":
            if (
                (field := stem[1]) in sized
                and len(sized[field]) == lengths.sum()
                and _shape(sized[field])[1:2] != (size,)
            ):
                ends = lengths.cumsum()[:SAMPLES].tolist()  # `Cat` has laid the samples end to end.
                heads[field] = [sized[field][start:stop] for start, stop in zip([0, *ends], ends, strict=False)]
                continue
            for each in [field] if field in rows else rows:
                if fitting := [steps for steps in _shape(rows[each])[1:] if steps >= lengths.max()]:
                    real = np.arange(min(fitting)) < lengths[:, None]
                    real = real if _trim(heads, each, real) or not _trim(heads, each, real[:, ::-1]) else real[:, ::-1]
                    fills.append(Fill(each, real))
                    break
    for name, value in rows.items():
        is_mask = "mask" in name or "bool" in str(getattr(value, "dtype", ""))
        if is_mask and len(_shape(value)) == 2 and value.shape[1] and np.isin(real := plain(value), (0, 1)).all():
            real = real != ("pad" in name)
            if not any(np.array_equal(real, each.segments > 0) for each in fills):
                fills.append(Fill(name, real))
            # A mask of the loss or of attention may hide real steps, which `_trim` tells from padding.
            for each in rows if not is_packed or "attention" in name else ():
                if _shape(rows[each])[:2] == real.shape:
                    _trim(heads, each, real)
    samples = [flat({name: values[row] for name, values in heads.items()}) for row in range(min(size, SAMPLES))]
    shared = {name: value for name, value in fields.items() if name not in heads}
    return Batch(size, fields, samples, flat(shared) if shared else {}, fills or list(_zeros_at_the_end(rows)))


def _shape(value: Any) -> tuple[int, ...]:
    is_list = isinstance(value, list | tuple) or getattr(value, "is_nested", False)
    return (
        (len(value if isinstance(value, list | tuple) else value.unbind()),)
        if is_list
        else tuple(getattr(value, "shape", ()))
    )


def _kind(value: Any) -> str:
    return str(value.dtype.kind) if isinstance(value, np.ndarray) else "O"


def _fields(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The values of a batch that have an entry for each sample, after their keys and places."""
    if hasattr(value, "__dataclass_fields__"):
        value = {name: getattr(value, name) for name in value.__dataclass_fields__}
    elif isinstance(value, list | tuple) and _is_structure(value, is_top=not path):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if not isinstance(value, Mapping):
        yield path, value.unbind() if getattr(value, "is_nested", False) else value
        return
    for key, member in value.items():
        yield from _fields(member, (*path, key))


def _is_structure(members: list[Any] | tuple[Any, ...], *, is_top: bool) -> bool:
    """Whether these are fields, as in torch's `[images, labels]` or `[view, view]`, and not a value for each row."""
    shapes = [_shape(each) for each in members]
    if hasattr(members, "_fields") or not all(
        shape or isinstance(each, Mapping) for shape, each in zip(shapes, members, strict=True)
    ):
        return hasattr(members, "_fields") or (is_top and any(shapes))
    if (
        len(
            {
                (type(each), len(shape), getattr(each, "dtype", None))
                for each, shape in zip(members, shapes, strict=True)
            }
        )
        > 1
    ):
        return True
    if is_top and isinstance(members, tuple):
        return True
    if len({shape[:1] for shape in shapes}) != 1 or not hasattr(members[0], "shape"):
        return False
    is_image = len(shapes[0]) == 3 and shapes[0][0] in (1, 3)
    return len(shapes[0]) > 3 or (not is_image and (isinstance(members, tuple) or (is_top and len(members) < 4)))


def _size(fields: dict[str, Any], is_packed: bool) -> int:
    """The number of rows: that which most fields have on their first axis, or with time first on their second."""
    shapes = [_shape(value) for value in fields.values()]
    stated = [shape[0] for name, shape in zip(fields, shapes, strict=True) if _LENGTHS.fullmatch(name)]
    if is_packed or stated:
        return next(iter([shape[0] for shape in shapes if is_packed and len(shape) == 2] + stated), 0)
    votes = [shape[0] for shape in shapes] * 3 + [shape[1] for shape in shapes if len(shape) in (2, 3)] * 2
    return max((shape[0] for shape in shapes), key=votes.count, default=0)


def _trim(heads: dict[str, list[Any]], name: str, real: Array) -> bool:
    """Cuts the padding off a field's samples, if the steps that are not real all hold one value."""
    arrays = list(map(plain, heads[name]))
    if not all(real.shape[1] in _shape(each) and _kind(each) != "O" for each in arrays):
        return False
    axis, pairs = arrays[0].shape.index(real.shape[1]), list(zip(arrays, real, strict=False))
    if len(np.unique(np.concatenate([each.compress(~kept, axis).ravel() for each, kept in pairs]))) > 1:
        return False
    if any(np.count_nonzero(np.diff(kept)) > 1 for _, kept in pairs):
        return False
    heads[name] = [each.compress(kept, axis) for each, kept in pairs]
    return True


def _packing(rows: dict[str, Any], fields: dict[str, Any]) -> Iterator[Fill]:
    def named(pattern: str, among: dict[str, Any], axes: int) -> Any:
        found = (value for name, value in among.items() if re.search(pattern, name) and len(_shape(value)) == axes)
        return plain(next(found, None))

    if (ids := named("segment_ids$", rows, 2)) is not None:
        yield Fill("segment_ids", ids)
        return
    name = next((name for name, value in rows.items() if len(_shape(value)) == 2), None)
    totals, positions = named("cu_seq_?lens", fields, 1), named("position_ids$", rows, 2)
    if name is None or not (tokens := plain(rows[name])).size:
        return
    if totals is not None and totals[-1:].tolist() == [tokens.size]:
        starts = np.unique(totals)[:-1]
    elif (
        positions is not None and positions.shape == tokens.shape and not named("attention_mask$", rows, 2) is not None
    ):
        starts = np.flatnonzero((positions == 0) | (np.arange(tokens.shape[1]) == 0))
    else:
        return
    # Padding is a segment like any other here. It ends a row, and repeats one value, which is 0 unless a rule says so.
    lengths = np.diff(starts, append=tokens.size)
    least, most = (each.reduceat(tokens.ravel(), starts) for each in (np.minimum, np.maximum))
    is_filled = (least == most) & ((most == 0) | ((lengths > 1) & (least < most).any()))
    is_padding = is_filled & ((starts + lengths) % tokens.shape[1] == 0)
    numbers = np.where(is_padding, 0, np.arange(1, len(starts) + 1))
    yield Fill(name, numbers.repeat(lengths).reshape(tokens.shape), is_guessed=True)


def _zeros_at_the_end(rows: dict[str, Any]) -> Iterator[Fill]:
    """By default a batch has neither masks nor lengths, and only its pad values tell."""
    for name, value in rows.items():
        if (
            len(shape := _shape(value)) in (2, 3)
            and shape[1] > 1
            and _kind(array := plain(value)) in "if"
            and array.size
        ):
            filled = ((array != 0) & (array != IGNORED_LABEL)).reshape(*shape[:2], -1).any(axis=2)
            real = np.logical_or.accumulate(filled[:, ::-1], axis=1)[:, ::-1]
            is_sequence = filled.sum() > 0.8 * real.sum() and (len(shape) == 2 or _kind(array) == "f")
            if is_sequence and real[:, -1].any() and not real.all():
                yield Fill(name, real, is_guessed=True)
