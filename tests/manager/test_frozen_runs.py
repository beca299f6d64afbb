"""What 0.2 adds to a manager's files keeps its meaning."""

import shutil

import ckpt
from fixtures.make_frozen_runs import MARKED, STAGED_FOR, STAGING


def test_the_marks_of_bad_steps_and_of_scores_to_come(tmp_path):
    run = shutil.copytree(MARKED, tmp_path / "run")
    manager = ckpt.CheckpointManager(run, 1, keep_best=1, keep_finite=1)
    assert (manager.steps, manager.bad_steps, manager.best) == ([1, 2, 3], [3], 2)
    assert (manager.metrics(1), manager.metrics(3)) == ({}, {"loss": 0.25})
    manager.save(4, {"w": 1}, metrics={"loss": 0.3})
    assert manager.steps == [1, 4]


def test_a_staged_step_is_found_and_uploaded(tmp_path):
    staging = shutil.copytree(STAGING, tmp_path / "staging")
    ckpt.CheckpointManager(STAGED_FOR, staging_dir=staging).wait()
    manager = ckpt.CheckpointManager(STAGED_FOR)
    assert (manager.load_tree(), manager.metrics(7)) == ((7, {"step": 7}), {"loss": 0.5})
