from tests.distributed.launch import results
from tests.support import samples, write


def test_each_rank_returns_the_whole_and_none_waits_for_ever(tmp_path):
    write(tmp_path / "in", samples(400), shards=8)
    first, second = results("job_save.py", 2, tmp_path)
    assert first["failed"].startswith("RankError: the save has failed on rank 1: KeyError")
    assert second["failed"].startswith("KeyError")
    assert "resume=True" in first["refused"] and "resume=True" in second["refused"]
    assert first["resumed took"] + second["resumed took"] == list(range(350, 400))
    for each in (first, second):
        assert each["resumed"] == each["finished"] == list(range(400))
        assert each["overwritten"] == [0, 1, 2]
        assert "save different data" in each["different"]
    assert "rank 1 has been silent" in first["alone"]
