"""LeRobot folders, whose steps lie in `data/` beside tables of episodes, tasks and statistics."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from streamload.data.columns import Indices
from streamload.errors import DeniedError, NotFoundError, StreamloadError
from streamload.formats import json_values
from streamload.formats.discovery.roots import Files, is_hidden
from streamload.formats.discovery.splits import ALL
from streamload.formats.lerobot import EPISODE, INFO, TASK, TASK_NUMBER, Depth, Robot, camera_starts
from streamload.storage.file import Entry
from streamload.storage.store import Listing, Store
from streamload.storage.urls import Url, is_url

_TASKS = "meta/tasks.parquet"
_EPISODES = "meta/episodes/chunk-{:03d}/file-{:03d}.parquet"


def keep_steps(files: Files, store: Store, split: str | None) -> tuple[Files, dict[str, Robot]]:
    """The files without the rest of any LeRobot folder among them, and the metadata for each file of steps."""
    roots = [name.removesuffix(INFO) for name in files if name.endswith(INFO) and not is_hidden(name)]
    infos = {root: files[root + INFO] for root in roots if root[-1:] in ("", "/")}
    robots = {}
    for root, entry in infos.items():
        try:
            info = json_values.loads(store.read(entry))
        except ValueError:
            info = None
        folder = entry.name[: -len(INFO)]
        if not isinstance(info, dict) or "codebase_version" not in info:
            continue
        if not (version := str(info["codebase_version"])).startswith("v3."):
            raise StreamloadError(
                f"{folder} is a LeRobot {version} data set, and only v3 is read. Convert it with LeRobot's script, "
                f"or read {folder}data for its steps alone"
            )
        if split != ALL and len(info.get("splits") or ()) > 1:
            raise StreamloadError(
                f"{entry.name} splits the data by episodes ({info['splits']}); "
                'give split="all", and filter on episode_index'
            )
        own = {name.removeprefix(root): each for name, each in files.items() if name.startswith(root)}
        try:
            robots[root] = _robot(info, own, store)
        except (KeyError, TypeError, AttributeError) as error:
            raise StreamloadError(f"the metadata in {folder}meta is not that of LeRobot v3: {error!r}") from error
    if not robots:
        return files, {}
    kept, steps = {}, {}
    for name, entry in files.items():
        owner = next((name[:end] for end in range(len(name)) if name[:end] in robots), None)
        if owner is None:
            kept[name] = entry
        elif name.startswith(owner + "data/"):
            kept[name], steps[name] = entry, robots[owner]
    return kept, steps


def _robot(info: dict[str, Any], files: Files, store: Store) -> Robot:
    """Reads the tables of episodes and tasks. `files` are named from the folder's root."""
    name, features = files[INFO].name, info.get("features")
    if not features:
        return Robot(name)

    def entry(path: str) -> Entry:
        if path.startswith("/") or ".." in path.split("/"):
            raise StreamloadError(f"{name} names {path}, which lies outside its folder")
        # A video that is missing is only an error once it is decoded.
        return files.get(path) or _below_root(files[INFO], path, store)

    def video(camera: str, file: tuple[int, int]) -> Entry:
        return entry(info["video_path"].format(video_key=camera, chunk_index=file[0], file_index=file[1]))

    tables = [each for path, each in files.items() if path.startswith("meta/episodes/") and path.endswith(".parquet")]
    tables = [each for each in tables if not is_hidden(each.name.rpartition("meta/episodes/")[2])]
    if not tables:
        raise NotFoundError(f"{name} has no meta/episodes beside it. Was the data set finalized, and copied whole?")
    episodes = pa.concat_tables([_table(each, store) for each in tables], promote_options="permissive").sort_by(EPISODE)
    cameras: dict[str, Indices] = {}
    videos: dict[int, Entry] = {}
    depths: dict[int, Depth] = {}
    for camera in (key for key, feature in features.items() if feature["dtype"] == "video"):
        seconds = episodes[f"videos/{camera}/from_timestamp"].to_numpy()
        cameras[camera], own = camera_starts(_files(episodes, f"videos/{camera}"), seconds, partial(video, camera))
        videos |= own
        if depth := _depth(features[camera]):
            depths |= dict.fromkeys(own, depth)
    lengths: dict[str, list[int]] = {}
    for (chunk, file), length in zip(_files(episodes, "data"), episodes["length"].to_pylist(), strict=True):
        lengths.setdefault(info["data_path"].format(chunk_index=chunk, file_index=file), [0]).append(length)
    starts = {path: tuple(np.cumsum(own[:-1]).tolist()) for path, own in lengths.items()}
    tasks = {}
    if TASK_NUMBER in features and TASK not in features:
        table = _table(entry(_TASKS), store)
        # The text is pandas' index, which has a name only in later versions.
        texts = table[TASK if TASK in table.column_names else "__index_level_0__"]
        tasks = dict(zip(table[TASK_NUMBER].to_pylist(), texts.to_pylist(), strict=True))
    images = tuple(key for key, feature in features.items() if feature["dtype"] == "image" and _depth(feature))
    return Robot(name, info["fps"], episodes[EPISODE].to_numpy(), cameras, videos, tasks, starts, depths, images)


