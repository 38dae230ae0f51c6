"""How far a pass works ahead of its caller, and how many batches it makes in one job."""

import threading

from streamload.concurrency.workers import JobSize
from streamload.data.block import LEAST_ROW_BYTES
from streamload.engine.planning import PlannedPool
from streamload.engine.setup import Setup

_SMALL_JOB_BYTES, _JOB_BYTES = 4_000_000, 16_000_000
"""Between these, a job makes a quarter of a pool."""
_MOST_BATCHES_IN_A_JOB = 256
_BATCHES_IN_THE_FIRST_JOBS = 8
"""Until the caller has its first batch, jobs are small, so that it comes early."""
_LIVE_BATCHES_AHEAD = 2
_THREADS_FOR_A_BATCH = 4


class Prefetch:
    """Sizes the jobs of one pass by the bytes and the time that its batches have taken so far."""

    def __init__(self, setup: Setup, turns: int) -> None:
        self._setup, self._config, self._turns = setup, setup.config, turns
        self._given = None if setup.config.prefetch is None else -(-setup.config.prefetch // turns)
        """Virtual ranks share what may be made ahead."""
        self._by_time = JobSize(_MOST_BATCHES_IN_A_JOB)
        self._job_bytes = min(_JOB_BYTES, max(_SMALL_JOB_BYTES, setup.config.pool_bytes / 4))
        self._bytes_made = self._batches_made = 0
        self._recording = threading.Lock()
        self.on_demand = setup.traits.live
        """Nothing is read until there is room for its batch."""

    def record(self, batches: int, nbytes: int, seconds: float) -> None:
        """Notes a finished job."""
        with self._recording:
            self._batches_made += batches
            self._bytes_made += nbytes
            self._by_time.record(batches, seconds)

    def job_size(self, pool: PlannedPool, *, first: bool) -> int:
        """How many of a pool's batches to make in the next job. `first` says that the caller has had none yet."""
        if self.on_demand or pool.setup.late_steps:
            return 1
        size = min(int(self._job_bytes / self._batch_bytes(pool)), _MOST_BATCHES_IN_A_JOB)
        if self._config.collator.runs_user_code:
            size = min(size, self._by_time.size)
        elif first:
            size = min(size, _BATCHES_IN_THE_FIRST_JOBS)
        return max(1, size if self._given is None else min(size, self._given // 2))

    def capacity(self, pool: PlannedPool | None = None, job_size: int = 1) -> int:
        """How many batches may be made or under way ahead of the caller."""
        if self._given is not None:
            return self._given
        if self.on_demand or pool is None:
            return _LIVE_BATCHES_AHEAD
        jobs = 2 + max([self._config.workers, *(2 * each.processes for each in self._setup.late_steps)])
        fitting = min(job_size * jobs, 2 * self._config.pool_bytes / self._batch_bytes(pool))
        # However large the batches, late steps need enough of them to keep their threads and processes busy.
        busy = [max(each.processes, self._config.workers // _THREADS_FOR_A_BATCH) for each in self._setup.late_steps]
        whole = max(2 + max(busy, default=0), fitting)
        return int(max(whole / self._turns, min(whole, 2 * job_size)))

    def _batch_bytes(self, pool: PlannedPool) -> float:
        # Padding and wider types can make a batch many times larger than its rows.
        made = self._bytes_made / max(1, self._batches_made)
        return max(1.0, max(pool.nbytes, LEAST_ROW_BYTES * len(pool.block)) / len(pool.plans), made)
