"""Finds the fields of a pool that its late steps pass on as they are, and those that they must."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from streamload.data.block import SOURCE, Block, Key, join
from streamload.data.columns import MISSING, Objects
from streamload.engine.planning import PlannedPool
from streamload.engine.setup import Setup
from streamload.errors import FieldError
from streamload.transforms.decode import Decode
from streamload.transforms.inline import Inline
from streamload.transforms.map import Map


def measured_text(pool: PlannedPool) -> list[Key]:
    """The fields whose letters or bytes the sampler or a mix has counted."""
    found = []
    for by in [*pool.measured, *(chain.weigh.by for chain in pool.setup.chains if chain.weigh)]:
        if by is not None and not callable(by) and by not in found:
            with suppress(FieldError):  # A mix's field may have been left out since.
                column = pool.block.column(by, pool.setup.describe)
                if isinstance(column, Objects) and {str, bytes} & set(map(type, column.values)):
                    found.append(by)
    return found


def untouched(setup: Setup, rows: Block) -> tuple[Block, list[Key]]:
    """The rows with the fields that they will have after the late steps, and which of those have their final values.

    There are none with a late map, which may change any field, or a late filter, which may be there to drop nulls.
    """
    if any(isinstance(each, Map) for each in setup.late_steps):
        return rows, []
    sources, blocks, decoded = rows.origin[:, SOURCE], [], set[Key]()
    for source in np.unique(sources).tolist():
        block = rows.take(np.flatnonzero(sources == source)) if len(setup.chains) > 1 else rows
        block, unknown = block.by_field(setup.describe), Objects([MISSING] * len(block))
        for step in (mapper.transform for mapper in setup.late_chains[source].steps):
            if isinstance(step, Decode):
                made = {block.key(name): unknown for own, each in step.decoders for name in (own, *each.changes)}
                made |= {outer: unknown for outer, _ in step.holders(block)}
                block = replace(block, columns={**(block.columns or {}), **made})
            elif isinstance(step, Inline):
                block = step.apply(block, setup.describe)
        decoded |= {name for name, column in (block.columns or {}).items() if column is unknown}
        blocks.append(block)
    joined = join(blocks).by_field(setup.describe)
    return joined, [name for name in joined.columns or () if name not in decoded]
