import csv
import io
import random

import numpy as np
import pytest

import streamload as sl
from streamload.formats.delimited import file as delimited
from tests.formats.shards import COMPRESSORS, MemoryFile, chunks, decoded, exact, saved, shard_at

TEXTS = ["plain", 'say "hi", ok', "two\nlines", '"Whole"', "tab\there", 'end"', "NA", "", "a\r\n\nb", "é;|", "c:\\"]
SAMPLES = [{"id": row, "text": TEXTS[row % len(TEXTS)], "score": row / 4} for row in range(66)]
WAYS_TO_READ = [{}, {"block_bytes": 256}, {"block_bytes": 256, "split_lines": True}]


def written(samples, **options):
    writer = csv.DictWriter(buffer := io.StringIO(), samples[0], **options)
    writer.writeheader()
    writer.writerows(samples)
    return buffer.getvalue().encode()


def shard_of(folder, name, data):
    return shard_at(saved(folder, name, data))


def rows(folder, name, data, **options):
    """The samples, which must be the same from one chunk, from many, and from stretches."""
    first, *others = (decoded(shard_of(folder, name, data), **way, **options) for way in WAYS_TO_READ)
    assert exact(others) == exact([first, first])
    return first


SAVED_AS = {
    "a.csv": written(SAMPLES),
    "newlines.csv": written(SAMPLES, lineterminator="\n")[:-1],
    "quoted.csv": written(SAMPLES, quoting=csv.QUOTE_ALL),
    "blank lines.csv": b"\n" + written(SAMPLES, lineterminator="\r\n\r\n"),
    "excel.csv": b"\xef\xbb\xbfsep=;\r\n" + written(SAMPLES, delimiter=";"),
    "semicolons.csv": written(SAMPLES, delimiter=";"),
    "tabs.csv": written(SAMPLES, delimiter="\t"),
    "a.tsv": written(SAMPLES, delimiter="\t"),
    "commas.tsv": written(SAMPLES),
    "a.csv.gz": COMPRESSORS["gz"](written(SAMPLES)),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_the_way_a_table_was_saved_changes_nothing(tmp_path, name):
    assert exact(rows(tmp_path, name, SAVED_AS[name])) == exact(SAMPLES)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "007", "+12"], ["1", "007", "+12"]),
        (["1", "2.5", "1e-3", "-inf"], [1.0, 2.5, 0.001, float("-inf")]),
        (["1", "", "NA", " 4"], [1, None, None, 4]),
        (["NA", "nan", "", "null"], ["NA", "nan", "", "null"]),
        (["2024-01-02", "2024-01-03"], ["2024-01-02", "2024-01-03"]),
        (["True", "false", ""], [True, False, None]),
        (["0.5", str(2**63 + 1)], [0.5, 2**63 + 1]),
        (["", ""], [None, None]),
        (['5" nail', 'a "b" c'], ['5" nail', 'a "b" c']),
        ([r'"say \"hi\", ok"', r'"a\\b,"', r"c\d", r'"end\""'], ['say "hi", ok', "a\\b,", "c\\d", 'end"']),
    ],
    ids=repr,
)
def test_cells_keep_their_values(tmp_path, cells, values):
    data = "key,value\n" + "".join(f"k,{cell}\n" for cell in cells for _ in range(40))
    assert exact([row["value"] for row in rows(tmp_path, "a.csv", data.encode())[::40]]) == exact(values)


