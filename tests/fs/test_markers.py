import os
from pathlib import Path

import pytest

import ckpt
from ckpt import fs
from ckpt.fs.backends.local import LocalFileSystem


def write_a_file(folder):
    with fs.open(folder / "file", "w") as file:
        file.write("text")
    assert (folder / "file").read_text() == "text"


def save_a_bundle(folder):
    ckpt.save(folder / "model", {"w": 1.0})
    assert ckpt.load(folder / "model") == {"w": 1.0}


def save_a_step(folder):
    manager = ckpt.CheckpointManager(folder)
    manager.save(1, {"w": 1.0})
    assert ckpt.load(folder) == {"w": 1.0}


@pytest.mark.parametrize("write", [write_a_file, save_a_bundle, save_a_step])
@pytest.mark.parametrize("moment", ["before the lock", "while waiting for it"])
def test_a_marker_that_a_clean_up_takes_is_made_again(write, moment, tmp_path, monkeypatch):
    lock, markers = LocalFileSystem.lock, []

    def lose_the_first_marker(self, path, *, wait=True):
        if not wait or Path(path).is_dir():
            return lock(self, path, wait=wait)
        markers.append(path)
        if len(markers) == 1 and moment == "before the lock":
            os.unlink(path)
        held = lock(self, path)
        if len(markers) == 1:
            os.unlink(path)
        return held

    monkeypatch.setattr(LocalFileSystem, "lock", lose_the_first_marker)
    write(tmp_path)
    with_a_loss = len(markers)
    (tmp_path / "again").mkdir()
    write(tmp_path / "again")
    assert with_a_loss == len(markers) - with_a_loss + 1
