"""The native parser of a record batch's metadata, against the plain one."""

import numpy as np
import pyarrow as pa
import pytest

from streamload.formats.arrow.messages import MAGIC, parse_footer, parse_message
from streamload.kernels import extension

pytestmark = pytest.mark.skipif(not extension.available(), reason="needs the native kernel")


def metadata(codec):
    table, sink = pa.table({"a": [[1, 2], None, []], "b": ["x", "yz", ""]}), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
        writer.write_table(table)
    data = sink.getvalue().to_pybytes()
    end = len(data) - len(MAGIC) - 4
    (extent,) = parse_footer(data[end - int.from_bytes(data[end:][:4], "little") : end], len(data)).batches
    return data[extent.start : extent.body]


def plain(data):
    message = parse_message(data)
    return message.body, tuple(message.batch)


@pytest.mark.parametrize("codec", [None, "lz4", "zstd"])
def test_it_gives_what_the_plain_parser_does_or_leaves_the_message_to_that(codec):
    sound, rng, parsed = metadata(codec), np.random.default_rng(0), 0
    assert extension.native.arrow_batch(sound) == plain(sound)
    changed = [
        sound[:place] + bytes([value]) + sound[place + 1 :]
        for place in range(len(sound))
        for value in (0, 1, 127, 255, *rng.integers(256, size=8).tolist())
    ]
    for data in [*changed, *(sound[:size] for size in range(len(sound)))]:
        if found := extension.native.arrow_batch(data):
            assert found == plain(data)
            parsed += 1
    assert 0 < parsed < len(changed)
