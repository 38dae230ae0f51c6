"""The contract between `Dataset.decode` and each kind of media."""

import importlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from streamload.data.block import Key
from streamload.data.columns import Array
from streamload.errors import StreamloadError
from streamload.media.draws import Draws
from streamload.media.masks import Picture
from streamload.storage.file import Bytes, Entry, File
from streamload.storage.local import LocalFile
from streamload.storage.seekable import SeekableFile

if TYPE_CHECKING:
    from av.container import InputContainer

_BUFFER, _WINDOW = 1 << 14, 1 << 20
_GROWTH = 1.4
"""Each range of a file is so much larger than the last. More would fetch much beyond a clip's end."""


class Header(NamedTuple):
    """What a file tells of itself without being decoded. Sizes are those of the upright picture."""

    height: int | None = None
    width: int | None = None
    seconds: float | None = None
    rate: float | None = None
    """Samples, or frames, a second."""
    channels: int | None = None


class StoredFile(io.BufferedReader):
    """A stored object as a Python file. Leaving its `with` raises the store's error, if there was one.

    Until then the file just ends there, since the C libraries that read it can only print an exception.
    """

    def read(self, size: int | None = -1) -> bytes:
        with suppress(StreamloadError):
            return super().read(size)
        return b""

    def readinto(self, buffer: Any) -> int:
        with suppress(StreamloadError):
            return super().readinto(buffer)
        return 0

    def __exit__(self, *error: Any) -> None:
        self.close()
        check_store(self)


def check_store(file: object) -> None:
    """Raises the store's error, which the library that read the file may have taken for damage or for its end."""
    if isinstance(raw := getattr(file, "raw", None), SeekableFile) and raw.failure:
        raise raw.failure


@dataclass(frozen=True, slots=True)
class Encoded:
    """One encoded recording, image or video: its bytes, or the file that has them."""

    content: Bytes | File
    path: str | None = None
    """Its path, if it is a local file, for a library that is faster on a file that it opens itself."""
    times: Array | None = None
    """For a camera of a robot's steps: the seconds in the video of the frames that are wanted. It may have no axis."""
    pictures: list[Picture] | None = None
    """The images and masks of its sample that were decoded before, if the data set has masks. A picture adds itself."""
    rates: set[int] | None = None
    """The sample rates of its field in this batch. A recording adds its own, since an array does not show it."""

    @property
    def size(self) -> int:
        return self.content.size if isinstance(self.content, File) else len(self.content)

    def read(self) -> Bytes:
        """All its bytes."""
        return self.content.read(0, self.content.size) if isinstance(self.content, File) else self.content

    def open(self) -> BinaryIO:
        """A seekable binary file. Of a remote one, only the ranges that are read are fetched."""
        if isinstance(self.content, File):
            return StoredFile(SeekableFile(self.content, _WINDOW, _GROWTH), _BUFFER)
        return io.BytesIO(self.content)


@dataclass(slots=True)
class Media:
    """One value on its way to a decoder. A file that it names is not open yet."""

    content: Bytes | Entry | File
    name: str | None = None
    times: Array | None = None

    def encoded(self, pictures: list[Picture] | None = None, rates: set[int] | None = None) -> Encoded:
        """It opens a local file, so call it in a worker thread."""
        if isinstance(self.content, Entry):
            return Encoded(LocalFile(self.content), self.content.url, self.times, pictures, rates)
        return Encoded(self.content, None, self.times, pictures, rates)

    def for_the_kernel(self) -> Bytes | tuple[bytes] | None:
        """Its bytes, or its local path in a tuple."""
        if isinstance(content := self.content, (bytes, memoryview)):
            return content
        return (os.fsencode(content.url),) if isinstance(content, Entry) and "\0" not in content.url else None


class Rows(NamedTuple):
    """What is known of each row. A value that is a list, as windows give, has several encoded members."""

    values: list[Any]
    """A `Media` or a list of them, or None for a row that has failed already."""
    fields: list[dict[Any, Any]]
    keys: list[int]
    """Those of the rows' `Draws`."""
    pictures: Sequence[list[Picture] | None]

    def part(self, rows: slice) -> "Rows":
        return Rows(self.values[rows], self.fields[rows], self.keys[rows], self.pictures[rows])


Decode: TypeAlias = Callable[[Encoded, Mapping[Any, Any], Draws], Array]
"""Takes the encoded value, the fields of its sample that the decoder asks for, and its random numbers."""


