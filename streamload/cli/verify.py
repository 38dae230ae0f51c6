"""`streamload verify`."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field

import click

from streamload.cli.scan import Scan, scanning
from streamload.cli.source import ReadArguments, reads_source
from streamload.cli.terminal import FAILED, counted, print_json, progress, say
from streamload.errors import FieldError, ShardError, StorageError
from streamload.formats.reader import Shard
from streamload.formats.written.checksums import CheckedReader

_LISTED = 5


@dataclass
class _Finding:
    """What reading one shard showed: its rows and its errors."""

    shard: str
    rows: int = 0
    bad_samples: int = 0
    errors: list[str] = field(default_factory=list)


def _check(scan: Scan, shard: Shard, advance: Callable[[float], None], before: int) -> _Finding:
    """Reads a whole shard, and notes what is wrong with it. `before` is the number of shards checked already."""
    finding = _Finding(shard.entry.name)
    try:
        opened = scan.open(shard)
        with closing(scan.blocks(opened)) as blocks:
            for rows, share in blocks:
                finding.rows = 1 if opened.sequence_length else finding.rows + len(rows.numbers)
                finding.bad_samples += len(rows.skipped)
                finding.errors += rows.skipped[: _LISTED - len(finding.errors)]
                advance(before + share)
    except (ShardError, StorageError) as error:
        finding.errors.append(str(error))
    except FieldError as error:
        if not before:  # more likely a mistake in --columns than a fault of the shard
            raise
        finding.errors.append(str(error))
    return finding


@click.command()
@reads_source("--format", "-f")
def verify(source: ReadArguments, as_json: bool) -> None:
    """Read everything, and list each damaged shard.

    Shards that streamload wrote are also compared with their checksums. Exits with 1 if anything is damaged.

    \b
    Example:
      streamload verify 's3://corpus/train-{000..127}.tar'
    """
    with scanning(source, skip=True, slices=True) as scan, progress("Verifying", len(scan.shards)) as advance:
        findings = [_check(scan, shard, advance, index) for index, shard in enumerate(scan.shards)]
    damaged = [finding for finding in findings if finding.errors]
    rows = sum(finding.rows for finding in findings)
    if rows and not damaged:
        scan.check_columns()
    checked = sum(issubclass(shard.reader, CheckedReader) for shard in scan.shards)
    if as_json:
        totals = {"ok": not damaged, "shards": len(findings), "rows": rows, "with_checksums": checked}
        print_json(totals | {"damaged": list(map(asdict, damaged))})
    else:
        for finding in damaged:
            for error in finding.errors:
                say(error)
            if finding.bad_samples > _LISTED:
                say(f"{finding.shard}: {counted(finding.bad_samples - _LISTED, 'more bad sample')}")
        verdict = f"{len(damaged):,} damaged" if damaged else "all sound"
        say(f"{counted(len(findings), 'shard')} ({checked:,} with a manifest), {counted(rows, 'row')}: {verdict}")
    if damaged:
        raise SystemExit(FAILED)
