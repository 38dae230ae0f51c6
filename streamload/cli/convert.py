"""`streamload convert`."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

from streamload.arguments import byte_size
from streamload.cli.source import ReadArguments, key_values, reads_source
from streamload.cli.terminal import counted, print_json, say
from streamload.dataset.dataset import checked_save
from streamload.dataset.read import read
from streamload.distributed.ranks import Ranks
from streamload.formats.written.manifest import UNFINISHED
from streamload.storage.urls import Url, is_url
from streamload.writing.shard_writers import WRITERS


@contextmanager
def _executor(workers: int | None, ray_address: str | None) -> Iterator[Executor | None]:
    if not workers:
        if ray_address:
            raise ValueError("--ray needs --workers")
        yield None
    elif ray_address:
        from streamload.integrations.ray import RayExecutor, ray  # type: ignore[attr-defined]

        if ray_address == "local":
            raise ValueError("--ray takes the address of a running cluster, or auto")
        with ray.init(address=ray_address), RayExecutor(workers) as executor:
            yield executor
    else:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            yield pool


def _filesystem(folder: str, options: dict[str, Any]) -> Any:
    if not is_url(folder):
        if options:
            raise ValueError("--to-storage is for a FOLDER that is a URL")
        return None
    if Url.parse(folder).is_web:
        raise ValueError(
            "FOLDER cannot be on a web server; give a local folder, or a store's URL such as s3://bucket/x"
        )
    import fsspec

    return fsspec.url_to_fs(folder, **options)[0]


def _refuse_files(folder: str) -> None:
    present = [path.name for path in Path(folder).expanduser().glob("[!.]*")]
    if any(name.startswith(UNFINISHED) for name in present):
        raise ValueError(f"{folder} is unfinished, and so not empty; give --resume, or --overwrite to write it again")
    if present:
        raise ValueError(f"{folder} is not empty; give --append to add to it, or --overwrite to replace its shards")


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
@click.option("--resume", is_flag=True, help="Do only what an earlier run of the same command has left.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Convert in so many processes.")
@click.option("--ray", "ray_address", metavar="ADDRESS", help="Run the workers on this Ray cluster, such as auto.")
@click.option("--rank", type=int, metavar="R", help="With --world-size: write only this rank's parts.")
@click.option("--world-size", type=int, metavar="N", help="So many runs of the command share the work.")
@click.option("--to-storage", multiple=True, metavar="KEY=VALUE", help="An option of fsspec, if FOLDER is a URL.")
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
    resume: bool,
    workers: int | None,
    ray_address: str | None,
    rank: int | None,
    world_size: int | None,
    to_storage: tuple[str, ...],
) -> None:
    """Write the samples of any format to FOLDER, in order, with a manifest.

    \b
    Example:
      streamload convert 'raw/*.jsonl.gz' corpus --to parquet --workers 8 --resume
    """
    byte_size("--shard-size", shard_size)
    if overwrite and append:
        raise ValueError("give --overwrite or --append, not both")
    ranks = None if rank is None and world_size is None else Ranks(rank, world_size)
    filesystem = _filesystem(folder, key_values("--to-storage", to_storage))
    if not (overwrite or append or resume or ranks or filesystem):
        _refuse_files(folder)
    data = read(**vars(source), on_error="skip" if skip_damaged else "raise")
    if not (skip_damaged or resume):
        data.head(1)  # Most mistakes show on the first sample, and should leave no unfinished folder behind.
    with _executor(workers, ray_address) as executor:
        saved = checked_save(
            data,
            folder,
            "name the other fields with --columns",
            executor=executor,
            ranks=ranks,
            resume=resume,
            filesystem=filesystem,
            format=to,
            shard_size=shard_size,
            compression=None if compression == "none" else compression,
            overwrite=False if append else overwrite or None,
        )
    rows, size = sum(each.rows for each in saved.records), sum(sum(each.spans) for each in saved.records)
    if as_json:
        print_json({"rows": rows, "shards": len(saved.records), "bytes": size, "skipped": saved.skips.messages})
    elif saved.was_finished:
        say(f"{folder} is finished already, with {counted(rows, 'row')}")
    elif saved.records:
        say(f"Wrote {counted(rows, 'row')} to {counted(len(saved.records), 'shard')} in {folder} ({decimal(size)})")
    else:
        say(f"Wrote the parts of rank {rank}. The rank that ends last finishes {folder}")
