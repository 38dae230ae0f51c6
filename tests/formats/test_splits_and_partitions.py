import glob
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import streamload as sl
from streamload.cli import main
from streamload.formats.discovery.discover import discover
from streamload.storage.store import Store
from tests.formats.layouts import found, made, names
from tests.formats.shards import load, saved

SNAPSHOT = "snapshots/" + "a1" * 20


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["data/train-00000-of-00001-1f.parquet"], "test_sft": ["data/test_sft-00000-of-00001.parquet"]},
        {"train": ["en/train-00000-of-00001.parquet"], "extra": ["en/extra-00000-of-00001.parquet"]},
        {"train": ["train/test.jsonl"], "validation": ["a/dev-clean/x.jsonl"], "test": ["my_eval/x.jsonl"]},
        {"train": ["a_train1.jsonl", "training.jsonl"], "validation": ["c4-val.0.json.gz"]},
        {"train": ["train/data-00000-of-00001.arrow"], "test": ["test/data-00000-of-00001.arrow"]},
        {"train": ["train.parquet"], "test": ["test.csv"], "holdout": ["held_out.json"]},
        {"train": ["TRAIN/a.tar"], "test": ["Testing/a.tar"]},
        {"train": ["train/a.jsonl"], "test": ["test.jsonl"]},
        {"train": ["data/train-00000-of-00001.parquet"], "test": ["test.parquet"]},
        {"train": ["training_data/train.jsonl"], "test": ["training_data/test.jsonl"]},
        {"train": ["eval_train.txt"], "test": ["eval_test.txt"]},
        {"train": ["train.jsonl"], "train+validation": ["train_val.jsonl"]},
        {"train": ["subset=train/a.parquet"], "test": ["subset=test/a.parquet"]},
        {"train": ["wiki train.txt"], "test": ["wiki test.txt"]},
    ],
)
def test_names_tell_the_split(tmp_path, splits):
    folder = made(tmp_path / "test", *(name for each in splits.values() for name in each))
    for path in (folder, folder / "**/*"):
        assert {split: names(path, split=split) for split in splits} == splits
        assert names(path, split="all") == sorted(name for each in splits.values() for name in each)
        with pytest.raises(ValueError, match='Choose one with split=, or give split="all"') as several:
            sl.read(path)
        with pytest.raises(ValueError, match="no split 'other'") as error:
            names(path, split="other")
        assert all(split in str(several.value) and split in str(error.value) for split in splits)


@pytest.mark.parametrize(
    ("held", "others"),
    [
        ("test.jsonl", "part-0.jsonl part-1.jsonl part-2.jsonl"),
        ("corpus_test.txt", "corpus_1.txt corpus_2.txt"),
        ("test_images/a.tar", "a/a.tar b/a.tar c/a.tar"),
        ("imdb_test.jsonl", "imdb_train.jsonl a.jsonl b.jsonl c.jsonl"),
    ],
)
def test_held_out_files_are_not_mixed_with_files_in_no_split(tmp_path, held, others):
    made(tmp_path, held, *others.split())
    with pytest.raises(ValueError, match=r"has the splits? test.*, and also"):
        sl.read(tmp_path)
    assert names(tmp_path, split="test") == [held]
    assert names(tmp_path, split="all") == sorted([held, *others.split()])


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", "/0.parquet"])
def test_a_keyword_in_a_title_is_no_split(tmp_path, suffix):
    titles = [name + suffix for name in ("a", "b", "c", "d", "night train", "test pilot")]
    assert names(made(tmp_path, *titles)) == names(tmp_path, split="train") == titles
    made(tmp_path, f"bullet_train{suffix}")
    assert len(names(tmp_path)) == 7
    with pytest.raises(ValueError, match="not clear that the name bullet_train"):
        sl.read(tmp_path, split="train")


@pytest.mark.parametrize(
    ("train", "others"),
    [("train.parquet", "a.parquet b.parquet"), ("wiki_train.jsonl", "extra.jsonl"), ("train/a.tar", "extra/a.tar")],
)
def test_a_lone_train_split_can_be_chosen_and_need_not_be(tmp_path, train, others):
    assert names(made(tmp_path, train, *others.split()), split="train") == [train]
    assert names(tmp_path) == sorted([train, *others.split()])


@pytest.mark.parametrize("form", ["{}set.jsonl", "{}Data/a.tar", "{}A/a.tar"])
def test_a_keyword_may_be_joined_to_its_ending(tmp_path, form):
    made(tmp_path, form.format("train"), form.format("test"))
    assert names(tmp_path, split="train") == [form.format("train")]
    with pytest.raises(ValueError, match="has the splits test, train"):
        sl.read(tmp_path)


