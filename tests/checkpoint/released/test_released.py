"""States and folders that a release saved still mean what they meant. `save.py` tells how they were made."""

import copy
import dataclasses
import json
import shutil
import tarfile
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner

import streamload as sl
from streamload.cli import main
from streamload.data import order_rules
from tests.checkpoint.released.cases import CASES, DROP_INS, WRITER_FORMATS, WRITTEN, exact, summary

HERE = Path(__file__).parent


def references_of(path):
    with tarfile.open(path) as archive:
        return json.load(archive.extractfile(archive.next()))


ARCHIVES = {path.name.removesuffix(".tar.xz"): references_of(path) for path in sorted(HERE.glob("*.tar.xz"))}
RELEASES = {release: saved["cases"] for release, saved in ARCHIVES.items()}
SAVED = [(release, name) for release, references in RELEASES.items() for name in references]


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for release in RELEASES:
        with tarfile.open(HERE / f"{release}.tar.xz") as archive:
            for member in archive:
                (path := folder / release / member.name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())
    return folder


def restore(unpacked, release, name):
    case, folder, states = CASES[name].upgraded(), unpacked / release, RELEASES[release][name]["states"]
    if case.passes == 1 or states[0]["version"] > 1:
        return summary(case.rest(folder, states))
    # Later passes take the newest order rules, so the reference holds for them only where there are no newer ones.
    restored_pass = dataclasses.replace(case, passes=1)
    today = summary(restored_pass.rest(folder, states))
    with patch.dict(order_rules.VERSIONS, {1: order_rules.VERSIONS[1]}, clear=True):
        assert today == summary(restored_pass.rest(folder, states))
        return summary(case.rest(folder, states))


def test_every_case_has_a_reference_and_every_reference_a_case():
    assert {name for _, name in SAVED} == CASES.keys()


@pytest.mark.parametrize(("release", "name"), SAVED)
def test_a_released_state_gives_the_samples_that_were_left(unpacked, release, name):
    got, expected = restore(unpacked, release, name), RELEASES[release][name]
    # No release may change the samples, even one that corrects the order.
    assert got["samples"] == expected["samples"]
    if CASES[name].upgraded().strict:
        assert (got["order"], got["values"]) == (expected["order"], expected["values"])


@pytest.mark.parametrize(("release", "name"), [each for each in SAVED if CASES[each[1]].once])
@pytest.mark.sampled(4)
def test_a_released_state_gives_the_samples_that_were_left_under_other_sizes_too(unpacked, release, name):
    case, reference = CASES[name].upgraded(), RELEASES[release][name]
    sampler = copy.copy(case.options["sampler"])
    if getattr(sampler, "batch_size", None):
        sampler.batch_size += 2
    options = {"shuffle": True, "seed": 7, **case.options, "sampler": sampler, "pool": 1_000_000}
    with sl.Loader(case.data(unpacked / release), ranks=sl.Ranks(0, 1), **options) as loader:
        report = loader.load_state_dict(reference["states"][0] if case.grouped else reference["states"], strict=False)
        assert summary([case.take(loader)])["samples"] == reference["samples"]
    assert report[-1] == "The place in this epoch is kept exactly."


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release, saved in ARCHIVES.items() for name in saved.get("drop_ins", ())]
)
def test_a_released_state_of_the_drop_in_gives_the_batches_that_were_left(release, name):
    loader, reference = DROP_INS[name](), ARCHIVES[release]["drop_ins"][name]
    loader.load_state_dict(reference["state"])
    assert list(loader) == reference["rest"]


def test_a_state_of_version_1_resumes_as_it_did_when_it_was_saved():
    saved = json.loads((HERE / "state-version-1.json").read_text())
    rows = [{"id": i, "tokens": [i] * (1 + i * 7 % 11)} for i in range(150)]
    data = sl.mix([rows[:100], rows[100:]], weights=[2, 1])
    loader = sl.Loader(data, sampler=sl.BucketSampler("tokens", batch_size=4), shuffle=True, pool=6000)
    loader.load_state_dict(saved["state"])
    assert [i for batch in loader for i in batch["id"].tolist()] == saved["rest"]


def samples_in(folder):
    with sl.Loader(sl.read(folder), batch_size=64, collate=list) as loader:
        return [sample for batch in loader for sample in batch]


@pytest.mark.parametrize("format", WRITER_FORMATS)
@pytest.mark.parametrize("release", RELEASES)
class TestAFolderFromAReleasedWriter:
    def test_holds_exactly_the_written_samples(self, unpacked, release, format):
        samples = samples_in(unpacked / release / f"written-{format}")
        if format == "tar":  # A tar adds a key to each sample, and a suffix to most fields.
            samples = [
                {name.split(".")[0]: value for name, value in each.items() if name != "__key__"} for each in samples
            ]
        assert exact(samples) == exact(WRITTEN)

    def test_passes_its_checksums(self, unpacked, release, format):
        result = CliRunner().invoke(main, ["verify", "--json", str(unpacked / release / f"written-{format}")])
        expected = {"ok": True, "shards": 3, "with_checksums": 3, "rows": len(WRITTEN)}
        assert expected.items() <= json.loads(result.stdout).items()

    def test_fails_its_checksums_once_a_byte_is_changed(self, unpacked, release, format, tmp_path):
        folder = shutil.copytree(unpacked / release / f"written-{format}", tmp_path / "changed")
        shard = min(folder.glob("part-*"))
        data = bytearray(shard.read_bytes())
        data[len(data) // 2] ^= 1
        shard.write_bytes(data)
        with pytest.raises(sl.ShardError, match=f"{shard.name}.*checksum"):
            samples_in(folder)


def change(monkeypatch, what):
    """Edits the released order rules, as nobody must."""
    changes = {
        "block size": {"blocks_in_a_pool": 24, "fewest_blocks": 6, "small_block": 5300, "largest_block": 2_600_000},
        "first pool size": {"first_pool_bytes": 6_000_000},
    }
    monkeypatch.setitem(order_rules.VERSIONS, 1, dataclasses.replace(order_rules.VERSIONS[1], **changes[what]))


@pytest.mark.parametrize(
    ("what", "name", "part"),
    [
        ("block size", "parquet, one large row group", "samples"),
        ("block size", "arrow, a batch read in slices", "samples"),
        ("block size", "jsonl.zst, text", "samples"),
        ("block size", "list", "samples"),
        ("block size", "written arrow", "samples"),
        ("block size", "default pool, arrow", "samples"),
        ("first pool size", "default pool, arrow", "order"),
    ],
)
def test_a_change_to_a_size_that_states_depend_on_is_noticed(unpacked, monkeypatch, what, name, part):
    change(monkeypatch, what)
    try:
        got = restore(unpacked, "0.1.0", name)[part]
    except sl.StateError:  # The loader may notice by itself, which fails the tests above as well.
        got = None
    assert got != RELEASES["0.1.0"][name][part]
