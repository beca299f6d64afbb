import pickle
import shutil
import threading
import time

import numpy as np
import pytest

import ckpt
from ckpt import CheckpointManager
from ckpt.fs.resolving.resolve import resolve
from ckpt.tensorflow.state_file import State, read_state, write_state
from tests.manager.helpers import Gate, assert_restores, files, listing, state

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def run(folder, steps, losses=None, **options):
    """A new manager for each step, so whatever retention needs must survive a restart."""
    for position, step in enumerate(steps):
        manager = CheckpointManager(folder, durable=False, **options)
        metrics = None if losses is None else {"loss": losses[position]}
        manager.save(step, state(step), metrics=metrics)
    return manager


def test_a_folder_with_no_steps_is_not_created_by_reading(tmp_path):
    manager = CheckpointManager(tmp_path / "run")
    assert manager.steps == []
    assert manager.latest is manager.best is None
    assert manager.restore(state(0)) is manager.load_tree() is None
    assert not listing(tmp_path)


def test_keeps_the_last_steps_under_relative_names(tmp_path):
    manager = run(tmp_path, [0, 8, 9, np.int32(10)], max_to_keep=2)
    assert (manager.steps, manager.latest) == ([9, 10], 10)
    assert listing(tmp_path) == files(9, 10)
    saved = read_state(resolve(tmp_path / "checkpoint"))
    assert (saved.latest, saved.paths) == ("ckpt-10", ("ckpt-9", "ckpt-10"))
    assert_restores(manager, 10)
    assert ckpt.load(manager.path(9))["b"][0] == 9
    into = state(0)
    assert manager.restore(into, step=9) == into["b"][0] == 9
    with pytest.raises(ckpt.PathNotFoundError, match=r"no step 8.*\[9, 10\]"):
        manager.restore(into, step=8)


def test_the_latest_is_the_last_saved(tmp_path):
    manager = run(tmp_path, [10, 20, 30, 10], max_to_keep=3)
    assert manager.latest == 10
    assert run(tmp_path, [11], max_to_keep=3).steps == [10, 11, 30]


def test_none_keeps_every_step(tmp_path):
    assert run(tmp_path, range(8), max_to_keep=None).steps == list(range(8))


def test_preserved_steps_outlast_the_setting(tmp_path):
    assert run(tmp_path, range(1, 9), max_to_keep=2, keep_every_n_steps=3).steps == [3, 6, 7, 8]
    assert run(tmp_path, [9, 10], max_to_keep=1).steps == [3, 6, 10]


def test_preserves_a_step_every_n_hours(tmp_path, monkeypatch):
    start = time.time()
    for step in range(9):
        monkeypatch.setattr(time, "time", lambda now=start + step * 1500: now)
        manager = run(tmp_path, [step], max_to_keep=1, keep_every_n_hours=1)
    assert manager.steps == [3, 6, 8]


@pytest.mark.parametrize(("mode", "kept"), [("min", [1, 4, 6]), ("max", [0, 3, 6])])
def test_keeps_the_best(tmp_path, mode, kept):
    losses = [5, np.float32(2), float("nan"), 9, 1, 2, 4]
    manager = run(tmp_path, range(7), losses, max_to_keep=1, keep_best=2, best_mode=mode)
    assert (manager.steps, manager.best) == (kept, kept[1])
    assert manager.metrics(6) == {"loss": 4}
    notes = [f"ckpt-{step}.metrics" for step in kept] + ["ckpt.best"] * (mode == "max")
    assert listing(tmp_path) == files(*kept, others=notes)


def test_saving_a_step_again_replaces_its_metrics(tmp_path):
    run(tmp_path, [1], [0.5])
    assert run(tmp_path, [1]).metrics(1) == {}


def test_a_step_whose_metrics_are_damaged_stays(tmp_path):
    run(tmp_path, [1], [0.1], max_to_keep=1, keep_best=1)
    (tmp_path / "ckpt-1.metrics").write_text("[")
    with pytest.warns(RuntimeWarning, match="ckpt-1.metrics"):
        assert run(tmp_path, [2], [0.5], max_to_keep=1, keep_best=1).steps == [1, 2]
    manager = ckpt.CheckpointManager(tmp_path)
    for ask in [lambda: manager.metrics(1), lambda: manager.best, lambda: manager.bad_steps]:
        with pytest.raises(ckpt.DataLossError, match=r"ckpt-1\.metrics"):
            ask()


