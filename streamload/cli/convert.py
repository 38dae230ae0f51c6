"""`streamload convert`."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

from streamload.arguments import byte_size
from streamload.cli.scan import Scan, samples, scanning
from streamload.cli.source import ReadArguments, reads_source
from streamload.cli.terminal import counted, print_json, progress, say
from streamload.dataset.cameras import check_storable, robots_of
from streamload.errors import FieldError, NotFoundError, ShardError
from streamload.formats.written.manifest import UNFINISHED
from streamload.writing.folder import check_replaceable
from streamload.writing.shard_writers import WRITERS
from streamload.writing.writer import Writer


def _read(scan: Scan, skip: bool, skipped: list[str]) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """Each sample, with the number of its shard."""
    with progress("Converting", len(scan.shards)) as advance:
        for index, shard in enumerate(scan.shards):
            try:
                with closing(scan.blocks(scan.open(shard))) as blocks:
                    for rows, share in blocks:
                        skipped += rows.skipped
                        yield from ((index, sample) for sample in samples(rows))
                        advance(index + share)
            except (ShardError, NotFoundError) as error:
                if not skip:
                    raise
                skipped.append(str(error))


def _write(writer: Writer, stream: Iterator[tuple[int, dict[str, Any]]]) -> None:
    """Writes the samples, and starts a new shard where those of the next input shard have other types."""
    retyped = 0
    for shard, sample in stream:
        try:
            writer.write(sample)
        except FieldError:
            if shard == retyped:
                raise
            retyped = shard  # shards may differ in the width of a column, and each keeps its own
            writer.next_shard()
            writer.write(sample)


@click.command()
@reads_source("--from")
@click.argument("folder")
@click.option(
    "--to",
    "--format",
    "to",
    type=click.Choice(list(WRITERS)),
    default="arrow",
    show_default=True,
    help="The format to write.",
)
@click.option("--shard-size", default="256MB", show_default=True, metavar="SIZE", help="Before compression.")
@click.option(
    "--compression",
    default="default",
    metavar="NAME",
    help="zstd, none, or another that the format has. By default, Arrow and Parquet get zstd where it saves a fifth.",
)
@click.option("--overwrite", is_flag=True, help="Replace the shards that streamload wrote to FOLDER before.")
@click.option("--append", is_flag=True, help="Add to what FOLDER holds.")
@click.option("--skip-damaged", is_flag=True, help="Go on after a damaged sample or shard, and list it.")
def convert(
    source: ReadArguments,
    as_json: bool,
    folder: str,
    to: str,
    shard_size: str,
    compression: str,
    overwrite: bool,
    append: bool,
    skip_damaged: bool,
) -> None:
    """Write the samples of any format to FOLDER, in order, with a manifest.

    \b
    Example:
      streamload convert 'raw/*.jsonl.gz' corpus --to parquet --shard-size 500MB
    """
    byte_size("--shard-size", shard_size)
    if overwrite and append:
        raise ValueError("give --overwrite or --append, not both")
    present = [] if overwrite or append else [path.name for path in Path(folder).expanduser().glob("[!.]*")]
    if any(name.startswith(UNFINISHED) for name in present):
        raise ValueError(f"{folder} is unfinished, and so not empty; give --overwrite to write it again")
    if present:
        raise ValueError(f"{folder} is not empty; give --append to add to it, or --overwrite to replace its shards")
    skipped: list[str] = []
    with scanning(source, skip=skip_damaged) as scan, closing(_read(scan, skip_damaged, skipped)) as stream:
        if overwrite:
            check_replaceable(folder, scan.shards)
        # Most mistakes show on the first sample, and should leave no unfinished folder behind.
        first = list(islice(stream, 1))
        if first and not first[0][1]:
            scan.check_columns()
        if not first and skipped:
            raise ShardError(f"no sample is sound, so nothing was saved in {folder}: {skipped[0]}")
        for _, sample in first:
            check_storable(sample, robots_of(scan.shards), "name the other fields with --columns")
        codec = None if compression == "none" else compression
        mode = False if append else overwrite or None
        with Writer(folder, format=to, shard_size=shard_size, compression=codec, overwrite=mode) as writer:
            _write(writer, chain(first, stream))
            if first:
                scan.check_columns()
    size = sum(path.stat().st_size for path in writer.shards)
    if as_json:
        print_json({"rows": writer.rows, "shards": len(writer.shards), "bytes": size, "skipped": skipped})
        return
    for message in skipped:
        say(f"skipped: {message}", err=True)
    say(f"Wrote {counted(writer.rows, 'row')} to {counted(len(writer.shards), 'shard')} in {folder} ({decimal(size)})")
