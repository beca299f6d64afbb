"""Errors carry attributes that callers rely on. Each is a promise, like a public name."""

import numpy as np
import pytest

import ckpt

TENSORS = {"a": np.arange(4.0), "b": np.arange(6.0)}


def zeros():
    return {key: np.zeros_like(value) for key, value in TENSORS.items()}


def damage(folder):
    (shard,) = folder.glob("*.data-*")
    shard.write_bytes(b"\xff" * shard.stat().st_size)


def test_a_restore_that_does_not_fit_has_the_report_and_overwrote_nothing(tmp_path):
    path = ckpt.save(tmp_path / "m", TENSORS)
    with pytest.raises(ckpt.InvalidArgumentError) as caught:
        ckpt.restore(path, {"a": np.zeros(5), "c": np.zeros(1)})
    report = caught.value.report
    assert isinstance(report, ckpt.RestoreReport)
    assert (report.missing, report.unexpected, list(report.mismatched)) == (("c",), ("b",), ["a"])
    assert caught.value.overwritten == ()


def test_a_restore_of_nothing_overwrote_nothing(tmp_path):
    with pytest.raises(ckpt.PathNotFoundError) as caught:
        ckpt.restore(tmp_path / "m", zeros())
    assert caught.value.overwritten == ()


@pytest.mark.parametrize("through", ["restore", "a manager"])
def test_a_restore_that_meets_damage_names_what_it_overwrote(tmp_path, through):
    manager, state = ckpt.CheckpointManager(tmp_path), zeros()
    manager.save(1, TENSORS)
    damage(tmp_path)
    with pytest.raises(ckpt.DataLossError) as caught:
        ckpt.restore(tmp_path, state) if through == "restore" else manager.restore(state, 1)
    assert isinstance(caught.value.overwritten, tuple)
    changed = {key for key, array in state.items() if array.any()}
    assert changed <= set(caught.value.overwritten) <= set(state)


def test_a_read_past_the_end_has_the_data_that_exists(tmp_path):
    (tmp_path / "f").write_bytes(b"0123456789")
    with (
        ckpt.fs.random_access(tmp_path / "f") as file,
        pytest.raises(ckpt.OutOfRangeError) as caught,
    ):
        file.read(8, 5)
    assert caught.value.data == b"89"


def test_a_failed_deletion_counts_the_files_and_folders_left(tmp_path):
    with pytest.raises(ckpt.PathNotFoundError) as caught:
        ckpt.fs.delete_tree(tmp_path / "absent")
    assert caught.value.left == (0, 1)
