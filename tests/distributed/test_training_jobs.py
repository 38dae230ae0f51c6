from collections import Counter
from functools import partial

import psutil
import pytest

from tests.distributed.launch import results, torchrun
from tests.support import eventually, samples, write

pytestmark = pytest.mark.timeout(400)


@pytest.mark.thorough
def test_a_job_killed_with_sigkill_resumes_to_the_same_weights(tmp_path):
    data = write(tmp_path / "data", samples(300), "jsonl.zst")
    for name in ("unbroken", "killed"):
        (tmp_path / name).mkdir()
    unbroken = results("job_kill.py", 2, tmp_path / "unbroken", data)
    job = torchrun("job_kill.py", 2, tmp_path / "killed", data, 10)
    eventually((tmp_path / "killed" / "standing").exists, 120)
    for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
        process.kill()
    job.communicate()
    resumed = results("job_kill.py", 2, tmp_path / "killed", data)
    assert resumed[0]["first_step"] == 8
    assert resumed[0]["weights"] == resumed[1]["weights"] == unbroken[0]["weights"]


@pytest.mark.parametrize("trainer", ["lightning", "accelerate"])
def test_a_trainer_resumes_from_its_own_checkpoint_with_the_same_samples(trainer, tmp_path):
    ranks = results("job_trainers.py", 2, tmp_path, trainer)
    assert {i for rank in ranks for batch in rank[0][0] for i in batch} == set(range(8, 64))
    if trainer == "lightning":
        assert min(Counter(i for rank in ranks for batch in rank[2][0] for i in batch).values()) >= 3
    for rank in ranks:
        for run, (unbroken, resumed) in enumerate(rank):
            for step, seen in resumed.items():
                assert seen == unbroken[int(step) :] != [], (run, step)


def test_a_hugging_face_trainer_scores_each_row_once_acts_at_each_epochs_end_and_resumes(tmp_path):
    ranks = results("job_huggingface.py", 2, tmp_path)
    assert {i for rank in ranks for batch in rank["resumed"][0] for i in batch} == set(range(37))
    for rank in ranks:
        unbroken, *resumed = rank["resumed"]
        assert len(unbroken) == 20 and resumed == [unbroken[4:], unbroken[8:], unbroken[12:]]
        rank["by batch"]["scored"].sort()
        for name in ("batches", "budget", "drop", "whole", "by batch", "tensor parallel"):
            assert rank[name] == {"scored": list(range(37)), "loss": pytest.approx(18), "rows": 37}, name
        assert rank["one rank"] == {"scored": list(range(26, 37)), "loss": pytest.approx(31), "rows": 11}
        assert rank["predicted"] == rank["trained in parallel"] == list(range(37))
        assert rank["epochs"] == [[5, 1], [10, 2], [15, 3]]
        # An epoch has five batches and a step takes two, so the third step has the second epoch's first batch too.
        near = partial(pytest.approx, abs=0.2)  # Without a length, the share of an epoch is an estimate.
        assert rank["uncounted epochs"] == [[3, near(1.2)], [5, 2], [7, near(2.8)]]
