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


def test_a_thread_that_waited_under_a_lock_is_not_shut_out_by_one_that_wants_the_lock():
    turns, lock, began, finished = CpuSlots(1), threading.Lock(), threading.Event(), []

    @turns.taken()
    def second():
        began.set()
        with lock:
            finished.append("second")

    @turns.taken()
    def first():
        with lock:
            threads[1].start()
            with waiting():
                began.wait(10)
            finished.append("first")

    threads = [threading.Thread(target=each, daemon=True) for each in (first, second)]
    threads[0].start()
    for thread in threads:
        thread.join(10)
    assert finished == ["first", "second"]
    late = threading.Event()
    with turns.taken():  # There is still exactly one slot.
        threading.Thread(target=turns.taken()(late.set), daemon=True).start()
        assert not late.wait(0.05)
    assert late.wait(10)


def test_new_work_waits_until_an_overdrawn_slot_is_paid_back():
    turns, began, may_end, late = CpuSlots(1), threading.Event(), threading.Event(), threading.Event()
    other = threading.Thread(target=turns.taken()(lambda: (began.set(), may_end.wait(10))))
    with turns.taken():
        with waiting(), waiting():
            other.start()
            assert began.wait(10)
        threading.Thread(target=turns.taken()(late.set), daemon=True).start()
        may_end.set()
        other.join()
        assert not late.wait(0.05)
    assert late.wait(10)
