"""What a loader works out once from its arguments: a reader and the chains of transforms for each source."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import ROW, SHARD, SOURCE, Block, Key
from streamload.data.columns import Array, Indices
from streamload.distributed.ranks import Ranks
from streamload.engine.config import Config
from streamload.engine.settings import limits_text, read_settings, run_transforms
from streamload.media.duration import Duration
from streamload.samplers.batch import Items
from streamload.sources.block_task import LoadedBlock
from streamload.sources.forward import ForwardReader
from streamload.sources.source import Effort, SourceReader, Term, Traits
from streamload.transforms.chain import TransformChain
from streamload.transforms.late_chain import LateChain
from streamload.transforms.map import Map
from streamload.transforms.windows import Windows


class Setup:
    """It lives from pass to pass. Close it to end what outlives those: processes, iterators and live sources."""

    def __init__(self, config: Config) -> None:
        readers: list[SourceReader] = []

        # These two must not refer to the setup, or a cycle would keep a dropped loader's processes alive.
        def describe(origin: Indices) -> str:
            return readers[int(origin[SOURCE])].describe(int(origin[SHARD]), int(origin[ROW]))

        def cast(loaded: LoadedBlock) -> None:
            loaded.uncast_bytes = loaded.block.nbytes
            loaded.block = config.collator.cast_early(loaded.block, describe)

        self.config, self.readers, self.describe, self._cast = config, readers, describe, cast
        self.chains: list[TransformChain] = []
        self.late_chains: list[LateChain] = []
        for index, branch in enumerate(config.data.branches):
            source, steps = branch.source, run_transforms(config, index)
            readers.append(reader := source.reader(read_settings(config, index, cast)))
            self.chains.append(TransformChain(source, reader, steps, cast, describe, counts_text=limits_text(config)))
            self.late_chains.append(LateChain(source, reader, steps, describe))
        for chain in self.late_chains if config.collator.takes_any_number else ():
            chain.allow_none()
        self.forward = {index: each for index, each in enumerate(readers) if isinstance(each, ForwardReader)}
        """The readers of iterables, by their source's number."""
        self.late_steps = [step.transform for chain in self.late_chains for step in chain.steps]
        has_no_room = isinstance(config.sampler, Items) or config.sampler.needs().packs
        if has_no_room and any(isinstance(each, Map) and each.generates for each in self.late_steps):
            raise ValueError(
                "a late generator changes a batch's size, which packed batches and those without batch_size do not "
                "allow; run it before decode and without late=True, or give a batch_size"
            )
        first = self.late_chains[0].steps
        self.put_off_maps = first[: len(first) - sum(each.late for each in config.data.branches[0].transforms)]
        """They run late, once for each draw, but the sampler must see the rows as they are after them."""
        self.drawn_ahead = readers[0].settings.draws is not None
        """The rows are the sampler's draws already."""
        self.balances = config.sampler.needs().replacement and not self.drawn_ahead
        """The sampler draws from each pool, so that should hold all the data if it can."""
        self.needs_pool = config.sampler.needs_pool() and not self.drawn_ahead

        early = [transform for chain in self.chains for transform in chain.transforms]
        # The pieces of one row lie together, in whatever order the rows are read.
        cuts_rows = any(isinstance(each, Windows) or (isinstance(each, Map) and each.may_cut_rows) for each in early)
        reads_headers = any(isinstance(each, Duration) for each in config.sampler.needs().measures or ())
        is_ours = type(config.sampler).__module__.startswith("streamload.")
        self.plans_alone = is_ours and not (reads_headers or self.put_off_maps)
        """The sampler waits for nothing but worker threads, so one of those can do all the planning of a pool."""
        is_costly = reads_headers or any(isinstance(each, Map) for each in early)
        self.traits = Traits(
            access=max(reader.traits.access for reader in readers),
            effort=Effort.HIGH if is_costly else max(reader.traits.effort for reader in readers),
            sharded=any(reader.traits.sharded for reader in readers),
            sliced=any(reader.traits.sliced for reader in readers),
            permutes=not cuts_rows and all(reader.traits.permutes for reader in readers),
        )
        """Those of all its sources together, after their transforms."""
        self.keeps_rows = not config.data.is_mix and self.keeps_rows_of(0)
        """The sampler gets exactly the stored rows, so counting those tells how many it gets."""
        self.notes: dict[str, Any] = {}
        """What was learnt of the data, and the sampler's `PoolFacts.notes`."""

    @property
    def sifts_batches(self) -> bool:
        """Whether several ranks that must give each sample once have to look for batches that late steps empty."""
        return (
            self.config.cuts_batches and not self.traits.live and not all(each.keeps_rows for each in self.late_steps)
        )

    def keeps_rows_of(self, source: int) -> bool:
        """Whether each stored row of a source gives one sample."""
        skips = getattr(getattr(self.config.data.branches[source].source, "options", None), "skip", False)
        return not skips and all(step.keeps_rows for step in self.chains[source].transforms)

    def with_ranks(self, ranks: Ranks) -> Self:
        """The same readers for other ranks, of which they know nothing between passes."""
        other = copy.copy(self)
        other.config = replace(self.config, ranks=ranks)
        return other

    def for_another_virtual_rank(self) -> Self:
        """The same, with copies of the iterables, as a rank of its own would have. All else can be shared."""
        other = copy.copy(self)
        other.readers, other.chains, other.forward = list(self.readers), list(self.chains), {}
        for index, (branch, chain) in enumerate(zip(self.config.data.branches, self.chains, strict=True)):
            if chain.reader.traits.sharded:
                raise ValueError(f"virtual ranks need data that all ranks share, but {branch.source!r} are this rank's")
            if index in self.forward:
                source, steps = branch.source.copied(), run_transforms(self.config, index)
                other.readers[index] = reader = source.reader(chain.reader.settings)
                assert isinstance(reader, ForwardReader)
                other.forward[index], counts_text = reader, limits_text(self.config)
                other.chains[index] = TransformChain(
                    source, reader, steps, self._cast, self.describe, counts_text=counts_text
                )
                other.chains[index].mappers = chain.mappers  # They hold the worker processes.
        return other

    def terms(self, epoch: int | None) -> dict[str, Term]:
        """What must be equal on all ranks for their shares of an epoch to fit together. None is any epoch."""
        return {
            phrase + (f" of source {index}" if len(self.readers) > 1 else ""): term
            for index, reader in enumerate(self.readers)
            if not reader.traits.sharded and self.config.data.branches[index].is_used
            for phrase, term in reader.terms(epoch).items()
        }

    async def seconds(self, context: PassContext, block: Block, field: Key) -> Array:
        """The duration of each row's recording, by the decoder that its source has for the field."""
        seconds = np.zeros(len(block))
        for source in np.unique(block.origin[:, SOURCE]).tolist():
            rows = np.flatnonzero(block.origin[:, SOURCE] == source)
            runner, decoder = self.late_chains[source].decoder_of(field)
            seconds[rows] = await runner.seconds(context, block.take(rows), field, decoder)
        return seconds

    def close(self) -> None:
        for chain, late in zip(self.chains, self.late_chains, strict=True):
            late.close()
            chain.close()
