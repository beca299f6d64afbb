"""ckpt's manager and TensorFlow's take over each other's folders."""

import numpy as np
import pytest

import ckpt
from tests.manager.helpers import files, listing

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("error::RuntimeWarning")]


def their_job(tf, folder, saves, **options):
    """Resume, then add 1 to the weights before each save. Returns the manager."""
    w = tf.Variable(np.zeros(3, np.float32))
    checkpoint = tf.train.Checkpoint(model={"w": w})
    manager = tf.train.CheckpointManager(checkpoint, str(folder), 2, **options)
    if manager.latest_checkpoint:
        checkpoint.restore(manager.latest_checkpoint).assert_consumed()
    for _ in range(saves):
        w.assign_add(np.ones(3, np.float32))
        manager.save()
    return manager


def our_job(folder, saves):
    tree = {"model": {"w": ckpt.Variable(np.zeros(3, np.float32))}}
    manager = ckpt.CheckpointManager(folder, 2, object_graph=True)
    done = manager.restore(tree) or 0
    for step in range(done + 1, done + 1 + saves):
        tree["model"]["w"].assign_add(np.ones(3, np.float32))
        manager.save(step, tree)
    return manager


@pytest.mark.parametrize("ours_first", [False, True])
def test_the_managers_take_turns(tf, tmp_path, ours_first):
    step = 0
    for turn, saves in enumerate([3, 1, 1, 2, 3]):
        if turn % 2 != ours_first:
            our_job(tmp_path, saves)
        else:
            their_job(tf, tmp_path, saves)
        step += saves
        assert listing(tmp_path) == files(step - 1, step)
        assert tf.train.latest_checkpoint(str(tmp_path)) == str(tmp_path / f"ckpt-{step}")
        assert (ckpt.open(tmp_path)["model/w"] == step).all()


def test_what_tensorflow_preserved_stays(tf, tmp_path):
    their_job(tf, tmp_path, 4, keep_checkpoint_every_n_hours=1e-9)
    assert our_job(tmp_path, 3).steps == [1, 2, 6, 7]


def test_what_ckpt_preserved_stays(tf, tmp_path):
    manager = ckpt.CheckpointManager(tmp_path, 1, keep_every_n_steps=2, object_graph=True)
    for step in [2, 3]:
        manager.save(step, {"model": {"w": np.zeros(3, np.float32)}})
    their_job(tf, tmp_path, 3)
    assert manager.steps == [2, 5, 6]


def test_checkpoints_saved_without_a_manager_are_resumed_and_stay(tf, tmp_path):
    checkpoint = tf.train.Checkpoint(model={"w": tf.Variable(np.ones(3, np.float32))})
    checkpoint.save(str(tmp_path / "ckpt"))
    assert our_job(tmp_path, 3).steps == [1, 3, 4]
    assert (ckpt.open(tmp_path)["model/w"] == 4).all()