def test_a_test_file_in_a_lone_training_folder_is_held_out(tmp_path):
    made(tmp_path, "training_data/a.jsonl", "training_data/test.jsonl")
    assert names(tmp_path, split="train") == ["training_data/a.jsonl"]


def test_shards_of_one_name_in_other_folders_are_read_in_any_format(tmp_path):
    assert names(made(tmp_path, "de/data.csv", "en/data.jsonl")) == ["de/data.csv", "en/data.jsonl"]


def test_a_keyword_that_all_the_splits_share_picks_none(tmp_path):
    made(tmp_path, "training_val.jsonl", "training_test.jsonl")
    assert names(tmp_path, split="test") == ["training_test.jsonl"]
    with pytest.raises(ValueError, match="no split 'train'"):
        sl.read(tmp_path, split="train")


def test_the_command_line_takes_one_split_or_all(tmp_path):
    saved(tmp_path, "in/train.jsonl", b'{"id": 0}\n')
    saved(tmp_path, "in/test.jsonl", b'{"id": 1}\n')
    command = ["convert", str(tmp_path / "in"), str(tmp_path / "out")]
    assert "has the splits test, train" in CliRunner().invoke(main, command).output
    assert CliRunner().invoke(main, [*command, "--split", "all"]).exit_code == 0
    assert load(tmp_path / "out") == [{"id": 1}, {"id": 0}]


def test_a_folder_without_splits_is_all_train(tmp_path):
    shards = ["contest-00000-of-00001.jsonl", "kind=unit_test/interval.jsonl"]
    assert names(made(tmp_path, *shards), split="train") == names(tmp_path) == shards
    with pytest.raises(ValueError, match="its splits are train"):
        names(tmp_path, split="test")


def test_a_split_answers_to_its_own_spelling_and_named_ones_need_no_choice(tmp_path):
    made(tmp_path, "dev/a.jsonl", "train/a.jsonl")
    assert names(tmp_path, split="dev") == names(tmp_path, split="validation") == ["dev/a.jsonl"]
    assert names(tmp_path / "{dev,train}") == ["dev/a.jsonl", "train/a.jsonl"]
    assert names(tmp_path / "{dev,train}", split="train") == ["train/a.jsonl"]
    [shard] = discover(sorted(glob.glob(f"{tmp_path}/*/*")), Store(), None, "train")
    assert shard.entry.name.endswith("train/a.jsonl")
    [shard] = discover([f"{tmp_path}/dev", f"{tmp_path}/train"], Store(), None, "train")
    assert shard.entry.name.endswith("train/a.jsonl")


def test_a_partition_named_split_can_be_chosen(tmp_path):
    made(tmp_path, "split=test/a.parquet", "split=train/a.parquet")
    assert names(tmp_path, split="train") == ["split=train/a.parquet"]
    with pytest.raises(ValueError, match="has the splits test, train"):
        sl.read(tmp_path)
    assert len(names(made(tmp_path / "other", "env=dev/a.parquet", "env=test/a.parquet"))) == 2


def test_a_saved_dataset_dict_gives_the_splits_that_it_lists(tmp_path):
    for split in ("train", "held", "stale"):
        made(tmp_path, f"{split}/data-00000-of-00001.arrow", f"{split}/cache-1f.arrow", f"{split}/dataset_info.json")
        state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
        saved(tmp_path, f"{split}/state.json", json.dumps(state).encode())
    saved(tmp_path, "dataset_dict.json", b'{"splits": ["train", "held"]}')
    assert names(tmp_path, split="held") == ["held/data-00000-of-00001.arrow"]
    assert names(tmp_path / "held/*") == ["data-00000-of-00001.arrow"]
    assert len(names(tmp_path, split="all")) == 2
    with pytest.raises(ValueError, match="held, train"):
        sl.read(tmp_path)


def test_the_cache_of_load_dataset_gives_its_splits(tmp_path):
    files = ["my-test-train-00000-of-00001.arrow", "my-test-held.arrow", f"cache-{'0' * 16}.arrow", "dataset_info.json"]
    made(tmp_path / "0.0.0/1f", *files)
    assert names(tmp_path, split="train") == [f"0.0.0/1f/{files[0]}"]
    assert names(tmp_path, split="held") == [f"0.0.0/1f/{files[1]}"]
    made(tmp_path / "0.0.0/2e", *files)
    with pytest.raises(sl.StreamloadError, match="several cached data sets"):
        names(tmp_path)


