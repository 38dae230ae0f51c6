"""Lets the ranks of a group wait for each other's work for as long as that takes, and no longer than they live."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from streamload.distributed.link import link_to
from streamload.distributed.ranks import RankInfo
from streamload.errors import RankError, brief

_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_LEAVE = 0.05, 10


class Meeting:
    """All ranks enter it, and call `after` equally often. A collective would time out on work that takes hours."""

    def __init__(self, ranks: RankInfo, purpose: str) -> None:
        self._link, self._timeout, self._purpose = link_to(ranks), ranks.timeout, purpose
        self._channel, self._round = self._link.open_channel(purpose), 0
        self._left = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="streamload-heartbeat")

    def __enter__(self) -> Self:
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()
        self._heart.join()
        with suppress(RankError):
            left, deadline = self._count("left", 1), time.monotonic() + _SECONDS_TO_LEAVE
            # The store may end with rank 0, before the others have read its last word.
            while not self._link.rank and left < self._link.world_size and time.monotonic() < deadline:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                left = self._count("left", 0)

    def _count(self, key: str, more: int) -> int:
        return int(self._link.call("add", f"{self._channel}/{key}", more))

    def _beat(self) -> None:
        with suppress(RankError):
            while not self._left.wait(min(self._timeout / 4, 5)):
                self._count(f"beats/{self._link.rank}", 1)

    def after(self, work: Callable[[], Any]) -> list[Any]:
        """Each rank's result, as JSON. If a rank's work raises, it gets that error and the others a `RankError`."""
        self._round += 1
        try:
            result = work()
        except BaseException as error:
            with suppress(RankError):
                self._post(None, brief(error, 1000))
            raise
        self._post(result, None)
        heard, since = (-1, -1), time.monotonic()
        while True:
            posts = list(map(json.loads, self._link.call("get", f"{self._channel}/{self._round}").splitlines()))
            if failed := next((post for post in posts if post[2]), None):
                raise RankError(f"the {self._purpose} has failed on rank {failed[0]}: {failed[2]}")
            results = {rank: result for rank, result, _ in posts}
            if (rank := next((each for each in range(self._link.world_size) if each not in results), None)) is None:
                return [results[rank] for rank in sorted(results)]
            if (beats := (rank, self._count(f"beats/{rank}", 0))) != heard:
                heard, since = beats, time.monotonic()
            elif time.monotonic() - since > self._timeout:
                raise RankError(
                    f"rank {rank} has been silent for timeout={self._timeout:g} s, so it has died, or does not take "
                    f"part in the {self._purpose}"
                )
            time.sleep(min(1, _SECONDS_BETWEEN_LOOKS * max(1, self._link.world_size // 8)))

    def _post(self, result: Any, error: str | None) -> None:
        self._link.call("append", f"{self._channel}/{self._round}", json.dumps([self._link.rank, result, error]) + "\n")
