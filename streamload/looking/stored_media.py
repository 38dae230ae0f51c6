"""Tells which values hold or name an image, a recording or a video, and opens those."""

import asyncio
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from operator import is_not
from typing import Any, Literal, NamedTuple, TypeAlias

from streamload.errors import DeniedError, NotFoundError
from streamload.formats.discovery.names import IMAGES, MEDIA, SOUNDS
from streamload.media.audio import Audio
from streamload.media.decoder import Encoded, Header, open_container, require
from streamload.media.image import Image
from streamload.media.video import Video
from streamload.storage.file import Entry, File
from streamload.storage.store import Session, Store
from streamload.storage.urls import Url, is_url

Kind: TypeAlias = Literal["image", "sound", "video"]

# Each is long enough that raw numbers, such as embeddings or PCM, do not begin with it by chance.
_STARTS: dict[Kind | None, bytes] = {
    None: rb"....ftyp(he[iv].|m[is]f1|crx )",
    "image": rb"\xff\xd8\xff[\xc0\xc4\xdb\xe0-\xef\xfe]|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftypavi[fs]"
    rb"|BM....\0{4}..\0\0[\x0c(8l|]\0{3}|II\*\0|MM\0\*",
    "sound": rb"(RIF[FX]|RF64)....WAVE|fLaC|ID3[\x02-\x04]\0|\xff[\xe2-\xfb].{11,36}(Xing|Info)"
    rb"|FORM....AIF[FC]|NIST_1A",
    "video": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI |OggS\0|FLV\x01|(G..[\x10-\x3f].{184}){3}",
}
_SIGNATURES = {kind: re.compile(start, re.DOTALL) for kind, start in _STARTS.items()}
_UNTELLING = re.compile("ts|au|hei[cf]|jxl|jp2")
"""Suffixes that also mean TypeScript or Australia, and those of images that `Image` does not read."""
_HEAD = 3 * 188
"""MPEG-TS has no header, and shows by its first packets."""
_is_not_none = partial(is_not, None)


def media_kind(name: str, content: bytes | File = b"") -> Kind | None:
    """What a file is by its first bytes, or else should be by its name or that of its field, such as "jpg"."""
    head = content[:_HEAD] if isinstance(content, bytes) else content.read(0, _HEAD)
    for kind, signature in _SIGNATURES.items():
        if signature.match(head):
            return kind
    suffix = name.rpartition(".")[2].lower()
    if not MEDIA.match(f".{suffix}") or _UNTELLING.fullmatch(suffix):
        return None
    return "image" if re.fullmatch(IMAGES, suffix) else "sound" if re.fullmatch(SOUNDS, suffix) else "video"


def content_of(value: Any) -> tuple[bytes | None, str | None]:
    """The bytes that a value holds, and the path that it has if that may be one of media."""
    if _is_hugging_face_file(value):
        return content_of(value["bytes"])[0], content_of(value["path"])[1]
    if isinstance(value, str | os.PathLike):
        path = str(value)
        is_path = len(path) < 4096 and MEDIA.search(path.partition("?")[0][-6:]) and "\n" not in path
        return None, path if is_path and "\0" not in path else None
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else None, None