def test_a_download_cache_gives_its_one_snapshot(tmp_path):
    made(tmp_path, "blobs/1f", "refs/main", f"{SNAPSHOT}/data/held-00000-of-00001.parquet")
    assert names(tmp_path, split="held") == [f"{SNAPSHOT}/data/held-00000-of-00001.parquet"]
    made(tmp_path, f"snapshots/{'b2' * 20}/data/held-00000-of-00001.parquet")
    with pytest.raises(sl.StreamloadError, match="several downloads"):
        names(tmp_path)


def test_a_name_starts_below_the_fixed_folder(tmp_path):
    folder = made(tmp_path / "my [1]", "a/0.jsonl", "a/1.jsonl")
    escaped = glob.escape(str(folder))
    for path in (folder, f"{folder}//", f"file://{folder}", f"{escaped}/*/*.jsonl", f"{escaped}/a*/?.jsonl"):
        assert names(path) == ["a/0.jsonl", "a/1.jsonl"]
    assert names(folder / "a/{0..1}.jsonl") == names(folder / "a") == ["0.jsonl", "1.jsonl"]
    assert names(folder / "a/1.jsonl") == ["1.jsonl"]


@pytest.mark.parametrize(
    "folders",
    [
        ["n=007", "n=-3", "n=__HIVE_DEFAULT_PARTITION__"],
        ["n=1", "n=x"],
        ["n=1", "n=3000000000"],
        ["n=1.5", "n=2"],
        ["a%20b=x%2Fy%3D/plain/n=1", "a%20b=/plain/n=2", "other"],
    ],
)
def test_partitions_are_typed_as_pyarrow_types_them(tmp_path, folders):
    for number, folder in enumerate(folders):
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(pa.table({"id": [number]}), tmp_path / folder / "k=v.parquet")
    expected = sorted(pq.read_table(tmp_path).to_pylist(), key=lambda row: row["id"])
    for path in (tmp_path, tmp_path / "**/*.parquet"):
        rows = [dict(each.partition, id=pq.ParquetFile(each.entry.url).read()["id"][0].as_py()) for each in found(path)]
        assert sorted(rows, key=lambda row: row["id"]) == expected


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["007", "7", "8"], ["007", "7", "8"]),
        (["-0", "0"], ["-0", "0"]),
        (["+7", "7"], ["+7", "7"]),
        (["%207", "7"], [" 7", "7"]),
        (["0x10", "1"], ["0x10", "1"]),
        (["01", "02", "12"], [1, 2, 12]),
    ],
)
def test_partitions_that_differ_stay_apart(tmp_path, texts, values):
    for text in texts:
        saved(tmp_path, f"code={text}/a.jsonl", b'{"id": 0}\n')
    assert [sample["code"] for sample in load(tmp_path)] == values


def test_a_split_has_the_types_of_the_whole(tmp_path):
    made(tmp_path, "train/n=1/a.parquet", "test/n=x/a.parquet")
    assert [shard.partition for shard in found(tmp_path, split="train")] == [(("n", "1"),)]


def test_folders_above_the_root_are_no_partitions_unless_named_files_differ_in_them(tmp_path):
    made(tmp_path, "y=1/m=2/a.parquet", "y=1/m=3/a.parquet")
    files = sorted(glob.glob(f"{tmp_path}/*/*/*"))
    assert [shard.partition for shard in found(tmp_path / "y=1")] == [(("m", 2),), (("m", 3),)]
    assert [shard.partition for shard in found(files[0])] == [()]
    assert [dict(shard.partition) for shard in discover(files, Store(), None)] == [{"y": 1, "m": 2}, {"y": 1, "m": 3}]


def test_a_filesystem_gives_the_same_names(tmp_path):
    fsspec = pytest.importorskip("fsspec")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("set/n=1/a.jsonl", "")
    made(tmp_path, "set/n=1/a.jsonl")
    zipped = fsspec.filesystem("zip", fo=str(tmp_path / "a.zip"))
    for filesystem, folder in ((zipped, "set"), (fsspec.filesystem("file"), f"{tmp_path}/set")):
        for path in (folder, f"{folder}/*/*.jsonl", folder + "/n={1..1}"):
            [shard] = discover([path], Store(None, None, filesystem), None)
            assert (shard.name, shard.partition) == ("n=1/a.jsonl", (("n", 1),))
    zipped.close()


def test_a_read_gives_one_split_with_its_partition_fields(tmp_path):
    saved(tmp_path, "train/label=3/a.csv", b"id\n0\n")
    saved(tmp_path, "test/label=4/a.csv", b"id\n1\n")
    assert load(tmp_path, split="test") == [{"id": 1, "label": 4}]
