import gzip
import io
import json
import pickle
import re
import tracemalloc
from itertools import chain

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from tests.formats import test_lerobot
from tests.formats.shards import jsonl, tar
from tests.storage.server import Server
from tests.support import ids, plain, samples, through_json, write

ROWS = samples(150)
LEFT = [{"id": row["id"], "tokens": row["tokens"]} for row in ROWS]
RIGHT = [{"id": row["id"], "group": row["group"], "episode": row["episode"]} for row in ROWS]
SMALL = {"batch_size": 5, "pool": 6000}


def pair(folder, left="parquet", right="jsonl.gz", rows=(LEFT, RIGHT), groups=(7, 10), **options):
    write(folder / "left", rows[0], left, group=groups[0])
    write(folder / "right", rows[1], right, group=groups[1])
    return joined(folder, **options)


def joined(folder, **options):
    return sl.zip(sl.read(folder / "left"), sl.read(folder / "right", **options))


def loaded(data, **options):
    batches = sl.Loader(data, collate=list, **(SMALL | options))
    return sorted(plain(list(chain.from_iterable(batches))), key=lambda row: row["id"])


FORMATS = st.sampled_from(["parquet", "arrow", "arrows", "jsonl", "jsonl.gz"])


@settings(max_examples=25)
@given(FORMATS, FORMATS, st.integers(2, 60), st.integers(2, 60), st.sampled_from([1, 2, 5]), st.booleans())
def test_ranks_share_the_joined_rows_of_any_formats(tmp_path_factory, left, right, one, other, ranks, shuffle):
    data = pair(tmp_path_factory.mktemp("zip"), left, right, groups=(one, other))
    shares = [loaded(data, shuffle=shuffle, ranks=sl.Ranks(rank, ranks, uneven="exact")) for rank in range(ranks)]
    assert sorted(chain(*shares), key=lambda row: row["id"]) == ROWS


@pytest.mark.parametrize("right", ["parquet", "jsonl.gz"])
def test_a_zip_is_a_data_set_like_any_other(tmp_path, right):
    data, alone = pair(tmp_path, right=right), sl.read(tmp_path / "left")
    assert plain(data.head(3)) == ROWS[:3] and data.count() == 150
    assert loaded(data.take(61), shuffle=True) == ROWS[:61]
    assert loaded(data.split(0.3)[1]) == [ROWS[row["id"]] for row in alone.split(0.3)[1]]
    assert data.select("group").head(2) == [{"group": 0}, {"group": 1}]
    assert {row["id"] for row in sl.mix([data, [{"id": 150}]], weights=[9, 1], stop="all")} == set(range(151))
    assert loaded(pickle.loads(pickle.dumps(data))) == ROWS
    with pytest.raises(sl.FieldError, match=r"no column 'grup' in .*left.* \+ .*right.*'group'"):
        data.select("grup").head()


def test_counted_members_give_a_length_and_are_entered_anywhere(tmp_path):
    loader = sl.Loader(pair(tmp_path, right="arrow", groups=(4, 6)), shuffle=True, **SMALL)
    assert len(loader) == 30
    assert any(i % 50 > 35 for i in ids(loader, 4))


def test_origins_name_the_first_members_file(tmp_path):
    loader = sl.Loader(pair(tmp_path), shuffle=True, **SMALL)
    found = next(iter(loader))["id"].tolist()
    expected = [(str(tmp_path / f"left/part-00{i // 50}.parquet"), i % 50) for i in found]
    assert [(each.shard, each.row) for each in loader.origins()] == expected


@pytest.mark.parametrize("right", ["parquet", "jsonl.gz"])
def test_a_state_goes_on_with_more_ranks_than_shards(tmp_path, right):
    data = pair(tmp_path, right=right)
    loader = sl.Loader(data, shuffle=True, ranks=sl.Ranks(0, 1, uneven="exact"), **SMALL)
    seen, state = ids(loader, 9), through_json(loader.state_dict())
    for rank in range(4):
        resumed = sl.Loader(data, shuffle=True, ranks=sl.Ranks(rank, 4, uneven="exact"), **SMALL)
        resumed.load_state_dict(state)
        seen += ids(resumed)
    assert sorted(seen) == list(range(150))


