"""Finds and fetches the encoded media that a field's values hold or name."""

import asyncio
import math
import os
import posixpath
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.media.decoder import Decoder, Media
from streamload.sources.source import Source
from streamload.storage.file import Entry, File
from streamload.storage.held import HeldFile, Pages
from streamload.storage.store import Session, Store
from streamload.storage.urls import Url, is_url

_MOST_KEPT_OPEN = 256


class MediaFiles:
    """Reaches one source's media, through that source's own store and cache."""

    def __init__(self, source: Source, roots: list[str]) -> None:
        self._source, self._store = source, (getattr(source, "store", None) or Store()).with_roots(roots)
        self._plain = Store(None, self._store.cache)
        self._sessions: PerPass[dict[Store, asyncio.Task[Session]]] = PerPass()
        self._kept_open: PerPass[dict[str, asyncio.Task[File]]] = PerPass()
        self._pages: PerPass[Pages] = PerPass()

    def find(self, value: Any, decoder: Decoder) -> Media:
        """What a value holds or names. It reads nothing."""
        if type(value) is bytes:
            return Media(value)
        name = None
        if isinstance(value, Mapping) and ("bytes" in value or "path" in value) and "array" not in value:
            name, value = value.get("path"), value.get("path") if value.get("bytes") is None else value["bytes"]
        if isinstance(value, np.ndarray) and (found := self._source.locate_media(value)):
            return Media(found[0], found[0].name, found[1])
        if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.uint8:
            value = value.tobytes()
        if isinstance(value, bytes | bytearray | memoryview):
            return Media(value if isinstance(value, bytes) else bytes(value), name)
        if isinstance(value, str | os.PathLike):
            entry = self._store.entry(_below(decoder.root, os.fspath(value)))
            return Media(entry, entry.name)
        problem = "not bytes, a path, a URL or a dict with bytes or a path"
        if value is None or isinstance(value, int | float):
            raise ValueError(f"it is {value!r}, and {problem}")
        raise ValueError(
            f"it is of the type {type(value).__name__}, and {problem}. If Hugging Face's datasets has decoded it "
            "already, turn that off, as with cast_column(name, datasets.Image(decode=False))"
        )

    async def open(self, context: PassContext, media: Media, whole_up_to: float) -> None:
        """Opens a remote file, and downloads one of up to so many bytes. A larger one stays open for a while."""
        entry = media.content
        assert isinstance(entry, Entry)
        if whole_up_to == math.inf:
            file = await self._open(context, entry)
        else:
            kept = self._kept_open.get(context, dict)
            kept[entry.url] = opening = kept.pop(entry.url, None) or context.tasks.start(self._open(context, entry))
            if len(kept) > _MOST_KEPT_OPEN:
                del kept[next(iter(kept))]
            file = await asyncio.shield(opening)
        if file.size <= whole_up_to and media.times is None:  # A camera's video serves many samples.
            # As bytes, it can go to the kernel or to a worker process.
            media.content = bytes((await file.fetch([(0, file.size)])).read(0, file.size))
        else:
            media.content = HeldFile(file, entry.url, self._pages.get(context, Pages))

    async def _open(self, context: PassContext, entry: Entry) -> File:
        store = self._store if self._store.reaches(entry) else self._plain
        sessions = self._sessions.get(context, dict)
        if store not in sessions:
            sessions[store] = context.tasks.start(context.cleanup.enter_async_context(store.connect()))
        return await (await asyncio.shield(sessions[store])).open(entry)


def _below(root: str | None, path: str) -> str:
    """A relative path below a folder or a URL."""
    if root is None or is_url(path) or os.path.isabs(path):
        return path
    if not is_url(root):
        return os.path.join(root, path)
    url, path = Url.parse(root), posixpath.normpath(path)
    return str(url.at(posixpath.join(url.path, quote(path) if url.is_web else path)))
