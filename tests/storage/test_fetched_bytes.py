"""How much of the data all ranks fetch together."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import streamload as sl

RANKS = 4


def shares(url, epoch=0, **options):
    found = []
    for rank in range(RANKS):
        ranks = sl.Ranks(rank, RANKS, uneven="exact")
        with sl.Loader(sl.read(url, **options), batch_size=64, shuffle=True, ranks=ranks) as loader:
            loader.set_epoch(epoch)
            found.append({int(each) for batch in loader for each in batch["id"]})
    return found


def fetched(server):
    return server.sent / sum(path.stat().st_size for path in server.root.iterdir())


@pytest.mark.parametrize(("shards", "most"), [(8, 1.05), (7, 1.25)])
def test_ranks_get_equal_rows_and_share_no_row_group_where_that_is_possible(server, shards, most):
    rng, rows = np.random.default_rng(0), 250 * shards + 3
    for shard, ids in enumerate(np.array_split(np.arange(rows), shards)):
        table = pa.table({"id": ids, "noise": [rng.bytes(2000) for _ in ids]})
        pq.write_table(table, server.root / f"{shard}.parquet", row_group_size=100, write_statistics=False)
    url = f"{server.url}/{{0..{shards - 1}}}.parquet"
    first = shares(url)
    assert fetched(server) <= most
    assert sorted(each for own in first for each in own) == list(range(rows))
    assert np.ptp([len(own) for own in first]) == 1
    assert not any(own in first for own in shares(url, epoch=1))


@pytest.mark.parametrize(("lengths", "is_cut"), [([90, 100, 110] * 4, False), ([100] * 6, True)])
def test_ranks_share_a_compressed_stream_only_if_their_shares_would_else_differ(server, lengths, is_cut):
    rng = np.random.default_rng(0)
    for shard, ids in enumerate(np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])):
        text = "".join(f'{{"id": {each}, "noise": "{rng.bytes(200).hex()}"}}\n' for each in ids)
        (server.root / f"{shard}.jsonl.zst").write_bytes(zstandard.compress(text.encode()))
    found = shares(f"{server.url}/{{0..{len(lengths) - 1}}}.jsonl.zst")
    assert (fetched(server) > 1.02) == is_cut
    assert sorted(each for own in found for each in own) == list(range(sum(lengths)))
    assert np.ptp([len(own) for own in found]) <= (30 if is_cut else 3)


@pytest.mark.parametrize("suffix", ["parquet", "txt"])
def test_a_rank_does_not_read_far_ahead_into_the_next_ranks_rows(server, suffix):
    rng = np.random.default_rng(0)
    lines = [rng.bytes(2000).hex() for _ in range(3000)]
    if suffix == "txt":
        (server.root / "a.txt").write_text("\n".join(lines))
    else:
        table = pa.table({"text": lines})
        pq.write_table(
            table, server.root / "a.parquet", data_page_size=50_000, write_batch_size=8, use_dictionary=False
        )
    data = sl.read(f"{server.url}/a.{suffix}", storage={"part_size": "256KiB"})
    server.delay = 0.005  # A reader that has to wait widens its window.
    loader = sl.Loader(data, batch_size=100, pool="2MB", ranks=sl.Ranks(0, 2, uneven="exact"))
    assert [text for batch in loader for text in batch["text"]] == lines[:1500]
    assert fetched(server) < 0.56
