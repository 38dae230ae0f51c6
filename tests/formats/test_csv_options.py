import csv
import io

import pytest

import streamload as sl
from streamload.formats.delimited import file as delimited
from tests.formats.shards import exact, load, saved

WITHOUT_A_HEADER = [
    "clips/0.flac,texts/0.txt\nclips/1.flac,texts/1.txt\n",
    "clips/0.flac,texts/0.txt\n",
    "ham,Go on\nspam,Win 100\nham,Ok\n",
    "ham,Go on\n" + "".join(f"ham,line {row}\n" for row in range(99)),
    "".join(f"{'abcdefghij'[row % 10]}{'klmnopqrst'[row // 10 % 10]},{'x' * row}y\n" for row in range(400)),
    "cat.jpg,cat\ndog.jpg,dog\n",
    "https://example.com/a,a cat\nhttps://example.com/b,a dog\n",
    "utt1,hello\nutt2,good day\n",
    "007,Bond\n008,Bill\n",
    "2019,dry\n2020,wet\n",
    "2024-01-02,dry\n2024-01-03,wet\n",
    "d41d8cd98f00,dry\n9e107d9d372b,wet\ne4d909c290d0,icy\n",
    "what is the capital of France,it is Paris\nwho wrote the play Hamlet,Shakespeare did\n",
    "true,dry\nfalse,wet\n",
    "NA,a/b.wav\n3,a/c.wav\n",
    "0,1\n0,2\n1,2\n",
    "Good morning.,Guten Morgen.\nWho are you?,Wer bist du?\n",
    'LJ001-0001|Printing, in the "only" sense\nLJ001-0002|"Modern," he said\n',
]
HEADERS = [
    "path,text\nclips/0.flac,texts/0.txt\n",
    "v1,v2\nham,Go on\nham,Ok\n",
    "sentence1,sentence2\nA man sings.,2 men sing.\n",
    "audio.path,meta.url\na.wav,https://example.com/a\n",
    "image1,image2\nimage1.jpg,image2.jpg\n",
    "user_id,city/state\njohn_doe,Austin/TX\n",
    "word,count\nword,3\nthe,9\n",
    "word,meaning\nword,x\n" + "".join(f"{'w' * row},x\n" for row in range(1, 99)),
    "country,2019,2020\nChad,..,3\nPeru,4,5\n",
    "0,1\n0.5,1.5\n",
    ",0\n0,0\n1,1\n",
    "Timestamp,What do you like?\n2024/01/02 10:00,I like tea.\n",
    "path,text\n",
    "text,spam\nBuy now,spam\nSee you,ham\n",
]


@pytest.mark.parametrize("text", WITHOUT_A_HEADER, ids=lambda text: text[:12])
def test_a_first_line_that_is_a_sample_is_never_lost(tmp_path, text):
    path = saved(tmp_path, "a.csv", text.encode())
    with pytest.raises(sl.ShardError, match=r'a\.csv.*no header.*csv={"names"'):
        load(path)
    rows = load(path, csv={"names": ["a", "b"], "types": {"a": str, "b": str}})
    assert [list(row.values()) for row in rows] == [line.split(",|"["|" in text]) for line in text.splitlines()]


@pytest.mark.parametrize("text", HEADERS, ids=lambda text: text[:12])
def test_an_ordinary_header_needs_no_options(tmp_path, text):
    assert len(load(saved(tmp_path, "a.csv", text.encode()))) == text.count("\n") - 1


@pytest.mark.parametrize("options", [{"csv": {"types": {"type": str}}}, {"columns": ["type", "note"]}])
def test_naming_a_column_confirms_a_header_that_looks_like_a_sample(tmp_path, options):
    path = saved(tmp_path, "a.csv", b"type,note\ntype,a\nkind,b\n")
    with pytest.raises(sl.ShardError, match=r"""{"types": {'type': str}}"""):
        load(path)
    assert load(path, **options) == [{"type": "type", "note": "a"}, {"type": "kind", "note": "b"}]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("options", [{}, {"separator": "|", "quote": None}])
@pytest.mark.parametrize("header", ["", "id|text|plain\n"])
def test_quotes_are_text_in_a_file_with_bars(tmp_path, header, options, shuffle):
    texts = ['"Hello," she said', '"Never closes', 'closes"', '"Whole"', 'a, "b", c'] * 20
    samples = [{"id": f"LJ{row:03}", "text": text, "plain": text} for row, text in enumerate(texts)]
    path = saved(tmp_path, "a.csv", (header + "".join("|".join(each.values()) + "\n" for each in samples)).encode())
    data = sl.read(path, csv=options if header else {**options, "names": list(samples[0])})
    [batch] = sl.Loader(data, batch_size=100, shuffle=shuffle, collate=list)
    assert sorted(batch, key=lambda sample: sample["id"]) == samples


