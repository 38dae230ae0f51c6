"""`Dataset`, whose methods add transforms to a recipe."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Literal, TypeAlias

from streamload import arguments
from streamload.concurrency.shipping import adopt
from streamload.data.block import Key
from streamload.data.measure import By, check_by
from streamload.dataset.cameras import check_depth_images, check_storable, robots_of
from streamload.dataset.late_checks import check_decoders_fields, check_not_decoded
from streamload.dataset.outline import outline
from streamload.dataset.statistics import describe
from streamload.dataset.subsets import first_samples, split_branch
from streamload.distributed.ranks import Ranks
from streamload.errors import printable
from streamload.formats.discovery.names import kind_of
from streamload.formats.reader import Shard
from streamload.media.decoder import Decoder
from streamload.media.function import checked_decoders
from streamload.recipe import Branch, Recipe, appended
from streamload.runtime.samples import count, samples
from streamload.saving.save import save
from streamload.saving.saved import Saved
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardSource
from streamload.transforms.decode import Decode
from streamload.transforms.inline import Rename, Select
from streamload.transforms.map import Map
from streamload.transforms.offsets import OffsetWindows, checked_offsets
from streamload.transforms.probe import Probe
from streamload.transforms.split import Split
from streamload.transforms.windows import checked_windows
from streamload.writing.folder import check_replaceable
from streamload.writing.shard_writers import WRITERS

Path: TypeAlias = str | os.PathLike[str]
OnError: TypeAlias = Literal["raise", "skip"]
_SECONDS_FOR_REPR = 10


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Recipe):
    """A recipe for samples, made by `read`, `wrap` or `mix`. Its methods return new recipes; a `Loader` runs one.

    Iterating it gives all its samples in stored order, whatever the rank, as a loader's first epoch with seed 0 would.
    """

    def __repr__(self) -> str:
        parts = (
            ".".join([f"<{branch.source!r}>", *(each.identity() for each in branch.transforms)])
            for branch in self.branches
        )
        return f"Dataset({printable(', '.join(parts))}){self._fields()}"

    def _fields(self) -> str:
        """The lines of `repr` that show the first sample's fields. To iterate a user's iterable may change it."""
        if not all(isinstance(branch.source, ShardSource | SequenceSource) for branch in self.branches):
            return ""
        try:
            first = list(samples(self, most=1, timeout=_SECONDS_FOR_REPR))
        except Exception as error:
            return f"\n  its first sample cannot be shown: {printable(repr(error))}"
        return outline(first[0]) if first else "\n  it has no sample"

    def __iter__(self) -> Iterator[Any]:
        return samples(self)

    def head(self, n: int = 5) -> list[Any]:
        """The first `n` samples. It reads and maps no more than it must, and a wrapped generator keeps its items."""
        return list(samples(self, most=arguments.integer("n", n, 0), peek=True))

    def count(self) -> int:
        """The number of samples: from metadata where that tells it, and else by one reading without late maps."""
        self._check_it_ends("counted")
        if any(branch.source.is_read_once for branch in self.branches):
            raise TypeError("an iterator cannot be counted, as that would use it up")
        return count(self)

    def describe(self, *fields: Key, axis: int | None = -1) -> dict[Key, dict[str, Any]]:
        """Each field's `count`, `mean`, `std`, `min` and `max`, from one reading after all transforms.

        Nulls and NaN are left out. `count` is the values behind each mean, and `std` is the population's.

        Args:
            fields: Fields or dotted paths. By default, all fields that hold numbers.
            axis: Where a sample's array has two or more axes, the statistics are arrays, with an entry for each
                index of this axis: 0 for the channels of an image. None takes all values together.
        """
        self._check_it_ends("described")
        listed = fields[0] if len(fields) == 1 and isinstance(fields[0], list) else fields
        axis = None if axis is None else arguments.integer("axis", axis, -64)
        return describe(self, arguments.fields("fields", listed) if listed else (), axis)

    def _check_it_ends(self, verb: str) -> None:
        if self.stop == "never":
            raise TypeError(f"a mix with stop='never' has no end, so it cannot be {verb}; take(n) gives a part of it")

    def take(self, n: int) -> "Dataset":
        """The first `n` samples in stored order. Unless metadata tells where they end, this call reads them once."""
        return first_samples(self, arguments.integer("n", n, 0))

    def split(self, fraction: float, *, by: By | None = None, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """`(rest, part)`, where `part` has about this fraction of the samples, in every epoch and on every rank.

        A sample's side follows from the seed, its shard's name and its stored row, so it stays when shards are
        moved or added. An iterable's samples go by their place. It is an error where that would put a row on both
        sides, as for overlapping windows or an iterable that shuffles itself.

        Args:
            by: Go by this field, dotted path or function, so that samples with the same value stay together.
        """
        if not 0 < arguments.number("fraction", fraction) < 1:
            raise ValueError(f"fraction must lie between 0 and 1, not {fraction}")
        rest = Split(
            fraction=float(fraction),
            by=None if by is None else check_by(by),
            seed=arguments.integer("seed", seed, 0),
            depth=self.splits,
            is_part=False,
        )

        def side(split: Split) -> Dataset:
            branches = tuple(split_branch(branch, split) for branch in self.branches)
            return replace(self, branches=branches, splits=self.splits + 1)

        return side(rest), side(replace(rest, is_part=True))

    def select(self, *fields: Key) -> "Dataset":
        """Only these fields or dotted paths. Straight after `read`, the others are not even decoded."""
        listed = fields[0] if len(fields) == 1 and isinstance(fields[0], list) else fields
        select = Select(fields=arguments.fields("fields", listed))
        return replace(self, branches=tuple(_selected(branch, select) for branch in self.branches))

    def rename(self, names: Mapping[Key, Key]) -> "Dataset":
        """Gives fields new names, from a dict of old name to new."""
        if not isinstance(names, Mapping):
            raise TypeError(f"rename takes a dict from old name to new, not {names!r:.80}")
        old, new = arguments.fields("the old names", list(names)), arguments.fields("the new names", [*names.values()])
        return self.then(Rename(names=tuple(zip(old, new, strict=True))))

    def save(
        self,
        folder: Path,
        *,
        executor: Executor | None = None,
        ranks: Ranks | None = None,
        resume: bool = False,
        strict: bool = True,
        filesystem: Any = None,
        **writer_options: Any,
    ) -> "Dataset":
        """Runs the transforms once, writes the samples as a `Writer` does, and returns the data set that reads them.

        A folder that has shards already is refused, unless `overwrite` says whether to replace them or add to them.
        The result has only the shards of this save.

        Args:
            folder: A folder that all workers or ranks can reach, or a path in `filesystem`.
            executor: Its workers each read, transform and write their own parts. The samples keep their order.
            ranks: The same for ranks, which all make this call. Without a process group, only the last to end gets the
                data set. The others do not wait, and call `read` on the folder once all have ended.
            resume: Do only what an earlier save of the same data has left, or return the folder if that is finished.
            strict: With False, `resume` accepts functions that have changed, as after the repair of a bug.
            filesystem: An fsspec filesystem to write to.
        """
        if (kind := kind_of(os.fspath(folder))) and "format" not in writer_options:
            raise ValueError(
                f"save writes a folder of shards, not a file such as {printable(folder)}; give a local folder, and "
                f"format={kind if kind in WRITERS else 'jsonl'!r}"
            )
        options = {"executor": executor, "ranks": ranks, "resume": resume, "strict": strict, "filesystem": filesystem}
        return Dataset((Branch(checked_save(self, folder, **options, **writer_options).source),))

    def map(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool = False,
        random: bool = False,
        processes: int = 0,
        executor: Executor | None = None,
        late: bool = False,
        on_error: OnError = "raise",
        concurrency: int = 32,
    ) -> "Dataset":
        """Replaces each sample by what `fn` returns, or for a generator by all that it yields.

        Args:
            fn: A function of a sample, which is its own copy. It may be `async`, and then runs on the loader's own
                asyncio loop.
            batched: `fn` takes and returns a dict of columns, and may change the number of rows.
            random: `fn` also takes a numpy `Generator`, seeded by seed, epoch, shard and stored row.
            processes: Run `fn` in so many processes, for work that holds the GIL.
            executor: Run `fn` on any `concurrent.futures.Executor`, such as a `RayExecutor`, for the same batches.
            late: Run `fn` after the sampler, so that pools hold the small, encoded form. Later maps are late too.
            on_error: `"skip"` logs and counts a sample whose `fn` raises, and goes on.
            concurrency: How many calls of an `async` function may be under way.
        """
        return self.then(_map(fn, False, batched, random, _workers(processes, executor), late, on_error, concurrency))

    def filter(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool = False,
        random: bool = False,
        processes: int = 0,
        executor: Executor | None = None,
        late: bool = False,
        on_error: OnError = "raise",
        concurrency: int = 32,
    ) -> "Dataset":
        """Keeps the samples for which `fn` is true. With `batched`, `fn` returns a bool for each row.

        The options are those of `map`. A late filter makes batches smaller.
        """
        return self.then(_map(fn, True, batched, random, _workers(processes, executor), late, on_error, concurrency))

    def decode(
        self,
        decoders: Mapping[Key, Decoder | Callable[[BinaryIO], Any]],
        *,
        on_error: OnError = "raise",
        processes: int = 0,
        executor: Executor | None = None,
    ) -> "Dataset":
        """Decodes audio, images or video after the sampler, so that pools hold the encoded form. Later maps are late.

        Args:
            decoders: From each field or dotted path to an `Audio`, an `Image`, a `Video`, or a function that takes an
                open, seekable binary file. A value may be bytes, a path, a URL, or Hugging Face's dict of `bytes` and
                `path`. Files come through the data set's own store and cache.
            on_error: `"skip"` logs and counts a sample whose file is bad or missing, and goes on.
            processes: Decode in so many processes, each a batch at a time, for files whose decoding holds the GIL.
            executor: Decode on this executor's workers, a batch at a time.
        """
        workers = _workers(processes, executor)
        checked = checked_decoders("decode", decoders, ranges=not workers["processes"])
        check_decoders_fields(self, checked)
        check_depth_images(checked, robots_of(_shards(self)))
        return self.then(Decode(decoders=tuple(checked.items()), skip=_skips(on_error), **workers))

    def probe(self, decoders: Mapping[Key, Decoder], *, on_error: OnError = "raise") -> "Dataset":
        """Adds what the files' headers tell, without decoding them, so that filters and samplers can use it.

        `Audio` adds `<field>_seconds`, `Image` the upright `<field>_height` and `<field>_width`, and `Video` all three.
        They are those of the whole file, whatever `size` or `duration` say.

        Args:
            decoders: As for `decode`, but no functions.
            on_error: `"skip"` logs and counts a sample whose header is bad or whose file is missing, and goes on.
        """
        checked = checked_decoders("probe", decoders)
        check_not_decoded(self, checked)
        return self.then(Probe(decoders=tuple(checked.items()), skip=_skips(on_error)))

    def windows(
        self,
        size: int | Mapping[Key, Iterable[int]],
        *,
        stride: int = 1,
        dilation: int = 1,
        along: Key | Sequence[Key] | None = None,
        by: By | None = None,
        partial: bool = False,
        pad: Literal["edge"] = "edge",
    ) -> "Dataset":
        """Makes each window a sample: `size` steps, `dilation` apart, starting every `stride` steps.

        Args:
            size: Or a dict from fields to offsets, as `{"state": [-1, 0], "action": range(16)}`, for one sample for
                each row. Those fields gain a leading axis with the rows at their offsets, and others are the row's own.
            along: Cut inside these fields of each sample, and repeat the others. Without it, windows run over
                consecutive stored rows, and every field gains a leading axis. They never span the rows that a `split`
                has left out, and span shards only with `by`, in what one `Writer` has made.
            by: Without `along`: a sequence ends where this changes, and strides restart. With offsets on a
                LeRobot folder, it is the episode by default.
            partial: Keep one shorter window for a sequence's uncovered end.
            pad: With offsets: past a sequence's end its edge row repeats, and `<field>_is_pad` marks that.
        """
        if not isinstance(size, Mapping):
            arguments.choice("pad", pad, "edge")
            return self.then(checked_windows(size, stride, dilation, along, by, partial))
        if (stride, dilation, along, partial) != (1, 1, None, False):
            raise ValueError("windows with offsets take only by= and pad=")
        windows = checked_offsets(size, by, pad)
        return replace(self, branches=tuple(_with_offsets(branch, windows) for branch in self.branches))


def checked_save(data: Dataset, folder: Path, advice: str | None = None, **options: Any) -> Saved:
    """`Dataset.save`, with all that there is to report. `advice` is for a camera whose values cannot be stored."""
    data._check_it_ends("saved")
    if options.get("overwrite") and options.get("filesystem") is None:
        check_replaceable(folder, _shards(data))
    for alone in (Dataset((branch,)) for branch in data.branches):
        if (robots := robots_of(_shards(alone))) and (first := alone.head(1)):
            check_storable(first[0], robots, advice or "decode it before save, or leave it out with select")
    return save(data, folder, **options)


def _skips(on_error: str) -> bool:
    return arguments.choice("on_error", on_error, "raise", "skip") == "skip"


def _shards(data: Recipe) -> Iterator[Shard]:
    """The stored shards, which for a zip are its members."""
    for shard in (shard for each in data.branches for shard in getattr(each.source, "shards", ())):
        yield from [member.shard for member in shard.members] or [shard]


def _with_offsets(branch: Branch, windows: OffsetWindows) -> Branch:
    """A branch with these windows, which on a robot's steps stay inside episodes."""
    source = branch.source
    if isinstance(source, ShardSource) and source.robots and windows.by is None:
        starts = tuple((shard.lerobot and shard.lerobot.starts_in(shard.entry)) or () for shard in source.shards)
        windows = replace(windows, episode_starts=starts)
    return replace(branch, transforms=appended(branch.transforms, windows))


