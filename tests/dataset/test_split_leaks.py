"""No row is on both sides of a split, and no window jumps the rows of the other side."""

import itertools
import random

import numpy as np
import pytest
from torch.utils.data import RandomSampler

import streamload as sl
from tests.support import ids, samples, write

ROWS = samples(300, longest=3)
REFUSED = (ValueError, sl.StreamloadError)


class Made:
    def __init__(self, items):
        self.items, self.calls = items, itertools.count()

    def __iter__(self):
        return iter(self.items(next(self.calls)))


class WithEpochs(Made):
    def set_epoch(self, epoch):
        pass


class CountsItsEpochs:
    epoch = 0

    def __iter__(self):
        yield from shuffled(self.epoch)
        self.epoch += 1


class Live:
    async def __aiter__(self):
        yield ROWS[0]


def shuffled(seed, start=0):
    return ROWS[:start] + random.Random(seed).sample(ROWS[start:], len(ROWS) - start)


def noise():
    return np.random.default_rng().random(3)


def ids_of(data):
    return [int(sample["id"]) for sample in data]


@pytest.mark.parametrize(
    "items",
    [
        shuffled,
        lambda call: [{"place": place, "id": row["id"]} for place, row in enumerate(shuffled(call))],
        lambda call: [{"x": np.full(2, row["id"]), "source": "web"} for row in shuffled(call)],
    ],
)
def test_an_iterable_that_shuffles_itself_is_refused_before_its_first_row(items):
    for side in (0, 1):
        with pytest.raises(sl.StreamloadError, match=r"gives other items there.*by="):
            next(iter(sl.Loader(sl.wrap(Made(items)).split(0.3)[side], batch_size=4)))
    with pytest.raises(sl.StreamloadError, match="gives other items there"):
        list(sl.wrap(Made(items)).take(100).split(0.3)[0])


@pytest.mark.parametrize("make", [CountsItsEpochs, lambda: Made(lambda call: shuffled(call, 100))])
def test_one_that_differs_later_is_refused_before_a_row_is_on_both_sides(make):
    rest, part = sl.wrap(make()).split(0.3)
    held_out, trained = set(ids_of(part)), set()
    with pytest.raises(sl.StreamloadError, match="gives other items there"):
        for batch in sl.Loader(rest, batch_size=4):
            trained.update(batch["id"].tolist())
    assert not trained & held_out


def test_one_that_repeats_itself_goes_by_place_also_if_it_augments():
    data = sl.wrap(Made(lambda call: [{"id": row["id"], "x": noise()} for row in ROWS]))
    for side, listed in zip(data.split(0.3), sl.wrap(ROWS).split(0.3), strict=True):
        loader = sl.Loader(side, batch_size=7)
        assert ids(loader) == ids(loader) == ids_of(listed)


def test_by_serves_an_iterable_that_shuffles_itself():
    rest, part = sl.wrap(WithEpochs(shuffled)).split(0.3, by="id")
    assert sorted(ids_of(rest) + ids_of(part)) == list(range(300))


def mixed(**options):
    return sl.mix([ROWS[:20], ROWS[20:]], weights=[1, 1], **options)


def twice(data):
    return sl.mix([data, data], weights=[1, 2])


def doubled(rows):
    return {"id": np.repeat(rows["id"], 2)}


