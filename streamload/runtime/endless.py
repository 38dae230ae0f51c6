"""The schedule for `steps=`, which never ends. The caller stops taking batches when its pass has had enough."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from streamload.epoch.planning import PlannedPool
from streamload.epoch.position import Position
from streamload.runtime.schedule import Schedule


class EndlessSchedule(Schedule):
    """Each rank runs through one epoch after another at its own pace, so none drops a batch or waits for another."""

    @property
    def _uneven(self) -> str:
        return "exact"

    @property
    def needs_every_step(self) -> bool:
        return True

    async def _pools(self, start: Position) -> AsyncGenerator[tuple[Position, PlannedPool], None]:
        while True:
            step = start.planned_step
            async with aclosing(super()._pools(start)) as pools:
                async for position, pool in pools:
                    step = position.planned_step
                    yield position, pool
                    del pool
            # A rank whose share of a whole epoch gives no batch repeats another's, or it would never deliver one.
            if step == start.step and not start.reshards and not start.open_pools:
                theirs, pool = await self.repeats.borrow(start.epoch)
                position = start._replace(open_pools=(theirs.open_pools[0]._replace(leftover=0, borrowed=True),))
                await self._post(position)
                step = position.planned_step
                yield position, pool
            if start.later_epochs:
                start = start.later_epochs[0]._replace(step=step, later_epochs=start.later_epochs[1:])
            else:
                fresh = await self._epochs(start.epoch + 1).start(self._ranks.rank, self._ranks.world_size)
                start = fresh._replace(step=step)

    async def _own_pools_ended(self) -> None:
        """The next epoch follows, so the other ranks are told nothing."""
