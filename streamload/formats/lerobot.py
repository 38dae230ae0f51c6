"""The metadata of a LeRobot v3 folder, and the fields that it adds to the stored steps: the cameras and the task."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from streamload.data.columns import Array, Column, Fixed, Indices, Objects
from streamload.errors import ShardError
from streamload.storage.file import Entry

EPISODE, TASK, TASK_NUMBER, _TIME = "episode_index", "task", "task_index", "timestamp"
INFO = "meta/info.json"
_MICROSECONDS = 1_000_000
_DEPTH_CODES = 1 << 12


@dataclass(frozen=True)
class Depth:
    """How a depth camera's codes stand for distances: in even steps of the metres, or of their shifted logarithm.

    The names and the defaults are those of LeRobot.
    """

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True

    @cached_property
    def millimetres(self) -> Array:
        """For each code. They are whole numbers up to 65,535, as LeRobot's are."""
        near, far, shift = self.depth_min, self.depth_max, self.shift if self.use_log else 0
        numbers = all(isinstance(each, int | float) for each in (near, far, shift, self.use_log))
        if not (numbers and near < far and (near + shift > 0 or not self.use_log)):
            raise ValueError(f"{INFO} gives its camera {self}, which is no range of distances: correct it there")
        metres = (np.geomspace if self.use_log else np.linspace)(near + shift, far + shift, _DEPTH_CODES) - shift
        return np.asarray(np.rint(1000 * metres).clip(0, 65535), np.float32)


class DepthTimes(np.ndarray[Any, np.dtype[np.float64]]):
    """The seconds of frames in the video of a depth camera."""

    depth: Depth

    @classmethod
    def of(cls, seconds: Array, depth: Depth) -> "DepthTimes":
        times = seconds.view(cls)
        times.depth = depth
        return times

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:  # numpy would leave out `depth`.
        return self.of, (np.asarray(self), self.depth)


@dataclass(frozen=True, eq=False, repr=False)
class Robot:
    """What a LeRobot folder's `meta/` tells about its steps.

    A camera's value is two integers: a video's key and the microseconds in that video. Being integers, they stack
    into windows like any numbers, and no cast to another precision touches them.
    """

    name: str
    """That of its `info.json`."""
    fps: float = 0
    episodes: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """Their numbers, in ascending order."""
    cameras: dict[str, Indices] = field(default_factory=dict)
    """Each camera's value at the start of each episode."""
    videos: dict[int, Entry] = field(default_factory=dict)
    """By their keys."""
    tasks: dict[int, str] = field(default_factory=dict)
    episode_starts: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The rows at which episodes begin, by the path of a file of steps below the folder."""
    depths: dict[int, Depth] = field(default_factory=dict)
    """For the videos of depth cameras, by their keys."""
    depth_images: tuple[str, ...] = ()
    """The depth cameras that are stored as images."""

    def starts_in(self, entry: Entry) -> tuple[int, ...] | None:
        """The rows at which episodes begin in a file of steps, if the metadata knows that file."""
        return self.episode_starts.get(entry.name[len(self.name) - len(INFO) :].replace("\\", "/"))

    def stored_for(self, names: Sequence[str]) -> tuple[str, ...]:
        """The stored columns from which these fields are made."""
        made = dict.fromkeys(self.cameras, (EPISODE, _TIME)) | ({TASK: (TASK_NUMBER,)} if self.tasks else {})
        return tuple(dict.fromkeys(each for name in names for each in made.get(name, (name,))))

    def fields(self, stored: Mapping[str, Column], shard: str) -> dict[str, Column]:
        """The cameras and the task of some steps, as far as their stored columns allow."""

        def numbers(name: str) -> Array:
            column = stored[name]
            return (column.values if isinstance(column, Fixed) else np.array(column.tolist())).reshape(len(column))

        added: dict[str, Column] = {}
        if self.cameras and EPISODE in stored and _TIME in stored:
            episodes = numbers(EPISODE)
            if len(unknown := episodes[~np.isin(episodes, self.episodes)]):
                raise ShardError(f"{shard} has steps of episode {unknown[0]}, which meta/episodes does not list")
            # Stored times have single precision, so they are rounded to the frame that they stand for.
            times = np.rint(np.rint(numbers(_TIME).astype(np.float64) * self.fps) / self.fps * _MICROSECONDS)
            for name, starts in self.cameras.items():
                values = starts[np.searchsorted(self.episodes, episodes)]
                values[:, 1] += times.astype(np.int64)
                added[name] = Fixed(values)
        if self.tasks and TASK_NUMBER in stored:
            used, places = np.unique(numbers(TASK_NUMBER), return_inverse=True)
            if missing := set(used.tolist()) - self.tasks.keys():
                raise ShardError(f"{shard} has steps of task {min(missing)}, which meta/tasks.parquet does not list")
            added[TASK] = Objects(np.array([self.tasks[each] for each in used.tolist()], object)[places].tolist())
        return added

    def locate(self, value: Array) -> tuple[Entry, Array] | None:
        """The video and the seconds in it, if this is the value of one of its cameras, or a window of those."""
        if value.dtype != np.int64 or value.shape[-1:] != (2,) or not value.size or value.item(0) not in self.videos:
            return None
        if (value[..., 0] != value.item(0)).any():
            raise ValueError(f"its window reaches into another video; give windows by={EPISODE!r}")
        times = np.asarray(value[..., 1] / _MICROSECONDS)
        if depth := self.depths.get(value.item(0)):
            times = DepthTimes.of(times, depth)
        return self.videos[value.item(0)], times


def camera_starts(
    files: Sequence[Any], seconds: Array, entry_of: Callable[[Any], Entry]
) -> tuple[Indices, dict[int, Entry]]:
    """A camera's value at the start of each episode, and its videos by their keys.

    A key is a hash of the video's name, so that it keeps its meaning among the steps of other folders.
    """
    entries = {file: entry_of(file) for file in set(files)}
    keys = {
        file: int.from_bytes(hashlib.blake2b(entry.name.encode(errors="replace"), digest_size=6).digest())
        for file, entry in entries.items()
    }
    starts = np.stack([np.array([keys[file] for file in files]), np.rint(seconds * _MICROSECONDS)], axis=1)
    return starts.astype(np.int64), {keys[file]: entry for file, entry in entries.items()}
