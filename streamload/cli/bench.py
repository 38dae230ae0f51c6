"""`streamload bench`."""

import time
from typing import Any

import click
import torch

from streamload import BatchSampler, BucketSampler, Loader, read
from streamload.cli.source import ReadArguments, reads_source
from streamload.cli.terminal import counted, print_json, print_table, say
from streamload.kernels import extension
from streamload.progress import progress


@click.command()
@reads_source("--format", "-f")
@click.option("--batch-size", type=click.IntRange(1), default=64, show_default=True, help="Rows in a batch.")
@click.option("--bucket", metavar="FIELD", help="Put rows of a similar length in this field together.")
@click.option("--shuffle/--no-shuffle", default=True, show_default=True, help="Shuffle shards and rows.")
@click.option("--dtype", type=click.Choice(["float16", "bfloat16", "float32"]), help="Cast floating fields.")
@click.option("--device", metavar="DEVICE", help="Copy the batches there, such as cuda.")
@click.option("--workers", type=click.IntRange(1), help="Threads that decode and collate.")
@click.option("--pool", metavar="SIZE", help="The decoded bytes shuffled together.")
@click.option(
    "--seconds", type=click.FloatRange(0, min_open=True), default=10, show_default=True, help="Stop after this long."
)
def bench(
    source: ReadArguments,
    as_json: bool,
    batch_size: int,
    bucket: str | None,
    dtype: str | None,
    seconds: float,
    **given: Any,
) -> None:
    """Measure rows a second, and name the slowest stage.

    It takes batches as fast as they come, for one epoch or until the time is up.

    \b
    Example:
      streamload bench corpus/ --columns tokens --bucket tokens
    """
    options = {name: value for name, value in given.items() if value is not None}
    sampler = BucketSampler(bucket, batch_size=batch_size) if bucket else BatchSampler(batch_size)
    start, first, whole = time.perf_counter(), None, True
    loader = Loader(read(**vars(source)), sampler=sampler, dtype=getattr(torch, dtype) if dtype else None, **options)
    with loader, progress("Loading", seconds) as advance:
        for _ in loader:
            elapsed = time.perf_counter() - start
            first = first or elapsed
            advance(elapsed)
            if elapsed >= seconds:
                whole = False
                break
        elapsed, stats = time.perf_counter() - start, loader.stats()
    stages = dict(sorted(stats.busy.items(), key=lambda stage: -stage[1]))
    kernel = extension.description()
    if as_json:
        rates = {"rows_per_second": stats.rows / elapsed, "first_batch_seconds": first, "padding": stats.padding}
        counts = {"rows": stats.rows, "batches": stats.batches, "seconds": elapsed, "whole_epoch": whole}
        print_json(rates | counts | {"busy_seconds": stages, "slowest_stage": stats.slowest, "kernel": kernel})
        return
    say(f"{stats.rows / elapsed:,.0f} rows a second: {counted(stats.rows, 'row')} in {elapsed:.2f} s")
    if first is not None:
        say(f"The first batch came after {first:.2f} s. Padding: {stats.padding:.1%}")
    say(f"Kernel: {kernel}")
    say()
    print_table(["stage", "busy (s)"], ([name, f"{busy:.3f}"] for name, busy in stages.items()), right=[1])
    say(f"Slowest stage: {stats.slowest}")
