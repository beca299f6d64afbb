"""Everyday jobs as one command each, with the result loaded by the real library."""

import warnings

import numpy as np
import pytest
from ckpt_cli.main import main

import ckpt
from tests.support import assert_same

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def convert(capsys):
    def convert(words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(["convert", *words.split()], prog_name="ckpt")
        assert (ending.value.code, capsys.readouterr().err) == (0, "")

    return convert


def network(torch):
    return torch.nn.Sequential(
        torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
    )


def train(torch, model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(12).reshape(4, 3).to(next(model.parameters()))).square().sum().backward()
    optimizer.step()


def assert_loads(torch, state, model):
    fresh = network(torch)
    fresh.load_state_dict(state)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.fixture
def training(torch):
    model = network(torch)
    optimizer = torch.optim.AdamW(model.parameters())
    train(torch, model, optimizer)
    return model, optimizer


def test_lightning_checkpoints(torch, convert):
    lightning = pytest.importorskip("lightning")
    safetensors = pytest.importorskip("safetensors.torch")

    class Task(lightning.LightningModule):
        def __init__(self, name="run"):
            super().__init__()
            self.save_hyperparameters()
            self.net = network(torch)

        def training_step(self, batch, number):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    task, trainer = Task(), lightning.Trainer(max_steps=1, accelerator="cpu", **quiet)
    trainer.fit(task, torch.utils.data.DataLoader(torch.rand(4, 3), 4))
    trainer.save_checkpoint("last.ckpt")

    convert("last.ckpt task.safetensors --subtree state_dict")
    Task().load_state_dict(safetensors.load_file("task.safetensors"))
    convert("last.ckpt net.safetensors --subtree state_dict/net --metadata run=a=b")
    assert_loads(torch, safetensors.load_file("net.safetensors"), task.net)
    assert ckpt.open("net.safetensors").metadata == {"format": "pt", "run": "a=b"}

    convert("last.ckpt all.safetensors")
    assert ckpt.load_tree("all.safetensors")["pytorch-lightning_version"] == lightning.__version__
    convert("last.ckpt last.ckpt --strip-optimizer --force")
    assert "optimizer_states" not in torch.load("last.ckpt")
    assert_loads(torch, Task.load_from_checkpoint("last.ckpt").net.state_dict(), task.net)
    with pytest.raises(ckpt.InvalidArgumentError, match="or a PyTorch file"):
        ckpt.convert("last.ckpt", "small.ckpt")


def test_removing_the_prefix_of_a_compiled_model(torch, training, convert):
    model, optimizer = training
    compiled = torch.compile(model, backend="eager")
    torch.save({"model": compiled.state_dict(), "optimizer": optimizer.state_dict()}, "in.pt")
    convert(r"in.pt out.pt --rename _orig_mod\.=")
    saved = torch.load("out.pt")
    assert_loads(torch, saved["model"], model)
    assert saved["model"]._metadata == model.state_dict()._metadata
    assert saved["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]


@pytest.mark.parametrize("name", ["m.pt", "m.pth.tar", "pytorch_model.bin"])
def test_stripping_a_pytorch_optimizer_in_place(torch, training, convert, folder, name):
    model, optimizer = training
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict(), "epoch": 3}, name)
    convert(f"{name} {name} --strip-optimizer --force")
    saved = torch.load(name)
    assert (list(saved), saved["epoch"]) == (["model", "epoch"], 3)
    assert [file.name for file in folder.iterdir()] == [name]
    assert_loads(torch, saved["model"], model)


def test_training_goes_on_after_a_cast_to_bfloat16(torch, training, convert):
    model, optimizer = training
    for state in optimizer.state.values():
        state["step"].fill_(1001)  # which bfloat16 cannot hold
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "in.pt")
    convert("in.pt out.pt --cast bfloat16")

    models = []
    for name in "in.pt", "out.pt":
        saved, fresh = torch.load(name), network(torch).bfloat16()
        resumed = torch.optim.AdamW(fresh.parameters())
        fresh.load_state_dict(saved["model"])
        resumed.load_state_dict(saved["optimizer"])
        train(torch, fresh, resumed)
        assert {state["step"].item() for state in resumed.state.values()} == {1002}
        models.append(fresh.state_dict())
    assert saved["model"]["0.weight"].dtype == torch.bfloat16
    torch.testing.assert_close(*models, rtol=0, atol=0)


def keras_model(keras):
    layers = [keras.layers.Dense(3, name="body"), keras.layers.Dropout(0.1)]
    return keras.Sequential([keras.Input((2,)), *layers, keras.layers.Dense(1, name="head")])


@pytest.fixture(scope="module", params=["keras", "tf_keras"])
def trained(request, tf):
    keras = pytest.importorskip(request.param)
    model = keras_model(keras)
    model.compile("adam", keras.losses.MeanSquaredError(), run_eagerly=True)
    model.train_on_batch(np.ones((4, 2)), np.ones(4))
    return keras, model


