"""`streamload inspect`."""

import json
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from typing import Any

import click
import numpy as np
from rich.filesize import decimal

from streamload.cli.fields import Field, preview
from streamload.cli.media import Headers, MediaFields, in_words
from streamload.cli.scan import MediaFile, OpenShard, Scan, samples, scanning
from streamload.cli.source import ROOT, ReadArguments, reads_source
from streamload.cli.terminal import counted, print_json, print_table, say
from streamload.data.columns import Ragged
from streamload.formats.discovery.names import kind_of
from streamload.formats.reader import Rows
from streamload.formats.selection import entry_to_read
from streamload.formats.tar.file import KEY
from streamload.looking.stored_media import Track
from streamload.progress import progress

_READ_BYTES = 200_000_000
_OPENED_SHARDS = 200
_HEADERS = 1000
_BAR = 40


class _Survey:
    """Reads the first rows, and counts the rest where an index makes that cheap."""

    def __init__(self, scan: Scan, everything: bool, shown: int) -> None:
        self._scan, self._everything, self._shown = scan, everything, shown
        self.fields: defaultdict[str, Field] = defaultdict(Field)
        self.samples: list[dict[str, Any]] = []
        self.rows_read = self._bytes_read = 0
        self.rows: list[float | None] = [shard.rows for shard in scan.shards]
        self.sizes = [shard.entry.size for shard in scan.shards]
        self.exact = True
        self.media, self.headers = MediaFields(scan, Track.header, None if everything else _HEADERS), Headers()

    @property
    def _has_enough(self) -> bool:
        are_files = self._scan.shards[0].reader is MediaFile
        return not self._everything and (self.rows_read >= _HEADERS if are_files else self._bytes_read >= _READ_BYTES)

    def visit(self, index: int) -> None:
        """Reads a shard, or only learns its rows and size once enough has been read."""
        shard = self._scan.shards[index]
        if not self._has_enough:
            opened = self._scan.open(shard)
            self.sizes[index] = opened.file.size
            self.rows[index] = self._read(opened, shard.rows if opened.rows is None else opened.rows)
        elif index < _OPENED_SHARDS:
            if self.rows[index] is None and shard.reader.indexed:
                self.rows[index] = self._scan.open(shard).rows
            if self.sizes[index] is None:
                self.sizes[index] = self._scan.file(entry_to_read(shard)).size

    def _read(self, opened: OpenShard, known: int | None) -> float:
        """Reads as much of a shard as is wanted, and gives its number of rows, which may be an estimate."""
        count = 0
        with closing(self._scan.blocks(opened)) as blocks:
            for rows, share in blocks:
                self._add(rows, opened.sequence_length)
                for outcome in self.media.visit(opened.stored, rows):
                    self.headers.add(outcome)
                count += len(rows.numbers)
                if opened.sequence_length or (self._has_enough and share < 1):
                    self.exact &= known is not None
                    return count / share if known is None else known
        return count

    def _add(self, rows: Rows, sequence_length: int | None) -> None:
        wanted = np.arange(min(len(rows.numbers), self._shown - len(self.samples)))
        head = Rows({name: column.take(wanted) for name, column in rows.columns.items()}, wanted)
        self.samples += [{name: preview(value) for name, value in sample.items()} for sample in samples(head)]
        self.rows_read += len(rows.numbers)
        for name, column in rows.columns.items():
            self._bytes_read += column.nbytes
            if sequence_length and isinstance(column, Ragged):
                column = replace(column, lengths=np.array([sequence_length]))
            self.fields[name].add(column)

    def totals(self) -> dict[str, Any]:
        """The rows and bytes of all shards, estimated for those that were not counted."""
        known = [size for size in self.sizes if size is not None]
        sizes = [sum(known) / len(known) if size is None else size for size in self.sizes]
        pairs = [(rows, size) for rows, size in zip(self.rows, sizes, strict=True) if rows is not None]
        rows, counted_size = (sum(column) for column in zip(*pairs, strict=True))
        return {
            "rows": round(rows * sum(sizes) / counted_size if counted_size else rows),
            "rows_exact": self.exact and None not in self.rows,
            "bytes": round(sum(sizes)),
            "bytes_exact": None not in self.sizes,
            "rows_read": self.rows_read,
        }


