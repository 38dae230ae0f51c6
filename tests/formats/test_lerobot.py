"""LeRobot v3 folders, in the layout that the `lerobot` package writes."""

import io
import json
import shutil

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch
from click.testing import CliRunner
from pyarrow import parquet

import streamload as sl
from streamload.cli import main
from tests.storage.server import Server
from tests.support import batches

av = pytest.importorskip("av")
CAMERA, FPS = "observation.images.top", 30
# Each episode's length, file of steps and video file.
EPISODES = [(9, 0, 0), (2, 0, 0), (7, 0, 1), (12, 1, 1)]
STARTS = [0, 9, 11, 18]
HISTORIES = [
    [max(start, i - 1), i] for start, (n, *_) in zip(STARTS, EPISODES, strict=True) for i in range(start, start + n)
]


def place(root, path):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    return root / path


def record(root, brighter=0):
    """A frame's brightness is eight times its step's index."""
    steps, frames, episodes = {}, {}, []
    for episode, (length, data, video) in enumerate(EPISODES):
        files = {"data/chunk_index": 0, "data/file_index": data}
        own = {"chunk_index": 0, "file_index": video, "from_timestamp": len(frames.setdefault(video, [])) / FPS}
        episodes.append({"episode_index": episode, "length": length, **files})
        episodes[-1] |= {f"videos/{CAMERA}/{name}": value for name, value in own.items()}
        for step, index in enumerate(range(STARTS[episode], STARTS[episode] + length)):
            row = {"index": index + brighter, "episode_index": episode, "timestamp": np.float32(step / FPS)}
            steps.setdefault(data, []).append({**row, "task_index": episode % 2})
            frames[video].append(np.full((16, 16, 3), 8 * row["index"], np.uint8))
    for number in (0, 1):
        name = f"chunk-000/file-00{number}"
        parquet.write_table(pa.Table.from_pylist(steps[number]), place(root, f"data/{name}.parquet"), row_group_size=5)
        table = pa.Table.from_pylist(episodes[2 * number : 2 * number + 2])
        parquet.write_table(table, place(root, f"meta/episodes/{name}.parquet"))
        with av.open(place(root, f"videos/{CAMERA}/{name}.mp4"), "w") as file:
            stream = file.add_stream("libx264", FPS, {"g": "2", "crf": "1"}, width=16, height=16)
            for frame in [*map(av.VideoFrame.from_ndarray, frames[number]), None]:
                file.mux(stream.encode(frame))
    tasks = pa.table({"task_index": [0, 1], "__index_level_0__": ["push", "pull"]})
    parquet.write_table(tasks, root / "meta/tasks.parquet")
    file = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    info = {"codebase_version": "v3.0", "fps": FPS, "total_episodes": 4, "chunks_size": 1000}
    info |= {"data_path": f"data/{file}.parquet", "video_path": f"videos/{{video_key}}/{file}.mp4"}
    info["features"] = {CAMERA: {"dtype": "video"}, "task_index": {"dtype": "int64"}}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return record(tmp_path_factory.mktemp("robot"))


def shown(data, camera=CAMERA):
    """The index of the step that each frame shows."""
    loader = sl.Loader(data.decode({camera: sl.Video()}), batch_size=8, dtype=torch.float16)
    return torch.cat([batch[camera].float().mean((-3, -2, -1)) for batch in loader]).div(8).round().tolist()


def test_steps_have_their_tasks_and_frames(root):
    assert [row["task"] for row in sl.read(root, columns=["task"])] == ["push"] * 9 + ["pull"] * 2 + ["push"] * 7 + [
        "pull"
    ] * 12
    assert shown(sl.read(root)) == list(range(30))


