"""Tells a mistake in a `decode` from a few odd rows, by searching the source when a pass's first rows leave it open."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import SOURCE, Block, Key
from streamload.epoch.stream import RankStream
from streamload.errors import FieldError, ShardError
from streamload.transforms.decode import DecodeRunner

_MOST_BYTES_SEARCHED = 1 << 28
_MOST_SKIPPED_OF_AN_ITERABLE = 1024
_ROWS_TRIED_AT_ONCE = 32


async def check_fields(
    context: PassContext, stream: RankStream, epoch: int, runner: DecodeRunner, block: Block, pool: Block
) -> None:
    """Raises if no sample has a field that a decoder names. In a mix, one source that shares the `decode` will do."""

    async def search() -> None:
        present: dict[Key, None] = dict.fromkeys(runner.notice_fields(block))
        for source, place, other in sorted(_sharing(stream, runner), key=lambda each: each[2] is runner):
            size = 0
            async with aclosing(_rows(context, stream, epoch, source, place, pool)) as found:
                while runner.unseen and size < _MOST_BYTES_SEARCHED and (rows := await anext(found, None)):
                    size += rows.nbytes
                    present |= dict.fromkeys(other.notice_fields(rows))
                    runner.unseen &= other.unseen
        if runner.unseen:
            raise FieldError(
                f"decode reads the field {min(runner.unseen)!r}, but the samples have {', '.join(map(repr, present))}; "
                "name one of those, or leave the option out. If only later samples have it, let a map give the others "
                "None in it"
            )

    if runner.unseen and len(block) and runner.notice_fields(block) and runner.unseen:
        await _once(context, runner, "fields", search)


async def check_skipped(
    context: PassContext, stream: RankStream, epoch: int, runner: DecodeRunner, source: int, place: int
) -> None:
    """Raises if `on_error="skip"` leaves nothing of a source, in any rank's share."""
    watch = runner.watch(context)

    async def search() -> None:
        async with aclosing(_rows(context, stream, epoch, source, place + 1, None)) as found:
            await anext(found, None)

    if watch.skipped_all and (seekable := stream.readers[source].traits.seekable):
        await _once(context, runner, "decoded", search)
    if watch.skipped_all and (seekable or watch.rows >= _MOST_SKIPPED_OF_AN_ITERABLE):
        raise ShardError(watch.report())


async def _once(
    context: PassContext, runner: DecodeRunner, topic: str, search: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    if topic not in (searches := runner.watch(context).searches):
        searches[topic] = context.tasks.start(search())
    await asyncio.shield(searches[topic])


def _sharing(stream: RankStream, runner: DecodeRunner) -> list[tuple[int, int, DecodeRunner]]:
    """Each source that has this `decode`, with its place among the late steps."""
    return [
        (source, place, each)
        for source, chain in enumerate(stream.chains)
        for place, each in enumerate(chain.late_mappers)
        if isinstance(each, DecodeRunner) and each.transform is runner.transform
    ]


async def _rows(
    context: PassContext, stream: RankStream, epoch: int, source: int, steps: int, pool: Block | None
) -> AsyncGenerator[Block, None]:
    """All ranks' rows of a source after so many late steps. An iterable is not read again, and gives the pool's."""
    chain = stream.chains[source]

    async def stored() -> AsyncGenerator[Block, None]:
        if chain.reader.traits.seekable:
            start = await chain.reader.start(context, epoch, 0, 1)
            async with aclosing(chain.blocks(context, epoch, start, counted=False)) as blocks:
                async for rows, _, _ in blocks:
                    yield rows.block
        elif pool is not None:
            yield pool.take(np.flatnonzero(pool.origin[:, SOURCE] == source))

    async with aclosing(stored()) as blocks:
        async for block in blocks:
            at_once = _ROWS_TRIED_AT_ONCE if steps else max(1, len(block))
            for at in range(0, len(block), at_once):
                rows = block.take(np.arange(at, min(at + at_once, len(block))))
                for mapper in chain.late_mappers[:steps]:
                    rows, _, _ = await mapper.apply(context, epoch, rows)
                if len(rows):
                    yield rows