LEAKS = {
    "set_epoch": lambda data: sl.wrap(WithEpochs(shuffled)),
    "async iterable": lambda data: sl.wrap(Live()),
    "windows": lambda data: data.windows(3),
    "dilated windows": lambda data: data.windows(3, stride=4, dilation=2),
    "offsets": lambda data: data.windows({"id": [-1, 0]}, by="episode"),
    "windows in a random order": lambda data: sl.wrap(ROWS, order=RandomSampler(ROWS)).windows(2, stride=2),
    "take of windows": lambda data: data.windows(2, along="tokens").take(50),
    "take of a generator's windows": lambda data: sl.wrap(iter(ROWS)).windows(2).take(50),
    "take of a repeating mix": lambda data: mixed(stop="all").take(100),
    "take of an endless mix": lambda data: mixed(stop="never").take(100).take(99),
    "take of a source twice": lambda data: twice(data).take(100),
    "take of two filters of a source": lambda data: sl.mix([data.filter(bool), data], weights=[1, 1]).take(10),
    "take of a batched map": lambda data: data.map(doubled, batched=True).take(50),
    "take of a generator's batched map": lambda data: sl.wrap(iter(ROWS)).map(doubled, batched=True).take(50),
    "take of a random filter": lambda data: data.filter(lambda row, rng: rng.random() < 0.5, random=True).take(50),
    "take of a random order": lambda data: sl.wrap(ROWS, order=RandomSampler(ROWS)).take(50),
    "take of an order with repeats": lambda data: sl.wrap(ROWS, order=[*range(20)] * 2).take(30),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_split_that_would_leak_is_refused(tmp_path, name):
    with pytest.raises(REFUSED, match=r"both sides.*by="):
        list(LEAKS[name](sl.read(write(tmp_path, ROWS))).split(0.3)[1])


def test_a_take_whose_rows_shift_with_the_epoch_is_refused():
    drawn = sl.wrap(ROWS).map(lambda row, rng: {**row, "x": rng.random()}, random=True)
    loader = sl.Loader(drawn.filter(lambda row: row["x"] < 0.5).take(50).split(0.3)[0], batch_size=4)
    ids(loader)
    with pytest.raises(sl.StreamloadError, match="before take gives other items"):
        next(iter(loader))


def test_a_take_that_holds_each_row_once_goes_by_place():
    noisy = sl.wrap(ROWS).map(lambda row, rng: {**row, "group": int(rng.integers(99))}, random=True)
    odd, even = (noisy.filter(lambda row, rest=rest: row["id"] % 2 == rest) for rest in (0, 1))
    for whole in (mixed(), mixed(stop="never"), sl.mix([odd, even], weights=[1, 1])):
        taken = whole.take(30)
        for side, listed in zip(taken.split(0.3), sl.wrap(list(taken)).split(0.3), strict=True):
            loader = sl.Loader(side, batch_size=4)
            assert ids(loader) == ids(loader) == ids_of(listed)


def test_a_row_has_one_side_in_any_order_and_however_often_it_is_in_a_mix(tmp_path):
    stored, drawn = sl.read(write(tmp_path / "a", ROWS)), sl.wrap(ROWS, order=RandomSampler(ROWS, replacement=True))
    for data in (twice(stored), drawn):
        rest, part = (sl.Loader(side, batch_size=16, shuffle=True) for side in data.split(0.3))
        assert not {*ids(rest), *ids(rest)} & {*ids(part), *ids(part)}
    with pytest.raises(ValueError, match="under two"):
        sl.mix([stored, sl.read(tmp_path)], weights=[1, 1]).split(0.3)


def test_overlapping_windows_of_flat_files_go_with_their_file(tmp_path):
    for number in range(6):
        np.arange(50 * number, 50 * number + 50, dtype=np.uint16).tofile(tmp_path / f"{number}.bin")
    sides = sl.read(tmp_path, format="uint16").windows(8, along="tokens").split(0.5)
    rest, part = ({token for row in side for token in row["tokens"].tolist()} for side in sides)
    assert not rest & part and len(rest | part) == 300


@pytest.mark.parametrize("kind", ["stored", "list", "iterable", "take"])
def test_windows_over_rows_after_a_split_without_by_are_refused(tmp_path, kind):
    data = {"stored": sl.read(write(tmp_path, ROWS)), "list": sl.wrap(ROWS)}.get(kind) or sl.wrap(iter(ROWS))
    side = data.split(0.3)[0].take(50) if kind == "take" else data.split(0.3)[0]
    for use in (
        lambda: side.windows(3, by="episode"),
        lambda: sl.mix([side, ROWS], weights=[1, 1]).windows(3),
        lambda: side.map(dict).windows({"id": [0, 1]}),
        lambda: sl.Loader(side, sampler=sl.SequenceSampler(3, batch_size=2)),
    ):
        with pytest.raises(ValueError, match="would have holes; give it a by="):
            use()


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "list"])
@pytest.mark.parametrize("options", [{"size": 3, "stride": 2, "partial": True}, {"size": {"id": [-2, 0, 1]}}], ids=str)
@pytest.mark.parametrize("filtered", [False, True])
def test_windows_end_where_a_split_has_left_out_rows(tmp_path, kind, options, filtered):
    rows = [{"id": i, "activity": i // 7 % 5} for i in range(1, 301)]
    data = sl.wrap(rows) if kind == "list" else sl.read(write(tmp_path, rows, kind, shards=1, group=5))
    side = data.split(0.5, by="activity")[0]
    own = set(ids_of(side))
    runs = [list(run) for is_own, run in itertools.groupby(rows, lambda row: row["id"] in own) if is_own]
    runs = [[{**row, "run": number} for row in run] for number, run in enumerate(runs)]
    sides = side, sl.wrap([row for run in runs for row in run])
    side, reference = (each.filter(lambda row: row["id"] % 4) for each in sides) if filtered else sides
    expected = sorted(list(row["id"]) for row in reference.windows(**options, by="run"))
    given = []
    for rank in range(2):
        ranks = sl.Ranks(rank, 2, uneven="exact")
        loader = sl.Loader(side.windows(**options), batch_size=4, shuffle=True, pool=1500, ranks=ranks, collate=list)
        given += [list(row["id"]) for batch in loader for row in batch]
    assert len(runs) > 5 and sorted(given) == expected


def test_a_sequences_windows_stay_together_and_may_not_run_into_the_next():
    data = sl.wrap(ROWS).select("id", "episode")
    sides = data.windows(4, stride=3, by="episode", partial=True).split(0.5, by="episode")
    rest, part = ({each for row in side for each in row["episode"]} for side in sides)
    assert not rest & part and len(rest | part) == 14


STEPS = [{"x": i, "sensor": i // 48, "day": i // 8} for i in range(192)]
WINDOWS = {
    "rows": lambda: sl.wrap(STEPS).windows(4, by="sensor"),
    "partial": lambda: sl.wrap(STEPS).windows(5, stride=3, by="sensor", partial=True),
    "offsets": lambda: sl.wrap(STEPS).windows({"x": [-2, 0, 1]}, by="sensor"),
    "along": lambda: sl.wrap([{"x": np.arange(i, i + 48), "sensor": i // 48} for i in range(0, 192, 48)]).windows(
        4, along="x"
    ),
}
BETWEEN = {
    "nothing": lambda data: data,
    "map": lambda data: data.map(dict).filter(lambda row: row["x"][0] % 7),
    "batched map": lambda data: data.map(lambda rows: {key: rows[key][1:] for key in rows}, batched=True),
    "windows": lambda data: data.windows(2, stride=2, along="x"),
    "take": lambda data: data.take(150),
}


def rows_in(side):
    return {int(each) for row in side for each in row["x"]}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("windows", WINDOWS)
def test_windows_that_overlap_must_have_one_key(windows, between):
    data = BETWEEN[between](WINDOWS[windows]())
    for by in ("sensor", lambda row: int(row["x"][0]) // 48):
        rest, part = map(rows_in, data.split(0.5, by=by, seed=2))
        assert not rest & part and rest | part == rows_in(data)
    with pytest.raises(sl.FieldError, match="Split before windows"):
        list(data.split(0.5, by=lambda row: int(row["x"][0]) // 8)[0])


def test_also_where_the_key_only_changes_between_blocks():
    windows = sl.wrap(Made(lambda call: STEPS)).windows({"x": [-1, 0]}, by="sensor")
    with pytest.raises(sl.FieldError, match="Split before windows"):
        list(sl.Loader(windows.split(0.5, by="day")[0], batch_size=8))


def test_the_key_may_change_where_a_filter_has_left_no_overlap():
    inside = sl.wrap(STEPS).windows(4).filter(lambda row: row["day"][0] == row["day"][-1])
    rest, part = map(rows_in, inside.split(0.5, by="day"))
    assert rest and part and not rest & part


def test_the_windows_of_an_iterable_that_shuffles_its_sequences_go_by_their_key():
    def sensors(call):
        return [row for each in random.Random(call).sample(range(4), 4) for row in STEPS[48 * each : 48 * each + 48]]

    side = sl.wrap(Made(sensors)).windows(4, by="sensor").split(0.5, by="sensor")[0]
    loader = sl.Loader(side, batch_size=5, collate=list)
    assert len({frozenset(rows_in(row for batch in loader for row in batch)) for _ in range(3)}) == 1


@pytest.mark.parametrize("order", [range(299, 0, -2), [*range(100, 300), 5], np.arange(300)[::-1]], ids=type)
def test_a_fixed_order_without_repeats_goes_by_place(order):
    data = sl.wrap(ROWS, order=order).select("id")
    for whole in (data.take(100), data.windows(2, stride=2)):
        rest, part = ([each for row in side for each in np.ravel(row["id"])] for side in whole.split(0.3))
        assert rest and part and sorted(rest + part) == sorted(np.ravel([row["id"] for row in whole]))


def test_a_key_that_a_random_map_changes_is_refused():
    data = sl.wrap(ROWS).map(lambda row, rng: {**row, "text": f"{row['id']} {rng.random() < 0.2}"}, random=True)
    assert ids_of(data.split(0.3, by="id")[1]) == ids_of(sl.wrap(ROWS).split(0.3, by="id")[1])
    with pytest.raises(ValueError, match="split before that map"):
        data.split(0.3, by="text")


def test_keys_that_are_numbers_in_one_source_and_text_in_another_are_refused():
    data = sl.mix([ROWS, [{**row, "id": str(row["id"])} for row in ROWS]], weights=[1, 1])
    with pytest.raises(sl.FieldError, match="both as a number and as text"):
        list(data.split(0.3, by="id")[0])
    rest, part = map(ids_of, data.split(0.3, by=lambda row: str(row["id"])))
    assert not set(rest) & set(part)
