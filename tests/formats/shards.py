"""Small shards of every format, made without streamload, and two ways to read them."""

import bz2
import gzip
import io
import json
import lzma
import struct
import tarfile

import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

import streamload as sl
from streamload.data.columns import MISSING
from streamload.formats.discovery.discover import discover
from streamload.formats.reader import ReadOptions
from streamload.storage.file import File
from streamload.storage.local import LocalFile
from streamload.storage.store import Store

COMPRESSORS = {
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    "gz": lambda data: gzip.compress(data, mtime=0),
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "lz4": lambda data: lz4.frame.compress(data, content_checksum=True),
}


def load(path, **options):
    """The samples, as a user gets them."""
    with sl.Loader(sl.read(path, **options), batch_size=64, collate=list) as loader:
        return [sample for batch in loader for sample in batch]


class MemoryFile(LocalFile):
    """Other bytes under a file's name, which arrive in pieces of a chosen size. Counts what is read."""

    def __init__(self, entry, data=None, piece=1 << 18):
        super().__init__(entry)
        self.data = bytes(super().read(0, self.size)) if data is None else data
        self.size, self.piece, self.reads = len(self.data), piece, []

    def read(self, start, stop):
        self.reads.append(len(self.data[start:stop]))
        return memoryview(self.data)[start:stop]

    read_many = File.read_many

    def stream(self, start=0, stop=None):
        stop = self.size if stop is None else stop
        for offset in range(start, stop, self.piece):
            yield self.read(offset, min(offset + self.piece, stop))


def shard_at(path, format=None):
    [shard] = discover([str(path)], Store(), format)
    return shard


def chunks(shard, file=None, sidecars=None, **options):
    """Straight from the reader, for the tests that choose block sizes or run thousands of times."""
    file = file or LocalFile(shard.entry)
    reader = shard.reader(shard, file, sidecars or [LocalFile(each) for each in shard.sidecars], ReadOptions(**options))
    for unit in range(len(reader.units)):
        yield from reader.chunks(unit, file)


def decoded(shard, file=None, sidecars=None, **options):
    samples = []
    for chunk in chunks(shard, file, sidecars, **options):
        rows = chunk.decode()
        columns = {name: column.tolist() for name, column in rows.columns.items()}
        assert all(len(values) == len(rows.numbers) for values in columns.values())
        for row in range(len(rows.numbers)):
            samples.append({name: values[row] for name, values in columns.items() if values[row] is not MISSING})
    return samples


def exact(value):
    """A form in which `==` also compares types, dtypes and shapes, and NaN equals itself."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name, value.shape, value.astype(value.dtype.newbyteorder("=")).tobytes()
    if isinstance(value, dict):
        return {name: exact(member) for name, member in value.items()}
    return [exact(member) for member in value] if isinstance(value, list) else repr(value)


def jsonl(samples):
    return "".join(json.dumps(sample) + "\n" for sample in samples).encode()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def tar(members, format=tarfile.USTAR_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in members:
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
        size = archive.offset
    return buffer.getvalue()[: size + 1024]


def arrow(table, rows=None, opener=pa.ipc.new_file, **options):
    with opener(buffer := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)
    return buffer.getvalue()


def parquet(table, rows=None, **options):
    pq.write_table(table, buffer := io.BytesIO(), row_group_size=rows, **options)
    return buffer.getvalue()


def mds(encodings, samples, sizes=()):
    """Samples are dicts of encoded values. `sizes` has the columns of a fixed size."""
    names, sizes = sorted(encodings), dict(sizes)
    config = {
        "column_names": names,
        "column_encodings": [encodings[name] for name in names],
        "column_sizes": [sizes.get(name) for name in names],
    }
    stored = [
        b"".join([struct.pack("<I", len(sample[name])) for name in names if name not in sizes])
        + b"".join(sample[name] for name in names)
        for sample in samples
    ]
    config = json.dumps(config).encode()
    offsets = np.cumsum([4 * (len(stored) + 2) + len(config), *map(len, stored)]).astype("<u4")
    return b"".join([struct.pack("<I", len(stored)), offsets.tobytes(), config, *stored])


def megatron_index(sequences, code=8):
    lengths = np.array([len(each) for each in sequences], "<i4")
    pointers = np.cumsum([0, *(each.nbytes for each in sequences)])[:-1].astype("<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(sequences), len(sequences) + 1)
    return header + lengths.tobytes() + pointers.tobytes() + np.arange(len(sequences) + 1, dtype="<i8").tobytes()


def llmc(tokens, magic=20240520, version=1):
    return struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0") + tokens.tobytes()


def every_format(count=6):
    """Files by name. Each has `count` rows of tokens, but for the flat ones."""
    tokens = [np.arange(row, 2 * row + 1, dtype=np.uint16) for row in range(count)]
    texts = [f"text {row}" for row in range(count)]
    table = pa.table({"id": range(count), "tokens": pa.array(tokens), "text": texts})
    lines = jsonl(table.to_pylist())
    archive = tar(
        (f"{row}.{field}", data)
        for row in range(count)
        for field, data in (("tokens.npy", npy(tokens[row])), ("cls", b"%d" % row))
    )
    samples = mds(
        {"id": "int", "tokens": "ndarray:uint16", "text": "str"},
        [
            {"id": struct.pack("<q", row), "tokens": struct.pack("<BH", 5, len(each)) + each.tobytes(), "text": b"t"}
            for row, each in enumerate(tokens)
        ],
        {"id": 8},
    )
    return {
        "a.parquet": parquet(table, count // 2, compression="zstd"),
        "a.arrow": arrow(table, count // 2),
        "packed.arrow": arrow(table, count // 2, compression="zstd"),
        "a.arrow.gz": COMPRESSORS["gz"](arrow(table, count // 2)),
        "stream.arrow": arrow(table, count // 2, pa.ipc.new_stream),
        "a.jsonl": lines,
        "numbers.jsonl": jsonl(table.drop_columns("text").to_pylist()),
        **{f"a.jsonl.{suffix}": compress(lines) for suffix, compress in COMPRESSORS.items()},
        "a.tar": archive,
        "a.tar.zst": COMPRESSORS["zst"](archive),
        "a.mds": samples,
        "a.mds.zstd": COMPRESSORS["zst"](samples),
        "a.npy": npy(np.arange(count * 4).reshape(count, 4)),
        "llmc.bin": llmc(np.concatenate(tokens)),
    }


def saved(folder, name, data):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path
