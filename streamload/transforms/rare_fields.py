"""Lets `rename` name a stored field that whole blocks lack, as `columns=` may."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from streamload.concurrency.context import PassContext
from streamload.data.block import Block
from streamload.data.columns import MISSING, Objects
from streamload.errors import FieldError
from streamload.sources.catalog import Catalog
from streamload.sources.shards import ShardSource
from streamload.sources.source import Source
from streamload.transforms.inline import Rename, Select
from streamload.transforms.kinds import Transform
from streamload.transforms.map import Map
from streamload.transforms.windows import Windows


def renamed_fields(source: Source, transforms: Sequence[Transform]) -> dict[str, Catalog]:
    """The stored fields that are renamed, each with a catalog that can search the shards for it."""
    if not isinstance(source, ShardSource) or source.options.columns:
        return {}
    names: dict[object, object] = {}
    for each in transforms:
        if isinstance(each, Select | Windows) or (isinstance(each, Map) and not each.filters):
            break
        if isinstance(each, Rename):
            names |= {old: new for old, new in each.names if old not in names.values()}
    return {
        name: Catalog(source.shards, source.store, replace(source.options, columns=(name,)))
        for name in names
        if isinstance(name, str)
    }


def add_absent(block: Block, fields: dict[str, Catalog], context: PassContext, loop: asyncio.AbstractEventLoop) -> None:
    """Gives a block an empty column for each of the fields that only other blocks have. It may read ahead."""
    for name, catalog in fields.items():
        try:
            block.column(name, str)
        except FieldError:
            with suppress(FieldError):  # No row has it, which `rename` will say.
                if len(block) and block.columns is not None:
                    catalog.check_columns(context, loop, ())
                    block.columns = {**block.columns, name: Objects([MISSING] * len(block))}
        else:
            catalog.check_columns(context, loop, [name])