def test_a_file_without_a_header_is_noticed_beside_one_that_has_it(tmp_path):
    saved(tmp_path, "a.csv", b"text,label\nhello you,pos\n")
    saved(tmp_path, "b.csv", b"so bad,neg\nnice one,pos\n")
    with pytest.raises(sl.FieldError, match="no column in common, so one may lack its header"):
        load(tmp_path)


def test_a_quote_does_not_join_whole_rows_of_a_file_with_bars(tmp_path):
    rows = load(saved(tmp_path, "a.csv", b'id|text\na|"Hello\nb|goodbye"\nc|fine\n'))
    assert [row["text"] for row in rows] == ['"Hello', 'goodbye"', "fine"]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("options", [{}, {"separator": "^", "quote": "'"}, {"separator": " ", "quote": "]"}])
def test_any_separator_and_quote_may_be_given(tmp_path, options, quoting):
    rows = [[f"a{mark}b{mark}", f"{mark}\n"] for mark in "\"'|^ ],"]
    marks = {"delimiter": options.get("separator", "|"), "quotechar": options.get("quote", '"')}
    csv.writer(buffer := io.StringIO(), quoting=quoting, **marks).writerows(rows)
    found = load(saved(tmp_path, "a.csv", buffer.getvalue().encode()), csv={"names": ["x", "y"], **options})
    assert [list(row.values()) for row in found] == rows


def test_given_types_hold_for_every_cell_and_every_file(tmp_path):
    saved(tmp_path, "a.csv", b"id,n,x,flag\n0,,,\n")
    saved(tmp_path, "b.csv", b"id,n,x,flag\n1,007,1,0\n2,3.0,NA,True\n")
    assert exact(load(tmp_path, csv={"types": {"id": str, "n": int, "x": float, "flag": bool}})) == exact(
        [
            {"id": "0", "n": None, "x": None, "flag": None},
            {"id": "1", "n": 7, "x": 1.0, "flag": False},
            {"id": "2", "n": 3, "x": None, "flag": True},
        ]
    )
    with pytest.raises(sl.FieldError, match=r"b\.csv, line 3: 'True' does not fit the column 'flag'"):
        load(tmp_path, csv={"types": {"flag": int}})
    with pytest.raises(sl.FieldError, match="gives a type to 'ID'"):
        load(tmp_path, csv={"types": {"ID": str}})


@pytest.mark.parametrize(("early", "late"), [("100", "p7"), ("100", "007"), ("0.5", "high"), ("true", "maybe")])
def test_a_late_cell_of_another_type_is_an_error_even_when_skipping(tmp_path, monkeypatch, early, late):
    monkeypatch.setattr(delimited, "_HEAD", 100)
    path = saved(tmp_path, "a.csv", ("speaker\n" + f"{early}\n" * 99 + f"{late}\n").encode())
    with pytest.raises(sl.FieldError, match=rf'a\.csv, line 101: \'{late}\' .*\'speaker\'.*csv={{"types"'):
        load(path, on_error="skip")
    assert load(path, csv={"types": {"speaker": str}})[-2:] == [{"speaker": early}, {"speaker": late}]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sep": ";"}, TypeError, "any of the keys 'names'"),
        ({"names": "a,b"}, TypeError, "list of strings"),
        ({"names": ["a", "a"]}, ValueError, "only once"),
        ({"separator": "::"}, ValueError, "one ASCII character"),
        ({"quote": ""}, ValueError, "one ASCII character"),
        ({"types": {"a": list}}, TypeError, "str, int, float or bool"),
        ({"names": ["a", "b"]}, sl.ShardError, "has a header"),
        ({"names": ["x", "y", "z"]}, sl.ShardError, "2 cells, and there are 3 columns"),
    ],
)
def test_wrong_options_are_named(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        load(saved(tmp_path, "a.csv", b"a,b\nc,d\n"), csv=options)


def test_options_for_other_formats_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r'a\.txt is not read as CSV.*format="csv"'):
        sl.read(saved(tmp_path, "a.txt", b"a|b\n"), csv={"separator": "|"})
