"""Gives each field its rule, and puts the fields together as batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from inspect import iscoroutinefunction
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from streamload import arguments
from streamload.collate.fields import (
    LIST,
    NAME,
    NESTED,
    PLAIN_LIST,
    Fields,
    has_inner_null,
    is_list,
    is_structure,
    plain,
)
from streamload.collate.pad import Concat, Pad
from streamload.collate.rules import Builder, Function, Job, List, Outputs, Rule, Stack
from streamload.data import measure
from streamload.data.block import Block, Key
from streamload.data.columns import MISSING, Array, Fixed, Objects
from streamload.errors import FieldError
from streamload.transforms.infer_dtypes import infer

Rules: TypeAlias = dict[Key, "Rule | Rules | None"]
Assembler: TypeAlias = Callable[[Job], Iterable[Any]]


def _checked(rules: Mapping[Key, Any]) -> Rules:
    """Checks a user's rules at every depth, and wraps each plain function as a rule."""
    if not isinstance(rules, Mapping):
        raise TypeError(f"fields must be a dict from field to rule, not {rules!r}")
    checked: Rules = {}
    for name, rule in rules.items():
        arguments.fields("a key of collate", name)
        if isinstance(rule, type) and issubclass(rule, Rule):
            raise TypeError(f"the rule for {name!r} is the class {rule.__name__}; write {rule.__name__}()")
        if not (rule is None or isinstance(rule, Rule | Mapping) or callable(rule)):
            raise TypeError(
                f"the rule for {name!r} must be Pad, Stack, List, Concat, Cat, a function or None, not {rule!r}"
            )
        checked[name] = _checked(rule) if isinstance(rule, Mapping) else Function(rule) if callable(rule) else rule
    names = [name for name, rule in checked.items() if rule is not None]
    for name, rule in checked.items():
        for added in rule.added(name) if isinstance(rule, Rule) else ():
            if added in names:
                raise ValueError(f"the rule for {name!r} adds the field {added!r}, which another rule makes too")
            names.append(added)
    return checked


class Collate:
    """Rules for fields, with options for the batch as a whole.

    Args:
        fields: From each output field to its rule: `Pad`, `Stack`, `List`, `Concat`, `Cat`, a function of the list
            of samples, None to leave it out, or a dict of rules for a nested field.
        batch_first: If false, padded fields and their masks have time first.
        sort_by: Put the longest by this field first, and add `unsort`, the index that restores the order.
        targets: Fields to move out of the inputs. A batch is then two dicts, `(inputs, targets)`.
        then: `then(batch, rng)` runs in a worker on each collated batch, before the device, and returns the batch.
            The numpy `Generator` differs by seed, epoch, step and rank, so it repeats and resumes. It sees floats
            in the loader's `dtype`, and its new tensors are cast too. With `targets`, the batch is the pair.
    """

    def __init__(
        self,
        fields: Mapping[Key, Any] | None = None,
        *,
        batch_first: bool = True,
        sort_by: measure.By | None = None,
        targets: Key | Sequence[Key] | None = None,
        then: Callable[[Any, np.random.Generator], Any] | None = None,
    ) -> None:
        if then is not None and (not callable(then) or iscoroutinefunction(then)):
            raise TypeError(f"then must be a plain function of the batch and a random generator, not {then!r}")
        self.then = then
        self.rules = _checked({} if fields is None else fields)
        self.batch_first = arguments.flag("batch_first", batch_first)
        self.sort_by = None if sort_by is None else measure.check_by(sort_by)
        self.targets = None if targets is None else arguments.fields("targets", targets)

    def bind(self, fields: Fields) -> Assembler:
        build, form = _bind_level(self.rules, fields)
        lengths = None if self.sort_by is None else self._sort_lengths(self.sort_by, fields)

        def assemble(job: Job) -> Iterable[Any]:
            job.batch_first = self.batch_first
            if lengths is None:
                return self.shape(build(job), form, len(job.counts))
            order = np.lexsort((-lengths[job.rows], np.repeat(np.arange(len(job.counts)), job.counts)))
            job.rows = job.rows[order]
            unsort = np.argsort(order) - np.repeat(job.bounds[:-1], job.counts)
            if "unsort" in (outputs := build(job)):
                raise FieldError("sort_by adds 'unsort', which the batch has already; rename that, or set it to None")
            outputs["unsort"] = job.delivery.send_array(unsort, [(count,) for count in job.counts])
            return self.shape(outputs, form, len(job.counts))

        return assemble

    def _sort_lengths(self, by: measure.By, fields: Fields) -> Array:
        rule = None if callable(by) else self.rules.get(by)
        parts = rule.fields if isinstance(rule, Concat) else [by]
        return np.sum([measure.lengths(fields.block, part, fields.describe) for part in parts], axis=0)  # type: ignore[no-any-return]

    def shape(self, outputs: Outputs, form: type | None, count: int) -> Iterable[Any]:
        if self.targets is None:
            return _shape(outputs, form, count)
        for name in self.targets:
            if name not in outputs:
                raise FieldError(f"targets names {name!r}, but the batch has {', '.join(map(repr, outputs))}")
        targets = {name: outputs.pop(name) for name in self.targets}
        return zip(_shape(outputs, dict, count), _shape(targets, dict, count), strict=True)


