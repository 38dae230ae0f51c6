"""`streamload verify`."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from os.path import split

import click

from streamload.cli.media import MediaFields, decode
from streamload.cli.scan import Scan, scanning
from streamload.cli.source import ROOT, ReadArguments, reads_source
from streamload.cli.terminal import FAILED, counted, print_json, say
from streamload.errors import DeniedError, FieldError, NotFoundError, ShardError, StorageError
from streamload.formats.mds import file as mds
from streamload.formats.reader import Shard
from streamload.formats.written.checksums import CheckedReader
from streamload.progress import progress

_LISTED = 5


@dataclass
class _Finding:
    """What reading one shard showed: its rows and its errors."""

    shard: str
    rows: int = 0
    bad_samples: int = 0
    media: int = 0
    """How many files of media it holds or names. Each bad one has an error."""
    errors: list[str] = field(default_factory=list)


def _mds_records(scan: Scan) -> dict[str, mds.ListedShard]:
    """What `index.json` says of each MDS shard, also of one that was given by name or by a glob."""
    records = {}
    indexes: dict[str, dict[str | None, mds.ListedShard]] = {}
    for shard in (each for each in scan.shards if each.reader in (mds.MdsReader, mds.PackedMdsReader)):
        folder, name = split(shard.entry.name)
        if not shard.info and folder not in indexes:
            index, indexes[folder] = scan.store.sibling(shard.entry, "index.json"), {}
            with suppress(NotFoundError, DeniedError):
                listed = mds.parse_index(index.name, scan.store.read(index)) or []
                indexes[folder] = {own: each for each in listed for own in (each.raw, each.packed)}
        if record := shard.info or indexes[folder].get(name):
            records[shard.entry.name] = record
    return {name: each for name, each in records.items() if each.raw_hashes or each.packed_hashes}


def _check(
    scan: Scan,
    media: MediaFields,
    shard: Shard,
    listed: mds.ListedShard | None,
    advance: Callable[[float], None],
    before: int,
) -> _Finding:
    """Reads a whole shard, and notes what is wrong with it. `before` is the number of shards checked already."""
    finding = _Finding(shard.entry.name)
    try:
        opened = scan.open(shard)
        with closing(scan.blocks(opened)) as blocks:
            for rows, share in blocks:
                finding.rows = 1 if opened.sequence_length else finding.rows + len(rows.numbers)
                finding.errors += rows.skipped[: max(0, _LISTED - finding.bad_samples)]
                finding.bad_samples += len(rows.skipped)
                for outcome in media.visit(shard, rows):
                    finding.media += bool(outcome.results or outcome.error)
                    finding.errors += [outcome.message] if outcome.error else []
                advance(before + share)
        if listed:
            mds.check_hashes(opened.file, listed, scan.options)
    except (ShardError, StorageError) as error:
        finding.errors.append(str(error))
    except FieldError as error:
        if not before:  # more likely a mistake in --columns than a fault of the shard
            raise
        finding.errors.append(str(error))
    return finding


@click.command()
@reads_source("--format", "-f")
@ROOT
def verify(source: ReadArguments, as_json: bool, root: str | None) -> None:
    """Read everything, and list each damaged shard.

    Shards that streamload wrote, and MDS shards, are also compared with their checksums. Images, recordings
    and videos are decoded. Exits with 1 on any damage.

    \b
    Example:
      streamload verify 's3://corpus/train-{000..127}.tar'
    """
    with (
        scanning(source, skip=True, slices=True, media=True, root=root) as scan,
        progress("Verifying", len(scan.shards)) as advance,
    ):
        hashed, media = _mds_records(scan), MediaFields(scan, decode)
        findings = [
            _check(scan, media, shard, hashed.get(shard.entry.name), advance, index)
            for index, shard in enumerate(scan.shards)
        ]
    for lost in media.finish():
        next(each for each in findings if each.shard == lost.shard.entry.name).errors.append(lost.message)
    damaged = [finding for finding in findings if finding.errors]
    rows, files = sum(finding.rows for finding in findings), sum(finding.media for finding in findings)
    if rows and not damaged:
        scan.check_columns()
    checked = sum(issubclass(shard.reader, CheckedReader) or shard.entry.name in hashed for shard in scan.shards)
    if as_json:
        totals = {"ok": not damaged, "shards": len(findings), "rows": rows, "with_checksums": checked, "media": files}
        print_json(totals | {"damaged": list(map(asdict, damaged))})
    else:
        for finding in damaged:
            for error in finding.errors:
                say(error)
            if finding.bad_samples > _LISTED:
                say(f"{finding.shard}: {counted(finding.bad_samples - _LISTED, 'more bad sample')}")
        verdict = counted(len(damaged), "damaged shard") if damaged else "all sound"
        read = counted(rows, "row") + f", {counted(files, 'media file')}" * bool(files)
        say(f"{counted(len(findings), 'shard')} ({checked:,} with a manifest), {read}: {verdict}")
    if damaged:
        raise SystemExit(FAILED)
