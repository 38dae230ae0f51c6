"""How far ahead a remote source opens parts and units, whose first block takes several round trips.

Too little leaves the reader waiting at each start. Too much shares the store's read-ahead among streams that nobody
reads yet, and starves the ones in use. So it goes by a horizon, which is a number of blocks ahead of each lane.
"""

from streamload.sources.block_task import BlockTask

REMOTE_PARTS_AT_ONCE = 16
_NEAREST_HORIZON = 4
_REMEMBERED_BLOCKS = 64


def horizon_for(read_ahead: int, block_bytes: int, lanes: int) -> int:
    """A lane's horizon. It spans half of the read-ahead, because a part that is opened early looks ahead as well."""
    return max(_NEAREST_HORIZON, read_ahead // 2 // block_bytes // lanes)


def reach(task: BlockTask, horizon: int) -> int:
    """The coordinate at the horizon, if the blocks after this one are as long as it is."""
    return task.stop + horizon * (task.stop - task.start)


class ComingParts:
    """Tells how many parts to keep open beyond those of the lanes.

    A local source has a horizon of 0, and keeps `at_once` parts open in all.
    """

    def __init__(self, lanes: int, at_once: int, horizon: int) -> None:
        self._lanes, self._horizon, self._most = lanes, horizon, max(0, at_once - lanes)
        self._ending: set[int] = set()
        """The lanes whose ends are within the horizon, by those ends."""
        self._blocks, self._parts_per_block = 0, 0.0
        """A moving mean, because one short part must not open many long ones."""
        self.count = 0 if horizon else self._most
        """For a remote source it is 0 until the first block is out, so as not to delay that."""

    def note(self, task: BlockTask, began: int, stop: int) -> bool:
        """Takes in a block of the lane from `began` to `stop`, and returns whether more parts should now be open."""
        if not self._horizon:
            return False
        if task.stop >= stop:
            self._ending.discard(stop)
        elif reach(task, self._horizon) >= stop:
            self._ending.add(stop)
        self._blocks = min(self._blocks + 1, _REMEMBERED_BLOCKS)
        share = min(1.0, (task.stop - task.start) / (stop - began))
        self._parts_per_block += (share - self._parts_per_block) / self._blocks
        within_horizon = int(self._lanes * self._horizon * self._parts_per_block)
        # The spare ones are for lanes that end without warning.
        before, self.count = self.count, max(min(self._most, within_horizon), len(self._ending) + self._lanes // 4)
        return self.count > before
