import json

import pyarrow as pa
import pytest

import streamload as sl
from streamload.formats.delimited import file as delimited
from tests.formats.shards import arrow, jsonl, load, parquet, saved

TABLES = {"parquet": parquet, "arrow": arrow, "arrows": lambda table: arrow(table, opener=pa.ipc.new_stream)}
WRITERS = {
    **TABLES,
    "jsonl": lambda table: jsonl(table.to_pylist()),
    "csv": lambda table: "".join(
        ["speaker,n\n", *(f"{'' if each is None else each},1\n" for each in table["speaker"].to_pylist())]
    ).encode(),
}


def shards(folder, suffix, *columns):
    for number, column in enumerate(columns):
        saved(folder, f"{number:03}.{suffix}", WRITERS[suffix](pa.table({"speaker": column})))
    return folder


def rows(data, **options):
    with sl.Loader(data, batch_size=4, collate=list, **options) as loader:
        return [sample for batch in loader for sample in batch]


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("other", ["p7", "007"])
def test_a_key_with_two_types_is_never_on_both_sides(tmp_path, suffix, other):
    folder = shards(tmp_path, suffix, pa.array([None], pa.float64()), [100, 101] * 20, ["100", other] * 20)
    for side in sl.read(folder, on_error="skip").split(0.5, by="speaker"):
        with pytest.raises(sl.FieldError, match=r"'speaker' holds (?=.*numbers in \S*001)(?=.*text in \S*002)"):
            rows(side, shuffle=other == "p7")


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_rank_that_meets_only_one_of_the_types_finds_the_conflict(tmp_path, suffix):
    folder = shards(tmp_path, suffix, [100] * 40, ["100", "p7"] * 9)
    data = sl.read(folder).split(0.5, by="speaker")[0]
    with pytest.raises(sl.FieldError, match=r"'speaker' holds numbers in .*000\."):
        rows(data, ranks=sl.Ranks(7, 8, uneven="exact"))


def test_a_type_for_the_csv_column_is_the_way_on(tmp_path):
    folder = shards(tmp_path, "csv", range(100, 120), [*map(str, range(100, 120)), "p7"])
    with pytest.raises(sl.FieldError, match=r"""csv={"types": {'speaker': str}}"""):
        load(folder)
    assert len(load(folder, columns=["n"])) == 41
    sides = sl.read(folder, csv={"types": {"speaker": str}}).split(0.5, by="speaker")
    one, other = ({sample["speaker"] for sample in rows(side)} for side in sides)
    assert one.isdisjoint(other)
    assert len(one | other) == 21


def test_a_csv_column_that_begins_empty_has_one_type_too(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_HEAD", 100)
    with pytest.raises(sl.FieldError, match=r"holds numbers in .*000\.csv, and text in .*001\.csv"):
        load(shards(tmp_path, "csv", [None] * 99 + [100], ["100", "p7"]))
    with pytest.raises(sl.FieldError, match=r"holds numbers in .*000\.csv, and text in it too"):
        load(shards(tmp_path, "csv", [None] * 99 + ["100", "p7"], [None]))


@pytest.mark.parametrize("suffix", WRITERS)
def test_widths_fractions_and_nulls_are_no_conflict(tmp_path, suffix):
    columns = pa.array([None], pa.string()), pa.array([1], pa.int8()), [2], [2.5], [None], pa.array([None], pa.string())
    assert [row["speaker"] for row in load(shards(tmp_path, suffix, *columns))] == [None, 1, 2, 2.5, None, None]


@pytest.mark.filterwarnings("ignore:this side of the split has no sample")
def test_a_json_field_may_hold_anything_unless_a_split_goes_by_it(tmp_path):
    data = sl.read(shards(tmp_path, "jsonl", [100], ["100"]))
    assert rows(data) == [{"speaker": 100}, {"speaker": "100"}]
    mended = data.map(lambda sample: {"speaker": str(sample["speaker"])})
    assert sorted(len(rows(side)) for side in mended.split(0.5, by="speaker")) == [0, 2]
    with pytest.raises(sl.FieldError, match=r"'speaker' holds numbers.*map it to one type"):
        rows(sl.read(shards(tmp_path, "jsonl", [100], ["p7"])).split(0.5, by="speaker")[0])


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_key_may_be_a_member_of_a_column(tmp_path, suffix):
    data = sl.read(shards(tmp_path, suffix, [{"id": 100}], [{"id": "100"}]))
    with pytest.raises(sl.FieldError, match=r"'speaker\.id' holds numbers"):
        rows(data.split(0.5, by="speaker.id")[0])


NESTINGS = {
    "x": (0, lambda label: label),
    "x in a list": ([0], lambda label: {"_type": "List", "feature": label}),
    "x.kind": ([{"kind": 0}], lambda label: [{"kind": label}]),
    "x.kind in a sequence": ({"kind": [0]}, lambda label: {"_type": "Sequence", "feature": {"kind": label}}),
}


def labelled(folder, name, names, nesting="x"):
    value, wrap = NESTINGS[nesting]
    note = {"info": {"features": {"x": wrap({"_type": "ClassLabel", "names": names})}}}
    table = pa.table({"x": [value] * 8, "n": range(8)}, metadata={"huggingface": json.dumps(note)})
    return saved(folder, name, TABLES[name.partition(".")[2]](table))


@pytest.mark.parametrize("suffix", TABLES)
@pytest.mark.parametrize("nesting", NESTINGS)
def test_class_labels_in_another_order_are_refused_where_they_are_read(tmp_path, suffix, nesting):
    labelled(tmp_path, f"a.{suffix}", ["cat", "dog"], nesting)
    labelled(tmp_path, f"b.{suffix}", ["cat", "dog", "eel"], nesting)
    assert len(load(tmp_path)) == 16
    labelled(tmp_path, f"c.{suffix}", ["dog", "cat"], nesting)
    message = rf"names of '{nesting.split()[0]}' differ: 0 is 'cat' in .*a\.{suffix}, and 'dog' in .*c\.{suffix}"
    with pytest.raises(sl.FieldError, match=message):
        rows(sl.read(tmp_path, on_error="skip"), ranks=sl.Ranks(2, 3, uneven="exact"))
    assert len(load(tmp_path, columns=["n"])) == 24


def test_class_labels_are_compared_among_many_shards(tmp_path):
    for number in range(140):
        labelled(tmp_path, f"{number:03}.parquet", ["dog", "cat"] if number >= 70 else ["cat", "dog"])
    with pytest.raises(sl.FieldError, match=r"'cat' in .*000\.parquet"):
        rows(sl.read(tmp_path), ranks=sl.Ranks(3, 4, uneven="exact"))


def test_the_sources_of_a_mix_must_agree_in_class_labels_unless_one_is_mapped(tmp_path):
    one, other = (
        sl.read(labelled(tmp_path, "a.parquet", ["cat", "dog"])),
        sl.read(labelled(tmp_path, "b.arrow", ["dog", "cat"])),
    )
    mixed = sl.mix([one, other], weights=[1, 1])
    for data in (mixed, mixed.map(dict), mixed.rename({"x": "label"})):
        with pytest.raises(sl.FieldError, match=r"ClassLabel names(?=.*a\.parquet)(?=.*b\.arrow)"):
            rows(data)
    assert rows(mixed.select("n"))
    turned = other.map(lambda sample: {**sample, "x": 1 - sample["x"]})
    assert {sample["x"] for sample in rows(sl.mix([one, turned], weights=[1, 1]))} == {0, 1}
