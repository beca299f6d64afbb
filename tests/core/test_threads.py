import threading

import pytest

from ckpt.threads import ahead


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