def test_ranks_share_one_short_stream_evenly(tmp_path):
    data = sl.zip(*(sl.read(write(tmp_path / kind, LEFT[:12], kind, shards=1)) for kind in ("jsonl.gz", "tar")))
    assert [len(loaded(data, ranks=sl.Ranks(rank, 4, uneven="exact"))) for rank in range(4)] == [3] * 4


def test_a_state_is_refused_once_any_member_has_changed(tmp_path):
    loader = sl.Loader(pair(tmp_path, right="jsonl"), **SMALL)
    ids(loader, 2)
    state = loader.state_dict()
    with pytest.raises(sl.StateError, match="columns"):
        sl.Loader(joined(tmp_path, columns=["group"]), **SMALL).load_state_dict(state)
    path = tmp_path / "right/part-001.jsonl"
    path.write_text(path.read_text().replace('"group": 4', '"group": 3', 1))
    with pytest.raises(sl.StateError, match="in member 1"):
        sl.Loader(joined(tmp_path), **SMALL).load_state_dict(state)


@pytest.mark.parametrize("right", ["parquet", "jsonl.gz"])
def test_each_member_has_its_own_store_and_columns(tmp_path, right):
    local = pair(tmp_path, right=right, columns=["group"])
    with Server(tmp_path) as server:
        urls = f"{server.url}/right/part-{{000..002}}.{right}"
        data = sl.zip(sl.read(tmp_path / "left"), sl.read(urls, columns=["group"], cache=tmp_path / "cache"))
        assert loaded(data) == [{**row, "group": each["group"]} for row, each in zip(LEFT, ROWS, strict=True)]
        assert ids(sl.Loader(data, shuffle=True, **SMALL)) == ids(sl.Loader(local, shuffle=True, **SMALL))
        with pytest.raises(sl.FieldError, match=r"no column 'grup'"):
            sl.zip(sl.read(tmp_path / "left"), sl.read(urls, columns=["id", "grup"])).head()
    assert any((tmp_path / "cache").iterdir())


def test_a_member_may_have_a_format_of_its_own(tmp_path):
    assert loaded(pair(tmp_path, right="jsonl", format=lambda file: map(json.loads, file))) == ROWS
    with pytest.raises(sl.FieldError, match=r"part-000.jsonl are no dicts"):
        joined(tmp_path, format=list).head()


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("formats", [("parquet", "arrow"), ("jsonl", "parquet"), ("jsonl", "jsonl.gz")])
@pytest.mark.parametrize("counts", [(40, 41), (41, 40), (0, 40)])
def test_unequal_rows_are_an_error_that_names_the_files(tmp_path, formats, counts, on_error):
    folders = [write(tmp_path / str(n), LEFT[:n], kind, shards=1) for kind, n in zip(formats, counts, strict=True)]
    data, (few, many) = sl.zip(*(sl.read(each, on_error=on_error) for each in folders)), sorted(counts)
    for read in (sl.Dataset.count, loaded):
        with pytest.raises(sl.ShardError, match=rf"{few}/part-000\S+ has {few}, and \S+{many}/part-000.*row {few} "):
            read(data)


def test_a_shared_field_must_be_equal(tmp_path):
    rows = [{**row, "id": -1} if row["id"] == 73 else row for row in RIGHT]
    with pytest.raises(sl.ShardError, match=r"row 23 'id' is 73 in .*left/part-001.* -1 in .*right/part-001"):
        list(pair(tmp_path, rows=(LEFT, rows), on_error="skip"))


def test_a_shared_field_may_be_stored_in_other_ways_or_be_absent(tmp_path):
    left = [{"id": i, "pair": [i, i], "score": None if i % 2 else 0.5} for i in range(6)]
    right = [{"pair": [i, i], **({"score": row["score"]} if i % 3 else {})} for i, row in enumerate(left)]
    data = pair(tmp_path, "jsonl", "parquet", rows=(right, left))
    assert [(row["pair"], "score" in row) for row in loaded(data)] == [([i, i], True) for i in range(6)]


