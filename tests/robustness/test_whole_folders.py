"""Stopping the write of a SavedModel or a Hugging Face folder at every step.

Such a folder has no one manifest, so for a while it may not load. But it never loads as a mixture,
and the old model or the new one is always whole, if only in the hidden draft.
"""

import itertools
import json
import shutil
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest

import ckpt
from ckpt.fs.location import Location
from ckpt.fs.temp_names import is_draft_folder, marker_of
from tests.robustness.power import Recording
from tests.robustness.scenarios import NEW, OLD, save
from tests.robustness.test_crashes import without_links
from tests.support import FIXTURES

#: With any of these in a folder, its library tries to load it.
_LOADED_BY = {"saved_model.pb", "model.safetensors", "model.safetensors.index.json"}


@dataclass(frozen=True)
class SavedModel:
    def make(self, disk, name, version):
        folder = shutil.copytree(FIXTURES / "models/saved_model", disk.root / name)
        with ckpt.open(folder) as model:
            ckpt.convert(model.replace({"bias": [version] * 3}), f"{folder}/", overwrite=True)
        (folder / "assets").mkdir()
        (folder / "assets/words.txt").write_text(str(version))
        (folder / "fingerprint.pb").write_text(str(version))

    def edit(self, model):
        return model.replace({"bias": [7, 8, 9]})


@dataclass(frozen=True)
class HuggingFace:
    old_shards: int = 1
    new_shards: int = 1

    def make(self, disk, name, version):
        shards = self.old_shards if version == OLD else self.new_shards
        save(disk, version, f"{name}/model.safetensors", shards)
        config = {"model_type": "m", "dtype": "float64", "version": version}
        (disk.root / name / "config.json").write_text(json.dumps(config))
        (disk.root / name / "vocab.txt").write_text(str(version))

    def edit(self, model):
        """The config changes with it."""
        return model.cast(np.float32)


def model_in(files, folder):
    """The files below `folder`, less the hidden ones."""
    inside = {n.removeprefix(f"{folder}/"): files[n] for n in files if n.startswith(f"{folder}/")}
    return {
        name: data
        for name, data in inside.items()
        if not is_draft_folder(name.partition("/")[0]) and not marker_of(name.rpartition("/")[2])
    }


def record(kind, how, disk):
    """The recording, the old model and the new, and what a power cut could leave afterwards."""
    kind.make(disk, "source", NEW)
    if how != "first":
        kind.make(disk, "model", OLD)
    old = model_in(disk.files(), "model")
    with (
        ckpt.open(disk / ("model" if how == "in place" else "source")) as source,
        Recording(disk) as recording,
        disk.intercepted(recording),
    ):
        edited = kind.edit(source) if how == "in place" else source
        ckpt.convert(edited, disk / "model/", overwrite=True)
    new = model_in(disk.files(), "model")
    assert new != old
    return recording, old, new, recording.cuts_now()


def check_states(states, old, new):
    for state, step in states.items():
        files = dict(state)
        live = model_in(files, "model")
        where = f"stopped after {step}: {sorted(files)}"
        assert live in (old, new) or _LOADED_BY.isdisjoint(live), f"a mixture, {where}"
        drafts = {name.split("/")[1] for name in files if name.startswith("model/")}
        copies = [model_in(files, f"model/{name}") for name in filter(is_draft_folder, drafts)]
        assert not old or live in (old, new) or new in copies, f"no whole model, {where}"


KINDS = {
    "SavedModel": SavedModel(),
    "one file": HuggingFace(),
    "shards": HuggingFace(2, 2),
    "file to shards": HuggingFace(1, 2),
    "shards to file": HuggingFace(2, 1),
}
_QUICK = [("SavedModel", "in place", True), ("shards", "replace", True)]
_CASES = [
    pytest.param(*case, marks=[] if case in _QUICK else [pytest.mark.long])
    for case in itertools.product(KINDS, ["first", "replace", "in place"], [True, False])
]


@pytest.mark.parametrize(("name", "how", "links"), _CASES)
def test_kill_or_power_cut(name, how, links, disk, tally, monkeypatch):
    if not links:
        without_links(monkeypatch)
    recording, old, new, afterwards = record(KINDS[name], how, disk)
    check_states(recording.kills | recording.cuts, old, new)
    for state in afterwards:
        assert model_in(dict(state), "model") == new, "a write that had returned was lost"
    tally["kills, disk"] += len(recording.kills)
    tally["power cuts, disk"] += len(recording.cuts)


@pytest.mark.long
@pytest.mark.parametrize("name", KINDS)
def test_an_edit_in_place_that_is_run_again_after_a_kill_keeps_a_whole_model(name, disk):
    recording, old, new, _ = record(KINDS[name], "in place", disk)
    for state, step in recording.kills.items():
        disk.plant(dict(state))
        with suppress(ckpt.Error), ckpt.open(disk / "model") as source:
            ckpt.convert(KINDS[name].edit(source), disk / "model/", overwrite=True)
        check_states({frozenset(disk.files().items()): step}, old, new)


@pytest.mark.long
@pytest.mark.parametrize("name", KINDS)
def test_converting_again_after_a_kill_leaves_only_the_new_model(name, disk):
    recording, _, new, _ = record(KINDS[name], "replace", disk)
    for state, step in recording.kills.items():
        disk.plant(dict(state))
        ckpt.convert(disk / "source", disk / "model/", overwrite=True)
        left = {name for name in disk.files() if name.startswith("model/")}
        assert left == {f"model/{name}" for name in new}, f"stopped after {step}"
        assert model_in(disk.files(), "model") == new


def test_the_harness_catches_folders_that_are_not_synced(disk, monkeypatch):
    monkeypatch.setattr(Location, "sync", lambda location: None)
    recording, old, new, _ = record(HuggingFace(), "in place", disk)
    check_states(recording.kills, old, new)
    with pytest.raises(AssertionError, match="stopped after"):
        check_states(recording.cuts, old, new)