class Decoder(ABC):
    """Turns one field's encoded values into arrays. It only holds options, so it can be pickled and shared.

    A bad file is any exception, with a message that gives the cause. The caller adds the file's and the row's names.
    """

    reads_ranges: bool = False
    """A large remote file is not downloaded before it is decoded."""
    probed: ClassVar[tuple[str, ...]] = ()
    """The members of its `header` that `probe` adds as fields."""
    changes: tuple[str, ...] = ()
    """Those of its `fields` that get new values. It puts each into its row's `fields`, in place of the old one."""
    role: Literal["image", "mask"] | None = None
    """A mask gets the random numbers of its sample's image, and is decoded after it."""
    choices: tuple[object, ...] = ()
    """The options that decide which part of a picture is kept. A mask follows only an image that has the same."""
    rate: int | None = None
    """The sample rate that it was told to give."""
    shape: tuple[int, ...] | None = None
    """The shape of all its results, if they have one and are uint8."""

    def __init__(self, root: str | os.PathLike[str] | None) -> None:
        if not isinstance(root, str | os.PathLike | None):
            raise TypeError(f"root must be a folder or a URL, not {root!r}")
        self.root = None if root is None else os.fspath(root)

    @property
    def random(self) -> bool:
        """Whether it makes random choices."""
        return False

    @property
    def fields(self) -> tuple[str, ...]:
        """The other fields of a sample that its options name. It is an error if no sample has one."""
        return ()

    def fields_around(self, name: Key) -> tuple[str, ...]:
        """More fields that it looks at, if a sample has them, when it decodes the field `name`."""
        return ()

    def resolve(self, name: Key, value: Any, fields: dict[Any, Any]) -> Any:
        """The value to decode, if the sample's fields point to another than its own. It may add to `fields`."""
        return value

    @abstractmethod
    def decode(self, encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Array:
        """A new array. Several worker threads call it at once, so it should release the GIL and start no threads."""

    def decode_together(self, rows: Rows, out: Any, rates: set[int]) -> Sequence[int]:
        """Decodes the common files with almost no Python for each, and returns the rows that are left for `decode`.

        Each value is one `Media`. `out` is an array if the decoder has a `shape`, and else a list.
        """
        return range(len(rows.values))

    def header(self, encoded: Encoded) -> Header:
        """That of the whole file, whatever the options say, from as little of it as tells."""
        raise TypeError(f"{type(self).__name__} reads no headers")

    def headers_together(self, rows: Rows, out: list[Any], rates: set[int]) -> Sequence[int]:
        """Like `decode_together`, for `header`. A plain tuple of a `Header`'s first members will do for one."""
        return range(len(rows.values))

    @contextmanager
    def running(self) -> Iterator[Decode]:
        """`decode` for one pass, which may keep files open. A worker may still be inside it when the pass ends."""
        yield self.decode

    def join(self, members: list[Array]) -> Array | list[Array]:
        """The value for a list of encoded ones: one array, or a list where they have no shape in common."""
        return np.stack(members) if len({member.shape for member in members}) == 1 else members

    def seconds(self, encoded: Encoded, fields: Mapping[Any, Any]) -> float:
        """The duration of what `decode` would give, from as little of the file as tells it."""
        raise TypeError(f"{type(self).__name__} has no duration")


def open_container(
    file: BinaryIO, path: str | None = None, *, format: str | None = None, max_pixels: int | None = None, **options: str
) -> "InputContainer":
    """PyAV's container for a file, with FFmpeg's options. No playlist can make it open other files or addresses.

    A local mp4 is opened by its `path`, since its index is large, and each read would be a call to Python.
    """
    import av

    is_mp4 = is_an_mp4(file)
    source, protocol = (f"file:{path}", "file") if path and is_mp4 and path.isprintable() else (file, "none")
    # Before version 19, it must be told to take tags in any encoding.
    more: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    more["options"] = {"max_pixels": str(max_pixels)} if max_pixels else {}
    more["container_options"] = options | {"protocol_whitelist": protocol}
    container: InputContainer = av.open(source, "r", "mov" if is_mp4 else format, **more)
    return container


def is_an_mp4(file: BinaryIO) -> bool:
    """Whether a file at its start is one, or a mov or an m4a."""
    start = file.read(8)
    file.seek(0)
    return start[4:] == b"ftyp"


def require(*modules: str) -> None:
    """Raises an error that names the extra, unless these libraries are installed."""
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ImportError(f"decoding media needs {module}: pip install 'streamload[media]'") from error
