import threading

import pytest

from ckpt.threads import ahead, for_each, one_ahead


def test_work_is_in_order_and_never_further_ahead_than_the_lead():
    used, leads = [], []

    def work(number):
        leads.append(number - len(used))
        return number * 2

    with ahead(work, range(500), 4) as results:
        for result in results:
            used.append(result)
    assert used == list(range(0, 1000, 2))
    assert max(leads) < 4


@pytest.mark.parametrize("failing", ["work", "caller"])
def test_a_failure_is_raised_and_ends_the_work(failing):
    begun = []

    def work(number):
        begun.append(number)
        return 1 // (number - 5) if failing == "work" else number - 5

    with pytest.raises(ZeroDivisionError), ahead(work, range(500), 4) as results:
        for result in results:
            1 / (result if failing == "caller" else 1)
    assert max(begun) < 9
    assert "ckpt-ahead" not in [thread.name for thread in threading.enumerate()]


def test_without_new_threads_the_caller_does_the_work(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with ahead(str, range(9), 4) as results:
        assert "".join(results) == "012345678"


def test_one_ahead_makes_one_item_early_and_raises_in_its_place():
    made = []

    def items():
        for number in range(5):
            made.append(number)
            yield 1 // (3 - number)

    with pytest.raises(ZeroDivisionError):
        for number, _ in enumerate(one_ahead(items())):
            assert len(made) <= number + 2
    assert number == 2


def test_the_caller_of_one_ahead_helps_while_it_waits():
    together, workers = threading.Barrier(2, timeout=10), set()

    def work(_):
        together.wait()
        workers.add(threading.current_thread())

    def items():
        yield 0
        for_each(work, range(4), 2)
        yield 1

    assert list(one_ahead(items())) == [0, 1]
    assert len(workers) == 2 and threading.current_thread() in workers


def test_a_caller_that_stops_early_leaves_no_thread():
    before, items = threading.active_count(), one_ahead(iter(range(9)))
    next(items)
    items.close()
    assert threading.active_count() == before


def test_an_interrupt_is_not_taken_for_a_lack_of_threads(monkeypatch):
    def start(self):
        try:
            raise KeyboardInterrupt
        finally:
            threading.Lock().release()

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        for_each(str, range(4), 2)
