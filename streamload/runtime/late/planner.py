"""Plans an evaluation on several ranks without the batches that late steps would empty."""

from contextlib import suppress

import numpy as np

from streamload.data.block import PART, Block, before_yield, places_of
from streamload.data.columns import Array, Indices
from streamload.engine.planner import Planner
from streamload.engine.planning import PlannedPool
from streamload.runtime.late.steps import map_rows

_ROWS_TRIED_AT_ONCE = 32


class LatePlanner(Planner):
    """Such a batch would need a stand-in, whose samples would count twice. One row of most batches tells enough."""

    async def drop_emptied(self, pool: PlannedPool, survives: Array) -> bool:
        if not self.setup.sifts_batches:
            return False
        plans, context, at_once = pool.plans, self.context, self.context.workers.count + 1

        async def mapped(block: Block, *, counted: bool = False) -> Indices:
            epoch = pool.before.epoch
            return (await map_rows(context, self.setup, epoch, block, counted=counted, only_to_count=True)).origin

        async def try_rows(rows: Indices) -> None:
            with suppress(Exception):  # An error comes in its own batch's turn.
                block = pool.block.take(rows)
                found = np.tile(origin := await mapped(block), (2, 1))
                found[: len(origin), PART] = before_yield(origin[:, PART])
                survives[rows] = places_of(found, block.origin) >= 0

        async def is_emptied(number: int) -> bool:
            with suppress(Exception):
                if not len(await mapped(pool.late_rows(number))):
                    await mapped(pool.late_rows(number), counted=self.counted)  # For the stats and the log.
                    return True
            return False

        def doubtful() -> Indices:
            before = np.append(0, survives[plans.rows].cumsum())
            return np.flatnonzero(before[plans.starts + plans.counts] == before[plans.starts])

        firsts = np.unique(plans.rows[plans.starts[doubtful()]])
        pieces = (firsts[at : at + _ROWS_TRIED_AT_ONCE] for at in range(0, len(firsts), _ROWS_TRIED_AT_ONCE))
        await context.tasks.gather(map(try_rows, pieces), at_once)
        numbers = doubtful()
        emptied = numbers[np.array(await context.tasks.gather(map(is_emptied, numbers.tolist()), at_once), bool)]
        pool.plans = plans.select(np.delete(np.arange(len(plans)), emptied).tolist())
        pool.emptied += int(plans.counts[emptied].sum())
        return bool(len(emptied))