def test_only_results_of_read_with_equally_many_shards_are_joined(tmp_path):
    data = sl.read(write(tmp_path / "three", LEFT))
    with pytest.raises(ValueError, match=r"2 shards from .*two.*3 shards from .*three.*three/part-002.parquet"):
        sl.zip(data, sl.read(write(tmp_path / "two", RIGHT, shards=2)))
    for other in (
        data.map(dict),
        data.take(9),
        data.split(0.5)[0],
        sl.wrap(ROWS),
        sl.mix([data], weights=[1]),
        sl.zip(data, data),
    ):
        with pytest.raises(ValueError, match="without transforms, and argument 1"):
            sl.zip(data, other)
    with pytest.raises(TypeError, match="argument 0 is a list"):
        sl.zip([data, data])


def test_skipped_damage_shifts_no_row(tmp_path):
    pair(tmp_path, right="jsonl", rows=(LEFT, [{"twin": i} for i in range(150)]))
    path = tmp_path / "right/part-000.jsonl"
    path.write_text(path.read_text().replace('{"twin": 0}', "{oops").replace('{"twin": 31}', "{oops"))
    loader = sl.Loader(joined(tmp_path, on_error="skip"), **SMALL)
    found = [each for batch in loader for each in zip(batch["id"].tolist(), batch["twin"].tolist(), strict=True)]
    assert found == [(i, i) for i in range(150) if i not in (0, 31)] and loader.stats().skipped == 2
    with pytest.raises(sl.ShardError, match=r"part-000.jsonl, line 1"):
        list(sl.zip(sl.read(tmp_path / "left", on_error="skip"), sl.read(tmp_path / "right")))


def test_a_lost_newline_is_an_error_before_any_shifted_row(tmp_path):
    data = pair(tmp_path, right="jsonl", rows=(LEFT, [{"twin": i} for i in range(150)]), on_error="skip")
    path = tmp_path / "right/part-000.jsonl"
    path.write_text(path.read_text().replace("\n", " ", 1))
    with pytest.raises(sl.ShardError, match="has 49, and"):
        data.head(1)


def test_a_skipped_shard_takes_its_partners_with_it(tmp_path):
    pair(tmp_path, right="parquet")
    (tmp_path / "right/part-001.parquet").write_bytes(b"PAR1")
    data = joined(tmp_path, on_error="skip")
    (tmp_path / "right/part-002.parquet").unlink()
    assert loaded(data) == ROWS[:50]


def test_a_shard_is_not_held_in_memory(tmp_path):
    (tmp_path / "ids.jsonl").write_bytes(jsonl({"id": i} for i in range(2000)))
    (tmp_path / "40MB.jsonl").write_bytes(jsonl([{"text": "x" * 20_000}]) * 2000)
    data = sl.zip(sl.read(tmp_path / "ids.jsonl"), sl.read(tmp_path / "40MB.jsonl"))
    tracemalloc.start()
    try:
        assert ids(sl.Loader(data, batch_size=100, pool="4MB", workers=2, prefetch=1)) == list(range(2000))
        assert tracemalloc.get_traced_memory()[1] < 25_000_000
    finally:
        tracemalloc.stop()


def advised(folder):
    """The data set that `read`'s refusal of a folder advises."""
    with pytest.raises(ValueError, match=r"sl\.zip") as refusal:
        sl.read(folder)
    return sl.zip(*map(sl.read, re.findall(r"sl\.read\('(.*?)'\)", str(refusal.value))))


@pytest.mark.parametrize("attributes", ["attributes", "attributes/quality"])
def test_the_refusal_of_dolmas_folder_gives_a_call_that_joins_it(tmp_path, attributes):
    write(tmp_path / "documents/web", [{"id": str(i), "source": "web", "text": f"{i}"} for i in range(9)], "jsonl.gz")
    rows = [{"id": str(i), "source": "web", "attributes": {"score": [[0, 1, i]]}} for i in range(9)]
    write(tmp_path / attributes / "web", rows, "jsonl.gz")
    write(tmp_path / attributes.replace("quality", "toxicity") / "web", rows, "jsonl.gz")
    assert list(advised(tmp_path)) == [{**row, "text": row["id"]} for row in rows]