def _depth(feature: dict[str, Any]) -> Depth | None:
    """The meaning of a camera's codes, if it has LeRobot's mark for depth, or one of its two older ones."""
    info, older = feature.get("info") or {}, feature.get("video_info") or {}
    if not (info.get("is_depth_map") or info.get("video.is_depth_map") or older.get("video.is_depth_map")):
        return None
    given = {each.name: info.get(f"video.{each.name}") for each in fields(Depth)}
    return Depth(**{name: value for name, value in given.items() if value is not None})


def _below_root(info: Entry, path: str, store: Store) -> Entry:
    """The file at a path below the folder that has this `info.json`."""
    before, _, after = info.url.replace("meta\\info.json", INFO).rpartition(INFO)
    url = before + "info.json" + after
    return store.sibling(replace(info, url=url, name=info.name[: -len(INFO)] + "info.json"), path)


def _table(entry: Entry, store: Store) -> pa.Table:
    """A table of metadata, without the statistics that make up most of it."""
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pa.BufferReader(store.read(entry)))
        return file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")], use_threads=False)
    except pa.ArrowException as error:
        raise StreamloadError(f"{entry.name} is damaged, or its data set was not finalized: {error}") from error


def _files(episodes: pa.Table, kind: str) -> list[tuple[int, int]]:
    """The numbers of each episode's chunk and file."""
    return list(zip(*(episodes[f"{kind}/{part}_index"].to_pylist() for part in ("chunk", "file")), strict=True))


def unlisted(path: str, store: Store) -> Listing | None:
    """The steps and the metadata of a LeRobot folder on a web server that cannot list it. None if it is no such."""
    if not is_url(path) or not (url := Url.parse(path)).is_web or not url.path.endswith("/"):
        return None
    entry: Callable[[str], Entry] = partial(store.sibling, Entry(str(url), url.name, remote=True))
    try:
        info = json_values.loads(store.read(entry(INFO)))
        version = str(info["codebase_version"])
    except (NotFoundError, DeniedError, ValueError, KeyError, TypeError):
        return None
    tables: list[str] = []
    steps: list[tuple[int, int]] = []
    while version.startswith("v3.") and len(steps) < info["total_episodes"]:
        tables.append(_EPISODES.format(*divmod(len(tables), info["chunks_size"])))
        steps += _files(_table(entry(tables[-1]), store), "data")
    data = [info["data_path"].format(chunk_index=chunk, file_index=file) for chunk, file in sorted(set(steps))]
    return Listing([entry(name) for name in (*data, *tables, INFO)], "folder", url.name)
