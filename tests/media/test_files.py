"""Folders of media files, with the clutter that real ones have."""

import os
import pickle
from pathlib import Path

import pytest

import streamload as sl
from streamload.dataset.files import files
from streamload.media.image import Image
from tests.media.test_image import picture, saved

PHOTOS = ["cat/1.jpg", "cat/_DSC2.JPG", "cat/folder.jpg", "dog b/é.png", "dog/1.jpeg"]
CLUTTER = [
    *[".DS_Store", "README.md", "metadata.csv", "LICENSE", "about/notes.txt", "cat/Thumbs.db", "cat/._1.jpg"],
    *["cat/1.xml", ".ipynb_checkpoints/1.jpg", "__MACOSX/cat/1.jpg", "cat/@eaDir/1.jpg/thumb.jpg"],
]


def made(folder, names, content=b""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def names(data, folder):
    return [Path(sample["path"]).relative_to(folder).as_posix() for sample in data]


def numbered(count):
    return [f"{'abc'[number % 3]}/{number}.jpg" for number in range(count)]


def test_clutter_is_no_sample_and_shifts_no_label(tmp_path):
    (made(tmp_path, PHOTOS + CLUTTER) / "cat" / "up").symlink_to(tmp_path)
    data = files(tmp_path, label="parent")
    assert names(data, tmp_path) == PHOTOS and [sample["label"] for sample in data] == [0, 0, 0, 2, 1]
    assert data.classes == data.take(1).classes == ("cat", "dog", "dog b")
    assert files(tmp_path).head(1) == [{"path": str(tmp_path / PHOTOS[0])}]
    assert len(sl.Loader(data, batch_size=2)) == 3 and names(data.take(2), tmp_path) == PHOTOS[:2]
    assert list(pickle.loads(pickle.dumps(data))) == list(data)


def test_a_glob_or_a_name_gives_what_was_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(made(tmp_path, PHOTOS + CLUTTER))
    assert names(files(["metadata.csv", "*/*.xml", ".DS_Store"]), tmp_path) == [
        ".DS_Store",
        "cat/1.xml",
        "metadata.csv",
    ]
    assert files(["dog", "cat/1.jpg", "dog b/*"], label="parent").classes == ("cat", "dog", "dog b")


def test_album_art_is_no_recording_and_a_folder_without_media_gives_its_other_files(tmp_path):
    made(tmp_path, ["music/a/1.mp3", "music/a/Folder.jpg", "arrays/1.npy", "arrays/README.md"])
    assert names(files([tmp_path / "music", tmp_path / "arrays"]), tmp_path) == ["arrays/1.npy", "music/a/1.mp3"]


def test_a_name_that_is_not_utf_8_stays_the_same(tmp_path):
    try:
        made(tmp_path, [name := os.fsdecode(b"caf\xe9.jpg")])
    except (OSError, UnicodeError):
        pytest.skip("this file system refuses the name")
    assert names(files(tmp_path), tmp_path) == [name]


def test_mistakes_are_named(tmp_path):
    for path in (made(tmp_path, ["README.md"]), tmp_path / "none", tmp_path / "*.jpg"):
        with pytest.raises(sl.StreamloadError, match="no file"):
            files(path)
    with pytest.raises(ValueError, match="label must be"):
        files(tmp_path, label="folder")
    with pytest.raises(TypeError, match="paths must be"):
        files({"train": tmp_path})


def test_a_state_survives_a_move_and_notices_other_files(tmp_path):
    def loader(folder):
        return sl.Loader(files(folder, label="parent"), batch_size=4, shuffle=True)

    def rest(batches):
        return [Path(path).name for batch in batches for path in batch["path"]]

    batches = iter(first := loader(made(tmp_path / "old", numbered(30))))
    next(batches)
    state, expected = first.state_dict(), rest(batches)
    second = loader(folder := (tmp_path / "old").rename(tmp_path / "new"))
    second.load_state_dict(state)
    assert rest(second) == expected and len(expected) == 26
    (folder / "a/0.jpg").rename(folder / "a/00.jpg")
    with pytest.raises(sl.StreamloadError, match="file names"):
        loader(folder).load_state_dict(state)


def test_a_remote_folder_is_listed_like_a_local_one_and_read_through_its_filesystem(tmp_path):
    filesystem = pytest.importorskip("fsspec").filesystem("memory")
    content, root = saved(picture(), "PNG"), f"/{tmp_path.name}"
    filesystem.pipe({f"{root}/{name}": content for name in PHOTOS + CLUTTER})
    remote, local = files(root, label="parent", filesystem=filesystem), files(made(tmp_path, PHOTOS), label="parent")
    assert remote.classes == local.classes
    assert remote.branches[0].source.identity() == local.branches[0].source.identity()
    (batch,) = sl.Loader(remote.decode({"path": Image(size=8)}), batch_size=5)
    assert batch["path"].shape == (5, 3, 8, 8) and batch["label"].tolist() == [0, 0, 0, 2, 1]
    filesystem.rm(root, recursive=True)


def test_a_file_keeps_its_side_of_a_split_when_others_are_added_and_the_folder_moves(tmp_path):
    old, new = made(tmp_path / "old", numbered(100)), made(tmp_path / "new", numbered(150))
    (rest, part), (_, later) = files(old, label="parent").split(0.3), files(new).split(0.3)
    assert sorted(names(rest, old) + names(part, old)) == sorted(numbered(100)) and part.classes == ("a", "b", "c")
    assert 15 < len(sl.Loader(part, batch_size=1)) == len(names(part, old)) < 45
    assert [name for name in names(later, new) if name in numbered(100)] == names(part, old)
