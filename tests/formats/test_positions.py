"""Chunks tell their bounds without being decoded, and a row's position does not depend on how it was read."""

import json
import tarfile
from itertools import pairwise

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from streamload.formats.arrow import batches
from streamload.formats.first_rows import first_rows
from streamload.formats.function import NOT_YET
from streamload.formats.reader import ReadOptions
from streamload.storage.local import LocalFile
from tests.formats.shards import COMPRESSORS, arrow, every_format, exact, jsonl, parquet, saved, shard_at, tar

COUNT = 60
SAMPLES = [{"id": row, "text": "é" * (row % 7) * 9} for row in range(COUNT)]
TABLE = pa.Table.from_pylist(SAMPLES)
WITH_OFFSETS = {
    "blank.jsonl": b"\xef\xbb\xbf" + jsonl(SAMPLES).replace(b"\n", b"\r\n\n"),
    "damaged.jsonl": jsonl(SAMPLES).replace(b'9, "', b"9,,"),
    "array.json": json.dumps(SAMPLES, indent=1).encode(),
    "a.txt": "\n".join(each["text"] for each in SAMPLES).encode(),
    "a.tsv": ("id\ttext\n" + "".join("{id}\t{text}\n".format(**each) for each in SAMPLES)).encode(),
    "quoted.csv": ("id,text\n" + "".join('{id},"{text}\n."\n'.format(**each) for each in SAMPLES)).encode(),
    "damaged.csv": ("id,text\n" + "".join(f"{row},a{',' * (row % 9 == 8)}\n" for row in range(COUNT))).encode(),
    "damaged.tar": tar(
        [(f"{'a' * 3 * row}.cls", b"1" if row % 5 else b"?") for row in range(1, COUNT)], tarfile.PAX_FORMAT
    ),
}
FILES = {
    **every_format(COUNT),
    **WITH_OFFSETS,
    "one.parquet": parquet(TABLE),
    "small batches.arrow": arrow(TABLE, 2, pa.ipc.new_stream),
    "quoted.csv.gz": COMPRESSORS["gz"](WITH_OFFSETS["quoted.csv"]),
}
WRITTEN = ["jsonl", "arrow", "parquet"]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("positions")
    found = {name: shard_at(saved(folder / name, name, data)) for name, data in FILES.items()}
    found["function"] = shard_at(folder / "a.jsonl" / "a.jsonl", lambda file: map(json.loads, file))
    for format in WRITTEN:
        with sl.Writer(folder / format, format=format) as writer:
            for sample in SAMPLES:
                writer.write(sample)
        found[format] = shard_at(folder / format)
    return found


def content(rows):
    return rows.numbers.tolist(), exact({name: column.tolist() for name, column in rows.columns.items()})


def positions(shard, **options):
    """Checks the bounds of every chunk, and gives the number and the offset of each row."""
    file, numbers, offsets, stop, offset_stop = LocalFile(shard.entry), [], [], 0, 0
    reader = shard.reader(shard, file, [], ReadOptions(skip=True, **options))
    for index, unit in enumerate(reader.units):
        for chunk in [each for each in reader.chunks(index, file) if each is not NOT_YET]:
            rows = chunk.decode()
            assert content(rows) == content(chunk.decode())
            if unit.single:
                stop += len(rows.numbers) + len(rows.skipped)
            else:
                assert all(stop <= number < chunk.stop for number in rows.numbers)
                assert chunk.stop - stop == len(rows.numbers) or rows.skipped
                stop = chunk.stop
            numbers += rows.numbers.tolist()
            if unit.offsets:
                assert unit.offsets == (offset_stop, chunk.offset_stop)
            if reader.has_offsets or rows.offsets is not None:
                assert len(rows.offsets) == len(rows.numbers)
                assert all(offset_stop <= offset < chunk.offset_stop for offset in rows.offsets)
                offsets, offset_stop = offsets + rows.offsets.tolist(), chunk.offset_stop
    assert all(a < b for a, b in pairwise(offsets))
    assert not reader.units[-1].offsets or offset_stop == file.size
    assert not reader.has_offsets or all(unit.rows is None for unit in reader.units)
    return numbers, offsets


@pytest.mark.parametrize("name", [*FILES, *WRITTEN, "function"])
@settings(max_examples=8, deadline=None, derandomize=True)
@given(size=st.integers(256, 1500), split=st.booleans(), sliced=st.booleans(), count=st.integers(1, COUNT))
def test_positions_do_not_depend_on_the_reading(shards, name, size, split, sliced, count):
    numbers, offsets = positions(shard := shards[name])
    assert bool(offsets) == any(kind in name for kind in ("json", ".tar", "sv", ".txt"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "HUGE", 0 if sliced else batches.HUGE)
        assert positions(shard, block_bytes=size, split_lines=split) == (numbers, offsets)
        kept = sum(number < count for number in numbers)
        assert positions(first_rows(shard, count), block_bytes=size) == (numbers[:kept], offsets[:kept])


@pytest.mark.parametrize(
    ("name", "start"),
    [("blank.jsonl", '{"id": %d,'), ("array.json", '{\n  "id": %d,'), ("quoted.csv", "%d,"), ("a.tar", "%d.tokens")],
)
def test_an_offset_is_the_first_byte_of_its_row(shards, name, start):
    numbers, offsets = positions(shards[name], block_bytes=256)
    assert numbers == list(range(COUNT))
    assert all(FILES[name].startswith(start.encode() % row, offset) for row, offset in enumerate(offsets))
