"""What the `decode` steps must agree on, and the mistakes in them that no single row shows."""

import warnings
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import combinations
from typing import Any

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import SOURCE, Block
from streamload.engine.lanes import read_share
from streamload.engine.remainder import Share
from streamload.engine.setup import Setup
from streamload.engine.sharing import order_of
from streamload.errors import FieldError, ShardError
from streamload.transforms.decode import DecodeBatch, DecodeRunner
from streamload.transforms.map import Map

_MOST_BYTES_SEARCHED = 1 << 28
_MOST_SKIPPED_OF_AN_ITERABLE = 1024
_ROWS_TRIED_AT_ONCE = 32


def pair_masks(steps: Sequence[Any]) -> None:
    """Gives the masks of each `decode` the seed of their image. Other images keep their own, as two views need."""
    runners = [each for each in steps if isinstance(each, DecodeRunner)]
    masks = [each for each in runners if each.transform.has("mask")]
    if not masks:
        return
    images = [each for each in runners if each.transform.has("image")]
    decoders = [decoder for each in runners for _, decoder in each.transform.decoders]
    choices = {role: {each.choices for each in decoders if each.role == role} for role in ("image", "mask")}
    if images and not choices["mask"] <= choices["image"]:
        raise FieldError(
            "a mask would be cropped or flipped unlike its image; give both the same crop= and flip=, and the same "
            "scale=, ratio= and views=, or resize= and size="
        )
    leaders = [each for each in images if each.transform.has("image", random=True)]
    followers = [each for each in masks if each.transform.has("mask", random=True) and each not in leaders]
    if followers and len(leaders) > 1:
        raise FieldError(
            "several decodes crop images at random, so a mask in a decode of its own cannot tell which to follow; "
            "give it to the decode of its image"
        )
    if images and any(each not in images for each in masks):
        places = [steps.index(each) for each in images + masks]
        between = [each.transform for each in steps[min(places) : max(places)]]
        if any(isinstance(each, Map) and each.batched and not each.filters for each in between):
            raise FieldError(
                "a batched map, which may move samples, lies between the decode of an image and that of its mask; "
                "give both to one decode"
            )
    for runner in runners:
        runner.mask_seed = (leaders + followers)[0].seed if runner in followers else runner.seed


def check_rates(context: PassContext, sources: list[DecodeBatch], *, is_batch: bool) -> None:
    """Raises if a batch has two sample rates in a field, or in two sources. Warns if different batches do."""
    fields = [(key, rates) for source in sources for key, rates in source.rates.items() if rates]
    if not any(decoder.rate is None for (_, _, decoder), _ in fields):
        return
    groups = [rates for _, rates in fields]
    # The sources of a mix may name their fields differently until a later step.
    by_source = [set[int]().union(*source.rates.values()) for source in sources]
    groups += [one | other for one, other in combinations(by_source, 2) if one.isdisjoint(other) and one and other]
    for rates in groups:
        if is_batch and len(rates) > 1:
            raise FieldError(
                f"recordings would have sample rates of {min(rates)} and {max(rates)} Hz in one batch; "
                "Audio(rate=) resamples them to one"
            )
    for (runner, name, _), rates in fields:
        seen = runner.seen(context).rates.setdefault(name, set())
        if len(seen) < 2 <= len(both := seen | rates):
            warnings.warn(
                f"the recordings differ in sample rate, as {min(both)} and {max(both)} Hz, which their samples do "
                "not show; Audio(rate=) resamples them to one",
                stacklevel=1,
            )
        seen |= rates


async def check_fields(
    context: PassContext, setup: Setup, epoch: int, runner: DecodeRunner, block: Block, pool: Block
) -> None:
    """Raises if no sample has a field that a decoder names. In a mix, one source that shares the `decode` will do."""
    # Rows that have nothing to decode get an error that is nearer to the cause.
    if not runner.unseen or not (runner.optional or runner.present(block, dict(runner.transform.decoders))):
        return
    runner.unseen -= runner.present(block, runner.unseen)
    runner.unseen -= runner.present(pool, runner.unseen & runner.optional)
    present = dict.fromkeys(block.by_field(setup.describe).columns or ())
    async with runner.seen(context).searching:
        for source, chain in enumerate(setup.late_chains):
            transforms, size = [each.transform for each in chain.steps], 0
            for place in [place for place, each in enumerate(transforms) if each is runner.transform]:
                async with aclosing(_rows(context, setup, epoch, source, place, pool)) as found:
                    while runner.unseen and size < _MOST_BYTES_SEARCHED and (rows := await anext(found, None)):
                        size += rows.nbytes
                        present |= dict.fromkeys(rows.by_field(setup.describe).columns or ())
                        runner.unseen -= runner.present(rows, runner.unseen)
    if runner.unseen:
        name = min(runner.unseen, key=str)
        raise FieldError(
            f"decode reads the field {name!r}, but the samples have {', '.join(map(repr, present))}; "
            "name one of those, keep it until after decode, or leave the option out. If only later samples have it, "
            "let a map give the others None in it"
        )


async def check_skipped(
    context: PassContext, setup: Setup, epoch: int, runner: DecodeRunner, source: int, place: int
) -> None:
    """Raises if `on_error="skip"` leaves nothing of a source, in any rank's share."""
    seen, seekable = runner.seen(context), setup.readers[source].traits.seekable
    if seen.decoded or seen.skipped < (1 if seekable else _MOST_SKIPPED_OF_AN_ITERABLE):
        return
    async with seen.searching, aclosing(_rows(context, setup, epoch, source, place + 1, None)) as found:
        if not seen.decoded:
            await anext(found, None)
    _refuse_if_none_decoded(context, runner)


def refuse_if_all_was_skipped(context: PassContext, setup: Setup) -> None:
    """For a pass that has no batch to give: raises if that is because no file could be decoded."""
    for chain in setup.late_chains:
        for mapper in chain.steps:
            if isinstance(mapper, DecodeRunner):
                _refuse_if_none_decoded(context, mapper)


def _refuse_if_none_decoded(context: PassContext, runner: DecodeRunner) -> None:
    seen = runner.seen(context)
    if seen.skipped and not seen.decoded:
        raise ShardError(f"decode has skipped every sample so far. The first: {seen.first_failure}")


async def _rows(
    context: PassContext, setup: Setup, epoch: int, source: int, steps: int, pool: Block | None
) -> AsyncGenerator[Block, None]:
    """All ranks' rows of a source after so many late steps. An iterable is not read again, and gives the pool's."""
    chain = setup.chains[source]

    async def stored() -> AsyncGenerator[Block, None]:
        if chain.reader.traits.seekable:
            order = order_of(setup, source, epoch)
            async with aclosing(
                read_share(chain, context, Share(order, await chain.reader.ranges(context, order, 0)))
            ) as blocks:
                async for rows, _ in blocks:
                    yield rows.block
        elif pool is not None:
            yield pool.take(np.flatnonzero(pool.origin[:, SOURCE] == source))

    async with aclosing(stored()) as blocks:
        async for block in blocks:
            at_once = _ROWS_TRIED_AT_ONCE if steps else max(1, len(block))
            for at in range(0, len(block), at_once):
                rows = block.take(np.arange(at, min(at + at_once, len(block))))
                for mapper in setup.late_chains[source].steps[:steps]:
                    rows, _, _ = await mapper.apply(context, epoch, rows)
                if len(rows):
                    yield rows
