"""Keeps the types of the fields that late steps make the same from batch to batch."""

import asyncio
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from streamload.collate.collate import Assembler
from streamload.collate.fields import LIST, Layout, is_about, is_name
from streamload.concurrency.context import PassContext
from streamload.data.block import Block, Key, places_among
from streamload.data.columns import MISSING, Objects
from streamload.data.measure import check_text_stays
from streamload.engine.planning import PlannedPool
from streamload.errors import FieldError
from streamload.runtime.late.steps import Mapped, map_rows
from streamload.runtime.late.untouched import measured_text, untouched
from streamload.runtime.schedule import Scheduled

_MOST_ROWS_AHEAD = 512


class LateLayout:
    """The layout of one pass's batches. Each batch is bound in its turn, so that it does not depend on timing."""

    def __init__(self, saved: tuple[tuple[str, str], ...]) -> None:
        self.layout: Layout = dict(saved)
        self._latest: asyncio.Event | None = None
        self._always_empty: set[str] = set()
        self._warned = False
        self._untouched: weakref.WeakKeyDictionary[PlannedPool, list[Key]] = weakref.WeakKeyDictionary()
        self._measured_text: list[Key] = []

    @contextmanager
    def turn(self) -> Iterator[asyncio.Event | None]:
        """Takes the next turn. It gives the event that is set when the one before has ended."""
        before, own = self._latest, asyncio.Event()
        self._latest = own
        try:
            yield before
        finally:
            own.set()

    async def bind(self, context: PassContext, due: Scheduled, mapped: Mapped) -> Assembler:
        """The function that makes the batch of these mapped rows. Call it in the batch's turn."""
        if due.pool not in self._untouched:
            await self._settle(context, due.pool)
        block = mapped.block
        if self._measured_text:
            before = mapped.pool.late_rows(mapped.number)
            if (places := places_among(before.origin, block.origin)) is not None:
                for by in self._measured_text:
                    check_text_stays(before.take(places), block, by, due.pool.setup.describe)
        if (names := self._untouched[due.pool]) and (block := block.by_field(due.pool.setup.describe)).form is dict:
            absent = {name: Objects([MISSING] * len(block)) for name in names if name not in (block.columns or {})}
            block = replace(block, columns={**(block.columns or {}), **absent})
        empty: set[str] = set()
        with suppress(FieldError):
            assemble = await self._bind(context, due, block, empty)
            if empty <= self._always_empty:
                return assemble
        if wanted := empty - self._always_empty:
            await self._look_ahead(context, due, wanted)
            self._always_empty |= wanted - self.layout.keys()
        try:
            return await self._bind(context, due, block, set())
        except FieldError as error:
            # A pool's rows are typed together, but a late step's cannot be. A batch that differs gets its own types.
            earlier = self.layout
            self.layout = {key: kind for key, kind in earlier.items() if is_name(key) or kind == LIST}
            assemble = await self._bind(context, due, block, set())
            self.layout = earlier | self.layout
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"after decode or a late map, a field changes its type from batch to batch: {error}", stacklevel=1
                )
            return assemble

    async def _settle(self, context: PassContext, pool: PlannedPool) -> None:
        """Types the fields that the late steps leave alone by the whole pool, as they would be without those steps."""
        setup, layout, empty = pool.setup, dict(self.layout), set[str]()

        def settle() -> list[Key]:
            self._measured_text = measured_text(pool)
            with suppress(FieldError):  # An error comes in its own batch's turn.
                block, names = untouched(setup, pool.block)
                return setup.config.collator.settle(block, names, setup.describe, layout, empty)
            return []

        self._untouched[pool] = await context.workers.run(settle, urgent=True)
        self._keep(layout, empty)

    async def _bind(self, context: PassContext, due: Scheduled, block: Block, empty: set[str]) -> Assembler:
        """Binds the rules and adds to the layout. `empty` gets the fields that are empty and have no type yet."""
        setup, layout = due.pool.setup, dict(self.layout)
        bind, packing = setup.config.collator.bind, due.pool.plans.packing
        assemble = await context.workers.run(bind, block, setup.describe, layout, packing, empty, urgent=True)
        self._keep(layout, empty)
        return assemble

    def _keep(self, layout: Layout, empty: set[str]) -> None:
        self.layout = {key: kind for key, kind in layout.items() if not any(is_about(key, each) for each in empty)}

    async def _look_ahead(self, context: PassContext, due: Scheduled, wanted: set[str]) -> None:
        """Maps other batches of the pool, until the wanted fields have shown their types."""
        pool, rows = due.pool, 0
        for ahead in range(1, len(pool.plans)):
            block = pool.late_rows((due.plans[0] + ahead) % len(pool.plans))
            with suppress(Exception):  # An error comes in its own batch's turn.
                if len(mapped := await map_rows(context, pool.setup, pool.before.epoch, block, counted=False)):
                    await self._bind(context, due, mapped, set())
            if wanted <= self.layout.keys() or (rows := rows + len(block)) >= _MOST_ROWS_AHEAD:
                return