def _shape(outputs: Outputs, form: type | None, count: int) -> Iterable[Any]:
    """Turns each field's values into batches, as they are taken. Those have the samples' form, such as a dict."""
    rows = zip(*outputs.values(), strict=True) if outputs else [()] * count
    if form is dict:
        return map(dict, map(zip, repeat(tuple(outputs)), rows))
    if form is None and len(outputs) == 1:
        return next(iter(outputs.values()))
    if form is not None and hasattr(form, "_fields") and list(outputs) == list(range(len(form._fields))):
        return [form(*row) for row in rows]
    return rows


def _bind_level(rules: Rules, fields: Fields) -> tuple[Builder, type | None]:
    """Binds a rule to each field at one level of nesting. It gives their joint builder and the samples' form."""
    block = fields.block.by_field(fields.describe)
    columns, rules = dict(block.columns or {}), {block.key(name): rule for name, rule in rules.items()}
    for path in [name for name in rules if isinstance(name, str) and name not in columns]:
        outer, _, inner = path.partition(".")
        if inner and outer in columns and is_structure(columns[outer]) and isinstance(rules.get(outer, {}), dict):
            rules[outer] = {**rules.get(outer, {}), inner: rules.pop(path)}  # type: ignore[dict-item]
    names = _stable_names(list(columns), rules, fields) if block.form is dict else list(columns)
    columns.update({name: Objects([MISSING] * len(block)) for name in names if name not in columns})
    fields = replace(fields, block=replace(block, columns=columns))
    builders: dict[Key, Builder] = {}
    for name in dict.fromkeys([*names, *rules]):
        if builder := bind_field(name, rules, fields):
            builders[name] = builder
    for name, rule in rules.items():
        for added in rule.added(name) if isinstance(rule, Rule) else ():
            if added in builders:
                raise FieldError(f"the rule for {name!r} adds {added!r}, which the samples have; set that to None")

    def build(job: Job) -> Outputs:
        outputs: Outputs = {name: [] for name in builders}  # What rules add goes after these.
        for builder in builders.values():
            outputs.update(builder(job))
        return outputs

    return build, block.form


def bind_field(name: Key, rules: Rules, fields: Fields) -> Builder | None:
    """Binds one field by its rule, or by default. It is None for a field that is left out."""
    if name not in rules:
        return _bind_default(name, fields)
    if isinstance(rule := rules[name], dict):
        return _bind_nested(name, rule, fields)
    return None if rule is None else rule.bind(name, fields)


def _stable_names(present: list[Key], rules: Rules, fields: Fields) -> list[Key]:
    """All fields that the epoch has had so far, so that a batch never loses a key."""
    marker = fields.prefix + NAME
    known = {path[len(marker) :]: kind for path, kind in fields.layout.items() if path.startswith(marker)}
    for name in present:
        # Earlier rows lacked it, so it is a list, as in one pool with them. A stored layout may call it "left out".
        if known and known.get(str(name), "left out") == "left out" and name not in rules:
            fields.layout[fields.path(name)] = LIST
        fields.layout[f"{marker}{name}"] = type(name).__name__
    earlier: list[Key] = [int(text) if kind == "int" else text for text, kind in known.items() if kind != "left out"]
    by_text = {str(name): name for name in [*earlier, *present]}
    return list(by_text.values())


def _bind_default(name: Key, fields: Fields) -> Builder:
    """Binds a field that has no rule: as a list, a nested structure, a stack or a padded tensor."""
    column, earlier = fields.typed(name), fields.layout.get(fields.path(name))
    absent = fields.late and isinstance(column, Objects) and all(value is MISSING for value in column.values)
    if earlier == LIST or (earlier and absent):
        return List().bind(name, fields)
    if earlier == PLAIN_LIST:
        return _bind_plain_list(name, fields)
    if earlier in (None, NESTED) and is_structure(column):
        return _bind_nested(name, {}, fields)
    column = infer(column)
    if isinstance(column, Objects) and earlier is None and is_list(column):
        fields.layout[fields.path(name)] = LIST
        return List().bind(name, fields)
    if isinstance(column, Objects) and earlier is None and has_inner_null(column):
        return _bind_plain_list(name, fields)
    inferred = fields.with_column(name, column)
    stacked = isinstance(column, Fixed) or (not isinstance(column, Objects) and column.fixed)
    return (Stack() if stacked else Pad()).bind(name, inferred)


def _bind_plain_list(name: Key, fields: Fields) -> Builder:
    """Binds arrays among which some have nulls. All become lists, so that a row's type does not depend on its nulls."""
    fields.layout[fields.path(name)] = PLAIN_LIST
    column = Objects(plain(fields.column(name).tolist()))
    return List.of_column(name, column)


def _bind_nested(name: Key, rules: Rules, fields: Fields) -> Builder:
    fields.layout[fields.path(name)] = NESTED
    block = Block(fields.block.origin, samples=fields.column(name).tolist(), nested=True)
    # A field such as "a.p" beside "a", as decode makes, must not share its type with the member of that path.
    shadowed = any(str(other).startswith(f"{name}.") for other in fields.block.columns or ())
    prefix = f"{fields.path(name)}.*." if shadowed else f"{fields.path(name)}."
    build, form = _bind_level(rules, replace(fields, block=block, prefix=prefix))
    return lambda job: {name: _shape(build(job.of_nested(block)), form, len(job.counts))}
