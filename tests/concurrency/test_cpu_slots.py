import threading

from streamload.concurrency.cpu_slots import CpuSlots, waiting


def test_a_turn_is_exclusive_but_free_while_its_thread_waits():
    turns, had_turn = CpuSlots(1), threading.Event()
    other = threading.Thread(target=turns.taken()(had_turn.set))
    with turns.taken():
        other.start()
        assert not had_turn.wait(0.05)
        with waiting():
            assert had_turn.wait(10)
    other.join()