def _selected(branch: Branch, select: Select) -> Branch:
    """A branch with only some fields, which the format leaves undecoded where no transform can need them."""
    source, names = branch.source, tuple(name for name in select.fields if isinstance(name, str))
    unused = all(isinstance(each, Split) and each.by is None for each in branch.transforms)
    unused = unused and names == select.fields
    if isinstance(source, ShardSource) and unused and set(names) <= set(source.options.columns or names):
        return replace(branch, source=replace(source, options=replace(source.options, columns=names)))
    return replace(branch, transforms=appended(branch.transforms, select))


def _workers(processes: int, executor: Executor | None) -> dict[str, Any]:
    """The fields of a transform that say where it runs."""
    processes = arguments.integer("processes", processes, 0)
    if processes and executor is not None:
        raise ValueError("give processes= or executor=, not both")
    return {"processes": processes if executor is None else adopt(executor), "executor": executor}


def _map(
    fn: Any, filters: bool, batched: bool, random: bool, workers: Any, late: bool, on_error: str, concurrency: int
) -> Map:
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {fn!r}")
    transform = Map(
        function=fn,
        filters=filters,
        batched=arguments.flag("batched", batched),
        random=arguments.flag("random", random),
        concurrency=arguments.integer("concurrency", concurrency),
        late=arguments.flag("late", late),
        skip=_skips(on_error),
        **workers,
    )
    if transform.processes and transform.is_async:
        raise ValueError("an async function takes no processes= or executor=; its calls overlap by concurrency=")
    return transform
