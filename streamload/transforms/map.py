"""Maps and filters: a user's function on each sample, or on a block's columns."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.executor_calls import other_processes
from streamload.concurrency.worker_main import call_each, pickled_copy, refuse_generators
from streamload.data.block import PART, REGROUPED, YIELDED, Block, Describe, Key, cut_origins
from streamload.data.columns import MISSING, Column, Fixed, Objects, Ragged, ranges
from streamload.data.copies import own_copies
from streamload.data.dtypes import as_array
from streamload.errors import FieldError
from streamload.transforms.infer_dtypes import infer

_SLICE_ROWS = 512
_Outcome: TypeAlias = tuple[list[Any], dict[int, Exception]]
"""The result of each call, and the errors by the call's number."""


@dataclass(frozen=True, kw_only=True)
class Map:
    """A `map` or a `filter` among a data set's transforms, with its options."""

    function: Callable[..., Any]
    filters: bool
    batched: bool
    random: bool
    processes: int
    """With an executor, the number of its workers."""
    concurrency: int
    late: bool
    skip: bool
    executor: Executor | None = None

    def __post_init__(self) -> None:
        if (self.filters or self.batched) and self.generates:
            what = "filter" if self.filters else "map(batched=True)"
            raise TypeError(f"{what} takes no generator; give it to a map of single samples, or return the result")

    @property
    def name(self) -> str:
        """How errors and `stats()` name it."""
        function = getattr(self.function, "func", self.function)
        return f"{'filter' if self.filters else 'map'}({getattr(function, '__name__', type(function).__name__)})"

    @cached_property
    def is_async(self) -> bool:
        return self._is(inspect.iscoroutinefunction) or self._is(inspect.isasyncgenfunction)

    @cached_property
    def generates(self) -> bool:
        """Whether the function yields any number of samples for each."""
        return self._is(inspect.isgeneratorfunction) or self._is(inspect.isasyncgenfunction)

    def _is(self, kind: Callable[[Any], bool]) -> bool:
        function = self.function
        while isinstance(function, partial):
            function = function.func
        return kind(function) or kind(type(function).__call__)

    @property
    def keeps_rows(self) -> bool:
        """Whether it gives exactly one row for each that it gets."""
        return not (self.filters or self.batched or self.skip or self.generates)

    @property
    def may_cut_rows(self) -> bool:
        """Whether one row may give several."""
        return self.generates or (self.batched and not self.filters)

    def identity(self) -> str:
        """How a saved state and a data set's `repr` name it."""
        options = {"batched": self.batched, "random": self.random, "late": self.late, "skip": self.skip}
        flags = [name for name, given in {"generator": self.generates, **options}.items() if given]
        return f"{'filter' if self.filters else 'map'}({', '.join(flags)})"


