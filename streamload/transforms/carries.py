"""Hands on the rows that windows over consecutive rows carry from one block into the next."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import aclosing
from typing import TypeAlias

from streamload.concurrency.context import PassContext, PerPass
from streamload.sources.block_task import BlockTask
from streamload.transforms.kinds import Transform
from streamload.transforms.windows import WindowCarry, Windows

Carries: TypeAlias = dict[int, asyncio.Future[WindowCarry]]
"""What windows over rows carry from one block into the next, by the transform's number."""
_RunTransforms: TypeAlias = Callable[[BlockTask, Carries, Carries, Sequence[Transform]], Awaitable[object]]
"""Runs transforms on a block. It awaits what is carried into the block, and sets what is carried out of it."""

_MOST_OPEN_SEQUENCES = 64


class CarryTracker:
    """Finds what is carried into each block of one source, whose blocks are transformed several at a time."""

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self._transforms = transforms
        self._row_windows = [
            number for number, each in enumerate(transforms) if isinstance(each, Windows) and not each.along
        ]
        self._latest: PerPass[dict[Hashable, tuple[int, Carries]]] = PerPass()
        """For each sequence of blocks: where its latest block stops, and what that will carry on."""

    def link(self, context: PassContext, task: BlockTask) -> tuple[Carries | None, Carries]:
        """What windows carry into a block, or None if the one before it was not just read, and what they carry out."""
        if not self._row_windows:
            return {}, {}
        latest, after = self._latest.get(context, dict), self._futures({})
        stop, before = latest.pop(task.run, (None, None))
        if not task.ends_shard:
            latest[task.run] = task.stop, after
            if len(latest) > _MOST_OPEN_SEQUENCES:
                del latest[next(iter(latest))]
        return before if stop == task.start else None, after

    async def look_back(self, task: BlockTask, run_transforms: _RunTransforms) -> Carries:
        """Finds what windows carry into a block by transforming as many of the blocks before it as that takes."""
        carries = self._futures(dict.fromkeys(self._row_windows, WindowCarry()) | (task.window_carries or {}))
        if task.begins_shard or task.window_carries:
            return carries
        runs, transforms = task.blocks_before(), self._transforms[: self._row_windows[-1] + 1]
        # Windows of windows cannot tell when they have seen enough, so they always begin with the shard.
        for earlier_tasks in runs if len(self._row_windows) == 1 else runs[-1:]:
            carries = self._futures(dict.fromkeys(self._row_windows, WindowCarry(sure=False)))
            async with aclosing(earlier_tasks):
                async for earlier in earlier_tasks:
                    before, carries = carries, self._futures({})
                    await run_transforms(earlier, before, carries, transforms)
            if all(carry.result().sure for carry in carries.values()):
                break
        return carries

    def _futures(self, known: dict[int, WindowCarry]) -> Carries:
        """One for each transform that makes windows over rows. Those that are known have their result already."""
        carries: Carries = {number: asyncio.Future() for number in self._row_windows}
        for number, carry in known.items():
            carries[number].set_result(carry)
        return carries
