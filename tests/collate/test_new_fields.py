"""A field that only later rows have is delivered."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamload as sl
from tests.support import batches, through_json, write

ROWS = [{"id": i} | ({"extra": i} if 200 <= i < 400 else {}) for i in range(600)]


def shards(folder, format):
    for number in range(3):
        part = ROWS[200 * number :][:200]
        if format == "parquet":
            pq.write_table(pa.Table.from_pylist(part), folder / f"{number}.parquet", row_group_size=20)
        else:
            lines = [part[0], *(row.values() for row in part)]
            (folder / f"{number}.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return sl.read(folder)


KINDS = {
    "jsonl": lambda folder: sl.read(write(folder, ROWS, "jsonl", shards=1)),
    "parquet": lambda folder: shards(folder, "parquet"),
    "csv": lambda folder: shards(folder, "csv"),
    "list": lambda folder: ROWS,
    "nested": lambda folder: [{"inner": row} for row in ROWS],
    "map": lambda folder: sl.wrap(range(600)).map(ROWS.__getitem__),
    "late map": lambda folder: sl.wrap(range(600)).map(ROWS.__getitem__, late=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_batches_have_it_from_where_it_appears_and_resume(tmp_path, kind):
    data = KINDS[kind](tmp_path)

    def make():
        return sl.Loader(data, batch_size=10, pool=2000)

    whole = batches(make())
    extras = [batch.get("inner", batch).get("extra") for batch in whole]
    first = next(step for step, extra in enumerate(extras) if extra)
    assert 0 < first <= 20
    assert [value for extra in extras[first:] for value in extra] == [row.get("extra") for row in ROWS[10 * first :]]
    for step in (first, 21, 50):
        batches(loader := make(), step)
        (restored := make()).load_state_dict(through_json(loader.state_dict()))
        assert repr(batches(restored)) == repr(whole[step:])


def test_a_late_field_that_a_whole_batch_lacks_is_none_there():
    data = sl.wrap([{"id": 0, "x": 1}, {"id": 1}, {"id": 2, "x": 3}]).map(dict, late=True)
    assert [list(batch["x"]) for batch in sl.Loader(data, batch_size=1)] == [[1], [None], [3]]
