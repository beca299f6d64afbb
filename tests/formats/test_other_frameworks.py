"""What ckpt writes for DCP, Orbax and Flax: as ckpt reads it back, and as those libraries do."""

import json
import os
import shutil
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

import ckpt
from ckpt.formats.flax import writer as flax_writer
from tests.distributed.launching import torchrun
from tests.support import FIXTURES, ROOT, assert_same

Moments = namedtuple("Moments", "count mu nu")
W = np.arange(6, dtype="f4").reshape(2, 3)
FORMATS = ["dcp", "orbax", "flax"]
STATE = {
    "layers": [{"w": W}, {}],
    "moments": (Moments(np.int32(3), {"w": W + 1}, None), ()),
    "by/number": {7: W + 2},
    "settings": {"rate": 0.5, "name": "café", "on": True, "betas": (0.9, 0.99), "z": 1j},
    "losses": [n / 7 for n in range(1030)],
}


@pytest.mark.parametrize("format", FORMATS)
def test_ckpt_reads_back_what_it_wrote(tmp_path, format):
    step = ckpt.save(tmp_path / "step", STATE, metadata={"by": "me"})
    path = ckpt.convert(step, tmp_path / "out", format=format)
    assert_same(ckpt.load(path), ckpt.load(step))
    assert repr(ckpt.load_tree(path)) == repr(ckpt.load_tree(step))
    assert ckpt.open(path).metadata == {"by": "me"}


@pytest.mark.parametrize("format", FORMATS)
def test_a_tensorflow_checkpoint_comes_back_with_its_graph(tmp_path, format):
    step = ckpt.save(tmp_path / "step", {"net": {"w": W, "tied": W}}, object_graph=True)
    assert_same(ckpt.load(ckpt.convert(step, tmp_path / "out", format=format)), ckpt.load(step))


def test_a_named_tuples_fields_follow_a_rename(tmp_path):
    step = ckpt.save(tmp_path / "step", {"moments": Moments(W, {"w": W + 1}, None)})
    path = ckpt.convert(
        step, tmp_path / "out", format="orbax", rename={"moments/count": "moments/n"}
    )
    listed = json.loads((tmp_path / "out/_METADATA").read_text())["tree_metadata"]
    assert list(listed) == ["('moments', 'n')", "('moments', 'mu', 'w')", "('moments', 'nu')"]
    assert sorted(ckpt.load(path)) == ["moments/mu/w", "moments/n"]


@pytest.mark.parametrize("format", ["dcp", "orbax"])
def test_names_that_dots_would_join_are_refused(tmp_path, format):
    with pytest.raises(ckpt.InvalidArgumentError, match=r"both be called 'a\.b'"):
        ckpt.save(tmp_path / "out", {"a": {"b": W}, "a.b": W}, format=format)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("format", ["orbax", "flax"])
def test_a_number_that_would_come_back_as_text_is_refused(tmp_path, format):
    with pytest.raises(ckpt.InvalidArgumentError, match="beyond int64"):
        ckpt.save(tmp_path / "out", {"seed": 1 << 100}, format=format)


def test_dcp_refuses_an_optimizer_whose_parameters_have_no_names(tmp_path):
    group = {"params": [0]}
    state = {"optimizer": {"state": {0: {"exp_avg": W}}, "param_groups": [group]}}
    with pytest.raises(ckpt.InvalidArgumentError, match="names of the parameters"):
        ckpt.save(tmp_path / "out", state, format="dcp")
    group["param_names"] = ["_orig_mod.fc.weight"]
    tree = ckpt.load_tree(ckpt.save(tmp_path / "out", state, format="dcp"))["optimizer"]
    assert list(tree["state"]) == tree["param_groups"][0]["params"] == ["fc.weight"]


