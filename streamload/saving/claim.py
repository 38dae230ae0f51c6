"""Decides whether a save begins, goes on with an earlier one, or is finished already."""

from dataclasses import dataclass, replace
from uuid import uuid4

from streamload.errors import StateError
from streamload.formats.written.manifest import Inputs, Record, owner
from streamload.recipe import Recipe
from streamload.saving.inputs import differences
from streamload.saving.parts import cut_into_parts
from streamload.writing.folder import mark_of, next_writer, stored_manifest
from streamload.writing.place import Place
from streamload.writing.staging import Part, Plan, Staging
from streamload.writing.writer import Layout


@dataclass(frozen=True, kw_only=True)
class Claim:
    """One call of `save`, as it meets what its folder holds."""

    data: Recipe
    place: Place
    layout: Layout
    inputs: Inputs
    overwrite: bool | None
    resume: bool
    strict: bool
    in_parts: bool
    alone: tuple[int, int] | None = None
    """Its rank and world size, if it is one of several ranks that have no group and meet only in the folder."""

    def take(self) -> tuple[Staging, Plan] | list[Record]:
        """The save to work on, or the shards of a finished one."""
        with self.place.lock():
            if found := self._earlier():
                return found
            if self.resume and (records := self.finished()):
                return records
            if self.resume and self.overwrite is None:
                self._refuse_other_inputs()
            parts = cut_into_parts(self.data, self.layout.shard_size) if self.in_parts else None
            older = Staging.all_in(self.place) if self.overwrite else []
            try:
                number, replaces = next_writer(self.place, self.overwrite)
            except FileExistsError:
                if found := self._earlier():
                    return found
                raise
            if found := self._earlier():  # Where there is no lock, another rank may have begun meanwhile.
                return found
            run, ranks = self._new_run(), self.alone[1] if self.alone else 0
            plan = Plan(inputs=self.inputs, replaces=replaces, parts=parts, run=run, ranks=ranks)
            staging = Staging(self.place, number).begin(plan)
            for each, _ in older:
                each.remove()
            return staging, plan

    def _new_run(self) -> str:
        return "run" if self.alone else f"run-{uuid4().hex}"

    def _fits(self, inputs: Inputs) -> bool:
        return not differences(inputs, self.inputs, strict=self.strict)

    def finished(self) -> list[Record]:
        """The shards that a finished save of the same data has left in the folder."""
        stored = stored_manifest(self.place)
        numbers = [int(number) for number, inputs in stored.inputs.items() if self._fits(inputs)]
        last = max((number for number in numbers if not self.place.exists(mark_of(number))), default=None)
        return [record for record in stored.records if owner(record.name) == last]

    def _earlier(self) -> tuple[Staging, Plan] | None:
        """The unfinished save that this one goes on with."""
        for staging, plan in Staging.all_in(self.place) if self.resume or self.alone else ():
            if not self._fits(plan.inputs):
                if self.alone and plan.ranks and self.overwrite is None:
                    self._refuse_other_inputs()
            elif self.resume:
                return self._resumed(staging, plan)
            elif self.alone and self.alone[1] == plan.ranks:
                if f"begun-{self.alone[0]}" in staging.files():
                    raise FileExistsError(
                        f"{self.place} is unfinished, and rank {self.alone[0]} has worked on it before. Give "
                        "resume=True to do the rest, or delete the folder to write it again"
                    )
                return staging, plan
        return None

    def _resumed(self, staging: Staging, plan: Plan) -> tuple[Staging, Plan]:
        new = replace(plan, inputs=plan.inputs | self.inputs)
        if plan.parts is None:
            done = len(staging.done())
            rest = cut_into_parts(self.data, self.layout.shard_size) if not done else []
            if done and (block := staging.finished(done - 1).ends_in):
                shard, _, _, stop, *_ = block.ranges[0]
                rest = [block, *cut_into_parts(self.data, self.layout.shard_size, shard, stop)]
            new = replace(new, parts=[Part([])] * done + rest)
        if not self.alone or plan.parts is None or new.inputs != plan.inputs:
            new = replace(new, run=self._new_run())
            staging = staging._replace(run="" if new.run == plan.run else plan.run).begin(new)
        return staging, new

    def _refuse_other_inputs(self) -> None:
        earlier = [plan.inputs for _, plan in Staging.all_in(self.place)]
        for inputs in [*earlier, *stored_manifest(self.place).inputs.values()]:
            if names := differences(inputs, self.inputs, strict=self.strict):
                only_functions = not differences(inputs, self.inputs, strict=False)
                cure = "strict=False if the change leaves the written samples valid, or " * only_functions
                raise StateError(
                    f"the save in {self.place} had other inputs, so this one cannot go on with it. These differ: "
                    f"{'; '.join(names)}. Give {cure}overwrite=True to write it again"
                )
