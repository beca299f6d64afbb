"""Stopping the write of a model's folder at every step.

ckpt always reads the old model or the new, and the next write puts its files in place. Another
library may find no model for a while, but never a mixture.
"""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import ckpt
from ckpt.formats.finding.classify import classify
from ckpt.fs.location import Location
from ckpt.fs.operations.trees import files_below
from ckpt.fs.resolving.resolve import resolve
from ckpt.fs.temp_names import is_draft_folder, marker_of
from tests.api.folders import files_in, pipeline, trainer_step, values_in, write, write_shards
from tests.robustness.power import Recording
from tests.robustness.scenarios import NEW, OLD, save
from tests.robustness.test_crashes import without_links
from tests.support import FIXTURES, Store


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

    def loads(self, names):
        """Whether its library would try to load a folder with these files."""
        return {"saved_model.pb", "variables/variables.index"} <= set(names)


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

    def loads(self, names):
        return "model.safetensors" in names or "model.safetensors.index.json" in names


@dataclass(frozen=True)
class Pipeline:
    def make(self, disk, name, version):
        pipeline(disk.root / name, int(version))

    def edit(self, model):
        return model.cast(np.float16)

    def loads(self, names):
        return sum(name.endswith(".safetensors") for name in names) == 2


@dataclass(frozen=True)
class ShardedPipeline(Pipeline):
    """Its components are copied, and their lists of shards are the same in every version."""

    def make(self, disk, name, version):
        pipeline(disk.root / name, int(version))
        (disk.root / name / "vae/diffusion_pytorch_model.safetensors").unlink()
        write_shards(disk.root / name / "vae", int(version), "diffusion_pytorch_model")
        write({disk.root / name / "unet/diffusion_pytorch_model.safetensors": 0})

    def loads(self, names):
        return sum(name.endswith(("model.safetensors", ".index.json")) for name in names) == 2


@dataclass(frozen=True)
class PipelineWithSpares(Pipeline):
    """A library takes a `.bin` if the safetensors are absent, and fails if they are damaged."""

    def make(self, disk, name, version):
        pipeline(disk.root / name, int(version))
        write(
            {disk.root / name / each / "diffusion_pytorch_model.bin": 0 for each in ("unet", "vae")}
        )

    def loads(self, files):
        return not any(data.startswith(b"ckpt is") for data in files.values())


def model_in(files):
    """The model's files, less the hidden ones."""
    inside = {n.removeprefix("model/"): files[n] for n in files if n.startswith("model/")}
    return {
        name: data
        for name, data in inside.items()
        if not is_draft_folder(name.partition("/")[0]) and not marker_of(name.rpartition("/")[2])
    }


def plant(disk, state):
    """A state of the disk. Its files all get one time, as no other program has written since."""
    disk.plant(dict(state))
    for path in disk.root.rglob("*"):
        os.utime(path, (1e9, 1e9))


def as_ckpt_reads_it(disk):
    if not (folder := resolve(disk / "model")).exists():
        return {}
    folder = classify(folder).folder
    return model_in({f"model/{name}": (folder / name).read_bytes() for name in files_below(folder)})


def record(kind, how, disk):
    """The recording, the old model and the new, and what a power cut could leave afterwards."""
    kind.make(disk, "source", NEW)
    if how != "first":
        kind.make(disk, "model", OLD)
    old = model_in(disk.files())
    with (
        ckpt.open(disk / ("model" if how == "in place" else "source")) as source,
        Recording(disk) as recording,
        disk.intercepted(recording),
    ):
        edited = kind.edit(source) if how == "in place" else source
        ckpt.convert(edited, disk / "model/", overwrite=True)
    new = model_in(disk.files())
    assert new != old
    return recording, old, new, recording.cuts_now()


def check_states(kind, disk, states, old, new):
    for state, step in states.items():
        live, where = model_in(dict(state)), f"stopped after {step}: {sorted(dict(state))}"
        assert live in (old, new) or not kind.loads(live), f"a mixture, {where}"
        plant(disk, state)
        assert as_ckpt_reads_it(disk) in (old, new), f"no whole model, {where}"


KINDS = {
    "SavedModel": SavedModel(),
    "one file": HuggingFace(),
    "shards": HuggingFace(2, 2),
    "file to shards": HuggingFace(1, 2),
    "shards to file": HuggingFace(2, 1),
    "pipeline": Pipeline(),
    "spares": PipelineWithSpares(),
    "sharded pipeline": ShardedPipeline(),
}
_QUICK = [
    ("SavedModel", "in place", True),
    ("shards", "replace", True),
    ("spares", "in place", True),
]
_CASES = [
    pytest.param(*case, marks=[] if case in _QUICK else [pytest.mark.long])
    for case in itertools.product(KINDS, ["first", "replace", "in place"], [True, False])
    if case[:2] != ("spares", "first")  # there a `.bin` is a copy of the new weights
]


@pytest.mark.parametrize(("name", "how", "links"), _CASES)
def test_kill_or_power_cut(name, how, links, disk, tally, monkeypatch):
    if not links:
        without_links(monkeypatch)
    recording, old, new, afterwards = record(KINDS[name], how, disk)
    check_states(KINDS[name], disk, recording.kills | recording.cuts, old, new)
    for state in afterwards:
        assert model_in(dict(state)) == new, "a write that had returned was lost"
    tally["kills, disk"] += len(recording.kills)
    tally["power cuts, disk"] += len(recording.cuts)


