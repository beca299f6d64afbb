import fcntl
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckpt
from ckpt.fs.backends.local import locks
from ckpt.fs.resolving.resolve import resolve
from ckpt.fs.temp_names import FOLDER_LOCK
from ckpt.storage.commit.temp_files import sweep
from tests.manager.helpers import python


def test_the_folder_itself_is_left_to_the_users_flock(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    ckpt.CheckpointManager(tmp_path).save(1, {"w": 1})
    os.close(descriptor)
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]


def test_a_long_wait_says_what_it_is_for(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(locks, "_LONG_WAIT_SECONDS", 0.02)
    with ThreadPoolExecutor() as pool, resolve(tmp_path).lock():
        saving = pool.submit(ckpt.save, tmp_path / "m", {"w": 1})
        while not (caplog.records or saving.done()):
            time.sleep(0.01)
        assert not (tmp_path / "m.index").exists()
    assert f"waiting for another writer to unlock {tmp_path / FOLDER_LOCK}" in caplog.text
    assert ckpt.load(saving.result()) == {"w": 1}


def test_a_wait_can_be_interrupted(tmp_path):
    main = threading.get_ident()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(resolve(tmp_path).lock).result()
    with held, pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGINT]).start()
        resolve(tmp_path).lock()


def test_a_thread_is_refused_its_own_lock(tmp_path):
    with resolve(tmp_path).lock(), pytest.raises(ckpt.FailedPreconditionError, match="itself"):
        ckpt.save(tmp_path / "m", {"w": 1})
    assert not os.listdir(tmp_path)


def test_a_sweep_spares_a_lock_that_is_made_again_as_it_looks(tmp_path, monkeypatch):
    lock, held = locks.lock, []

    def find_it_gone(path, wait):
        held.append(lock(str(tmp_path), wait=wait))
        raise FileNotFoundError(path)

    monkeypatch.setattr(locks, "lock", find_it_gone)
    sweep(resolve(tmp_path), [FOLDER_LOCK])
    with held[0]:
        assert os.listdir(tmp_path) == [FOLDER_LOCK]


def test_a_child_neither_keeps_nor_frees_its_parents_locks(tmp_path):
    script = """
        import os, signal, sys, ckpt
        from ckpt.fs.resolving.resolve import resolve

        def is_free():
            try:
                with folder.lock(wait=False):
                    return True
            except ckpt.AbortedError:
                return False

        folder, (ended, alive) = resolve(sys.argv[1]), os.pipe()
        held = folder.lock()
        if os.fork() == 0:
            held.close()
            os._exit(0)
        os.wait()
        print(is_free(), flush=True)
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        os.close(alive)
        os.read(ended, 1)
        signal.alarm(20)
        ckpt.save(sys.argv[1] + "/m", {"w": 1})
        print("saved")
    """
    assert python(script, tmp_path).stdout == "False\nsaved\n"


def test_a_child_finds_the_folders_in_memory_free():
    script = """
        import os, signal, ckpt
        from ckpt.fs.resolving.resolve import resolve

        ckpt.save("memory://run/m", {"w": 1})
        with resolve("memory://run").lock():
            if os.fork() == 0:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                ckpt.save("memory://run/m", {"w": 2})
                os._exit(0)
        print(os.wait()[1])
    """
    assert python(script).stdout == "0\n"
