"""States and folders that a release saved still mean what they meant. `save.py` tells how they were made.

A state gives the rest of its epoch's samples, in whatever batches today's loader makes of them.
"""

import copy
import dataclasses
import json
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner

import streamload as sl
from streamload.cli import main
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


DRAWN = ["balanced", "balanced with a number of samples", "balanced by ids", "balanced over one pool"]
CUT_SHORT = {"drop last": 1, "three ranks that drop": 1, "with a skip to come": 35}
"""With how many of the samples that were left are dropped or skipped."""
OWN_SAMPLES = {
    "three ranks that fill": dict.fromkeys(RELEASES, (70, 71, 70)),
    "steps, across an epoch's end": dict.fromkeys(RELEASES, (260,)),
    "steps saved after a resize": {"0.1.0": (42, 44, 48), "17aa31c": (47, 41, 46)},
}
"""With how many samples each rank had left of its epoch. Repeats, or the next epoch, follow those."""
ENDING_SOURCES = {
    "mix by samples": 1,
    "mix by tokens": 2,
    "mix with names": 1,
    "mix in a mix": 3,
    "saved after other weights": 1,
    "saved after a source was added": 0,
}
"""With the thousands of the ids of the source whose end ends the mix."""
OTHERS = ["fill last", "two ranks that mix restored on three", "steps of an endless mix"]
EXACT = CASES.keys() - {*DRAWN, *CUT_SHORT, *OWN_SAMPLES, *ENDING_SOURCES, *OTHERS}


def for_states(names):
    return pytest.mark.parametrize(("release", "name"), [each for each in SAVED if each[1] in names])


def restore(unpacked, release, name, states=None):
    """The summaries of what today's loader gives from a released state, and of what the release gave."""
    reference = RELEASES[release][name]
    return summary(CASES[name].upgraded().rest(unpacked / release, states or reference["states"])), reference


def first_of_each_rank(given, counts):
    samples = ([each for batch in own for each in batch] for own in given["order"])
    return [sorted(own[:count]) for own, count in zip(samples, counts, strict=True)]


def steps(given):
    return [len(own) if isinstance(own, list) else own["batches"] for own in given["order"]]


def repeats(samples):
    return [each for each, count in Counter(samples).items() if count > 1]


def test_every_case_has_a_reference_and_every_reference_a_case():
    assert {name for _, name in SAVED} == CASES.keys()
    assert {name for name, case in CASES.items() if case.once} <= EXACT


@for_states(EXACT)
def test_a_released_state_gives_the_samples_that_were_left(unpacked, release, name):
    got, expected = restore(unpacked, release, name)
    assert got["samples"] == expected["samples"]


@for_states(DRAWN)
def test_a_released_state_makes_the_draws_that_were_left(unpacked, release, name):
    got, expected = restore(unpacked, release, name)
    assert len(got["samples"]) == len(expected["samples"])


@for_states(CUT_SHORT)
def test_a_released_state_drops_or_skips_as_many_samples_as_it_did(unpacked, release, name):
    got, expected = (each["samples"] for each in restore(unpacked, release, name))
    assert len(set(got)) == len(got) == len(expected)
    assert len(set(got) - set(expected)) <= CUT_SHORT[name]


@for_states(OWN_SAMPLES)
def test_each_rank_of_a_released_state_finishes_its_epoch_before_anything_repeats(unpacked, release, name):
    got, expected = restore(unpacked, release, name)
    counts = OWN_SAMPLES[name][release]
    assert first_of_each_rank(got, counts) == first_of_each_rank(expected, counts)
    assert steps(got) == steps(expected)


@for_states(["three ranks that fill"])
def test_one_ranks_released_state_serves_the_ranks_that_it_lacks(unpacked, release, name):
    got, expected = restore(unpacked, release, name, RELEASES[release][name]["states"][:1] * 3)
    counts = OWN_SAMPLES[name][release]
    assert first_of_each_rank(got, counts) == first_of_each_rank(expected, counts)


@for_states(["fill last"])
def test_a_released_state_loses_no_sample_where_short_batches_are_filled(unpacked, release, name):
    got, expected = (each["samples"] for each in restore(unpacked, release, name))
    assert len(set(got) & set(expected)) >= 214  # So many were left. The others filled batches.


@for_states(ENDING_SOURCES)
def test_a_released_mix_finishes_the_source_that_ends_it(unpacked, release, name):
    got, expected = (each["samples"] for each in restore(unpacked, release, name))
    ours, theirs = ({each for each in own if each // 1000 == ENDING_SOURCES[name]} for own in (got, expected))
    if repeats(expected):  # It stops when all sources were seen, so this one may just have begun again.
        assert theirs <= ours
    else:
        assert (ours, repeats(got)) == (theirs, [])


@for_states(["two ranks that mix restored on three"])
def test_a_released_mix_repeats_nothing_on_other_ranks(unpacked, release, name):
    got, expected = (each["samples"] for each in restore(unpacked, release, name))
    assert not repeats(got)
    assert len(set(got) & set(expected)) > 0.7 * len(expected)


@for_states(["steps of an endless mix"])
def test_a_released_endless_mix_takes_the_steps_that_were_left(unpacked, release, name):
    got, expected = restore(unpacked, release, name)
    assert steps(got) == steps(expected)


def test_a_state_of_version_1_is_refused_if_its_pool_cannot_be_made_again(unpacked):
    other_filter = dataclasses.replace(CASES["filter"], data=lambda folder: sl.read(folder / "parquet").filter(bool))
    with pytest.raises(sl.StateError, match="cannot be made again"):
        other_filter.rest(unpacked / "0.1.0", RELEASES["0.1.0"]["filter"]["states"])


def test_the_report_tells_of_a_pool_that_cannot_be_made_again(unpacked):
    data, options = sl.read(unpacked / "0.1.0" / "parquet").filter(bool), CASES["filter"].upgraded().options
    with sl.Loader(data, **{"shuffle": True, "seed": 7, **options}) as loader:
        report = loader.load_state_dict(RELEASES["0.1.0"]["filter"]["states"], strict=False)
    assert "again" in report[-1]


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


def test_a_state_of_version_1_finishes_its_mix():
    saved = json.loads((HERE / "state-version-1.json").read_text())
    rows = [{"id": i, "tokens": [i] * (1 + i * 7 % 11)} for i in range(150)]
    data = sl.mix([rows[:100], rows[100:]], weights=[2, 1])
    loader = sl.Loader(data, sampler=sl.BucketSampler("tokens", batch_size=4), shuffle=True, pool=6000)
    loader.load_state_dict(saved["state"])
    got = [i for batch in loader for i in batch["id"].tolist()]
    assert not repeats(got)
    assert len(set(got) ^ set(saved["rest"])) <= 2  # Either source may end first, and leave a sample of the other.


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