class Mapper:
    """A `Map` as one loader runs it: in worker threads, in its own processes, on an executor, or as async calls.

    A block of more than `unsplit_rows` is shared among several threads or processes. With `by_rank`, the rank is part
    of each row's seed. With `shared`, others may hold the samples' values, so the function gets copies.
    """

    def __init__(
        self,
        transform: Map,
        seed: Sequence[int],
        describe: Describe,
        unsplit_rows: int,
        *,
        by_rank: bool,
        shared: bool,
    ) -> None:
        self._by_rank, self._shared = by_rank, shared
        self.transform, self._seed, self._describe, self._unsplit_rows = transform, seed, describe, unsplit_rows
        # A generator may yield one dict or buffer again and again. Worker processes do not import our own copying.
        self._copy = (pickled_copy if transform.processes else _own_copy) if transform.generates else None
        self._call_each = partial(call_each, transform.function, transform.skip, self._copy)
        self._processes = other_processes(transform.processes, transform.executor, self._call_each)
        self._async_calls: PerPass[asyncio.Semaphore] = PerPass()

    async def apply(self, context: PassContext, epoch: int, block: Block) -> tuple[Block, list[str], int]:
        """The new rows, a message for each row that was skipped, and how many rows a filter left out."""
        mapped, skipped = await self._apply(context, epoch, block) if len(block) else (block, [])
        return mapped, skipped, len(block) - len(mapped) - len(skipped) if self.transform.filters else 0

    async def _apply(self, context: PassContext, epoch: int, block: Block) -> tuple[Block, list[str]]:
        parts = [block]
        if not self.transform.batched and not self.transform.is_async and len(block) > self._unsplit_rows:
            most = len(block) // (self._unsplit_rows if self.transform.executor else 1)
            count = max(min(self.transform.processes or context.workers.count, most), len(block) // _SLICE_ROWS)
            parts = [block.take(rows) for rows in np.array_split(np.arange(len(block)), count)]
        elif not self._processes and not self.transform.is_async:
            return await context.workers.run(
                lambda: self._collect(block, *self._in_thread(context, epoch, block)), urgent=self.transform.late
            )
        results: list[Any] = []
        errors: dict[int, Exception] = {}
        for values, failures in await context.tasks.gather(self._call(context, epoch, part) for part in parts):
            errors.update({len(results) + index: error for index, error in failures.items()})
            results += values
        return await context.workers.run(self._collect, block, results, errors, urgent=self.transform.late)

    async def _call(self, context: PassContext, epoch: int, block: Block) -> _Outcome:
        if not self._processes and not self.transform.is_async:
            return await context.workers.run(self._in_thread, context, epoch, block, urgent=self.transform.late)
        arguments = await context.workers.run(self._arguments, context, epoch, block, urgent=self.transform.late)
        if self._processes:
            call = self._processes.call(context, epoch, self.transform.name, *arguments, rows=len(block))
            return await call  # type: ignore[no-any-return]
        with context.counters.timed(self.transform.name):
            return await self._await_each(context, *arguments)

    def _in_thread(self, context: PassContext, epoch: int, block: Block) -> _Outcome:
        with context.counters.timed(self.transform.name):
            return self._call_each(*self._arguments(context, epoch, block), context.stopped.is_set)

    def _arguments(self, context: PassContext, epoch: int, block: Block) -> tuple[list[Any], list[list[int]] | None]:
        """What the function is called with, and the seed for each call if it is a random one."""
        block = block.with_own_values() if self._shared else block
        if self.transform.batched:
            columns = block.by_field(self._describe).columns or {}
            inputs: list[Any] = [{key: _column_argument(column) for key, column in columns.items()}]
        else:
            inputs = block.to_samples()
        if not self.transform.random:
            return inputs, None
        seed = [*self._seed, epoch, context.rank if self._by_rank else 0]
        return inputs, [[*seed, *origin] for origin in block.origin[: len(inputs)].astype(np.uint64).tolist()]

    async def _await_each(self, context: PassContext, inputs: list[Any], seeds: list[list[int]] | None) -> _Outcome:
        room = self._async_calls.get(context, partial(asyncio.Semaphore, self.transform.concurrency))
        results: list[Any] = [None] * len(inputs)
        errors: dict[int, Exception] = {}
        indices = iter(range(len(inputs)))

        async def work() -> None:
            for index in indices:
                async with room:
                    if errors and not self.transform.skip:
                        return
                    rng = () if seeds is None else (np.random.default_rng(seeds[index]),)
                    try:
                        call = self.transform.function(inputs[index], *rng)
                        results[index] = await (_all_yielded(call) if self._copy else call)
                    except Exception as error:
                        errors[index] = error

        count = min(self.transform.concurrency, len(inputs))
        await context.tasks.gather((work() for _ in range(count)), count + 1)
        refuse_generators(results)
        return results, errors

    def _collect(self, block: Block, results: list[Any], errors: dict[int, Exception]) -> tuple[Block, list[str]]:
        """Checks the function's results and makes a block of them, or raises its first error."""
        skipped = []
        for index, error in sorted(errors.items()):
            if not self.transform.skip:
                error.add_note(f"in {self._where(block, index)}")
                raise error
            error.__traceback__ = None  # It would keep the block's samples in a cycle.
            failed = range(len(block)) if self.transform.batched else [index]
            skipped += [
                f"{self._describe(block.origin[row])}: {self.transform.name} raised {error!r}" for row in failed
            ]
        if inspect.iscoroutine(results[0]):
            for result in results:
                result.close()
            raise TypeError(f"{self.transform.name} returned a coroutine; define the function itself with `async def`")
        if self.transform.batched and errors:
            return block.take(np.empty(0, np.int64)), skipped
        if self.transform.filters:
            mask = results[0] if self.transform.batched else [bool(result) for result in results]
            if np.shape(mask) != (len(block),):
                raise FieldError(f"{self._where(block, 0)} must return one bool for each of its {len(block)} rows")
            return block.take(np.flatnonzero(np.asarray(mask, bool))), skipped
        if self.transform.batched:
            return self._from_columns(block, results[0]), skipped
        if self._copy:
            return self._from_yielded(block, [each or [] for each in results]), skipped
        kept = [index for index, result in enumerate(results) if result is not None]
        if len(kept) + len(errors) < len(results):
            index = next(index for index, result in enumerate(results) if result is None and index not in errors)
            raise FieldError(f"{self._where(block, index)} returned None; return the sample, or use filter to drop it")
        return Block(block.origin[kept], samples=[results[index] for index in kept], nested=block.nested), skipped

    def _from_yielded(self, block: Block, results: list[list[Any]]) -> Block:
        counts, samples = np.array(list(map(len, results))), [sample for each in results for sample in each]
        rows = np.repeat(np.arange(len(results)), counts)
        if (index := next((index for index, sample in enumerate(samples) if sample is None), None)) is not None:
            raise FieldError(f"{self._where(block, rows[index])} yielded None; yield only samples")
        origin = cut_origins(block.origin, rows, YIELDED + ranges(0 * counts, counts))
        return Block(origin, samples=samples, nested=block.nested)

    def _where(self, block: Block, index: int) -> str:
        rows = f"the {len(block)} rows that begin with " if self.transform.batched else ""
        return f"{self.transform.name}, on {rows}{self._describe(block.origin[index])}"

    def _from_columns(self, block: Block, result: Any) -> Block:
        if not isinstance(result, Mapping) or not result or not all(hasattr(v, "__len__") for v in result.values()):
            raise FieldError(f"{self._where(block, 0)} must return a dict of columns, not {result!r:.80}")
        columns: dict[Key, Column] = {key: _result_column(values, block.nested) for key, values in result.items()}
        for key, old in (block.columns or {}).items():  # Windows that come back as an array are still windows.
            new = columns.get(key)
            stacked = not isinstance(result.get(key), list | tuple)
            if stacked and isinstance(new, Ragged) and isinstance(old, Ragged) and old.windows:
                columns[key] = replace(new, fixed=old.fixed, windows=True)
        counts = {key: len(column) for key, column in columns.items()}
        if len(set(counts.values())) > 1:
            raise FieldError(f"{self._where(block, 0)} returned columns of different lengths: {counts}")
        count, origin = next(iter(counts.values())), block.origin
        if count != len(block):
            origin = np.repeat(origin[:1], count, axis=0)
            origin[:, PART] = REGROUPED + np.arange(count)
        form = block.form if list(columns) == list(block.columns or ()) else dict
        return replace(block, origin=origin, columns=columns, samples=None, form=form)

    def close(self) -> None:
        if self._processes:
            self._processes.close()


def _own_copy(value: Any) -> Any:
    return own_copies([value])[0]


async def _all_yielded(values: Any) -> list[Any]:
    found = []
    async with aclosing(values):
        async for value in values:
            found.append(_own_copy(value))
            await asyncio.sleep(0)  # One that never waits could not be cancelled.
    return found


def _column_argument(column: Column) -> Any:
    """A column as a batched function gets it: an array where it has one shape, and else a list."""
    if isinstance(column, Objects) and column.values and np.isscalar(column.values[0]):
        column = infer(column)
    if isinstance(column, Fixed):
        return column.values.copy()
    if isinstance(column, Ragged) and column.windows:
        return column.stacked()
    return [None if value is MISSING else value for value in column.tolist()]


def _result_column(values: Any, nested: bool) -> Column:
    """A column from what a batched function has returned for one field."""
    array = None if isinstance(values, list | tuple) else as_array(values)
    if array is None:
        return Objects(values.tolist() if isinstance(values, np.ndarray) else list(values), nested)
    column = Fixed(np.ascontiguousarray(array))
    return column if array.ndim == 1 else replace(column.ragged(), fixed=False)
