"""A user's format: a function that takes an open file and yields samples."""

import copy
import io
import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence, Sized
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, cast

import cloudpickle
import numpy as np

from streamload.concurrency.own_thread import on_own_thread
from streamload.data.block import ROW, Block, origins
from streamload.data.columns import Column, Objects
from streamload.errors import FieldError, ShardError, StreamloadError
from streamload.formats.compression import named_codec
from streamload.formats.damage import BadSamples, refuse_pointer, too_large
from streamload.formats.reader import Chunk, FormatReader, ReadOptions, Rows, Shard, Unit
from streamload.storage.file import File
from streamload.storage.seekable import SeekableFile

FormatFunction: TypeAlias = Callable[[Any], Iterable[Any]]

NOT_YET = Chunk(0.0, lambda: Rows({}, np.empty(0, np.int64)))
"""Comes in place of a chunk while the function works, so that a pass that has ended need not wait. Pass over it."""

_BUFFER = 1 << 14
_SMALL_FILE = 4 * _BUFFER
"""In a file up to this size, seeks may stay inside the buffer, and so go unseen."""
_LOCAL_WINDOW, _REMOTE_WINDOW = 1 << 18, 1 << 21
_CHUNKS_JUDGED = 3
_BEFORE_THE_END = math.nextafter(1.0, 0.0)
_IMMUTABLE = {int, float, complex, bool, str, bytes, type(None)}


@dataclass(frozen=True)
class PortableFunction:
    """A format's function that can be pickled with its loader, even if it is a lambda or a closure."""

    function: FormatFunction

    def __call__(self, file: Any) -> Iterable[Any]:
        return self.function(file)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (cloudpickle.dumps(self.function),)

    def __deepcopy__(self, _: object) -> "PortableFunction":
        return self


def _unpickled(pickled: bytes) -> PortableFunction:
    return PortableFunction(cloudpickle.loads(pickled))


@dataclass(slots=True)
class FormedRows(Rows):
    """Rows whose samples are no dicts. Their columns go by position."""

    form: type | None = None
    """See `Block.form`."""


@dataclass(slots=True)
class _Cut:
    """The samples of one chunk, and how far the function had come with them."""

    first: int
    samples: list[Any] = field(default_factory=list)
    oversized: list[int] = field(default_factory=list)
    position: int | None = None
    """Its place in the file, if it has only read straight on."""
    length: int | None = None
    """The length of what the function returned, if that has one."""
    is_last: bool = False
    damage: ShardError | None = None
    """What ended the function after these samples."""

    @property
    def stop(self) -> int:
        return self.first + len(self.samples)