def test_a_run_with_an_object_graph_refuses_a_step_that_can_have_none(tmp_path):
    ckpt.CheckpointManager(tmp_path, 1, object_graph=True).save(1, {"w": np.ones(1)})
    manager = ckpt.CheckpointManager(tmp_path, 1)
    with pytest.raises(ckpt.InvalidArgumentError, match="no object graph like the steps before"):
        manager.save(2, {"w": np.ones(1), "save_counter": np.ones(2)})
    assert manager.steps == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"max_to_keep": 0},
        {"max_to_keep": 2.5},
        {"keep_every_n_steps": -1},
        {"keep_every_n_hours": float("nan")},
        {"keep_best": -1},
        {"best_mode": "lowest"},
        {"name": "../up"},
    ],
)
def test_bad_settings_are_named(tmp_path, options):
    with pytest.raises(ckpt.InvalidArgumentError, match=next(iter(options))):
        CheckpointManager(tmp_path, **options)


@pytest.mark.parametrize(
    ("step", "tensors", "metrics"),
    [
        (-1, state(0), None),
        ("3", state(0), None),
        (1, {"w": object()}, None),
        (1, state(0), {"loss": "low"}),
        (1, state(0), {"los": 1.0}),
    ],
)
def test_a_bad_save_leaves_nothing(tmp_path, step, tensors, metrics):
    with pytest.raises(ckpt.InvalidArgumentError):
        CheckpointManager(tmp_path, keep_best=1).save(step, tensors, metrics=metrics)
    assert not listing(tmp_path)


@pytest.mark.parametrize("object_graph", [False, True])
def test_load_tree_gives_the_step_and_its_nesting(tmp_path, object_graph):
    tree = {"state": {0: {"step": 3}}, "groups": [{"betas": (0.9, 0.99), "fused": None}]}
    manager = CheckpointManager(tmp_path, object_graph=object_graph)
    manager.save(0, tree)
    assert manager.load_tree() == manager.load_tree(0) == (0, tree)


def test_deletes_nothing_of_the_users(tmp_path):
    ckpt.save(tmp_path / "ckpt-0", state(0))
    ckpt.save(tmp_path / "ckpt-1-best", state(0))
    for name in ["ckpt-1.txt", "ckpt-1.index.bak", "ckpt-77.data-00000-of-00001", "x.pending"]:
        (tmp_path / name).touch()
    before = listing(tmp_path)
    assert_restores(CheckpointManager(tmp_path), 0)
    run(tmp_path, [1, 2, 3], max_to_keep=1)
    assert listing(tmp_path) == before | files(3)


def test_names_in_the_state_file_lead_no_write_or_delete_out_of_the_folder(tmp_path):
    run(tmp_path / "other", [1, 2, 3])
    (tmp_path / "run").mkdir()
    before = {file: file.read_bytes() for file in (tmp_path / "other").iterdir()}
    names = ("../other/ckpt-1", "ckpt-/../../other/ckpt-2", f"{tmp_path}/other/ckpt-3")
    write_state(resolve(tmp_path / "run/checkpoint"), State(names[2], names, (1.0, 2.0, 3.0)))
    assert_restores(CheckpointManager(tmp_path / "run"), 3)
    run(tmp_path / "run", [3, 4], max_to_keep=1)
    assert {file: file.read_bytes() for file in (tmp_path / "other").iterdir()} == before
    assert listing(tmp_path / "run") == files(4)


def test_a_copied_folder_with_absolute_names_is_its_own(tmp_path):
    run(tmp_path / "old", [1, 2])
    names = (f"{tmp_path}/old/ckpt-1", r"C:\runs\old\ckpt-2")
    write_state(resolve(tmp_path / "old/checkpoint"), State(names[1], names, (1.0, 2.0)))
    shutil.copytree(tmp_path / "old", tmp_path / "r[1] #é")
    run(tmp_path / "r[1] #é", [3], max_to_keep=2)
    assert (listing(tmp_path / "old"), listing(tmp_path / "r[1] #é")) == (files(1, 2), files(2, 3))


def test_managers_of_two_names_share_a_folder(tmp_path):
    first = run(tmp_path, [1], max_to_keep=1)
    second = CheckpointManager(tmp_path, 1, name="ema")
    assert_restores(second, 1)  # having none of its own yet
    for step in [2, 3]:
        first.save(step, state(step))
        second.save(step + 10, state(step + 10))
    assert (first.steps, second.steps) == ([3], [13])
    assert_restores(first, 3)


