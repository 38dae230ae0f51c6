"""The functions of `native/module.c`. Each takes contiguous buffers, and lets go of the GIL for all but tiny ones."""

from collections.abc import Callable
from typing import Any

INSTRUCTIONS: str
"""The instruction set that was chosen for this processor: "AVX2", "NEON" or "plain C"."""

class Lender:
    """Keeps the buffers that `allocate` makes of a size, which nothing else may hold, and lends them again."""

    def __init__(self, allocate: Callable[[int], Any], /) -> None: ...
    def lend(self, size: int, /) -> Any:
        """A buffer of at least so many bytes, with any content. It comes back once nothing refers to it."""

def arrow_batch(metadata: Any, /) -> tuple[int, tuple[Any, ...]] | None:
    """The size of a record batch's body, and the fields of its `BatchMetadata`. None for any other message."""

def can_cast(source_type: str, target_type: str, /) -> bool:
    """Whether `copy_spans` has a loop for the two dtypes of these names."""

def cast(source_type: str, target_type: str, values: Any, out: Any, /) -> bool:
    """Casts all the values into `out`. It returns false if one overflows."""

def copy_spans(
    source_type: str,
    target_type: str,
    chunks: list[Any],
    chunk: Any,
    starts: Any,
    lengths: Any,
    slots: Any,
    stride: int,
    width: int,
    steps: int,
    out: Any,
    fill: bytes | None,
    mask: Any,
    /,
) -> int:
    """Does the work of `spans.copy_spans`. It returns the number of the first span that overflows, or -1."""

def join(parts: list[Any], out: Any, /) -> None:
    """Does the work of `spans.joined_bytes`."""

def find_levels(data: Any, bits: int, count: int, below: int, places: Any, levels: Any, /) -> int:
    """Counts those of a Parquet page's levels that are less than `below`, and notes as many as the two arrays hold."""

def look_up_indices(
    data: Any, bits: int, dictionary: Any, entry_size: int, out: Any, cursor: tuple[int, int], /
) -> tuple[int, int]:
    """Fills `out` with the dictionary's entries at a Parquet page's next indices, and returns the cursor after them.

    The cursor at the start of a page is `(0, 0)`.
    """

def parse_integer_lines(text: Any, literals: list[bytes], comma: bytes, values: Any, counts: Any, /) -> bool:
    """Does the work of `integers.parse_integer_lines`. It returns false if the text does not follow the literals."""

def copy_integer_lists(rows: list[Any], out: Any, /) -> bool:
    """Fills an int64 array with the members of lists. It returns false unless they are so many ints that fit."""

def find_hashes(numbers: Any, salt: int, limit: int, below: bool, out: Any, /) -> int:
    """Does the work of `integers.places_by_hash` on int64 arrays, and returns how many places it wrote."""

def tar_headers(data: Any, position: int, stop: int, /) -> list[tuple[int, str, int, int]]:
    """The kind, name, data's start and size of each tar header from `position` on that begins before `stop`.

    It ends after a block whose size is `reference.NO_SIZE` or `reference.WRONG_CHECKSUM`.
    """

def group_tar_members(members: list[Any], /) -> tuple[list[str], list[int], list[int], dict[str, list[int]]]:
    """Groups entries of `tar_headers` into samples, and passes over hidden files, metadata and names without a suffix.

    A name splits into key and field at the first dot of its last part, and neighbours with one key are a sample. It
    gives the samples' keys, the starts of their first members, and hashes of their sets of fields; and for each field,
    the row, start and size of one member after another.
    """

def find_spans(offsets: Any, most: int, starts: Any, lengths: Any, /) -> bool:
    """Does the work of `integers.spanned`, into two int64 arrays that are one shorter than the offsets."""

def read_file(path: bytes, ranges: list[tuple[int, int]], out: Any, /) -> tuple[int, int, int, int]:
    """Reads ranges end to end into `out`. It returns how many bytes it got, the file's size, and its last change.

    The time is in seconds and nanoseconds. The function is missing on Windows.
    """

def fit_whole(sizes: Any, length: int, lines: int, spare: int, order: Any, slots: Any, /) -> None:
    """Does the work of `Grid.fit_whole`, on int64 arrays."""

def describe_segments(
    slots: Any,
    lengths: Any,
    counts: Any,
    shape: tuple[int, int],
    align: int,
    positions: Any,
    ids: Any,
    totals: Any,
    longest: Any,
    /,
) -> int:
    """Fills the `position_ids`, and unless None the `segment_ids`, of packed batches with `counts` segments each.

    `totals` gets their `cu_seq_lens` as int32, and needs room for two for each segment, and one for each row and batch.
    `counts` gets how many of those each batch has, and `longest` its longest segment. It returns how many there are.
    """

def copy_members(data: Any, starts: Any, sizes: Any, /) -> list[bytes]:
    """The bytes of a tar's members, whose places are in two int64 arrays."""

def scale(pixels: Any, scaled: tuple[int, int], window: tuple[int, ...], flip: bool, out: Any, /) -> None:
    """Does the work of `Cut.planes`. The pixels have 1, 3 or 4 channels, and any strides in their first two axes."""

def jpeg_shapes(files: tuple[Any, ...], /) -> list[tuple[int, int] | None]:
    """The upright height and width of each common JPEG. A file is its bytes, its path in a tuple, or None."""

def decode_jpegs(
    libjpeg: bytes, files: tuple[Any, ...], keys: Any, framing: tuple[Any, ...], outs: tuple[Any, ...], /
) -> list[int]:
    """Does the work of `Image.decode_together`, into an array for each file. It leaves a file that has None for that.

    `framing` is the size, resize, views, channels, max_pixels, scale, ratio, whether crops are random, and flip.
    """

def decode_sounds(libsndfile: bytes, files: tuple[Any, ...], out: Any, /) -> list[tuple[int, int, int, bytes]]:
    """Puts as many short flac and wav files into `out` as fit, end to end, and deals with one at least.

    It gives each one's length, which is 0 if it was refused, its channels, its rate, and libsndfile's log of a wav.
    """
