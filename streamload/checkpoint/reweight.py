"""Lets a restored mix go on with other weights than it was saved with."""

from collections.abc import Callable
from contextlib import aclosing

import numpy as np

from streamload.epoch.closing import closed, mixed_anew, returned, unfinished_pools
from streamload.epoch.config import Config
from streamload.epoch.pools import Epoch
from streamload.epoch.position import Position
from streamload.errors import ReplayError


def has_other_weights(position: Position, config: Config) -> bool:
    """Whether the position is in a mix whose weights are not those of the loader."""
    saved, current = position.cursor.shares, config.data.branches
    return bool(saved) and not np.allclose([s.weight for s in saved], [c.weight for c in current], rtol=1e-12, atol=0)


async def reweight(position: Position, epochs: Callable[[int], Epoch]) -> Position:
    """Closes the open pools, which the old weights filled, and gives their undelivered rows back to their sources."""
    pools = []
    async with aclosing(epochs(position.epoch)) as epoch:
        for pool in unfinished_pools(position):
            try:
                pools.append(pool._replace(ledger=(await epoch.replay(pool)).ledger))
            except ReplayError:
                if not epoch.lenient:
                    raise
                pools.append(pool)
    position = returned(closed(position._replace(open_pools=tuple(pools))), keeps_pieces=True)
    return position._replace(
        cursor=mixed_anew(position.cursor, [branch.weight for branch in epoch.stream.config.data.branches]),
        later_epochs=tuple([await reweight(each, epochs) for each in position.later_epochs]),
    )
