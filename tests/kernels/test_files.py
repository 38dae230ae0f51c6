import os

import pytest

import streamload as sl
from streamload.storage.local import LocalFile, entry

CONTENT = bytes(range(256)) * 4


@pytest.fixture
def path(tmp_path, kernel):
    (found := tmp_path / "größe.bin").write_bytes(CONTENT)
    return found


@pytest.mark.parametrize(("start", "stop"), [(0, 1024), (3, 700), (1000, 5000), (1024, 1030), (9000, 9001), (5, 5)])
def test_a_read_gives_the_bytes_that_the_file_has_in_the_range(path, start, stop):
    assert LocalFile(entry(str(path))).read(start, stop) == CONTENT[start:stop]


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 100), lambda path: os.utime(path, ns=(1, 1))])
def test_a_file_that_has_changed_is_refused(path, change):
    file = LocalFile(entry(str(path)))
    change(path)
    with pytest.raises(sl.StorageError, match="changed while it was being read"):
        file.read(0, 10)


def test_a_file_that_is_gone_is_named(path):
    file = LocalFile(entry(str(path)))
    path.unlink()
    with pytest.raises(sl.NotFoundError, match=r"größe\.bin: No such file"):
        file.read(0, 10)


@pytest.mark.parametrize("ranges", [[], [(9, 20), (0, 3), (3, 3), (1000, 1024)], [(5, 8), (1020, 1030)]])
def test_several_ranges_come_in_the_order_asked_for(path, ranges):
    assert LocalFile(entry(str(path))).read_many(ranges) == [CONTENT[start:stop] for start, stop in ranges]