def _is_hugging_face_file(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def by_name(value: Any) -> Any:
    """A dataclass or a named tuple as a dict. Anything else stays as it is."""
    names = getattr(type(value), "__dataclass_fields__", None) or getattr(type(value), "_fields", None)
    return {name: getattr(value, name) for name in names} if names else value


def leaves(value: Any, most: int | None = None, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The values inside a sample, each after its keys and places. Lists of numbers or of text stay whole."""
    if isinstance(value := by_name(value), tuple) and not path:
        value = dict(enumerate(value))
    elif isinstance(value, list | tuple) and _has_parts(value):
        value = dict(enumerate(value[:most]))
    if isinstance(value, Mapping) and value and not _is_hugging_face_file(value):
        for key, member in value.items():
            yield from leaves(member, most, (*path, key))
    else:
        yield path, value


def may_hold_media(values: list[Any]) -> bool:
    """Whether `leaves` is worth its cost for a stored column. It goes level by level, with little Python for each."""
    kinds = set(map(type, values))
    ends = {each.partition("?")[0][-6:] for each in values if type(each) is str} if str in kinds else ()
    if kinds & {bytes, bytearray, memoryview} or any(map(MEDIA.search, ends)):
        return True
    inner = [member for each in values if type(each) is dict for member in each.values()] if dict in kinds else []
    inner += [member for each in values if type(each) is list for member in _first_members(each)]
    return bool(inner) and may_hold_media(inner)


def _first_members(members: Sequence[Any]) -> Iterable[Any]:
    """Enough of a list to tell what it holds."""
    return islice(filter(_is_not_none, members), 4)


def _has_parts(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_parts, _first_members(value)))
    is_picture = getattr(value, "ndim", 0) > 1 or hasattr(value, "getbands")
    return isinstance(value, Mapping) or is_picture or any(content_of(value))


class Track(NamedTuple):
    """The picture or the sound of a file."""

    kind: Kind
    encoded: Encoded

    def header(self) -> Header:
        return (Image() if self.kind == "image" else Audio() if self.kind == "sound" else Video()).header(self.encoded)


def tracks(kind: Kind, encoded: Encoded) -> list[Track]:
    """What a file of this kind has. A container such as mp4 or webm may have frames, sound or both."""
    if kind != "video":
        return [Track(kind, encoded)]
    require("av")
    import av
    from av.stream import Disposition

    found: list[Kind] = []
    # If it does not open, its decoder will name the fault.
    with suppress(av.FFmpegError, OSError), encoded.open() as file, open_container(file) as container:
        if any(not each.disposition & Disposition.attached_pic for each in container.streams.video):
            found.append("video")
        if container.streams.audio:
            found.append("sound")
    return [Track(each, encoded) for each in found or [kind]]


class Opener:
    """Opens a store's objects with blocking calls, while an event loop on another thread serves them."""

    def __init__(self, store: Store, root: str | None, session: Session, loop: asyncio.AbstractEventLoop) -> None:
        self._store, self._root, self._session, self._loop = store, root, session, loop

    def file(self, entry: Entry) -> File:
        return asyncio.run_coroutine_threadsafe(self._session.open(entry), self._loop).result()

    def find(self, path: str, shard: Entry | None) -> File | None:
        """The file that a row names: below the root, or else below the working directory or beside the row's shard.

        A URL is followed only to the host of those, since a column of addresses may name any server in the world.
        """
        base = self._store.entry(os.path.join(self._root, "_")) if self._root else shard
        if is_url(path):
            is_ours = base and base.remote and Url.parse(base.url)[:2] == Url.parse(path)[:2]
            entries = [self._store.entry(path)] if is_ours else []
        else:
            entries = [] if self._root and not os.path.isabs(path) else [self._store.entry(path)]
            entries += [self._store.sibling(base, path)] if base and not os.path.isabs(path) else []
        for entry in entries:
            with suppress(NotFoundError, DeniedError):
                if entry.remote or os.path.isfile(entry.url):
                    return self.file(entry)
        return None


@contextmanager
def connected(store: Store, root: str | None = None) -> Iterator[Opener]:
    """`root` is the folder or URL below which rows' relative paths lie."""
    store = store.with_roots([root]) if root else store
    started: Future[Opener] = Future()
    finished: Future[None] = Future()

    async def serve() -> None:
        async with store.connect() as session:
            started.set_result(Opener(store, root, session, asyncio.get_running_loop()))
            await asyncio.wrap_future(finished)

    thread = threading.Thread(target=lambda: asyncio.run(serve()), name="streamload-scan", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        finished.set_result(None)
        thread.join(5)
