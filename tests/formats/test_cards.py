"""The `configs` of Hugging Face data set cards."""

import pytest
import yaml

import streamload as sl
from tests.formats.layouts import made, names
from tests.formats.shards import load, saved


def card(folder, *configs):
    configs = [{"config_name": "default", **each} for each in configs]
    text = f"---\n{yaml.safe_dump({'configs': configs})}---\n# A card\n"
    saved(folder, "README.md", text.replace("\n", "\r\n").encode("utf-8-sig"))
    return folder


def by_split(**paths):
    return [{"split": split, "path": path} for split, path in paths.items()]


def test_a_card_gives_its_default_configuration(tmp_path):
    made(tmp_path, "main/a.parquet", "main/b.jsonl", "main/stats.parquet", "small/a.parquet")
    main = {"data_files": by_split(train="main/a*", held=["main/b.jsonl"])}
    small = {"config_name": "small", "data_files": "small/**"}
    assert names(card(tmp_path, main, small), split="held") == ["main/b.jsonl"]
    assert names(tmp_path, split="all") == ["main/a.parquet", "main/b.jsonl"]
    with pytest.raises(ValueError, match="has the splits train, held"):
        sl.read(tmp_path)
    with pytest.raises(sl.StreamloadError, match=r"no default: main \(main/a.parquet\), small"):
        sl.read(card(tmp_path, {**main, "config_name": "main"}, small), split="train")
    (tmp_path / "small/a.parquet").unlink()
    assert names(tmp_path, split="train") == ["main/a.parquet"]
    saved(tmp_path, "README.md", b"---\nconfigs: [\n---\n")
    with pytest.raises(sl.StreamloadError, match=r"README\.md cannot be read"):
        sl.read(tmp_path)


@pytest.mark.parametrize("default", [{}, {"config_name": "main", "default": True}])
@pytest.mark.parametrize(("pattern", "message"), [("gone/*", "is missing"), ("main/*", r"main/a\.zip and no shard")])
def test_no_other_configuration_stands_in_for_the_default(tmp_path, default, pattern, message):
    made(tmp_path, "main/a.zip", "small/a.parquet")
    card(tmp_path, {**default, "data_files": pattern}, {"config_name": "small", "data_files": "small/*"})
    with pytest.raises(sl.StreamloadError, match=message):
        sl.read(tmp_path)


def test_each_file_that_a_card_names_is_read_or_is_an_error(tmp_path):
    files = ["_a.jsonl", "b.csv", "c.json", "d/_0.parquet", "license.txt", "metadata.jsonl"]
    made(tmp_path, *files, "d/_SUCCESS", "d/.0.parquet", "e/a.parquet", "e/b.zip")
    assert names(card(tmp_path, {"data_files": [name.replace("_0.parquet", "*") for name in files]})) == files
    for path, message in (("e/*", r"e/b\.zip, which may hold samples"), ("e/b.zip", "format"), ("f.csv", "missing")):
        with pytest.raises((ValueError, sl.NotFoundError), match=message):
            sl.read(card(tmp_path, {"data_files": ["b.csv", path]}))


def test_a_cards_globs_are_those_of_datasets(tmp_path):
    made(tmp_path, "a.csv", "b/c/d.csv", "__MACOSX/a.csv", ".git/a.csv")
    assert names(card(tmp_path, {"data_files": "**/*.csv"})) == ["a.csv", "b/c/d.csv"]
    assert names(card(tmp_path, {"data_files": "__MACOSX/[!b].csv"})) == ["__MACOSX/a.csv"]
    with pytest.raises(sl.StreamloadError, match="must stand alone between slashes"):
        sl.read(card(tmp_path, {"data_files": "b/**.csv"}))


def test_a_split_that_was_not_downloaded_matters_only_when_it_is_read(tmp_path):
    card(made(tmp_path, "a-00000-of-00009.jsonl"), {"data_files": by_split(train="a-00000-*", test="b-*")})
    assert names(tmp_path, split="train") == ["a-00000-of-00009.jsonl"]
    for split in (None, "all", "test"):
        with pytest.raises(sl.NotFoundError, match=r"b-\* for the split test, which is missing"):
            sl.read(tmp_path, split=split)


@pytest.mark.parametrize(
    "config",
    [
        {"field": "data"},
        {"skiprows": 1},
        {"sample_by": "paragraph"},
        {"columns": ["a"]},
        {"header": None},
        {"header": 0, "names": ["a"]},
        {"encoding": "latin-1"},
        {"a_later_option": 1},
    ],
)
def test_a_key_that_is_not_understood_is_refused(tmp_path, config):
    with pytest.raises(sl.StreamloadError, match=f"the key {next(iter(config))} may change the rows"):
        sl.read(card(made(tmp_path, "a.csv"), config))
    assert names(card(tmp_path, {"description": "Rows"}, {**config, "config_name": "other"})) == ["a.csv"]


LINES = {"train": b'{"a": 0}\n', "test": b'{"a": 1}\n'}
CARDS = [
    ({"data_dir": "training_data"}, {f"training_data/{split}.jsonl": line for split, line in LINES.items()}),
    ({"data_dir": "test"}, {"test/a.jsonl": LINES["train"], "b.jsonl": LINES["test"]}),
    ({"data_dir": "./en/"}, {"en/data/more-00000-of-00001.jsonl": LINES["train"]}),
    ({"column_names": ["a", "b"]}, {"a.csv": b"x,y\nz,w\n"}),
    ({"names": ["a", "b"], "header": None, "sep": "|", "quoting": 3}, {"a.csv": b'"x|y,1\nz"|w,2\n'}),
    ({"delimiter": ";", "quotechar": "'", "encoding": "utf-8"}, {"a.csv": b"a;b,c\n'x;y';z,w\n"}),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("config", "files"), CARDS)
def test_a_card_gives_the_rows_that_datasets_gives(tmp_path, monkeypatch, config, files):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = card(tmp_path / "set", config)
    for name, content in files.items():
        saved(folder, name, content)
    saved(folder, "README.md", (folder / "README.md").read_text("utf-8-sig").encode())
    expected = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))
    assert {split: load(folder, split=split) for split in expected} == {
        split: list(rows) for split, rows in expected.items()
    }


def test_names_from_the_data_stay_text_in_errors(tmp_path):
    name = "a\x1b]0;title\x07\x9b"
    card(made(tmp_path / "card", "a.jsonl", "b.jsonl"), {"data_files": {name: "a.jsonl", "train": "b.jsonl"}})
    made(tmp_path / "twins", f"{name}.jsonl", f"{name}.parquet")
    made(tmp_path / "photos", f"{name}.jpg", "cat/1.jpg")
    for call in (
        lambda: sl.read(tmp_path / "card"),
        lambda: sl.read(tmp_path / "card", split="other"),
        lambda: sl.read(tmp_path / "twins"),
        lambda: sl.files(tmp_path / "photos", label="top"),
    ):
        with pytest.raises(ValueError, match=r"a\\x1b\]0;title\\x07\\x9b"):
            call()