def test_background_saves_capture_and_are_waited_for(tmp_path):
    values, gate = state(1), Gate()
    with CheckpointManager(tmp_path, 2) as manager:
        future = manager.save_async(1, values, progress=gate)
        values["a"][:] = 0
        assert gate.reached.wait(30)
        assert not future.done()
        threading.Timer(0.1, gate.open).start()
        assert_restores(manager, 1)
        manager.save_async(2, state(2))
        last = manager.save_async(3, state(3))
    assert last.result(0) == manager.path(3)
    assert listing(tmp_path) == files(2, 3)


def test_a_background_failure_is_raised_once(tmp_path):
    def fail(done, total):
        raise ckpt.ResourceExhaustedError("disk full")

    manager = run(tmp_path, [1], max_to_keep=1)
    manager.save_async(2, state(2), progress=fail)
    with pytest.raises(ckpt.ResourceExhaustedError):
        manager.save(3, state(3))
    assert listing(tmp_path) == files(1)
    assert manager.save_async(4, state(4), progress=fail).exception()
    manager.save(5, state(5))
    assert listing(tmp_path) == files(5)


def test_a_step_written_by_others_shows_when_recorded_and_is_safe_until_then(tmp_path):
    manager = run(tmp_path, [1], max_to_keep=1)
    with manager.writing(5, metrics={"loss": 1}) as path:
        ckpt.save(path, state(5))
        assert run(tmp_path, [2, 3], max_to_keep=1).steps == [3]
    assert_restores(manager, 5)
    assert listing(tmp_path) == files(5, others=["ckpt-5.metrics"])


def test_a_step_that_others_failed_to_write_costs_no_good_one(tmp_path):
    manager = run(tmp_path, [1], max_to_keep=1)
    with pytest.raises(ckpt.PathNotFoundError), manager.writing(2):
        pass
    with pytest.raises(ckpt.DataLossError), manager.writing(3) as path:
        ckpt.save(path, state(3))
        (tmp_path / "ckpt-3.data-00000-of-00001").write_bytes(b"short")
    assert manager.steps == [1]
    manager.save(4, state(4))
    assert listing(tmp_path) == files(4)


def test_a_reader_follows_a_writer_that_keeps_one_step(tmp_path):
    run(tmp_path, [0])
    writer = threading.Thread(target=run, args=[tmp_path, range(1, 80)], kwargs={"max_to_keep": 1})
    writer.start()
    reader, seen = CheckpointManager(tmp_path), [0]
    try:
        while writer.is_alive():
            step, tree = reader.load_tree()
            assert step == tree["a"][0] == tree["b"][0] >= seen[-1]
            seen.append(step)
    finally:
        writer.join()
    assert reader.steps == [79]


def test_a_manager_pickles_after_a_background_save(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path, max_to_keep=1)
    manager.save_async(1, {"w": 1}).result()
    copy = pickle.loads(pickle.dumps(manager))
    copy.save(2, {"w": 2})
    assert manager.steps == copy.steps == [2]


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_saving_a_step_from_within_its_own_save_is_refused(tmp_path, method):
    manager = ckpt.CheckpointManager(tmp_path)
    with manager.writing(1) as path:
        with pytest.raises(ckpt.FailedPreconditionError, match="already writing step 1"):
            getattr(manager, method)(1, {"w": 0})
        ckpt.save(path, {"w": 1})
    assert manager.load_tree() == (1, {"w": 1})
    manager.save(1, {"w": 2})
    assert manager.load_tree() == (1, {"w": 2})


def test_an_older_step_that_does_not_fit_tells_what_the_damaged_one_overwrote(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path)
    manager.save(1, {"w": np.ones(3)})
    manager.save(2, {"w": np.ones(2)})
    (tmp_path / "ckpt-2.data-00000-of-00001").write_bytes(b"x" * 16)
    told = r"(?s)does not fit.*may be overwritten.*\n  w"
    with pytest.warns(RuntimeWarning), pytest.raises(ckpt.InvalidArgumentError, match=told):
        manager.restore({"w": np.zeros(2)})


@pytest.mark.parametrize("object_graph", [False, True])
def test_an_empty_step_pushes_out_no_other(tmp_path, object_graph):
    manager = ckpt.CheckpointManager(tmp_path, 1, object_graph=object_graph)
    manager.save(1, {"w": np.ones(2)})
    with pytest.raises(ckpt.InvalidArgumentError, match="step 2 would hold nothing"):
        manager.save(2, {})
    assert manager.steps == [1]
