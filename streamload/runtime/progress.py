"""Tells how much of an epoch of unknown length was delivered, by the size of the data."""

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.engine.ledger import OpenPool
from streamload.engine.setup import Setup
from streamload.engine.sharing import share_delivered


class DataProgress:
    """It remembers the shares before and after the latest pool, as loops ask at every step."""

    def __init__(self) -> None:
        self._pool: OpenPool | None = None
        self._shares: tuple[float | None, float | None] = None, None

    def at(self, setup: Setup, start: Checkpoint, pool: OpenPool | None, step: int) -> float | None:
        """The share at a step of this pool, or without one at `start`. None if the data's size is unknown."""
        if pool is None:
            shares = [share_delivered(setup, each.rest) for each in start.ranks.values() if each]
            return sum(filter(None, shares)) / len(shares) if shares and None not in shares else None
        if pool is not self._pool:
            self._pool, self._shares = pool, (share_delivered(setup, pool.before), share_delivered(setup, pool.after))
        before, after = self._shares
        if before is None or after is None:
            return None
        done = min(1.0, (step - pool.before.step) / max(1, pool.after.step - pool.before.step))
        return before + (after - before) * done
