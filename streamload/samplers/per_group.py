"""The P x K batches of metric learning: P different groups, with K different rows of each."""

import numpy as np

from streamload.data.block import LAP, places_of, times_before
from streamload.data.columns import Array, Indices
from streamload.errors import FieldError
from streamload.samplers.sampler import Pool

_MOST_POOLS_HELD, _FEWEST_BATCHES_HELD = 8, 4
_IF_NEEDED = 1e-9
"""A group with this weight is only in a batch that the others cannot fill."""


def capped(masses: Array, total: int) -> Array:
    """Numbers with this total, in proportion to the masses as far as none exceeds 1."""
    tails = np.cumsum(np.sort(masses[masses > 0]))[::-1][:total]
    return np.minimum(1, masses * ((total - np.arange(len(tails))) / tails).max(initial=0))  # type: ignore[no-any-return]


def check_group_count(shares: Array, groups: int, where: str = "the data") -> None:
    if (count := np.count_nonzero(shares)) < groups:
        raise FieldError(
            f"too few groups: batch_size / per_group asks for {groups} different groups in a batch, but {where} has "
            f"only {count} to draw from; give a smaller batch_size or a larger per_group"
        )


def draw_batches(
    codes: Indices, shares: Array, batches: int, groups: int, per_group: int, rng: np.random.Generator
) -> Indices:
    """The rows of one batch after another. A group with fewer than `per_group` rows repeats them evenly."""
    check_group_count(shares, groups)
    chances, rounds = capped(shares, groups), []
    # A round has as many batches as can do without a group twice. Systematic sampling keeps each group's chance exact.
    at_once = max(1, min(batches, int(1 / chances.max())))
    for _ in range(0, batches, at_once):
        order = rng.permutation(np.flatnonzero(chances))
        places = np.searchsorted(np.cumsum(chances[order] * at_once), rng.random() + np.arange(at_once * groups))
        rounds.append(rng.permutation(order.take(places, mode="clip")))
    drawn, sizes = np.concatenate(rounds)[: batches * groups], np.bincount(codes, minlength=len(shares))
    picks, most = np.empty((len(drawn), per_group), np.int64), np.maximum(sizes[drawn], per_group)
    for number in range(per_group):  # Floyd's sampling without replacement, for all drawn groups at once.
        pick = rng.integers((top := most - per_group + number) + 1)
        picks[:, number] = np.where((picks[:, :number] == pick[:, None]).any(axis=1), top, pick)
    picks = (picks + rng.integers(sizes[drawn])[:, None]) % sizes[drawn, None]
    rows: Indices = np.argsort(codes, kind="stable")[(np.cumsum(sizes) - sizes)[drawn, None] + picks]
    return rows.ravel()


def distinct_rows(pool: Pool) -> Indices:
    """The pool's rows from the newest on, with only one of those that a mix has read several times."""
    rows = np.argsort(-pool._order)
    origin = pool._block.origin[pool._order[rows], :LAP]
    return rows.compress(places_of(origin, origin) == np.arange(len(rows)))


def held_back(
    pool: Pool, rows: Indices, codes: Indices, shares: Array, groups: int, per_group: int
) -> tuple[Indices, Array]:
    """For data that can only be read forwards: the rows that stay for later pools, and the groups' shares in this one.

    Each group's newest rows stay, so that a pool of sorted data has other groups at hand, and a rare group gathers
    different rows. `rows` are those of `distinct_rows`, and `codes` their groups.
    """
    ages = pool.facts.ages.take(pool._order[rows], mode="clip") * (not pool.live)
    sizes, firsts = np.bincount(codes, minlength=len(shares)), np.full(len(shares), len(rows))
    is_short, stays = sizes < per_group, np.zeros(len(rows), bool)
    if not pool.last:
        room = max(len(pool) // 3, _FEWEST_BATCHES_HELD * groups * per_group)
        quota = np.minimum(sizes, max(per_group, room // len(sizes))) * (shares > 0)
        np.minimum.at(firsts, codes, np.arange(len(rows)))
        newest = np.argsort(firsts)
        quota[newest[np.cumsum(quota[newest]) > room]] = 0
        # A restore reads on from the oldest row, so only those that a batch may need stay for long.
        is_needed = np.isin(codes, newest[quota[newest] > 0][:groups])
        stays = (times_before(codes) < quota[codes]) & (is_needed | (ages < _MOST_POOLS_HELD))
    gains, loses = (np.bincount(codes, each, len(shares)) > 0 for each in (ages == 0, ~stays))
    is_due = np.where(is_short, loses, gains | (loses & (not pool.last)))
    return rows[stays], shares * np.where(is_due, 1, ~is_short * _IF_NEEDED)