@pytest.mark.parametrize("name", ["jax/ocdbt", "jax/zarr3", "jax/old", "jax/run/10", "torch/dcp"])
def test_an_overwrite_replaces_the_checkpoint_and_nothing_else(tmp_path, name):
    folder, format = tmp_path / "out", "dcp" if "dcp" in name else "orbax"
    shutil.copytree(FIXTURES / name, folder)
    (folder / "assets").mkdir()
    for file in "notes.txt", "assets/vocabulary.txt":
        (folder / file).write_text("mine")
    ckpt.save(folder, {"w": W}, format=format)
    fresh = ckpt.save(tmp_path / "fresh", {"w": W}, format=format)
    assert sorted(os.listdir(folder)) == sorted([*os.listdir(fresh), "assets", "notes.txt"])
    assert_same(ckpt.load(folder), {"w": W})


@pytest.mark.parametrize("name", ["jax/run/10", "torch/dcp"])
def test_the_folder_of_the_library_itself_is_not_edited_in_place(tmp_path, name):
    shutil.copytree(FIXTURES / name, folder := tmp_path / "out")
    (link := tmp_path / "latest").symlink_to(folder)
    for source, destination in (folder, folder), (folder, link), (link, folder):
        with pytest.raises(ckpt.InvalidArgumentError, match="in place"):
            ckpt.convert(source, destination, cast="float64", overwrite=True)


@pytest.mark.parametrize(
    ("source", "destination", "format"),
    [
        ("run/10/state", "run/10/", None),
        ("run/10/state", "link/", None),
        ("run/10", "run/10/state/", None),
        ("link", "run/10/state", "orbax"),
        ("run/10", "run/10/state/manifest.ocdbt", "npz"),
    ],
)
def test_a_step_and_its_item_do_not_replace_each_other(tmp_path, source, destination, format):
    step = shutil.copytree(FIXTURES / "jax/run/10", tmp_path / "run/10")
    (tmp_path / "link").symlink_to(step)
    with pytest.raises(ckpt.InvalidArgumentError, match="the source"):
        ckpt.convert(tmp_path / source, f"{tmp_path}/{destination}", format=format, overwrite=True)
    assert_same(ckpt.load(step), ckpt.load(FIXTURES / "jax/run/10"))


def test_an_added_item_is_read_and_replaced_with_its_step(tmp_path):
    step = shutil.copytree(FIXTURES / "jax/run/10", tmp_path / "10")
    ckpt.convert(step / "state", f"{step}/ema/")
    shutil.copytree(step / "config", step / "data")
    shutil.copytree(step / "state", step / "next.orbax-checkpoint-tmp")
    assert list(ckpt.load_tree(step)) == ["config", "data", "ema", "state"]
    ckpt.save(step, {"w": W}, format="orbax")
    assert_same(ckpt.load(step), {"w": W})


def test_items_without_a_steps_metadata_are_a_step(tmp_path):
    run = tmp_path / "run"
    for item in "1/state", "1/ema", "2/state", "2/ema":
        ckpt.save(run / item, {"w": W * int(item[0])}, format="orbax", durable=False)
    assert_same(ckpt.load(run), {"ema/w": W * 2, "state/w": W * 2})
    assert list(ckpt.inspect(run).steps) == list(ckpt.verify(run).steps) == [1, 2]
    with pytest.raises(ckpt.FailedPreconditionError, match="holds the checkpoints 'ema', 'state'"):
        ckpt.save(run / "2", {"w": W}, format="orbax")
    with pytest.raises(ckpt.InvalidArgumentError, match="part of the source"):
        ckpt.convert(run, f"{run}/2/ema/", overwrite=True)
    with pytest.raises(ckpt.FailedPreconditionError, match="which checkpoint is meant"):
        ckpt.load((run / "1").rename(tmp_path / "models"))
    for old, new in ("state", "10"), ("ema", "20"):
        (run / "2" / old).rename(run / "2" / new)
    assert list(ckpt.load(run / "2")) == ["w"]