class FunctionReader(FormatReader):
    """Reads a shard as one unit, through the function that is its `Shard.info`.

    Ranks share a shard by `Chunk.end`. That is the function's place in the file if it reads straight on, at an even
    pace. Otherwise its place tells nothing, so it is run once more, to count the samples.
    """

    tag = "function"
    has_schema = False

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self._function: FormatFunction = shard.info
        self._name, self._options = file.name, options
        self._window = _REMOTE_WINDOW if shard.entry.remote else _LOCAL_WINDOW
        self._counted: int | None = None
        # The same for every store, since the order must not depend on where the data lies.
        held = _CHUNKS_JUDGED * options.block_bytes + SeekableFile.most_held(file.size, _LOCAL_WINDOW)
        self.units = [Unit(None, file.size, held=held)]

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        ahead: deque[_Cut] = deque()
        if self._counted is None:
            with closing(self._run(file)) as cuts:
                while len(ahead) < _CHUNKS_JUDGED and not (ahead and ahead[-1].is_last):
                    if cut := next(cuts):
                        ahead.append(cut)
                    yield NOT_YET
                total = ahead[-1].stop if ahead[-1].is_last else ahead[-1].length
                if total is not None or _is_steady([each.position for each in ahead]):
                    yield from self._chunks(ahead, cuts, total, file.size)
                    return
                ahead.clear()
                for cut in cuts:
                    if cut and cut.is_last:
                        self._counted = cut.stop
                    yield NOT_YET
        with closing(self._run(file)) as cuts:
            yield from self._chunks(ahead, cuts, self._counted, file.size)

    def _chunks(
        self, ahead: deque[_Cut], cuts: Iterable[_Cut | None], total: int | None, size: int
    ) -> Generator[Chunk, None, None]:
        """The chunks of the cuts that were made ahead, and of the rest. `total` is the number of samples, if known."""
        end, later = 0.0, iter(cuts)
        while True:
            if (cut := ahead.popleft() if ahead else next(later)) is None:
                yield NOT_YET
                continue
            if cut.is_last and not cut.damage and self._counted not in (None, cut.stop):
                raise StreamloadError(
                    f"the function given as format= gave {self._counted:,} samples of {self._name}, and then "
                    f"{cut.stop:,}. It must give the same samples each time; choose among them with filter()"
                )
            share = (cut.position or 0) / size if total is None else cut.stop / (total + 0.25)
            end = min(max(share, math.nextafter(end, 1.0)), _BEFORE_THE_END)
            yield Chunk(1.0 if cut.is_last and not cut.damage else end, partial(self._decode, cut), cut.stop)
            if cut.damage:
                raise cut.damage
            if cut.is_last:
                return

    def _run(self, file: File) -> Generator[_Cut | None, None, None]:
        return on_own_thread(partial(self._cuts, file), "format")

    def _cuts(self, file: File, closed: threading.Event) -> Generator[_Cut, None, None]:
        """Calls the function, and cuts its samples into chunks. The last cut says that it is."""
        raw, options = SeekableFile(file, self._window), self._options
        cut, size, length, limit = _Cut(0), 0, None, int(options.limits.sample)
        try:
            with ExitStack() as stack:
                opened = stack.enter_context(io.BufferedReader(raw, _BUFFER))
                refuse_pointer(self._name, opened.peek(32))
                samples = self._function(opened)
                if isinstance(samples, Mapping | str | bytes) or not isinstance(samples, Iterable):
                    raise FieldError(
                        f"the function given as format= must yield samples, but for {self._name} it returned "
                        f"{'None' if samples is None else f'a {type(samples).__name__}'}"
                    )
                length = len(samples) if isinstance(samples, Sized) else None
                stack.callback(getattr(iterator := iter(samples), "close", bool))
                for sample in iterator:
                    if closed.is_set() or raw.failure:
                        break
                    if size >= options.block_bytes:
                        yield cut
                        cut, size = _Cut(cut.stop), 0
                    sample = self._wanted(sample)
                    if (own := Objects([sample]).nbytes) > limit:
                        cut.oversized.append(len(cut.samples))
                    cut.samples.append(_own(sample))
                    if (size := size + own) >= options.block_bytes:
                        straight = file.size > _SMALL_FILE and not (raw.has_jumped or raw.closed)
                        cut.position, cut.length = opened.tell() if straight else None, length
        except ShardError as error:
            cut.damage = error if self._name in str(error) else self._damage(error, cut.stop)
        except (StreamloadError, MemoryError):
            raise
        except Exception as error:
            cut.damage = self._damage(error, cut.stop)
        if raw.failure:
            raise raw.failure
        cut.is_last = True
        yield cut

    def _wanted(self, sample: Any) -> Any:
        """The fields of a sample that were asked for."""
        if (names := self._options.columns) is None:
            return sample
        if not isinstance(sample, Mapping):
            raise FieldError(f"columns= needs dicts, but a sample of {self._name} is a {type(sample).__name__}")
        return {name: sample[name] for name in names if name in sample}

    def _damage(self, error: Exception, row: int) -> ShardError:
        message = f"{self._name}, row {row}: the function given as format= raised {type(error).__name__}: {error}"
        if not row and (codec := named_codec(self._name)):
            message += f". It gets the file as it is stored, so it has to decompress {codec} itself"
        damage = ShardError(message)
        damage.__cause__ = error
        return damage

    def _decode(self, cut: _Cut) -> Rows:
        numbers, bad = np.arange(cut.first, cut.stop), BadSamples(self._name, self._options)
        for row in cut.oversized:
            bad.report(row, f"row {cut.first + row}", too_large(self._options.limits))
        nested = bool(cut.samples) and not isinstance(cut.samples[0], dict)
        block = Block(origins(0, 0, numbers, 0), samples=cut.samples, nested=nested)
        block = block.by_field(lambda origin: f"row {origin[ROW]} of {self._name}")
        rows = bad.without(cast("dict[str, Column]", block.columns), numbers)
        return rows if block.form is dict else FormedRows(rows.columns, rows.numbers, rows.skipped, block.form)


def _is_steady(positions: list[int | None]) -> bool:
    """Whether a function's first chunks each took about as much of the file as the others."""
    if None in positions:
        return False
    steps = np.diff([0, *cast("list[int]", positions)])
    return bool(steps.min() > 0 and steps.max() <= 2 * steps.min())


def _own(value: Any) -> Any:
    """A copy of a sample, since the function may fill the same dict or buffer again for the next."""
    kind = type(value)
    if kind in _IMMUTABLE or isinstance(value, np.number | np.bool_):
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _own(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        members = value if _IMMUTABLE.issuperset(map(type, value)) else map(_own, value)
        return getattr(kind, "_make", list if isinstance(value, list) else tuple)(members)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    # A deep copy of a tensor would take all the storage that it is a view of.
    return value.detach().clone() if hasattr(value, "detach") and hasattr(value, "clone") else copy.deepcopy(value)