def test_windows_stay_in_their_episodes_whatever_becomes_of_the_fields(root):
    data = sl.read(root)
    for each in (data, data.select(CAMERA), data.map(lambda row: {CAMERA: row[CAMERA]})):
        assert shown(each.windows({CAMERA: [-1, 0]})) == HISTORIES
    renamed = data.rename({CAMERA: "top", "episode_index": "e"})
    assert shown(renamed.take(20).windows({"top": [-1, 0]}), "top") == HISTORIES[:20]
    sides = [shown(side.windows({CAMERA: [-1, 0]})) for side in data.split(0.5, by="episode_index", seed=1)]
    assert sorted(sides[0] + sides[1]) == sorted(HISTORIES)
    with pytest.raises(ValueError, match="holes"):
        data.split(0.5)[0].windows({CAMERA: [-1, 0]})


def test_each_folder_keeps_its_own_videos(root, tmp_path):
    other = record(tmp_path, brighter=1)
    for data in (sl.read([root, other]), sl.mix([sl.read(root), sl.read(other)], weights=[1, 1], stop="all")):
        assert shown(data) == [row["index"] for row in data]


def test_a_state_restores_after_the_folder_has_moved(root, tmp_path):
    def loader(folder):
        data = sl.read(folder).windows({CAMERA: [-1, 0], "index": range(4)}).decode({CAMERA: sl.Video()})
        return sl.Loader(data, batch_size=4, shuffle=True)

    first, second = loader(root), loader(shutil.copytree(root, tmp_path / "moved"))
    begun = batches(first, 3)
    second.load_state_dict(first.state_dict())
    assert begun + batches(second) == batches(loader(root))