def _print(report: dict[str, Any], histograms: list[str], batch_size: int) -> None:
    rows = ("" if report["rows_exact"] else "about ") + counted(report["rows"], "row")
    size = ("" if report["bytes_exact"] else "about ") + decimal(report["bytes"])
    say(f"{counted(report['shards'], 'shard')} ({', '.join(report['formats'])}), {rows}, {size}")
    if report["rows_read"] < report["rows"]:
        say(f"What follows is from the first {report['rows_read']:,} rows; --all reads every one.")
    say()
    print_table(
        ["field", "type", "null", "missing", "min", "median", "max length"],
        (
            [name, field["type"], f"{field['nulls']:,}", f"{field['missing']:,}"]
            + [f"{field['lengths'][key]:,}" if field["lengths"] else "" for key in ("min", "median", "max")]
            for name, field in report["fields"].items()
        ),
        right=range(2, 7),
    )
    if report["media"]:
        say()
    for name, kinds in report["media"].items():
        for kind, found in kinds.items():
            say(f"{name}: {in_words(kind, found)}")
    for number, sample in enumerate(report["samples"]):
        say()
        shown = (
            [name, json.dumps(value, ensure_ascii=False).replace('"..."', "...")] for name, value in sample.items()
        )
        print_table([f"row {number}", ""], shown)
    for name in histograms:
        lengths = report["fields"][name]["lengths"]
        most = max(bar["rows"] for bar in lengths["histogram"])
        say()
        bars = (
            [f"{bar['from']:,} to {bar['to']:,}", f"{bar['rows']:,}", "#" * -(-bar["rows"] * _BAR // most)]
            for bar in lengths["histogram"]
        )
        print_table([f"length of {name}", "rows", ""], bars, right=(0, 1))
        say(
            f"Padding in batches of {batch_size}: {lengths['padding']:.1%} shuffled, "
            f"{lengths['padding_bucketed']:.1%} with BucketSampler({name!r})"
        )


@click.command()
@reads_source("--format", "-f")
@click.option("--samples", "-n", "shown", type=click.IntRange(0), default=3, show_default=True, help="Rows to show.")
@click.option("--batch-size", type=click.IntRange(1), default=64, show_default=True, help="For the padding figures.")
@click.option("--all", "everything", is_flag=True, help=f"Read every row, not only the first {decimal(_READ_BYTES)}.")
@ROOT
def inspect(
    source: ReadArguments, as_json: bool, shown: int, batch_size: int, everything: bool, root: str | None
) -> None:
    """Show fields, types, sizes, samples and lengths.

    For fields whose length varies, it also tells how much padding bucketing would save. For images,
    recordings and videos it tells their sizes, rates and durations.

    \b
    Example:
      streamload inspect corpus/ --columns tokens
    """
    with scanning(source, slices=True, media=True, root=root) as scan, progress("Reading", len(scan.shards)) as advance:
        survey = _Survey(scan, everything, shown)
        for index in range(len(scan.shards)):
            survey.visit(index)
            advance(index + 1)
    survey.media.finish()
    if survey.rows_read:
        scan.check_columns()
    kinds = (
        source.format or ("megatron" if each.sidecars else kind_of(each.entry.name) or each.reader.tag)
        for each in scan.shards
    )
    fields = {name: field.report(survey.rows_read, batch_size) for name, field in survey.fields.items()}
    report = {"shards": len(scan.shards), "formats": sorted(set(map(str, kinds))), **survey.totals()}
    report |= {"fields": fields, "media": survey.headers.report(), "samples": survey.samples}
    if as_json:
        print_json(report)
        return
    varied = [name for name, field in fields.items() if field["lengths"] and field["lengths"]["padding"]]
    varied = [name for name in varied if name != KEY]
    arrays = [name for name in varied if survey.fields[name].paddable]
    _print(report, arrays or sorted(varied, key=lambda name: fields[name]["lengths"]["mean"])[-1:], batch_size)
