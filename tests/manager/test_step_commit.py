"""Kills and clean-up, locally and on an object store."""

import json
import time

import pytest

from ckpt import CheckpointManager
from ckpt.fs.resolving.resolve import resolve
from ckpt.storage.commit.temp_files import LITTER_AGE_SECONDS
from tests.manager.helpers import assert_restores, files, listing, python, state

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# Forks a child for each point, which is killed just before its nth change to the folder.
KILLED_SAVES = """
    import itertools, os, shutil, signal, sys, ckpt
    from tests.manager.helpers import state

    root, step = sys.argv[1], int(sys.argv[2])
    for n in [1, 2]:
        ckpt.CheckpointManager(f"{root}/start", 2).save(n, state(n), metrics={"loss": n})
    for point in itertools.count():
        shutil.copytree(f"{root}/start", f"{root}/{point}")
        if os.fork() == 0:
            changes = itertools.count()

            def audit(event, args):
                writes = event == "open" and args[2] & os.O_CREAT
                if writes or event in ("os.rename", "os.link", "os.remove"):
                    if next(changes) == point:
                        os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(audit)
            ckpt.CheckpointManager(f"{root}/{point}", 2).save(step, state(step))
            os._exit(0)
        if os.wait()[1] != signal.SIGKILL:
            print(point)
            break
"""


@pytest.mark.parametrize("step", [2, 3])
def test_a_kill_at_any_point_loses_nothing_and_leaves_no_litter_for_long(tmp_path, step):
    points, outcomes = json.loads(python(KILLED_SAVES, tmp_path, step).stdout), set()
    assert points > 8
    for point in range(points):
        manager = CheckpointManager(tmp_path / str(point), 2, durable=False)
        outcomes.add(tuple(manager.steps))
        assert_restores(manager, manager.latest)
        manager.save(4, state(4))
        manager.save(5, state(5))
        assert listing(tmp_path / str(point)) == files(4, 5)
    assert outcomes == {(1, 2), (step - 1, step)}


def test_a_stale_marker_does_not_condemn_a_preserved_step(tmp_path):
    manager = CheckpointManager(tmp_path, 1, keep_every_n_steps=10)
    manager.save(10, state(10))
    (tmp_path / "ckpt-10.pending").touch()
    for step in [11, 12]:
        manager.save(step, state(step))
    assert listing(tmp_path) == files(10, 12)


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.heavy)])
def store(request, tmp_path):
    if request.param == "memory":
        return f"memory://{tmp_path.name}/run", None
    server = request.getfixturevalue("s3")
    return server.url, server.options


def test_runs_on_any_filesystem(store):
    url, options = store
    assert CheckpointManager(url, storage_options=options).restore(state(0)) is None
    for step in range(4):
        with CheckpointManager(url, 2, keep_best=1, storage_options=options) as manager:
            manager.save_async(step, state(step), metrics={"loss": step})
    assert (manager.steps, manager.best) == ([0, 2, 3], 0)
    assert_restores(manager, 3)
    kept = files(0, 2, 3, others=[f"ckpt-{step}.metrics" for step in [0, 2, 3]])
    assert set(resolve(url, options).children()) == kept


@pytest.mark.heavy
def test_without_locks_a_writer_counts_as_alive_for_a_day(s3, monkeypatch):
    url = s3.url
    folder = resolve(url, s3.options)
    manager = CheckpointManager(url, 1, storage_options=s3.options)
    with pytest.raises(KeyboardInterrupt), manager.writing(9):
        (folder / "ckpt-9.data-00000-of-00002").write_bytes(b"half")
        raise KeyboardInterrupt
    manager.save(1, state(1))
    litter = ["ckpt-9.data-00000-of-00002", "ckpt-9.pending"]
    assert set(folder.children()) == files(1, others=litter)

    with manager.writing(2) as path:
        for name in files(1) - {"checkpoint"}:
            (folder / name).copy(folder / name.replace("ckpt-1", "ckpt-2"))
        assert path == f"{url}/ckpt-2"
        tomorrow = time.time() + LITTER_AGE_SECONDS + 60
        monkeypatch.setattr(
            "ckpt.storage.commit.temp_files.time", type("Clock", (), {"time": lambda: tomorrow})
        )
    assert set(folder.children()) == files(2)