def assert_same_weights(actual, model, dtype="float32"):
    for ours, theirs in zip(actual.get_weights(), model.get_weights(), strict=True):
        assert_same(ours, theirs.astype(dtype).astype("float32"))


@pytest.mark.parametrize(
    ("edit", "dtype"),
    [
        ("--strip-optimizer", "float32"),
        ("--strip-optimizer --format keras", "float32"),
        ("--cast float16 --rename head=top", "float16"),
    ],
)
def test_a_keras_model_loads_after_an_edit_in_place(trained, convert, edit, dtype):
    keras, model = trained
    model.save("model.h5")
    convert(f"model.h5 model.h5 --force {edit}")
    assert any("optimizer" in key for key in ckpt.open("model.h5")) == ("strip" not in edit)
    assert_same_weights(keras.models.load_model("model.h5"), model, dtype)


def test_a_keras_model_without_a_layer_loads_by_name(trained):
    keras, model = trained
    model.save("model.h5")
    with pytest.raises(ckpt.InvalidArgumentError, match=r"lack 'model_weights/head.*format='hdf5'"):
        ckpt.convert("model.h5", "body.h5", subtree="model_weights", exclude="head/*")
    ckpt.convert("model.h5", "body.h5", subtree="model_weights", exclude="head/*", format="hdf5")
    fresh = keras_model(keras)
    fresh.load_weights("body.h5", by_name=True)
    assert_same_weights(fresh.get_layer("body"), model.get_layer("body"))
    with pytest.raises(ckpt.InvalidArgumentError, match="changed shape"):
        ckpt.convert("model.h5", "out.h5", format="keras", transpose={"*kernel*": (1, 0)})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("trained", ["keras"], indirect=True)
def test_keras_3_loads_edited_weights(trained, convert, dtype):
    keras, model = trained
    model.save("model.keras")
    convert(f"model.keras m.weights.h5 --strip-optimizer --cast {dtype}")
    convert("m.weights.h5 m.weights.h5 --format keras --force")
    fresh = keras_model(keras)
    fresh.load_weights("m.weights.h5")
    assert_same_weights(fresh, model, dtype)


@pytest.mark.parametrize("trained", ["keras"], indirect=True)
def test_a_checkpoint_of_keras_3_is_not_exported(tf, trained):
    path = tf.train.Checkpoint(model=trained[1]).save("m")
    with pytest.raises(ckpt.InvalidArgumentError, match="holds a Keras 3 model"):
        ckpt.convert(path, "m.h5", format="keras")


def test_keras_2_loads_the_export_of_a_convolution(tf):
    keras = pytest.importorskip("tf_keras")
    models = [
        keras.Sequential([keras.Input((4, 4, 2)), keras.layers.Conv2DTranspose(3, 2)])
        for _ in range(2)
    ]
    models[0].save_weights("old")
    models[1].load_weights(ckpt.convert("old", "m.h5", format="keras"))
    assert_same_weights(*models)


def test_a_saved_model_takes_new_values_and_nothing_else(tf):
    module = tf.Module()
    module.w, module.b = tf.Variable([[1.0, 2.0]]), tf.Variable(1.0)
    tf.saved_model.save(module, "model")
    variables = "model/variables/variables"
    for edit in (
        {"cast": "half"},
        {"exclude": "b"},
        {"rename": {"b": "c"}},
        {"transpose": {"w": (1, 0)}},
    ):
        with pytest.raises(ckpt.InvalidArgumentError, match="no longer load the SavedModel"):
            ckpt.convert("model", variables, overwrite=True, **edit)
    edited = {**ckpt.load("model"), "b/.ATTRIBUTES/VARIABLE_VALUE": np.float32(5)}
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        ckpt.save(variables, edited)
    assert tf.saved_model.load("model").b.numpy() == 5


def test_slots_under_their_short_names_reach_tensorflow(tf):
    def build():
        net, optimizer = tf.Module(), tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)
        net.w = tf.Variable(1.0)
        optimizer.apply_gradients([(tf.constant(0.0), net.w)])
        return optimizer.get_slot(net.w, "momentum"), tf.train.Checkpoint(net=net, opt=optimizer)

    slot, checkpoint = build()
    slot.assign(5.0)
    state = {name: ckpt.Variable(np.float32(0)) for name in ("net/w", "net/w/opt/momentum")}
    ckpt.restore(checkpoint.write("theirs"), state)
    slot, checkpoint = build()
    checkpoint.read(ckpt.save("ours", state, object_graph=True)).assert_consumed()
    assert slot.numpy() == 5

    fresh = tf.train.Checkpoint(w=tf.Variable(0.0))
    fresh.read(ckpt.convert("theirs", "net", subtree="net")).assert_consumed()
    assert fresh.w.numpy() == 1
