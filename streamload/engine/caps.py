"""Ends a source of a mix within its last lap, where `repeats` is no whole number."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from fractions import Fraction

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.engine.lanes import read_share
from streamload.engine.remainder import Share
from streamload.engine.setup import Setup
from streamload.engine.sharing import equal_part
from streamload.sources.ranges import LAP, Order, rows_in
from streamload.transforms.source_rows import SourceRows


async def read_capped(
    setup: Setup, context: PassContext, source: int, share: Share, rank: int, world_size: int, *, counted: bool
) -> AsyncGenerator[tuple[SourceRows, Share], None]:
    """Like `read_share`, but past the whole laps it gives only this rank's part of the samples that are allowed."""
    chain, extra = setup.chains[source], share.extra
    # As it was written: 2.3 readings of 10 samples are 23, where the float would make them 22.
    laps, fraction = divmod(Fraction(str(setup.config.data.branches[source].repeats)), 1)

    async def own_part() -> int:
        allowed = int(fraction and fraction * await _samples(setup, context, source, share.order))
        return allowed if chain.reader.traits.sharded else equal_part(allowed, rank, world_size)

    # An iterable cannot be counted while it is being read.
    allowed = None if chain.reader.traits.seekable else await own_part()
    async with aclosing(read_share(chain, context, share, counted=counted)) as blocks:
        async for rows, after in blocks:
            if rows.range.lap >= laps and not share.half_used:  # Half-used blocks were counted when they were new.
                allowed = await own_part() if allowed is None else allowed
                rows = rows if extra + len(rows) <= allowed else rows.take(np.arange(max(0, allowed - extra)))
                extra += len(rows)
                if extra >= allowed and (after.unread()[:, LAP] >= laps).all():
                    yield rows, after._replace(extra=extra, queue=after.queue[:0], lanes=())
                    return
            yield rows, (share := after._replace(extra=extra))


async def _samples(setup: Setup, context: PassContext, source: int, order: Order) -> int:
    """The samples of one lap on all ranks. Unless metadata tells them, the source is read for this, once."""
    chain, key = setup.chains[source], (source, *setup.readers[source].terms(None).values())
    if key not in (known := setup.notes.setdefault("samples", {})):
        table, count = await chain.reader.ranges(context, order, 0), 0
        rows = await chain.reader.rows(context, order, cheaply=False) if setup.keeps_rows_of(source) else None
        if rows is not None and (counts := rows_in(table, rows)) is not None:
            count = int(counts.sum())
        else:
            async with aclosing(read_share(chain, context, Share(order, table))) as blocks:
                async for block, _ in blocks:
                    count += len(block)
        known[key] = count
    return known[key]  # type: ignore[no-any-return]
