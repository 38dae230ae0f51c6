import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from tests.cli.test_commands import report, run
from tests.formats.shards import jsonl, parquet, saved, tar
from tests.looking.pages import Parsed, encoded, photo, tone
from tests.media.test_audio import encoded as film_with_sound
from tests.media.test_video import make
from tests.storage.server import Server

JPEG = encoded(photo(), "JPEG")
FILES = {"jpg": JPEG, "png": encoded(photo()), "wav": tone(), "flac": tone(format="FLAC"), "mp3": tone(format="MP3")}


def errors(*arguments):
    return [error for shard in report("verify", *arguments, code=1)["damaged"] for error in shard["errors"]]


def test_inspect_tells_sizes_rates_and_durations(tmp_path):
    rows = [
        {
            "image": {"bytes": encoded(photo(10 * n, 20 * n)), "path": None},
            "a": [tone(8000 * n)],
            "v": make(),
            "b": b"x",
        }
        for n in (1, 2, 4)
    ]
    path = saved(tmp_path, "a.parquet", parquet(pa.Table.from_pylist(rows)))
    media = report("inspect", path)["media"]
    assert list(media) == ["image", "a", "v"]
    assert media["image"]["image"]["width"] == {"min": 20, "median": 40, "max": 80}
    assert media["a"]["sound"]["seconds"] == {"min": 0.125, "median": 0.25, "max": 0.5}
    shown = run("inspect", path).stdout
    assert "8000 to 32000 Hz" in shown and "v: 3 video files: 96 pixels wide, 64 pixels high, 2 s, 25 fps" in shown


def test_verify_names_each_bad_file_with_its_shard_row_and_field(tmp_path):
    files = FILES | {"mp4": make(), "mkv": make(container="matroska")}
    others = {"bin": b"\xff\xfb" * 99, "ts": b"let x = 1", "tif": encoded(np.ones((4, 4), np.float32), "TIFF")}
    members = [(f"0.{name}", data) for name, data in (files | others).items()]
    assert report("verify", saved(tmp_path, "a.tar", tar(members)))["media"] == 8
    members += [(f"1.{name}", data[: len(data) * 2 // 3]) for name, data in files.items()]
    members += [(f"2.{name}", b"garbage") for name in files]
    path = saved(tmp_path, "a.tar", tar(members))
    expected = [f"cannot decode field {name!r} of row {row} of {path}" for name in files for row in (1, 2)]
    assert [error.partition(": ")[0] for error in errors(path)] == expected
    assert run("verify", path, code=1).stdout.count("cannot decode") == 14
    assert report("inspect", path)["media"]["jpg"]["unreadable"]["files"] >= 1


def test_verify_decodes_the_middle_of_a_video_and_its_sound(tmp_path):
    film = bytearray(make())
    film[len(film) // 2 : len(film) * 3 // 4] = bytes(len(film) * 3 // 4 - len(film) // 2)
    assert "a.mp4" in errors(saved(tmp_path, "a.mp4", bytes(film)))[0]
    for name, picture_at in (("film.mp4", 0), ("song.mp4", None)):
        data = film_with_sound("mp4", "aac", np.zeros((1, 16_000), np.float32), "mono", picture_at=picture_at)
        kinds = report("inspect", path := saved(tmp_path, name, data))["media"]["path"]
        assert list(kinds) == ["video", "sound"][picture_at is None :] and report("verify", path)["ok"]


def test_one_file_deep_in_one_row_is_found(tmp_path):
    rows = [{"page": {"images": [None] * 9 + [JPEG[:-200]] * (row == 77)}} for row in range(100)]
    (error,) = errors(saved(tmp_path, "a.parquet", parquet(pa.Table.from_pylist(rows))))
    assert "field 'page.images' of row 77" in error


def test_bytes_are_damage_only_among_media(tmp_path):
    table = pa.table({"image": [JPEG, b"<html>", JPEG, None], "blob": [JPEG, b"<html>", b"", None]})
    (error,) = errors(saved(tmp_path, "a.parquet", parquet(table)))
    assert "field 'image' of row 1" in error


def test_paths_are_checked_once_one_of_the_field_leads_to_a_file(tmp_path):
    for name, data in {"a.wav": tone(), "b.wav": tone()[:-99]}.items():
        saved(tmp_path, f"clips/{name}", data)
    saved(tmp_path, "lists/0.jsonl", jsonl([{"audio": "early.wav"}]))
    saved(tmp_path, "lists/1.jsonl", jsonl([{"audio": f"{name}.wav", "source": "x.mp3"} for name in "abc"]))
    assert "'audio' names were not found; --root" in run("verify", tmp_path / "lists").stderr
    with Server(tmp_path) as server:
        for root in (tmp_path / "clips", f"{server.url}/clips"):
            early, cut, lost = errors(tmp_path / "lists", "--root", root)
            assert "early.wav" in early and "b.wav, in field 'audio' of row 1" in cut and "no such file" in lost


def test_a_folder_of_media_is_inspected_verified_and_shown(tmp_path):
    for name, data in {"cat/a.jpg": JPEG, "dog/a.jpg": JPEG[:-200], "dog/b.jpg": JPEG}.items():
        saved(folder := tmp_path / "pets", name, data)
    found = report("inspect", folder)
    assert (found["rows"], found["media"]["path"]["image"]["height"]["max"]) == (3, 40)
    for path in (folder, folder / "*/*.jpg"):
        (error,) = errors(path)
        assert f"{folder}/dog/a.jpg: the JPEG is truncated" in error
    run("show", folder, "--output", tmp_path / "page.html")
    page = Parsed((tmp_path / "page.html").read_text("utf-8"))
    assert len(page.pictures) == 2 and "label dog" in page.text and "truncated" in page.text


def test_show_writes_a_shards_first_samples(tmp_path):
    path = saved(tmp_path, "a.tar", tar([(f"{row}.{name}", FILES[name]) for row in range(20) for name in FILES]))
    assert report("show", path, "-o", out := tmp_path / "page.html", "-c", "jpg,flac") == {"output": str(out)}
    assert len(Parsed(out.read_text("utf-8")).sounds) == 16
    assert "nowhere" in run("show", tmp_path / "nowhere", "-o", out, code=2).stderr


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_long_recording_is_never_whole_in_memory(tmp_path, command):
    path = saved(tmp_path, "a.wav", tone(samples=8_000_000))
    tracemalloc.start()
    try:
        run(command, path)
        assert tracemalloc.get_traced_memory()[1] < 24e6
    finally:
        tracemalloc.stop()


def test_a_broadcast_is_told_from_typescript(tmp_path):
    whole = make(container="mpegts")
    path = saved(tmp_path, "a.tar", tar([("0.ts", whole), ("1.ts", whole[:-100])]))
    assert "row 1" in errors(path)[0] and "2 media files: 1 damaged shard" in run("verify", path, code=1).stdout
    assert report("inspect", saved(tmp_path, "a.ts", whole))["media"]["path"]["video"]["files"] == 1
