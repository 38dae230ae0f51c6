"""Transforms that run none of a user's code for each row, and so need no job of their own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from streamload.concurrency.context import PassContext
from streamload.data.block import Block, Describe, Key
from streamload.errors import FieldError


@dataclass(frozen=True, kw_only=True)
class Inline(ABC):
    """A cheap function of a block. It runs in the same job as whatever comes before or after it."""

    late: bool = False
    keeps_rows: ClassVar[bool] = True
    processes: ClassVar[int] = 0

    @abstractmethod
    def identity(self) -> str:
        """How a saved state and a data set's `repr` name it."""

    @abstractmethod
    def apply(self, block: Block, describe: Describe) -> Block:
        """The new rows for a block that has some."""


@dataclass(frozen=True)
class LateInline:
    """Runs an `Inline` among the late maps, as a `Mapper` runs a map."""

    transform: Inline
    describe: Describe

    async def apply(self, context: PassContext, epoch: int, block: Block) -> tuple[Block, list[str], int]:
        return self.transform.apply(block, self.describe) if len(block) else block, [], 0

    def close(self) -> None:
        """It holds nothing."""


@dataclass(frozen=True, kw_only=True)
class Select(Inline):
    """`Dataset.select` among a data set's transforms."""

    fields: tuple[Key, ...]

    def identity(self) -> str:
        return f"select({', '.join(map(repr, self.fields))})"

    def apply(self, block: Block, describe: Describe) -> Block:
        block = block.by_field(describe)
        columns = {name: block.column(name, describe) for name in self.fields}
        if block.form is not dict and all(isinstance(name, int) for name in self.fields):
            return replace(block, columns=dict(enumerate(columns.values())), form=block.form and tuple)
        return replace(block, columns=columns, form=dict)


@dataclass(frozen=True, kw_only=True)
class Rename(Inline):
    """`Dataset.rename` among a data set's transforms."""

    names: tuple[tuple[Key, Key], ...]
    """Pairs of an old name and a new one."""

    def identity(self) -> str:
        return f"rename({dict(self.names)})"

    def apply(self, block: Block, describe: Describe) -> Block:
        block = block.by_field(describe)
        members = {block.key(old): block.column(old, describe) for old, _ in self.names}
        names = dict(enumerate(getattr(block.form, "_fields", ()))) | {block.key(old): new for old, new in self.names}
        present = {**(block.columns or {}), **members}
        columns = {names.get(key, key): column for key, column in present.items()}
        if len(columns) < len(present):
            taken = next(new for _, new in self.names if [names.get(key, key) for key in present].count(new) > 1)
            raise FieldError(
                f"rename would overwrite the field {taken!r} of {describe(block.origin[0])}; leave it out with select"
            )
        return replace(block, columns=columns, form=dict)
