"""A loader's `collate=`, made ready for its sampler."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
import torch

from streamload.collate.cat import Cat
from streamload.collate.collate import Assembler, Collate, Rules, bind_field
from streamload.collate.fields import Fields, Layout
from streamload.collate.packed import bind_packed
from streamload.collate.pad import Concat, Pad
from streamload.collate.rules import Function, Job, List, Rule, call_on_batches
from streamload.collate.then import followed_by
from streamload.collate.widths import Widths
from streamload.data.block import Block, Describe, Key
from streamload.data.columns import Column, Fixed, Objects, Ragged, is_floating
from streamload.data.copies import own_copies
from streamload.data.dtypes import numpy_dtype
from streamload.data.groups import Group
from streamload.errors import FieldError
from streamload.kernels.spans import CastError, cast
from streamload.samplers.plan import SEGMENT_FIELDS, Packing
from streamload.samplers.sampler import Sampler
from streamload.transforms.infer_dtypes import infer


class Collator:
    """Casts blocks as they are read, where that is safe, and binds the rules of collation to each pool.

    Args:
        floats: The loader's `dtype`.
        late_maps: Maps run between the sampler and collation.
        batched_items: Each item is a batch already.
        in_phases, boxes: See `Fields`.
    """

    def __init__(
        self,
        collate: Any,
        sampler: Sampler,
        floats: torch.dtype | None,
        *,
        late_maps: bool,
        batched_items: bool,
        in_phases: bool = False,
        boxes: Iterable[str] = (),
    ) -> None:
        self._sampler_name, self._needs, self._floats = type(sampler).__name__, sampler.needs(), floats
        self._sampler, self._late_maps, self._batched_items = sampler, late_maps, batched_items
        self._in_phases, self._boxes = in_phases, frozenset(boxes)
        self._function: Callable[[list[Any]], Any] | None = None
        if isinstance(collate, Rule):  # A rule alone is for samples that are bare values.
            collate = {0: collate}
        if collate is None or isinstance(collate, Mapping):
            collate = Collate(collate)
        elif not isinstance(collate, Collate):
            if not callable(collate) or (isinstance(collate, type) and issubclass(collate, Rule | Collate)):
                raise TypeError(f"collate must be a dict of rules, a Collate or a function, not {collate!r}")
            self._function, collate = collate, Collate()
        self._collate: Collate = collate
        self.padding = Widths(collate.rules, late_maps=late_maps)
        self.takes_any_number = bool(self._needs.packs) or _has(collate.rules, Cat)
        """Its batches have room for samples without media, so a null there is no bad file."""
        self.runs_user_code = late_maps or bool(self._function) or _has(collate.rules, Function)
        measures, sees_samples = self._needs.measures, self.runs_user_code
        self.runs_user_code |= collate.then is not None
        self._samples_are_seen = (
            sees_samples
            or batched_items
            or _has(collate.rules, List)
            or measures is None
            or any(map(callable, (collate.sort_by, *measures)))
        )
        """A user's code gets the samples after they were read, so they must stay as they are until then."""
        self._narrower: dict[tuple[Key, np.dtype[Any]], np.dtype[Any] | None] = {}
        """By a field and its stored dtype: a smaller one for floats, if its batches will have that."""
        if self._needs.packs:
            self.check_packing(self._needs.packs)

    def check_packing(self, packed: Sequence[Key]) -> None:
        """Raises unless `collate=` fits batches in which these fields are packed."""
        collate = self._collate
        if taken := [name for name in (*packed, *self._needs.keeps) if name in SEGMENT_FIELDS]:
            raise ValueError(f"{self._sampler_name} makes the field {taken[0]!r} itself; rename the samples' own")
        simple = all(
            rule is None
            or name in self._needs.keeps
            or (name in packed and type(rule) is Pad and not rule.cuts and not rule.added(name))
            for name, rule in collate.rules.items()
        )
        if self._function or not simple or collate.sort_by is not None or not collate.batch_first:
            raise ValueError(
                f"{self._sampler_name} makes its own batches; collate may only give its fields Pad(value=, dtype=), "
                "give a rule to those that it keeps, leave out a field with None, and have targets and then"
            )

    def cast_early(self, block: Block, describe: Describe) -> Block:
        """A block with typed columns and narrowed floats, if nobody can tell. Pools then take less time and memory."""
        if self._samples_are_seen or not len(block.origin):
            return block
        columns, rules = dict((block := block.by_field(describe)).columns or {}), self._collate.rules
        for key, column in columns.items():
            if key in self._needs.keeps or (key in rules and not isinstance(rules[key], Rule)):
                continue
            if isinstance(column, Objects) and (
                isinstance(rules.get(key), Cat) or isinstance(column := infer(column), Objects)
            ):  # To `Cat`, a list of arrays is not one array with another axis.
                continue
            if (kind := (key, column.dtype)) not in self._narrower:
                self._narrower[kind] = _narrower(rules, self._floats, *kind)
            columns[key] = (
                column if (narrow := self._narrower[kind]) is None else self._cast_column(key, column, narrow)
            )
        return Block(block.origin, columns, None, block.form, block.nested)

    def _cast_column(self, key: Key, column: Fixed | Ragged, narrow: np.dtype[Any]) -> Column:
        try:
            if isinstance(column, Ragged):
                return column.with_chunks(list(map(cast, column.chunks, repeat(narrow))))
            # Single numbers may be lengths, and a measured array may be a group's key, so those stay exact.
            if column.values.ndim > 1 and key not in (self._needs.measures or ()):
                return Fixed(cast(column.values, narrow), column.plain)
        except CastError:
            pass  # Collation names the row, if it is not cut off or dropped.
        return column

    def bind(
        self,
        block: Block,
        describe: Describe,
        layout: Layout,
        packing: Packing | None,
        empty: set[str] | None = None,
    ) -> Assembler:
        """Checks a pool's fields, notes their types in `layout`, and gives the function that makes its batches.

        For `empty`, see `Fields`.
        """
        empty, collate = set() if empty is None else empty, self._collate
        fields = Fields(
            block, describe, layout, self._floats, self._late_maps, empty, in_phases=self._in_phases, boxes=self._boxes
        )
        assemble = self._bind(fields, packing)
        return followed_by(collate.then, assemble, collate.rules, fields) if collate.then else assemble

    def _bind(self, fields: Fields, packing: Packing | None) -> Assembler:
        if self._batched_items:
            return lambda job: [self._item(job, fields, index) for index in range(len(job.counts))]
        if packing:
            rules = self._collate.rules
            build = bind_packed(
                packing, self._sampler, rules, replace(fields, block=fields.block.by_field(fields.describe))
            )
            return lambda job: self._collate.shape(
                {name: values for name, values in build(job).items() if rules.get(name, True)}, dict, len(job.counts)
            )
        return self._bind_samples(fields)

    def settle(self, block: Block, names: list[Key], describe: Describe, layout: Layout, empty: set[str]) -> list[Key]:
        """Notes in `layout` the types of these fields, if they have none yet. Returns the fields that it covers."""
        if self._function or self._batched_items or self._needs.packs or not names:
            return []
        fields = Fields(block, describe, layout, self._floats, self._late_maps, empty)
        rules = {block.key(name): rule for name, rule in self._collate.rules.items()}
        for name in names:
            # A rule for a member is only resolved with the whole batch.
            if fields.path(name) not in layout and not any(str(each).startswith(f"{name}.") for each in rules):
                with suppress(FieldError):  # The faulty row may never reach a batch.
                    bind_field(name, rules, fields)
        return names

    def _bind_samples(self, fields: Fields) -> Assembler:
        if function := self._function:
            return lambda job: call_on_batches(function, "the collate function", job, fields)
        return self._collate.bind(fields)

    def _item(self, job: Job, fields: Fields, index: int) -> Any:
        """The batch for an item that is one already. A list is a batch's samples, and is collated."""
        (item,) = job.block.take(job.rows[index : index + 1]).to_samples()
        if not isinstance(item, list) or not item:
            return job.delivery.send_any(own_copies([item])[0])
        row = job.rows[index]
        stored = job.block.samples and job.block.samples[row]
        origin = stored.origin if isinstance(stored, Group) else job.block.origin[np.full(len(item), row)]
        block = Block(origin, samples=item, nested=True)
        inner = Job(block, None, np.arange(len(item)), [len(item)], job.delivery, job.counters)
        (batch,) = self._bind_samples(replace(fields, block=block, layout={}))(inner)
        job.members[index], job.cut[index] = origin[inner.rows], inner.cut.sum()
        return batch


def _narrower(rules: Rules, floats: torch.dtype | None, key: Key, stored: np.dtype[Any]) -> np.dtype[Any] | None:
    dtype = getattr(rules.get(key), "dtype", None) or floats
    if dtype is None or not dtype.is_floating_point or not is_floating(stored) or _has(rules, Concat):
        return None
    return narrow if (narrow := numpy_dtype(dtype)).itemsize < stored.itemsize else None


def _has(rules: Rules, kind: type) -> bool:
    """Whether a rule of this kind is among the rules, at any depth."""
    return any(_has(rule, kind) if isinstance(rule, dict) else isinstance(rule, kind) for rule in rules.values())
