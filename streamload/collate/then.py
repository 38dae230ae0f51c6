"""Runs `Collate(then=)` between collation and the device."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from streamload.collate.collate import Assembler, Rules
from streamload.collate.fields import Fields
from streamload.collate.rules import Job, Rule
from streamload.data.block import Key
from streamload.transfer.delivery import Delivery
from streamload.transfer.routes import Route


def followed_by(then: Callable[..., Any], assemble: Assembler, rules: Rules, fields: Fields) -> Assembler:
    """Makes the batches in host memory, and sends what `then` returns. A rule's dtype still holds for its field."""
    typed = [name for name, rule in _each(rules) if rule.dtype] + [*fields.boxes]
    on_host = [rule.added(name)[-1] for name, rule in _each(rules) if rule.lengths]

    def assemble_and_send(job: Job) -> list[Any]:
        delivery, job.delivery = job.delivery, Delivery(Route(None, fields.floats, None))
        delivery.exempt(typed=typed, on_host=on_host)
        results, (*seed, step) = [], job.seed
        for index, batch in enumerate(assemble(job)):
            try:
                if (result := then(batch, np.random.default_rng([*seed, step + index]))) is None:
                    raise TypeError("it returned None, and must return the batch")
                results.append(delivery.take(result))
            except Exception as error:
                row = fields.describe(job.block.origin[job.rows[job.bounds[index]]])
                error.add_note(f"in the function given as then=, on the batch that begins with {row}")
                raise
        sent = list(delivery.send_taken(results))
        delivery.sent_bytes = max(delivery.sent_bytes, job.delivery.sent_bytes)
        return sent

    return assemble_and_send


def _each(rules: Rules) -> Iterator[tuple[Key, Rule]]:
    """The rules at any depth, each with its field's own name."""
    for name, rule in rules.items():
        if isinstance(rule, dict):
            yield from _each(rule)
        elif rule:
            yield from ((each, rule) for each in {name, str(name).rpartition(".")[2]})
