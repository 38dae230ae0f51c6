"""Checks the arguments of a save, and chooses how it runs."""

import os
from collections import deque
from contextlib import closing
from dataclasses import replace
from typing import Any

from streamload import arguments
from streamload.concurrency.shipping import adopt
from streamload.distributed.ranks import Ranks
from streamload.errors import brief
from streamload.recipe import Recipe
from streamload.runtime.samples import placed_blocks
from streamload.saving.claim import Claim
from streamload.saving.inputs import inputs_of
from streamload.saving.parts import why_not_in_parts, write_blocks
from streamload.saving.run import Run
from streamload.saving.saved import Saved
from streamload.sources.ranges import Range
from streamload.writing.folder import WrittenFolder
from streamload.writing.place import place_of
from streamload.writing.writer import FolderWriter, Layout


def save(
    data: Recipe,
    folder: str | os.PathLike[str],
    *,
    executor: Any = None,
    ranks: Ranks | None = None,
    resume: bool = False,
    strict: bool = True,
    filesystem: Any = None,
    overwrite: bool | None = None,
    **layout_options: Any,
) -> Saved:
    """See `Dataset.save`."""
    if unknown := layout_options.keys() - set(Layout._fields[:3]):
        raise TypeError(f"save got an unexpected keyword argument {min(unknown)!r}")
    if not isinstance(ranks, Ranks | None):
        raise TypeError(f"ranks must be a Ranks, such as Ranks(), not {brief(ranks)}")
    layout, saved = Layout.of(**layout_options), Saved(place := place_of(folder, filesystem))
    overwrite = None if overwrite is None else arguments.flag("overwrite", overwrite)
    in_parts = arguments.flag("resume", resume) or executor is not None or ranks is not None
    team = (ranks or Ranks(0, 1)).team()
    rank, world_size = team.rank // team.turns, team.world_size // team.turns
    alone = (rank, world_size) if world_size > 1 and team.group is None else None
    if alone and overwrite and filesystem is not None:
        raise ValueError("with filesystem=, ranks can overwrite only in a process group; delete the old folder first")
    if why_not := why_not_in_parts(data):
        if in_parts:
            raise ValueError(f"executor=, ranks= and resume= need data that can be cut into parts, but it is {why_not}")
        return _from_start(data, layout, overwrite, saved).checked()
    claim = Claim(
        data=data,
        place=place,
        layout=layout,
        inputs=inputs_of(data.branches[0], layout, rank=rank),
        overwrite=overwrite,
        resume=resume,
        strict=arguments.flag("strict", strict),
        in_parts=in_parts,
        alone=alone,
    )
    run = Run(claim, saved, executor, 0 if executor is None else adopt(executor), rank, world_size)
    return run.without_group() if alone else (run.in_group(team) if world_size > 1 else run.single()).checked()


def _from_start(data: Recipe, layout: Layout, overwrite: bool | None, saved: Saved) -> Saved:
    """For data that cannot be resumed. Its shards appear one by one, so that a failure leaves what there is."""
    folder, found = WrittenFolder(saved.place, overwrite), placed_blocks(data, counters=saved.skips)
    with FolderWriter(folder, layout) as writer, closing(found):
        deque(write_blocks(writer, ((Range(0), block) for _, block in found)), maxlen=0)
    return replace(saved, records=folder.records)