@pytest.mark.heavy
def test_two_fsdp2_ranks_resume_with_dcp(tmp_path, torch):
    run = torchrun(2, "-m", "tests.formats.dcp_resuming_ranks", tmp_path)
    assert run.returncode == 0, run.stderr
    assert_same(ckpt.load(tmp_path / "resumed.pt"), ckpt.load(tmp_path / "uninterrupted.pt"))
    assert len(ckpt.open(tmp_path / "dcp").info("model/0.weight").slices) == 2


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcp_finds_the_entries_that_it_would_write(tmp_path, torch):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    ones = torch.ones(2, dtype=torch.bfloat16)
    state = {
        "opened": [1, [ones], {"a": None, 2: torch.float16}],
        "whole": ([2.5, (b"x",)], ones + 1),
        "tensors": {
            "none": torch.ones(0, 2),
            "one": torch.tensor(3),
            "wide": ones.to(torch.uint16),
        },
        "long": list(range(2000)),
    }
    dcp.save(state, checkpoint_id=tmp_path / "theirs")
    ckpt.save(tmp_path / "ours", state, format="dcp")
    for name in "theirs", "ours":
        dcp_to_torch_save(tmp_path / name, tmp_path / f"{name}.pt")
    assert repr(torch.load(tmp_path / "ours.pt")) == repr(torch.load(tmp_path / "theirs.pt"))


