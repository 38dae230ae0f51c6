import numpy as np
import torch

import streamload as sl
from tests.support import batches, write


def test_a_mix_measures_samples_before_they_are_cast_whatever_the_workers(tmp_path):
    """A source that decodes ahead, as shuffled JSON Lines do with few workers, must not cast ahead of the mix."""
    rng = np.random.default_rng(0)
    rows = [{"id": i, "x": (2048 + rng.random(3)).tolist()} for i in range(600)]
    folders = [write(tmp_path / name, own, "jsonl", shards=4) for name, own in (("a", rows[:300]), ("b", rows[300:]))]

    def run(**options):
        # In float16 all the values are 2048, so the function would give every sample the same cost.
        data = sl.mix(list(map(sl.read, folders)), weights=[1, 1], by=lambda row: 1 + 50 * (row["x"][0] % 1))
        return batches(sl.Loader(data, batch_size=8, shuffle=True, pool=12_000, **options))

    in_float16 = run(workers=1, dtype=torch.float16)
    assert in_float16 == run(workers=8, dtype=torch.float16)
    assert [batch["id"] for batch in in_float16] == [batch["id"] for batch in run(workers=1)]