def test_missing_metadata_is_named(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy")
    (copy / "meta/episodes/chunk-000/file-001.parquet").unlink()
    with pytest.raises(sl.StreamloadError, match="episode 2, which meta/episodes does not list"):
        list(sl.read(copy))
    (copy / "meta/episodes/chunk-000/file-000.parquet").write_bytes(b"PAR1")
    with pytest.raises(sl.StreamloadError, match=r"file-000\.parquet is damaged"):
        sl.read(copy)


def test_a_web_server_need_not_list_the_folder(root):
    with Server(root.parent) as server:
        data = sl.read(f"{server.url}/{root.name}/").select(CAMERA).windows({CAMERA: [-1, 0]})
        assert shown(data) == HISTORIES
        assert shown(data.take(10)) == HISTORIES[:10]


def film_depth(root, pixel_format="gray12le", **feature):
    """Makes the camera one of depth, with random frames of 16 x 24 codes, and returns those for each step."""
    codes = np.random.default_rng(0).integers(0, 4096, (30, 16, 24), np.uint16)
    codes[:, 0, :2] = 0, 4095
    for number, frames in enumerate([codes[:11], codes[11:]]):
        with av.open(root / f"videos/{CAMERA}/chunk-000/file-00{number}.mp4", "w") as file:
            options = {"g": "2", "preset": "ultrafast", "x265-params": "lossless=1:log-level=none:pools=none"}
            stream = file.add_stream("libx265", FPS, options, width=24, height=16, pix_fmt=pixel_format)
            for frame in [*(av.VideoFrame.from_ndarray(each, "gray12le") for each in frames), None]:
                file.mux(stream.encode(frame))
    info = json.loads((root / "meta/info.json").read_text())
    info["features"][CAMERA] |= feature
    (root / "meta/info.json").write_text(json.dumps(info))
    return codes[:, None] / 4095


def frames_of(data, **options):
    return torch.cat([batch[CAMERA] for batch in sl.Loader(data.decode({CAMERA: sl.Video(**options)}), batch_size=8)])


RANGE = {"is_depth_map": True, "video.depth_min": 0.2, "video.depth_max": 3, "video.shift": 1.0}


@pytest.mark.parametrize(
    ("feature", "metres"),
    [
        ({"info": RANGE | {"video.use_log": True}}, lambda share: 1.2 * (4 / 1.2) ** share - 1),
        ({"info": RANGE | {"video.use_log": False}}, lambda share: 0.2 + 2.8 * share),
        ({"info": {"video.is_depth_map": True}}, lambda share: 3.51 * (13.5 / 3.51) ** share - 3.5),
        ({"video_info": {"video.is_depth_map": True}}, lambda share: 3.51 * (13.5 / 3.51) ** share - 3.5),
    ],
)
def test_a_depth_camera_gives_millimetres(root, tmp_path, feature, metres):
    copy = shutil.copytree(root, tmp_path / "copy")
    expected = 1000 * metres(film_depth(copy, **feature))
    found = frames_of(sl.read(copy))
    assert (found.dtype, found.shape) == (torch.float32, (30, 1, 16, 24))
    assert np.abs(found.numpy() - expected).max() <= 0.501


def test_depths_take_windows_and_crops_and_are_never_blended(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy")
    film_depth(copy, info=RANGE)
    data = sl.read(copy)
    whole = frames_of(data)
    assert torch.equal(frames_of(data.take(20).windows({CAMERA: [-1, 0]})), whole[torch.tensor(HISTORIES[:20])])
    assert torch.equal(frames_of(data, size=16), whole[..., 4:20])
    assert torch.equal(frames_of(data, size=(8, 12)), whole[..., 1::2, 1::2])
    cropped = frames_of(data, size=20, crop="random")
    assert cropped.shape == (30, 1, 20, 20)
    assert all(torch.isin(part, frame).all() for part, frame in zip(cropped, whole, strict=True))
    assert [row[CAMERA].shape for row in sl.read([copy, root]).decode({CAMERA: sl.Video()})][29:31] == [
        (1, 16, 24),
        (3, 16, 16),
    ]


@pytest.mark.parametrize(
    ("pixel_format", "info", "message"),
    [
        ("yuv420p", {}, "marked as a depth map, whose frames are gray12le .* but one is yuv420p"),
        ("gray12le", {"video.shift": -0.2}, "no range of distances"),
        ("gray12le", {"video.depth_max": "far"}, "no range of distances"),
    ],
)
def test_depths_that_are_not_understood_are_refused_once_decoded(root, tmp_path, pixel_format, info, message):
    copy = shutil.copytree(root, tmp_path / "copy")
    film_depth(copy, pixel_format, info=RANGE | info)
    assert len(list(sl.read(copy))) == 30
    with pytest.raises(sl.ShardError, match=message):
        frames_of(sl.read(copy))


def test_a_camera_is_saved_only_once_it_is_decoded(root, tmp_path):
    data = sl.read(root)
    mixed = sl.mix([sl.wrap([{"index": 0}]), data], weights=[1, 1])
    for each in (data, data.take(3), data.rename({CAMERA: "top"}), data.windows({CAMERA: [-1, 0]}), mixed):
        with pytest.raises(sl.FieldError, match=r"only points into a video, .* decode it before save"):
            each.save(tmp_path / "saved")
    assert data.decode({CAMERA: sl.Video()}).save(tmp_path / "saved").head(1)[0][CAMERA].shape == (3, 16, 16)
    assert data.select("index", "task").save(tmp_path / "steps").count() == 30
    command = ["convert", str(root), str(tmp_path / "converted")]
    assert "--columns" in CliRunner().invoke(main, command).output
    assert CliRunner().invoke(main, [*command, "--columns", "index"]).exit_code == 0


def test_depths_that_are_stored_as_images_are_not_made_grey(root, tmp_path):
    copy, tiff = shutil.copytree(root, tmp_path / "copy"), io.BytesIO()
    PIL.Image.fromarray(np.full((4, 4), 1234, np.uint16)).save(tiff, "TIFF")
    for path in copy.glob("data/*/*"):
        table = parquet.read_table(path)
        parquet.write_table(table.append_column("depth", pa.array([{"bytes": tiff.getvalue()}] * len(table))), path)
    info = json.loads((copy / "meta/info.json").read_text())
    info["features"]["depth"] = {"dtype": "image", "info": {"is_depth_map": True}}
    (copy / "meta/info.json").write_text(json.dumps(info))
    with pytest.raises(ValueError, match=r"depth camera, not a picture; Image\(mode='P'\)"):
        sl.read(copy).decode({"depth": sl.Image()})
    assert (sl.read(copy).decode({"depth": sl.Image(mode="P")}).head(1)[0]["depth"] == 1234).all()
