"""The sizes and choices that decide how an epoch is cut into blocks and pools.

A saved position counts blocks and pools, so it only has meaning under the rules that cut them. A state names its rules
by their version, and its epoch is finished under those. Never edit a version that was released: add one. Code whose
behaviour has to change for new epochs alone gets a field here, and reads that field, not the version.
Until then, the constants of the formats and the sources that shape blocks count as part of every version.
"""

from dataclasses import dataclass, replace

_MOST_SOURCES_COUNTED = 8
_SMALLEST_BLOCK = 256


@dataclass(frozen=True, kw_only=True)
class OrderRules:
    """One version of the rules."""

    strata: int
    """From how many regions of a source each pool should draw, when it is shuffled."""
    few_shards: int
    """Up to so many shards are all opened at the start, and their units shuffled as one. More are opened as read."""
    blocks_in_a_pool: int
    """How many blocks of each source a pool should hold."""
    fewest_blocks: int
    """How many it should hold even where that makes them smaller than `small_block`."""
    small_block: int
    """Below these bytes, a block costs more in calls than it gains for the shuffle."""
    largest_block: int
    """The decoded bytes that a block aims for, where the pool is large enough."""
    largest_mapped_block: int
    """The same before a map of single samples, which often decodes them into something many times larger.

    Under `most_mapped_text` it holds for batched maps too, so that a small pool still has blocks from all over.
    """
    largest_json_block: int
    """The same for JSON, CSV and plain text, in bytes of text."""
    most_opened_for_shares: int
    """Up to so many shards are opened to count their rows, so that the ranks' shares are equal."""
    most_asked_for_size: int
    """Failing that, up to so many are asked for their size."""
    least_bytes_for_lanes: int
    """Open lanes may hold a pool's worth of memory, or this much where the pool is smaller."""
    usual_block_rows: int
    """The rows in a block of wrapped items, for a sampler that names no batch size."""
    most_block_rows: int
    """The rows in a block of a list or an array."""
    most_empty_laps: int
    """After so many laps without a row of a source, a rank's mix goes on without that source."""
    first_pool_bytes: int
    """The size of an epoch's first pool. It is small so that the first batch comes early, and later pools double."""
    first_costly_pool_bytes: int
    """The same where a user's code makes the rows."""
    first_pool_reads: int
    """The same as a number of reads, for a source that must open or parse shards to fill a pool."""
    largest_early_share: float
    """A pool ends early only while it holds less than this share of all that is left."""
    most_reads: int
    """The reads in one pool of a source whose end is unknown, where tiny rows would take minutes to fill it."""
    most_reads_of_repeats: int
    """The same once a mix repeats one of its sources."""
    small_pool_divisor: int
    """Costly rows that need no shuffle get pools of one in so many of the usual bytes, and of the reads so far."""
    most_reads_in_order: int
    """The reads in such a small pool."""
    most_mapped_text: int | None
    """Without `pool=`, the bytes of text that maps may take for one pool, since a restore tokenises that again."""
    most_pools_waited: int
    """For how many pools a row may wait for a full batch."""
    spreads_parts: bool
    """Any run of consecutive parts comes evenly from all over a source, and not only runs of `strata` parts."""
    keeps_small_data_whole: bool
    """Data that fits one pool gets one pool, unless a user's code makes the rows."""
    most_split_shards: int
    """Of up to so many shards, uncompressed text is shuffled in stretches, and not read from its start."""
    most_numbered_bytes: int
    """Up to this size, such a source's lines are counted for random maps. Beyond it, a line's offset seeds them."""
    jitter: float
    """`BucketSampler`'s default. Where it is 0, no jitter is applied at all."""
    batches_for_each_jitter: int
    """A pool gets no more of that default than one batch's worth for so many of its batches."""
    balances_whole: bool
    """Draws with replacement are from all the data where that can be had, and rows that were not drawn do not wait."""
    seeds_repeats: bool
    """Random maps get another seed each time that a row comes again in an epoch."""
    repeats_widely: bool
    """To fill steps, a rank repeats each pool once before any twice, and not its last pool alone."""
    fewest_reads_for_stand_ins: int
    """The reads in a small pool where a late map may empty a batch, so that another is at hand."""
    shares_laps_around: bool
    """A rank gets another share of each lap, and reads a whole lap by itself after a share that had no row."""
    few_sources: int | None
    """A mix of more sources has smaller blocks, and takes many in one read."""
    packs_slices_whole: bool
    """In a shuffle or a mix, a flat token file comes as rows of the packed length, and each fills one packed row."""
    adds_partitions: bool
    """The values in folders' names, as in `label=0/`, are fields even where `columns=` does not name them."""
    follows_parquet_writers: bool
    """Parquet's UUIDs and intervals are not bytes, and an index that pandas stored as a range is a field."""
    most_scanned_bytes: int
    """Up to this size, a source's CSV files are scanned for the starts of rows, to be shuffled in stretches."""
    stacks_windows_for_maps: bool
    """A batched map gets windows of one shape as an array, and not as a list."""
    indexes_stored_rows: bool
    """A row's index in its block, and the rank that it goes to, do not depend on which others a filter keeps."""
    budgets_padding: bool
    """`BucketSampler` measures the axis that is padded, and `max_tokens` counts what the rules of collation add."""

    def block_bytes(self, pool_bytes: int, sources: int, *, mapped: bool) -> int:
        """The decoded bytes that a block aims for."""
        share = pool_bytes // self.blocks_in_a_pool // min(sources, _MOST_SOURCES_COUNTED)
        if self.few_sources:  # A block of each source is in memory at any time.
            share = min(share, pool_bytes // 4 // sources)
        size = max(share, min(pool_bytes // self.fewest_blocks, self.small_block))
        return max(_SMALLEST_BLOCK, min(size, self.largest_mapped_block if mapped else self.largest_block))


VERSIONS = {
    1: OrderRules(
        strata=16,
        few_shards=32,
        blocks_in_a_pool=32,
        fewest_blocks=8,
        small_block=4096,
        largest_block=2_000_000,
        largest_mapped_block=250_000,
        largest_json_block=800_000,
        most_opened_for_shares=128,
        most_asked_for_size=1024,
        least_bytes_for_lanes=32_000_000,
        usual_block_rows=32,
        most_block_rows=4096,
        most_empty_laps=8,
        first_pool_bytes=8_000_000,
        first_costly_pool_bytes=2_000_000,
        first_pool_reads=16,
        largest_early_share=2 / 3,
        most_reads=1024,
        most_reads_of_repeats=32,
        small_pool_divisor=8,
        most_reads_in_order=64,
        most_mapped_text=None,
        most_pools_waited=8,
        spreads_parts=False,
        keeps_small_data_whole=False,
        most_split_shards=0,
        most_numbered_bytes=0,
        jitter=0,
        batches_for_each_jitter=1,
        balances_whole=False,
        seeds_repeats=False,
        repeats_widely=False,
        fewest_reads_for_stand_ins=0,
        shares_laps_around=False,
        few_sources=None,
        packs_slices_whole=False,
        adds_partitions=False,
        follows_parquet_writers=False,
        most_scanned_bytes=0,
        stacks_windows_for_maps=False,
        indexes_stored_rows=False,
        budgets_padding=False,
    ),
}
VERSIONS[2] = replace(
    VERSIONS[1],
    most_mapped_text=4_000_000,
    spreads_parts=True,
    keeps_small_data_whole=True,
    most_split_shards=32,
    most_numbered_bytes=256_000_000,
    jitter=4,
    batches_for_each_jitter=64,
    balances_whole=True,
    seeds_repeats=True,
    repeats_widely=True,
    fewest_reads_for_stand_ins=16,
    shares_laps_around=True,
    few_sources=8,
    packs_slices_whole=True,
    adds_partitions=True,
    follows_parquet_writers=True,
    most_scanned_bytes=1_000_000_000,
    stacks_windows_for_maps=True,
    indexes_stored_rows=True,
)
VERSIONS[3] = replace(VERSIONS[2], budgets_padding=True)


def newest_version() -> int:
    """The version under which new epochs begin."""
    return max(VERSIONS)


def newest() -> OrderRules:
    """The rules under which new epochs begin."""
    return VERSIONS[newest_version()]
