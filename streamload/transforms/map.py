"""Maps and filters: a user's function on each sample, or on a block's columns."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from streamload.concurrency.context import Run
from streamload.concurrency.processes import Processes
from streamload.concurrency.worker_main import call_each
from streamload.data.block import PART, Block, Describe, Key
from streamload.data.columns import MISSING, Column, Fixed, Objects
from streamload.errors import FieldError
from streamload.transforms.infer_dtypes import as_array, infer

_SLICE_ROWS = 512
_Outcome: TypeAlias = tuple[list[Any], dict[int, Exception]]


@dataclass(frozen=True, kw_only=True)
class Map:
    function: Callable[..., Any]
    filters: bool
    batched: bool
    random: bool
    processes: int
    concurrency: int
    late: bool
    skip: bool

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)
        return f"{'filter' if self.filters else 'map'}({getattr(function, '__name__', type(function).__name__)})"

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    @property
    def keeps_rows(self) -> bool:
        return not (self.filters or self.batched or self.skip)

    def identity(self) -> str:
        flags = [flag for flag in ("batched", "random", "late", "skip") if getattr(self, flag)]
        return f"{'filter' if self.filters else 'map'}({', '.join(flags)})"


class Mapper:
    """A `Map` as one loader runs it."""

    def __init__(self, step: Map, seed: Sequence[int], describe: Describe, unsplit_rows: int, *, by_rank: bool) -> None:
        self._by_rank = by_rank
        self.step, self._seed, self._describe, self._unsplit_rows = step, seed, describe, unsplit_rows
        self._call_each = partial(call_each, step.function, step.skip)
        self._processes = Processes(step.processes, self._call_each) if step.processes else None

    async def apply(self, run: Run, epoch: int, block: Block) -> tuple[Block, list[str]]:
        """The new rows, and a message for each that was skipped."""
        if not len(block):
            return block, []
        parts = [block]
        if not self.step.batched and not self.step.is_async and len(block) > self._unsplit_rows:
            count = max(min(self.step.processes or run.workers.count, len(block)), len(block) // _SLICE_ROWS)
            parts = [block.take(rows) for rows in np.array_split(np.arange(len(block)), count)]
        elif not self._processes and not self.step.is_async:
            return await run.workers.run(
                lambda: self._collect(block, *self._in_thread(run, epoch, block)), urgent=self.step.late
            )
        results: list[Any] = []
        errors: dict[int, Exception] = {}
        for values, failures in await run.tasks.gather(self._call(run, epoch, part) for part in parts):
            errors.update({len(results) + index: error for index, error in failures.items()})
            results += values
        return await run.workers.run(self._collect, block, results, errors, urgent=self.step.late)

    async def _call(self, run: Run, epoch: int, block: Block) -> _Outcome:
        if not self._processes and not self.step.is_async:
            return await run.workers.run(self._in_thread, run, epoch, block, urgent=self.step.late)
        arguments = await run.workers.run(self._arguments, run, epoch, block, urgent=self.step.late)
        if self._processes:
            return await self._processes.call(run, self.step.name, *arguments)  # type: ignore[no-any-return]
        with run.tally.timed(self.step.name):
            return await self._await_each(run, *arguments)

    def _in_thread(self, run: Run, epoch: int, block: Block) -> _Outcome:
        with run.tally.timed(self.step.name):
            return self._call_each(*self._arguments(run, epoch, block), run.stopped.is_set)

    def _arguments(self, run: Run, epoch: int, block: Block) -> tuple[list[Any], list[list[int]] | None]:
        if self.step.batched:
            columns = block.by_field(self._describe).columns or {}
            inputs: list[Any] = [{key: _column_argument(column) for key, column in columns.items()}]
        elif block.columns is None:  # A function that sets a key must not change the wrapped data.
            inputs = [sample.copy() if type(sample) is dict else sample for sample in block.to_samples()]
        else:
            inputs = block.to_samples()
        if not self.step.random:
            return inputs, None
        seed = [*self._seed, epoch, run.rank if self._by_rank else 0]
        return inputs, [[*seed, *origin] for origin in block.origin[: len(inputs)].tolist()]

    async def _await_each(self, run: Run, inputs: list[Any], seeds: list[list[int]] | None) -> _Outcome:
        room = run.shared.setdefault(self, asyncio.Semaphore(self.step.concurrency))
        results: list[Any] = [None] * len(inputs)
        errors: dict[int, Exception] = {}
        indices = iter(range(len(inputs)))

        async def work() -> None:
            for index in indices:
                async with room:
                    if errors and not self.step.skip:
                        return
                    rng = () if seeds is None else (np.random.default_rng(seeds[index]),)
                    try:
                        results[index] = await self.step.function(inputs[index], *rng)
                    except Exception as error:
                        errors[index] = error

        count = min(self.step.concurrency, len(inputs))
        await run.tasks.gather((work() for _ in range(count)), count + 1)
        return results, errors

    def _collect(self, block: Block, results: list[Any], errors: dict[int, Exception]) -> tuple[Block, list[str]]:
        skipped = []
        for index, error in sorted(errors.items()):
            if not self.step.skip:
                error.add_note(f"in {self._where(block, index)}")
                raise error
            error.__traceback__ = None  # It would keep the block's samples in a cycle.
            failed = range(len(block)) if self.step.batched else [index]
            skipped += [f"{self._describe(block.origin[row])}: {self.step.name} raised {error!r}" for row in failed]
        if inspect.iscoroutine(results[0]):
            for result in results:
                result.close()
            raise TypeError(f"{self.step.name} returned a coroutine; define the function itself with `async def`")
        if self.step.batched and errors:
            return block.take(np.empty(0, np.int64)), skipped
        if self.step.filters:
            mask = results[0] if self.step.batched else [bool(result) for result in results]
            if np.shape(mask) != (len(block),):
                raise FieldError(f"{self._where(block, 0)} must return one bool for each of its {len(block)} rows")
            return block.take(np.flatnonzero(np.asarray(mask, bool))), skipped
        if self.step.batched:
            return self._from_columns(block, results[0]), skipped
        kept = [index for index, result in enumerate(results) if result is not None]
        if len(kept) + len(errors) < len(results):
            index = next(index for index, result in enumerate(results) if result is None and index not in errors)
            raise FieldError(f"{self._where(block, index)} returned None; return the sample, or use filter to drop it")
        return Block(block.origin[kept], samples=[results[index] for index in kept], nested=block.nested), skipped

    def _where(self, block: Block, index: int) -> str:
        rows = f"the {len(block)} rows that begin with " if self.step.batched else ""
        return f"{self.step.name}, on {rows}{self._describe(block.origin[index])}"

    def _from_columns(self, block: Block, result: Any) -> Block:
        if not isinstance(result, Mapping) or not result or not all(hasattr(v, "__len__") for v in result.values()):
            raise FieldError(f"{self._where(block, 0)} must return a dict of columns, not {result!r:.80}")
        columns: dict[Key, Column] = {key: _result_column(values, block.nested) for key, values in result.items()}
        counts = {key: len(column) for key, column in columns.items()}
        if len(set(counts.values())) > 1:
            raise FieldError(f"{self._where(block, 0)} returned columns of different lengths: {counts}")
        count, origin = next(iter(counts.values())), block.origin
        if count != len(block):
            origin = np.repeat(origin[:1], count, axis=0)
            origin[:, PART] = np.arange(count)
        form = block.form if list(columns) == list(block.columns or ()) else dict
        return replace(block, origin=origin, columns=columns, samples=None, form=form)

    def close(self) -> None:
        if self._processes:
            self._processes.close()


def _column_argument(column: Column) -> Any:
    if isinstance(column, Objects) and column.values and np.isscalar(column.values[0]):
        column = infer(column)
    if isinstance(column, Fixed):
        return column.values.copy()
    return [None if value is MISSING else value for value in column.tolist()]


def _result_column(values: Any, nested: bool) -> Column:
    array = None if isinstance(values, list | tuple) else as_array(values)
    if array is None:
        return Objects(values.tolist() if isinstance(values, np.ndarray) else list(values), nested)
    column = Fixed(np.ascontiguousarray(array))
    return column if array.ndim == 1 else replace(column.ragged(), fixed=False)