@pytest.mark.parametrize(("name", "how", "links"), [case for case in _CASES if case.values[2]])
def test_the_same_command_after_a_kill_leaves_only_the_new_model(name, how, links, disk):
    recording, _, new, _ = record(KINDS[name], how, disk)
    for state, step in recording.kills.items():
        plant(disk, state)
        with ckpt.open(disk / ("model" if how == "in place" else "source")) as source:
            edited = KINDS[name].edit(source) if how == "in place" else source
            ckpt.convert(edited, disk / "model/", overwrite=True, durable=False)
        left = {name for name in disk.files() if name.startswith("model/")}
        assert left == {f"model/{name}" for name in new}, f"stopped after {step}"
        assert model_in(disk.files()) == new


def test_the_harness_catches_folders_that_are_not_synced(disk, monkeypatch):
    monkeypatch.setattr(Location, "sync", lambda location: None)
    recording, old, new, _ = record(kind := HuggingFace(), "in place", disk)
    check_states(kind, disk, recording.kills, old, new)
    with pytest.raises(AssertionError, match="stopped after"):
        check_states(kind, disk, recording.cuts, old, new)


def test_a_store_that_fails_at_any_request_holds_the_old_model_or_the_new(tmp_path):
    for value in 1, 5:
        pipeline(tmp_path / str(value), value)
    old, new, seen = values_in(tmp_path / "1"), values_in(tmp_path / "5"), []
    for allowed in itertools.count():
        store, writes = Store(), itertools.count()
        path = ckpt.convert(tmp_path / "1", f"{store.url}/m/")
        whole = store.names()

        def fail(action, name, writes=writes, allowed=allowed):
            if action in ("put", "delete") and next(writes) >= allowed:
                raise PermissionError(13, "denied")

        store.before = fail
        try:
            ckpt.convert(tmp_path / "5", path, overwrite=True)
            break
        except ckpt.PermissionDeniedError:
            store.before = lambda action, name: None
        seen.append(values_in(path))
        ckpt.convert(path, path, cast="half", overwrite=True)
        assert (values_in(path), store.names()) == (seen[-1], whole)
    assert old in seen and new in seen and all(each in (old, new) for each in seen)


#: Sends itself a signal as the first file is put in place, when the old weights have gone.
_SIGNALLED = """
import os, sys, ckpt
def hook(event, args):
    if event == "os.rename" and not os.path.exists(f"{sys.argv[1]}/model.safetensors"):
        os.kill(os.getpid(), int(sys.argv[2]))
sys.addaudithook(hook)
ckpt.convert(sys.argv[1], sys.argv[1] + "/", cast="half", overwrite=True)
"""


def signalled(folder, number):
    trainer_step(folder, 1)
    done = subprocess.run(
        [sys.executable, "-c", _SIGNALLED, folder, str(int(number))],
        capture_output=True,
        check=False,
    )
    assert done.returncode == -number


def test_ctrl_c_waits_until_the_files_are_in_place(tmp_path):
    signalled(tmp_path, signal.SIGINT)
    assert ckpt.load(tmp_path / "model.safetensors")["b"].dtype == np.float16


def test_a_write_to_a_component_first_finishes_the_edit_of_its_pipeline(disk):
    recording, _, new, _ = record(Pipeline(), "in place", disk)
    plant(disk, next(s for s in recording.kills if not Pipeline().loads(model_in(dict(s)))))
    ckpt.convert(disk / "source/unet", disk / "model/unet/", overwrite=True)
    assert values_in(disk / "model") == {"unet": int(NEW), "vae": int(OLD) + 1}
    assert files_in(disk.root / "model").keys() == new.keys()


def test_a_killed_edit_is_read_as_finished_until_another_program_writes_there(tmp_path):
    signalled(tmp_path, signal.SIGKILL)
    assert "model.safetensors" not in files_in(tmp_path)
    assert ckpt.load(tmp_path)["b"].dtype == np.float16 and ckpt.verify(tmp_path).ok
    write({f"{tmp_path}/model.safetensors": 7, f"{tmp_path}/config.json": {}})
    assert values_in(tmp_path) == {"": 7}
    with pytest.warns(UserWarning, match="another program has overtaken"):
        ckpt.convert(tmp_path, f"{tmp_path}/", cast="bfloat16", overwrite=True)
    assert values_in(tmp_path) == {"": 7}


@pytest.mark.heavy
@pytest.mark.parametrize("service", ["minio", "gcs", "azure", "sftp"])
def test_a_pipeline_is_edited_in_place_on_a_server(service, server, tmp_path):
    place = server(service).folder()
    remote, how = f"{place.url}/m/", {"storage_options": place.options}
    pipeline(tmp_path / "m", 1)
    ckpt.convert(tmp_path / "m", remote, **how)
    ckpt.convert(remote, remote, cast="half", overwrite=True, **how)
    assert ckpt.verify(remote, **how).ok
    assert ckpt.diff(remote, tmp_path / "m", ignore_dtypes=True, **how).equal
    assert {each.dtype.name for each in ckpt.load(remote, **how).values()} == {"float16"}
    assert not [name for name in resolve(remote, place.options).children() if name.startswith(".")]
