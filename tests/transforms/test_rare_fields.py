"""`rename` finds a stored field that the first blocks lack."""

import gzip

import pytest

import streamload as sl

LINES = b'{"text": "%s"}\n' % (b"x" * 1000) * 3000 + b'{"text": "", "z": 1}\n'


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_field_that_first_comes_late_is_renamed(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(LINES) if name.endswith("gz") else LINES)
    data = sl.read(tmp_path / name)
    for renamed in (data.rename({"z": "y"}), data.filter(bool).rename({"z": "w"}).rename({"w": "y"})):
        *_, before, last = renamed
        assert (list(before), last) == (["text"], {"text": "", "y": 1})
        assert list(sl.Loader(renamed, batch_size=8))[-1]["y"] == [1]
    with pytest.raises(sl.FieldError, match="there is no field 'typo'"):
        data.rename({"typo": "y"}).head(1)
