"""The extension reads tar's headers as the plain Python does, also when they are damaged."""

import tarfile

from hypothesis import given, settings
from hypothesis import strategies as st

from streamload.kernels import extension, reference
from tests.formats.shards import tar
from tests.kernels.test_parquet_runs import exactly
from tests.support import needs_kernel

pytestmark = needs_kernel
NAMES = st.lists(st.sampled_from(["a", "B", "É", "\udcff", ".", "/", "_", "__", "long" * 9]), max_size=7).map("".join)


@settings(max_examples=300)
@given(
    names=st.lists(NAMES, min_size=1, max_size=4),
    format=st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    size=st.none() | st.lists(st.sampled_from(b"\0\x80\xff \t01178"), min_size=12, max_size=12),
    folder=st.sampled_from([b"", b"folder", b"f" * 155]),
    summed=st.booleans(),
    cut=st.integers(0, 2000),
)
def test_tar_headers_are_read_alike(names, format, size, folder, summed, cut):
    data = bytearray(tar([(name, b"x" * 200 * row) for row, name in enumerate(names)], format))
    data[124:136], data[345 : 345 + len(folder)] = size or data[124:136], folder
    if summed:
        data[148:156] = b"%06o\0 " % tarfile.calc_chksums(data[:512])[0]
    data = exactly(data[: max(0, len(data) - cut)]).data
    assert extension.native.tar_headers(data, 0, 4000) == reference.tar_headers(data, 0, 4000)


@settings(max_examples=500)
@given(keys=st.lists(NAMES, min_size=1, max_size=3), data=st.data())
def test_tar_members_are_grouped_alike(keys, data):
    names = data.draw(st.lists(st.tuples(st.sampled_from(keys), NAMES).map(".".join) | NAMES))
    members = [(0, name, 1000 + place, place) for place, name in enumerate(names)]
    assert extension.native.group_tar_members(members) == reference.group_tar_members(members)