def test_a_fraction_or_a_first_value_may_come_after_the_kinds_were_settled(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_HEAD", 100)
    late = rows(tmp_path, "a.csv", b"n,code,sparse\n" + b"1,007,\n" * 99 + b"2.5,12,4\nNA,1,3\n3,,\n")[-3:]
    assert exact([list(row.values()) for row in late]) == exact([[2.5, "12", 4], [None, "1", 3], [3, "", None]])


@pytest.mark.parametrize("head", [60, 1 << 20])
def test_quotes_in_tsv_are_text_or_quoting_as_the_writer_meant(tmp_path, monkeypatch, head):
    monkeypatch.setattr(delimited, "_HEAD", head)
    sentences = ["plain"] * 9 + ['"Never closes', 'closes"', '"Whole."', '"Hello," she said.', '"Open'] * 9
    samples = [{"sentence": sentence, "votes": 2} for sentence in sentences]
    data = "sentence\tvotes\n" + "".join(f"{sentence}\t2\n" for sentence in sentences)
    assert rows(tmp_path, "voice.tsv", data.encode()) == samples
    samples = [{"id": 1, "text": "plain", "score": 0.5}] * 9 + SAMPLES
    assert rows(tmp_path, "pandas.tsv", written(samples, delimiter="\t")) == samples


def test_columns_without_a_name_of_their_own_get_one(tmp_path):
    assert rows(tmp_path, "a.csv", b",a, a,a.1,a \n0,1,2,3,4\n") == [
        {"Unnamed: 0": 0, "a": 1, "a.2": 2, "a.1": 3, "a.3": 4}
    ]


@pytest.mark.parametrize("data", [b"", b"\n", b"a,b", b"a,b\n\n"])
def test_a_table_may_be_empty(tmp_path, data):
    assert rows(tmp_path, "a.csv", data) == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"Sales of 2024\n\n" + written(SAMPLES), "title"),
        (b"Sales, by day\n" + written(SAMPLES), "title"),
        (b"Sales,,\n" + written(SAMPLES), "title"),
        (b"Sales\n" + written(SAMPLES, delimiter=";"), "title"),
        (b"Who,,,What,\na,b,c,d,e\n1,2,3,4,5\n", "title"),
        (b"3,a\n4,b\n", "no header"),
        (b"a;b\n1,5;2\n", "'1,5' in the column 'a'"),
        ("a;b\n1\xa0234,5;2\n".encode(), "234,5' in the column 'a'"),
        (b"a,b\r1,2\r", "carriage returns"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-16"),
    ],
    ids=range(10),
)
def test_a_file_that_would_be_misread_is_refused_even_when_skipping(tmp_path, data, cause):
    with pytest.raises(sl.ShardError, match=rf"a\.csv.*{cause}"):
        decoded(shard_of(tmp_path, "a.csv", data), skip=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"1,a", "2 cells"),
        (b"1,a,b,c", "4 cells"),
        (b"id,text,score\r", "repeats the header"),
        (b'1,"never closes,2', "does not close"),
        (b"1,caf\xe9,2", "not UTF-8"),
        (b"1," + b"a" * 150 + b",2", r"Limits\(sample="),
    ],
    ids=range(6),
)
def test_a_bad_row_is_named_or_skipped(tmp_path, line, cause):
    clean, limits = written(SAMPLES), sl.Limits(sample=100)
    data, number = clean + line + b"\n" + clean.partition(b"\n")[2], clean.count(b"\n") + 1
    for way in WAYS_TO_READ:
        with pytest.raises(sl.ShardError, match=rf"a\.csv, line {number}: .*{cause}"):
            decoded(shard_of(tmp_path, "a.csv", data), limits=limits, **way)
    assert rows(tmp_path, "a.csv", data, skip=True, limits=limits) == SAMPLES * 2


def test_only_the_columns_asked_for_are_read(tmp_path):
    assert rows(tmp_path, "a.csv", b"a,b,c\n1,caf\xe9,3\n", columns=("c", "a")) == [{"c": 3, "a": 1}]
    with pytest.raises(sl.FieldError, match="it has 'a', 'b'"):
        rows(tmp_path, "a.csv", b"a,b\n1,2\n", columns=("c",))


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_any_text_that_pythons_writer_quotes_comes_back(tmp_path, name, separator):
    rng = random.Random(name)
    for _ in range(5):
        texts = ["".join(rng.choices('ab",\t\n\\ ', k=rng.choice([0, 3, 3, 300]))) for _ in range(12)]
        samples = [{"a": f"x{text}", "b": '"' * rng.randrange(3) + "y"} for text in texts]
        assert rows(tmp_path, name, written(samples, delimiter=separator)) == samples


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt"])
def test_chunks_depend_on_the_bytes_alone_and_stretches_are_many(tmp_path, name):
    shard = shard_of(tmp_path, name, written(SAMPLES))
    cuts = [
        [(chunk.end, chunk.decode().numbers.tolist()) for chunk in chunks(shard, file, block_bytes=256)]
        for file in (MemoryFile(shard.entry, piece=7), MemoryFile(shard.entry))
    ]
    assert cuts[0] == cuts[1]
    stretches = list(chunks(shard, block_bytes=256, split_lines=True))
    assert [chunk.end for chunk in stretches[:4]] == [1.0] * 4
    numbers = np.concatenate([chunk.decode().numbers for chunk in stretches]).tolist()
    assert numbers == [number for _, own in cuts[0] for number in own] == list(range(len(numbers)))


@pytest.mark.parametrize(("start", "ending", "end"), [(b"", b"\n", b"\n"), (b"\xef\xbb\xbf", b"\r\n", b"")])
def test_each_line_of_text_is_a_sample(tmp_path, start, ending, end):
    lines = ["", " a ", '"b,c', "d\u2028e\x0c", "007"] * 50
    data = start + ending.join(line.encode() for line in lines) + end
    assert rows(tmp_path, "a.txt", data) == [{"text": line} for line in lines]


def test_a_bad_line_of_text_is_named_or_skipped(tmp_path):
    with pytest.raises(sl.ShardError, match="line 2: it is not UTF-8"):
        rows(tmp_path, "a.txt", b"a\ncaf\xe9\nb\n")
    data = b"a\ncaf\xe9\n" + b"x" * 20 + b"\nb\n"
    assert rows(tmp_path, "a.txt", data, skip=True, limits=sl.Limits(sample=9)) == [{"text": "a"}, {"text": "b"}]
