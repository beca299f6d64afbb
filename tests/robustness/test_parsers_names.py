"""A name in a state file or a list of shards never leads a write or a delete out of its folder."""

import json
import shutil
import warnings
from contextlib import suppress

import numpy as np
import pytest

import ckpt
from ckpt.fs.resolving.resolve import resolve
from ckpt.tensorflow.state_file import State, write_state

TENSORS = {"a": np.ones(2), "b": np.zeros(2)}
SHARD = "m-00001-of-00002.safetensors"

#: Ways to name the folder `other` from its sibling `run`.
WAYS_OUT = [
    "../other/",
    "{root}/other/",
    "file://{root}/other/",
    "..\\other\\",
    "./inner/../../other/",
    "other/",
    "link/",
    "~/other/",
    "ckpt-1/../../other/",
    f"{SHARD}/../../other/",
    "../run/../other//",
]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """An empty folder with a link to its sibling, which must come through untouched."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for step in 1, 2:
        ckpt.save(tmp_path / f"other/ckpt-{step}", TENSORS, durable=False)
    ckpt.save(tmp_path / "other/m.safetensors", TENSORS, max_shard_size=16, durable=False)
    (tmp_path / "run/inner").mkdir(parents=True)
    (tmp_path / "run/link").symlink_to(tmp_path / "other")

    def outside():
        files = [*tmp_path.iterdir(), *(tmp_path / "other").rglob("*")]
        return {file: file.is_file() and (file.stat().st_ino, file.read_bytes()) for file in files}

    before = outside()
    assert tmp_path / "other" / SHARD in before
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield tmp_path / "run"
    assert outside() == before


@pytest.mark.parametrize("way", WAYS_OUT)
def test_a_state_file(run, way):
    names = tuple(way.format(root=run.parent) + f"ckpt-{step}" for step in (1, 2))
    state = State(names[-1], names, (1.0, 2.0))
    for steps in [3, 4], [2, 1]:
        write_state(resolve(run / "checkpoint"), state, durable=False)
        with ckpt.CheckpointManager(run, max_to_keep=1, durable=False) as manager:
            for step in steps:
                manager.save(step, {"step": np.array(step)})
        assert ckpt.load(run)["step"] == steps[-1]


@pytest.mark.parametrize("way", WAYS_OUT)
def test_a_folder_as_the_destination(run, way):
    write_state(resolve(run / "checkpoint"), State(way.format(root=run.parent) + "ckpt-2"))
    ckpt.save(run / "part", {"c": np.ones(1)}, durable=False)
    for job in (
        lambda: ckpt.merge([run, run / "part"], run / "merged"),
        lambda: ckpt.convert(run, f"{run}/", cast="float16", overwrite=True),
        lambda: ckpt.save(f"{run}/", TENSORS),
    ):
        with suppress(ckpt.Error):
            job()


@pytest.mark.parametrize("max_shard_size", [None, 16])
@pytest.mark.parametrize("way", WAYS_OUT)
def test_a_list_of_shards(run, way, max_shard_size):
    shutil.copyfile(run.parent / "other" / SHARD, run / SHARD)
    files = {"a": way.format(root=run.parent) + SHARD, "b": SHARD}
    (run / "m.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    new = {"c": np.ones(2), "d": np.ones(2)}
    ckpt.save(run / "m.safetensors", new, max_shard_size=max_shard_size, durable=False)
    assert ckpt.load(run / "m.safetensors").keys() == new.keys()
