"""The media in a shard's rows: what `inspect` learns from their headers, and how `verify` decodes them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from streamload.cli.scan import MediaFile, Scan
from streamload.cli.terminal import counted, say
from streamload.data.columns import Objects
from streamload.engine.config import default_workers
from streamload.errors import without_secrets
from streamload.formats.reader import Rows, Shard
from streamload.looking.stored_media import Kind, Track, content_of, leaves, may_hold_media, media_kind, tracks
from streamload.media.decoder import Encoded, Header, require
from streamload.media.draws import Draws
from streamload.media.image import Image
from streamload.media.recordings import open_recording
from streamload.media.video import Video
from streamload.media.video_file import VideoFile

_MEASURES = {"width": "pixels wide", "height": "pixels high", "seconds": "s", "rate": "Hz", "channels": "ch"}


class Outcome(NamedTuple):
    """What was made of each track of one file, or why nothing was."""

    shard: Shard
    row: int
    field: str
    path: str | None
    results: dict[Kind, Any]
    error: Exception | None = None

    @property
    def message(self) -> str:
        where = f"{f'{self.path}, in ' if self.path else ''}field {self.field!r} of row {self.row} of "
        name = where * (self.shard.reader is not MediaFile) + self.shard.entry.name
        return without_secrets(f"cannot decode {name}: {self.error}")


class MediaFields:
    """Finds the media in blocks of rows, and runs a function on their tracks, for at most `most` files of a field."""

    def __init__(self, scan: Scan, work: Callable[[Track], Any], most: int | None = None) -> None:
        self._opener, self._work, self._most = scan.opener, work, most
        self._kinds: defaultdict[str, Counter[Kind | None]] = defaultdict(Counter)
        self._done, self._are_paths = Counter[str](), dict[str, bool]()
        self._lost, self._can_decode = list[Outcome](), True

    def finish(self) -> list[Outcome]:
        """The blocks whose paths led nowhere before others of the field did. If none did, they may be mere notes."""
        for field in (field for field, found in self._are_paths.items() if not found):
            say(f"Warning: the files that {field!r} names were not found; --root says where they lie", err=True)
        return [each for each in self._lost if self._are_paths[each.field]]

    def visit(self, shard: Shard, rows: Rows) -> Iterator[Outcome]:
        found = defaultdict(list)
        for name, column in rows.columns.items():
            if not isinstance(column, Objects) or not may_hold_media(column.values):
                continue
            for row, value in zip(rows.numbers.tolist(), column.values, strict=True):
                for keys, leaf in leaves(value, path=(name,)):
                    if (content := content_of(leaf)) != (None, None):
                        found[".".join(key for key in keys if isinstance(key, str))].append((row, *content))
        for field, files in found.items():
            if self._can_decode and (self._most is None or self._done[field] < self._most):
                yield from self._field(shard, field, files)

    def _field(self, shard: Shard, field: str, files: list[tuple[int, bytes | None, str | None]]) -> Iterator[Outcome]:
        paths = [(row, path) for row, held, path in files if held is None and path]
        if paths and not self._are_paths.get(field):
            tried = paths[:: 1 + len(paths) // (8 if shard.entry.remote else 128)]
            self._are_paths[field] = any(self._opener.find(path, shard.entry) for _, path in tried)
            if not self._are_paths[field]:
                lost = FileNotFoundError(f"there is no such file, nor any of {len(tried)} tried from this row on")
                self._lost.append(Outcome(shard, paths[0][0], field, paths[0][1], {}, lost))
        kinds = self._kinds[field]
        kinds.update(media_kind(path or field, held) for _, held, path in files if held is not None)
        # Where most of a field's bytes are media, the others were meant to be.
        usual = max(filter(None, kinds), key=kinds.__getitem__) if kinds[None] < kinds.total() / 2 else None

        def run(row: int, held: bytes | None, path: str | None) -> Outcome:
            try:
                content = self._opener.find(path, shard.entry) if held is None and path else held
                if content is None:
                    raise FileNotFoundError("there is no such file")
                kind = media_kind(path or field, content) or (None if path else usual)
                found = tracks(kind, Encoded(content)) if kind else []
                return Outcome(shard, row, field, path, {track.kind: self._work(track) for track in found})
            except Exception as error:  # A decoder may raise any.
                return Outcome(shard, row, field, path, {}, error)

        files = [
            (row, held, path)
            for row, held, path in files
            if (self._are_paths[field] if held is None else usual or media_kind(path or field, held))
        ][: self._most and self._most - self._done[field]]
        self._done[field] += len(files)
        with ThreadPoolExecutor(default_workers()) as pool:
            for outcome in pool.map(lambda file: run(*file), files):
                if isinstance(outcome.error, ImportError):
                    say(f"Warning: media are passed over, as {outcome.error}", err=True)
                    self._can_decode = False
                    return
                yield outcome


def decode(track: Track) -> None:
    """Raises if a file is bad. It keeps no more than a frame or a few seconds of sound."""
    if track.kind == "image":
        try:
            Image(size=8).decode(track.encoded, {}, Draws(0))
        except ValueError as error:
            if "32-bit numbers" not in str(error):  # A TIFF of floats has loaded, and only has no RGB.
                raise
    elif track.kind == "sound":
        require("soundfile", "av")
        with open_recording(track.encoded) as recording:
            if (count := sum(map(len, recording.blocks(0, None)))) < (recording.length or 0) - recording.slack:
                raise ValueError(f"it is truncated: its header has {recording.length} samples, and it has {count}")
        if not count:
            raise ValueError("it has no samples")
    else:
        with closing(VideoFile(track.encoded, Video().max_pixels)) as file, file.store_errors():
            frames = Counter(frame.is_corrupt for packet in file.packets() for frame in packet.decode())
        if frames[True] or not frames:
            raise ValueError("it is damaged: a frame decodes only in part" if frames else "it has no frames")


class Headers:
    """The sizes, rates and durations of each field's media."""

    def __init__(self) -> None:
        self._found: defaultdict[str, defaultdict[str, list[Header]]] = defaultdict(lambda: defaultdict(list))

    def add(self, outcome: Outcome) -> None:
        for kind, header in ({"unreadable": Header()} if outcome.error else outcome.results).items():
            self._found[outcome.field][kind].append(header)

    def report(self) -> dict[str, Any]:
        return {field: {kind: _ranges(own) for kind, own in kinds.items()} for field, kinds in self._found.items()}


def _ranges(headers: list[Header]) -> dict[str, Any]:
    report: dict[str, Any] = {"files": len(headers)}
    for name in _MEASURES:
        if values := [value for header in headers if (value := getattr(header, name)) is not None]:
            report[name] = {"min": min(values), "median": float(np.median(values)), "max": max(values)}
    return report


def in_words(kind: str, report: dict[str, Any]) -> str:
    """One entry of `Headers.report`, such as "12 sound files: 1.5 to 9 s (median 4), 16000 Hz"."""
    parts = []
    for name, unit in (_MEASURES | ({"rate": "fps"} if kind == "video" else {})).items():
        if name in report:
            low, median, high = (f"{round(each, 3):g}" for each in report[name].values())
            parts.append(f"{low} {unit}" if low == high else f"{low} to {high} {unit} (median {median})")
    return counted(report["files"], f"{kind} file") + ": " * bool(parts) + ", ".join(parts)
