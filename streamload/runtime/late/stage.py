"""All that one pass does between a plan and its collation."""

from contextlib import aclosing

from streamload.collate.collate import Assembler
from streamload.collate.fields import Layout
from streamload.concurrency.context import PassContext
from streamload.engine.planning import PlannedPool
from streamload.engine.setup import Setup
from streamload.engine.starvation import Starvation
from streamload.errors import StreamloadError
from streamload.runtime.late.decode_checks import refuse_if_all_was_skipped
from streamload.runtime.late.layout import LateLayout
from streamload.runtime.late.steps import Mapped, keeps_a_row, map_plan
from streamload.runtime.schedule import Schedule, Scheduled


class LateStage:
    """Runs the late steps of several batches at once, and types their fields in the batches' order."""

    def __init__(
        self, setup: Setup, context: PassContext, schedule: Schedule, layout: tuple[tuple[str, str], ...]
    ) -> None:
        self._setup, self._context, self._repeats, self._layout = setup, context, schedule.repeats, LateLayout(layout)
        # A source that is read once may have no other batch to give, and a single rank can do without the step.
        self._needs_stand_ins = schedule.needs_every_step and not (setup.traits.once and context.world_size == 1)
        self._starvation = Starvation("a late map or filter has left out every row")

    @property
    def layout(self) -> Layout:
        """The types that the fields have had, up to the latest batch."""
        return self._layout.layout

    async def run(self, due: Scheduled) -> tuple[Mapped, Assembler] | None:
        """The mapped rows of a single plan with the function that makes their batch, or None if no row is left."""
        with self._layout.turn() as turn_before:
            mapped = await self._mapped(due)
            if turn_before:
                await turn_before.wait()
            assemble = await self._layout.bind(self._context, due, mapped) if mapped else None
        self._note(due, bool(mapped))
        return (mapped, assemble) if mapped and assemble else None

    async def gives_a_batch(self, due: Scheduled) -> bool:
        """Whether `run` would give rows. It runs only those late steps that could decide otherwise."""
        with self._layout.turn() as turn_before:
            gives_one = self._needs_stand_ins or await keeps_a_row(self._context, due.pool, due.plans[0])
            if turn_before:
                await turn_before.wait()
        self._note(due, gives_one)
        return gives_one

    def _note(self, due: Scheduled, gives_a_batch: bool) -> None:
        if gives_a_batch:
            self._starvation.fed()
        else:
            self._starvation.lost(len(due.pool.plans.rows_of(due.plans[0])), due.place.after)

    async def _mapped(self, due: Scheduled) -> Mapped | None:
        """Where the step is counted on, another plan stands in for one that lost all its rows.

        That is the pool's next that keeps a row, or else the epoch's first.
        """
        (number,) = due.plans
        if len(block := await map_plan(self._context, due.pool, number, counted=not due.repeats)):
            return Mapped(block, due.pool, number, stands_in=False)
        if not self._needs_stand_ins:
            return None

        async def stand_in(pool: PlannedPool, numbers: list[int]) -> Mapped | None:
            for other in numbers:
                if len(block := await map_plan(self._context, pool, other, counted=False)):
                    return Mapped(block, pool, other, stands_in=True)
            return None

        if found := await stand_in(due.pool, [*range(number + 1, len(due.pool.plans)), *range(number)]):
            return found
        async with aclosing(self._repeats.pools(due.pool.before.epoch, due.step)) as pools:
            async for pool in pools:
                if found := await stand_in(pool, list(range(len(pool.plans)))):
                    return found
        self.refuse_if_all_was_skipped()
        raise StreamloadError(
            "a late map or filter leaves no sample of all that can be read, so this step has no batch"
        )

    def refuse_if_all_was_skipped(self) -> None:
        refuse_if_all_was_skipped(self._context, self._setup)
