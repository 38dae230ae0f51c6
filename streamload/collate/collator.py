"""A loader's `collate=`, made ready for its sampler."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from streamload.collate.collate import Assembler, Collate, Rules
from streamload.collate.fields import Fields, Layout
from streamload.collate.packed import bind_packed
from streamload.collate.pad import Concat, Pad
from streamload.collate.rules import Function, Job, List, Rule, call_on_batches
from streamload.data.block import Block, Describe, Key
from streamload.data.columns import Column, Fixed, Objects, Ragged, is_floating
from streamload.data.dtypes import numpy_dtype
from streamload.kernels.spans import CastError, cast
from streamload.samplers.batch import Items
from streamload.samplers.pack import PackSampler
from streamload.samplers.sampler import Sampler
from streamload.transforms.infer_dtypes import infer


class Collator:
    def __init__(self, collate: Any, sampler: Sampler, floats: torch.dtype | None, late: bool) -> None:
        self._sampler, self._floats = sampler, floats
        self._function: Callable[[list[Any]], Any] | None = None
        if isinstance(collate, Rule):  # for samples that are bare values
            collate = {0: collate}
        if collate is None or isinstance(collate, Mapping):
            collate = Collate(collate)
        elif not isinstance(collate, Collate):
            if not callable(collate) or (isinstance(collate, type) and issubclass(collate, Rule | Collate)):
                raise TypeError(f"collate must be a dict of rules, a Collate or a function, not {collate!r}")
            self._function, collate = collate, Collate()
        self._collate: Collate = collate
        self.runs_user_code = late or bool(self._function) or _has(collate.rules, Function)
        # Where no user's code sees the samples again, they can become typed, cast columns as soon as they are read.
        self._typed_early = not (
            self.runs_user_code
            or isinstance(sampler, Items)
            or _has(collate.rules, List)
            or any(map(callable, (collate.sort_by, *vars(sampler).values())))
            or not type(sampler).__module__.startswith("streamload.")
        )
        self._concatenates = _has(collate.rules, Concat)
        if isinstance(sampler, PackSampler):
            self._check_packing(sampler, late)

    def _check_packing(self, sampler: PackSampler, late: bool) -> None:
        collate = self._collate
        if late:
            raise ValueError("PackSampler needs the final lengths, so it cannot follow a late map")
        simple = all(
            rule is None or (name in sampler.by and type(rule) is Pad and not rule.cuts and not rule.added(name))
            for name, rule in collate.rules.items()
        )
        if self._function or not simple or collate.sort_by is not None or not collate.batch_first:
            raise ValueError(
                "PackSampler makes its own batches; collate may only give its fields Pad(value=, dtype=), "
                "leave out a field with None, and name targets"
            )

    def prepare(self, block: Block, describe: Describe) -> Block:
        """Does for one block what would else be done for the whole pool, where it also takes more memory."""
        if not self._typed_early or not len(block):
            return block
        block = block.by_field(describe)
        columns = {key: self._prepared(key, column) for key, column in (block.columns or {}).items()}
        return Block(block.origin, columns, form=block.form, nested=block.nested)

    def _prepared(self, key: Key, column: Column) -> Column:
        rules = self._collate.rules
        rule = rules.get(key)
        if isinstance(rule, dict) or (key in rules and rule is None):
            return column
        column = infer(column)
        dtype = rule.dtype if rule and rule.dtype else self._floats
        if dtype is None or not dtype.is_floating_point or isinstance(column, Objects) or self._concatenates:
            return column
        narrow, stored = numpy_dtype(dtype), column.dtype
        if not is_floating(stored) or narrow.itemsize >= stored.itemsize:
            return column
        try:
            if isinstance(column, Ragged):
                return column.with_chunks([cast(chunk, narrow) for chunk in column.chunks])
            if column.values.ndim > 1 and key != getattr(self._sampler, "by", None):
                return Fixed(cast(column.values, narrow), column.plain)
        except CastError:
            pass  # Collation names the row, if it is not cut off or dropped.
        return column

    def bind(self, block: Block, describe: Describe, layout: Layout) -> Assembler:
        """Checks a pool's fields, and notes their types in `layout`."""
        fields = Fields(block, describe, layout, self._floats)
        if isinstance(self._sampler, Items):
            return lambda job: [self._item(job, fields, index) for index in range(len(job.counts))]
        if isinstance(self._sampler, PackSampler):
            rules = self._collate.rules
            pads = {name: rule for name, rule in rules.items() if isinstance(rule, Pad)}
            build = bind_packed(self._sampler, pads, replace(fields, block=block.by_field(describe)))
            return lambda job: self._collate.shape(
                {name: values for name, values in build(job).items() if rules.get(name, True)}, dict, len(job.counts)
            )
        return self._bind_samples(fields)

    def _bind_samples(self, fields: Fields) -> Assembler:
        if function := self._function:
            return lambda job: call_on_batches(function, "the collate function", job, fields)
        return self._collate.bind(fields)

    def _item(self, job: Job, fields: Fields, index: int) -> Any:
        (item,) = job.samples[index]
        if not isinstance(item, list) or not item:
            return job.delivery.send_any(item)
        block = Block(job.block.origin[np.full(len(item), job.rows[index])], samples=item, nested=True)
        assemble = self._bind_samples(replace(fields, block=block, layout={}))
        return assemble(Job(block, [], np.arange(len(item)), [len(item)], job.delivery, job.tally))[0]


def _has(rules: Rules, kind: type) -> bool:
    return any(_has(rule, kind) if isinstance(rule, dict) else isinstance(rule, kind) for rule in rules.values())