def test_the_refusal_of_a_shar_folder_gives_a_call_that_joins_it(tmp_path):
    names, sound, flac = ["a.1", "a.2", "b_sp0.9", "c"], np.arange(-400, 400) / 1024, io.BytesIO()
    soundfile.write(flac, sound, 8000, format="flac")
    recording = {"sources": [{"type": "shar", "channels": [0], "source": ""}], "sampling_rate": 8000}
    cuts = [{"id": name, "type": "MonoCut", "channel": 0, "recording": recording} for name in names]
    (tmp_path / "cuts.000000.jsonl.gz").write_bytes(gzip.compress(jsonl(cuts)))
    for field, suffix, content in [("recording", "flac", flac.getvalue()), ("features", "llc", b"")]:
        files = [[(f"{name}.{suffix}", content), (f"{name}.json", json.dumps(field).encode())] for name in names]
        (tmp_path / f"{field}.000000.tar").write_bytes(tar([*chain(*files)]))
    rows = list(advised(tmp_path).decode({"flac": sl.Audio()}))
    assert [(row["id"], row["__key__"], row["flac"].tolist()) for row in rows] == [(n, n, [*sound]) for n in names]
    with pytest.raises(sl.ShardError, match=r"'shar'.*sl\.zip"):
        sl.read(tmp_path / "cuts.*").decode({"recording.sources.0.source": sl.Audio()}).head()


def test_a_robots_steps_keep_their_frames_and_episodes(tmp_path):
    for name, steps in {"a": range(18), "b": range(18, 30)}.items():
        (tmp_path / f"{name}.jsonl").write_bytes(jsonl({"index": step, "reward": 1} for step in steps))
    data = sl.zip(sl.read(tmp_path / "*.jsonl"), sl.read(test_lerobot.record(tmp_path / "robot")))
    assert test_lerobot.shown(data.windows({test_lerobot.CAMERA: [-1, 0]})) == test_lerobot.HISTORIES


@pytest.mark.parametrize("right", [[0, 2, 3, 4], [0, 1, 2, 3, 4]])
def test_a_gap_in_the_numbers_of_shards_is_an_error_that_names_it(tmp_path, right):
    def shards(side, numbers):
        for number in numbers:
            (tmp_path / f"{side}-{number}.jsonl").write_bytes(jsonl([{side: number}]))
        return sl.read(tmp_path / f"{side}-*")

    left = shards("left", [0, 1, 3, 4])
    with pytest.raises(ValueError, match=r"would pair .*left-[13].jsonl with .*right-2.jsonl"):
        sl.zip(left, shards("right", right))
    assert sl.zip(left, shards("from_one", [1, 2, 4, 5])).count() == 4
    assert sl.zip(left, shards("by_row", [0, 100, 200, 300])).count() == 4


def test_a_shar_cut_is_never_joined_with_anothers_recording(tmp_path):
    (tmp_path / "cuts.000000.jsonl").write_bytes(jsonl([{"id": "a"}, {"id": "b"}]))
    (tmp_path / "recording.000001.tar").write_bytes(tar([("a.flac", b"1"), ("c.flac", b"2")]))
    with pytest.raises(sl.ShardError, match=r"row 1 is the cut 'b' in .*cuts.*'c' in .*recording"):
        list(sl.zip(sl.read(tmp_path / "cuts.*"), sl.read(tmp_path / "recording.*")))


def test_two_taggers_attributes_are_joined_by_their_members(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_bytes(jsonl([{"id": 1, "attributes": {name: 0.5}}]))
    with pytest.raises(sl.ShardError, match=r"'attributes\.member'"):
        list(sl.zip(*(sl.read(tmp_path / f"{name}.jsonl") for name in "ab")))
    data = sl.zip(*(sl.read(tmp_path / f"{name}.jsonl", columns=["id", f"attributes.{name}"]) for name in "ab"))
    assert list(data) == [{"id": 1, "attributes.a": 0.5, "attributes.b": 0.5}]
