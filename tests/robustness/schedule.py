"""Runs threads one step at a time, in an order that a seed decides."""

import random
import threading

_MOST_TURNS = 20_000
_MOST_SECONDS = 60


class Schedule:
    """`watch()` is called after every step that changes the place."""

    def __init__(self, place, seed, watch=lambda: None):
        self._place, self._watch = place, watch
        self._random = random.Random(seed)
        # Some races need a stall as long as a whole save, and others a quick to and fro.
        self._switching = self._random.choice([0.03, 0.1, 0.3])
        self._turns = {}
        self._name = f"seed {seed}"
        self._log = []
        self._waits = 0
        self._failures = []

    def run(self, *actors):
        threads = [threading.Thread(target=self._act, args=[one], daemon=True) for one in actors]
        self._turns = {thread: threading.Semaphore(0) for thread in threads}
        for number, thread in enumerate(threads):
            thread.name = str(number)
        with self._place.intercepted(self._step):
            for thread in threads:
                thread.start()
            self._hand_over()
            for thread in threads:
                thread.join(_MOST_SECONDS)
                if thread.is_alive():  # not an AssertionError, which the self-checks expect
                    raise TimeoutError(f"{self._name}: a thread waits for one that is paused")
        if self._failures:
            error, steps = self._failures[0]
            raise AssertionError("\n".join([self._name, *self._log[:steps]])) from error

    def _act(self, actor):
        self._turns[threading.current_thread()].acquire()
        try:
            actor()
        except BaseException as error:
            self._failures.append((error, len(self._log)))
        del self._turns[threading.current_thread()]
        self._hand_over()

    def _hand_over(self):
        if self._turns:
            self._random.choice(list(self._turns.values())).release()

    def _pause(self):
        turn = self._turns[threading.current_thread()]
        self._hand_over()
        turn.acquire()

    def _step(self, step):
        if threading.current_thread() not in self._turns:
            return step.run()
        if self._random.random() < self._switching:
            self._pause()
        if step.name == "wait":
            self._waits += 1
            assert self._waits < _MOST_TURNS, "deadlock"
            return self._pause()
        self._log.append(f"{threading.current_thread().name}: {step}")
        result = step.run()
        if step.changes:
            try:
                self._watch()
            except Exception as error:  # raised here, it would pass for a failure of the storage
                self._failures.append((error, len(self._log)))
        return result