@pytest.mark.heavy
def test_a_job_on_a_mesh_resumes_with_orbax(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    command = [sys.executable, "-m", "tests.formats.jax_resuming", tmp_path]
    four = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    run = subprocess.run(command, cwd=ROOT, env=four, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr


@pytest.mark.heavy
def test_orbax_restores_without_a_target_what_it_would_have_written(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    large = np.arange(4_200_003, dtype="f4").reshape(3, -1)
    narrow = {name: W.astype(name) for name in ("bfloat16", "float8_e5m2", "int4", "bool", "c8")}
    state = STATE | {"settings": {"rate": 0.5, "name": "café"}, "losses": [], "narrow": narrow}
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "theirs", state)
        ckpt.save(tmp_path / "ours", state, format="orbax")
        theirs, ours = (checkpointer.restore(tmp_path / name) for name in ("theirs", "ours"))
    assert ours["moments"][0].pop("count") == theirs["moments"][0].pop("count")
    assert repr(ours) == repr(theirs)
    ckpt.save(tmp_path / "run/5", {"large": large, "none": W[:0]}, format="orbax")
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        assert_same(manager.restore(5), {"large": large, "none": W[:0]})


@pytest.mark.heavy
def test_orbax_restores_an_nnx_model_even_after_a_trip_through_ckpt(tmp_path):
    ocp, nnx = pytest.importorskip("orbax.checkpoint"), pytest.importorskip("flax.nnx")

    def model(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(3, 9, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    saved = model(0)
    ckpt.save(tmp_path / "ours", saved, format="orbax")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "theirs", nnx.state(saved))
        checkpointer.wait_until_finished()
        ckpt.convert(tmp_path / "theirs", tmp_path / "again", format="orbax")
        expected = saved(W)
        for name in "ours", "again":
            nnx.update(other := model(1), checkpointer.restore(tmp_path / name, nnx.state(other)))
            assert (other(W) == expected).all()


@pytest.mark.heavy
def test_flax_restores_a_train_state(tmp_path):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    checkpoints = pytest.importorskip("flax.training.checkpoints")
    from flax.serialization import from_bytes, to_bytes
    from flax.training.train_state import TrainState

    optimizer = optax.MultiSteps(optax.chain(optax.masked(optax.clip(1), True), optax.adam(1)), 2)
    params = {"w": jax.numpy.asarray(W, "bfloat16")}
    target = TrainState.create(apply_fn=None, params=params, tx=optimizer)
    state = target.apply_gradients(grads=params)
    step = ckpt.save(tmp_path / "step", state, metadata={"by": "me"})
    ckpt.convert(step, path := tmp_path / "run/checkpoint_1", format="flax")
    assert to_bytes(from_bytes(target, path.read_bytes())) == to_bytes(state)
    assert to_bytes(checkpoints.restore_checkpoint(path.parent, target)) == to_bytes(state)


@pytest.mark.heavy
def test_a_train_state_resumes_between_orbax_and_flax(tmp_path):
    ocp, optax = pytest.importorskip("orbax.checkpoint"), pytest.importorskip("optax")
    import jax
    from flax.serialization import from_bytes, to_bytes
    from flax.training.train_state import TrainState

    class State(TrainState):
        batch_stats: dict | None = None

    adam = optax.chain(*[optax.clip(1)] * 10, optax.adamw(1, mask={"w": True, "b": False}))
    parts = {"w": optax.MultiSteps(adam, 2), "b": optax.set_to_zero()}
    optimizers = [optax.sgd(1), optax.identity(), optax.inject_hyperparams(optax.adam)(1.0)]
    optimizers.append(optax.multi_transform(parts, {"w": "w", "b": "b"}))
    states = [State.create(apply_fn=None, params={"w": W, "b": W}, tx=tx) for tx in optimizers]
    saved = {"sgd": states[0], "injected": states[1], "parts": states[2]}
    saved |= {"bare": adam.init(states[0].params), "optimizer": {"clip": None, "rate": 0.5}}
    (tmp_path / "theirs.msgpack").write_bytes(to_bytes(saved))
    ckpt.convert(tmp_path / "theirs.msgpack", tmp_path / "ours", format="orbax")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "theirs", saved)
        by_orbax = checkpointer.restore(tmp_path / "ours", saved)
    ckpt.convert(tmp_path / "theirs", file := tmp_path / "ours.msgpack")
    for restored in by_orbax, from_bytes(saved, file.read_bytes()):
        assert jax.tree.structure(restored) == jax.tree.structure(saved)
        assert jax.tree.all(jax.tree.map(np.array_equal, restored, saved))


@pytest.mark.heavy
def test_orbax_and_ckpt_find_the_same_items(tmp_path):
    ocp, random = pytest.importorskip("orbax.checkpoint"), np.random.default_rng(0)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(rng=ocp.args.JsonSave(random.bit_generator.state)))
    for item in "1/ema", "2/ema", "2/state":
        ckpt.save(tmp_path / item, {"w": W}, format="orbax")
    assert ckpt.load_tree(tmp_path / "1")["rng"] == random.bit_generator.state
    ema = ocp.args.Composite(ema=ocp.args.StandardRestore({"w": W}))
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in 1, 2:
            ours = ckpt.load_tree(tmp_path / str(step))
            assert_same(ours["ema"], manager.restore(step, args=ema)["ema"])


@pytest.mark.heavy
def test_a_jax_array_of_a_dtype_that_ckpt_lacks_is_refused(tmp_path):
    jnp = pytest.importorskip("jax.numpy")
    with pytest.raises(ckpt.InvalidArgumentError, match=r"'a'.*cannot hold dtype float8_e4m3"):
        ckpt.save(tmp_path / "m.msgpack", {"a": jnp.ones(2, "float8_e4m3")})


@pytest.mark.heavy
def test_flax_gets_its_own_bytes_and_its_parts_of_a_huge_array(tmp_path, monkeypatch):
    flax = pytest.importorskip("flax.serialization")
    sized = {str(size): np.zeros(size, "u1") for size in (0, 5, 250, 70_000, *range(6, 20))}
    state = {"sized": sized, "settings": {"n": -300, "x": 0.5, "z": 1j, "s": "é", "none": None}}
    ckpt.save(path := tmp_path / "m.msgpack", state)
    assert path.read_bytes() == flax.to_bytes(state)
    monkeypatch.setattr(flax_writer, "_MOST_ARRAY_BYTES", 100)
    large = {"large": np.arange(4_200_003, dtype="f4").reshape(3, -1)}
    ckpt.save(path, large)
    assert_same(flax.msgpack_restore(path.read_bytes()), large)
    assert_same(ckpt.load(path), large)


@pytest.mark.heavy
def test_an_orbax_step_with_random_keys_opens(tmp_path):
    ocp, jax = pytest.importorskip("orbax.checkpoint"), pytest.importorskip("jax")
    items = {
        "jax": ocp.args.JaxRandomKeySave(jax.random.key(7)),
        "numpy": ocp.args.NumpyRandomKeySave(np.random.RandomState(0).get_state()),
    }
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(**items))
    tree = ckpt.load_tree(tmp_path)
    assert tree["jax"]["jax_random_key"]["checkpoint"].tolist() == [0, 7]
    assert tree["numpy"]["np_random_key"][0] == "MT19937"
