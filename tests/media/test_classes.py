"""The splits and classes of folders of files."""

import pytest

import streamload as sl
from tests.media.test_files import made, names


def labelled(path, label="parent", **options):
    data = sl.files(path, label=label, **options)
    return data.classes, [sample["label"] for sample in data]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train/cat/1.jpg", "test/cat/1.jpg"),
        ("seg_train/test/1.jpg", "seg_test/train/1.jpg"),
        ("Training/1.wav", "Testing/1.wav"),
        ("Train_1.jpg", "Test_1.jpg"),
        ("train.parquet", "test.parquet"),
    ],
)
def test_several_splits_need_a_choice(tmp_path, train, test):
    for path in (made(tmp_path, [train, test]), tmp_path / "**/*.*"):
        with pytest.raises(ValueError, match=r"has the splits (train, test|test, train)\. Choose one with split="):
            sl.files(path)
        assert names(sl.files(path, split="train"), tmp_path) == [train]
        assert names(sl.files(path, split="all"), tmp_path) == [test, train]
        with pytest.raises(ValueError, match="no split 'validation'"):
            sl.files(path, split="validation")
    assert len(list(sl.files([tmp_path / train, tmp_path / test]))) == 2


@pytest.mark.parametrize(
    "files",
    [
        ["bus/1.jpg", "train/1.jpg"],
        ["bus/1.jpg", "test_tube/1.jpg", "train/1.jpg"],
        ["invalid/1.jpg", "valid/1.jpg"],
        ["a/1.jpg", "b/test.jpg", "c/train.jpg"],
    ],
)
def test_a_class_or_a_photo_may_be_named_like_a_split(tmp_path, files):
    expected = tuple(name.partition("/")[0] for name in files), list(range(len(files)))
    assert labelled(made(tmp_path, files)) == labelled(tmp_path, "top", split="train") == expected


def test_classes_say_that_folders_are_no_splits(tmp_path):
    with pytest.raises(ValueError, match="has the split test, and also control"):
        labelled(made(tmp_path, ["control/1.jpg", "test/1.jpg"]))
    assert labelled(tmp_path, classes=["test", "control"]) == (("test", "control"), [1, 0])


@pytest.mark.parametrize("label", ["parent", "top"])
def test_a_class_without_files_keeps_its_index(tmp_path, label):
    made(tmp_path, [f"{name}/1.jpg" for name in ("train/ant", "train/bee", "train/cow", "val/ant", "val/cow", "test")])
    expected = ("ant", "bee", "cow"), [0, 2]
    assert labelled(tmp_path, label, split="val") == expected
    assert labelled(tmp_path / "val", label, classes=["ant", "bee", "cow"]) == expected
    (tmp_path / "val/bee").mkdir()
    assert labelled(tmp_path / "val", label) == labelled(tmp_path / "val/*/*.jpg", label) == expected
    assert labelled(tmp_path / "val", label, classes=["ant", "cow"]) == (("ant", "cow"), [0, 1])
    assert labelled(tmp_path / "{train,val}", label)[1] == [0, 1, 2, 0, 2]
    assert labelled([tmp_path / "train", tmp_path / "val"], label, split="val") == expected
    with pytest.raises(ValueError, match=r"no class's folder, such as test/1\.jpg"):
        labelled(tmp_path, label, split="test")


def test_a_remote_class_without_files_keeps_its_index(tmp_path):
    filesystem = pytest.importorskip("fsspec").filesystem("file")
    made(tmp_path, ["ant/1.jpg", "bee/.gitkeep", "cow/1.jpg"])
    (tmp_path / "bug").mkdir()
    assert labelled(tmp_path, filesystem=filesystem) == (("ant", "bee", "bug", "cow"), [0, 3])


def test_splits_may_lie_within_the_classes(tmp_path):
    made(tmp_path, ["ant/train/1.jpg", "bee/test/1.jpg", "bee/train/1.jpg"])
    assert labelled(tmp_path, split="test") == (("ant", "bee"), [1])


@pytest.mark.parametrize("path", ["", "**/*.jpg"])
def test_a_file_beside_the_classes_is_an_error(tmp_path, path):
    made(tmp_path, ["ant/1.jpg", "bee/1.jpg", "preview.jpg"])
    with pytest.raises(ValueError, match=r"no class's folder, such as preview\.jpg"):
        labelled(tmp_path / path)
    assert labelled(tmp_path / "*/*.jpg") == (("ant", "bee"), [0, 1])


@pytest.mark.parametrize("other", ["n02/images/a.jpg", "n02/a.jpg"])
def test_nested_folders_are_labelled_by_the_top_one_or_as_stated(tmp_path, other):
    for path in (made(tmp_path, ["n01/images/a.jpg", other]), tmp_path / "**/*.jpg"):
        with pytest.raises(ValueError, match=r"would make a class of 'images'.*label='top'"):
            labelled(path)
        assert labelled(path, "top") == (("n01", "n02"), [0, 1])
    assert labelled(tmp_path, classes=["images", "n02"])[1] == [0, int("images" not in other)]


def test_a_tools_empty_folder_is_no_class_of_a_glob(tmp_path):
    (made(tmp_path, ["ant/1.jpg", "cat/1.jpg"]) / "__MACOSX").mkdir()
    assert sl.files(tmp_path / "*/*.jpg", label="parent").classes == ("ant", "cat")


def test_classes_may_be_grouped_in_folders(tmp_path):
    assert labelled(made(tmp_path, ["animals/cat/1.jpg", "plants/ash/1.jpg"])) == (("ash", "cat"), [1, 0])


def test_wrong_classes_are_named(tmp_path):
    made(tmp_path, ["ant/1.jpg", "bee/1.jpg"])
    for classes, message in ((["ant"], "files in bee, which"), (["ant", "ant"], "more than once"), ({"ant"}, "a list")):
        with pytest.raises((TypeError, ValueError), match=message):
            labelled(tmp_path, classes=classes)
    with pytest.raises(ValueError, match="classes needs label="):
        sl.files(tmp_path, classes=["ant", "bee"])
