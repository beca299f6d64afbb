"""Both packages, hyperparameters, and what "last" and "best" mean."""

import functools
import signal
import subprocess
import sys
import warnings

import pytest

import ckpt
from tests.support import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:::(.*lightning|torch).*")]

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(scope="module")
def job(torch):
    pytest.importorskip("lightning")
    from tests.integrations import lightning_job

    return lightning_job


@pytest.fixture(scope="module")
def omegaconf(job):
    return pytest.importorskip("omegaconf").OmegaConf


@pytest.fixture(scope="module")
def base(job, torch):
    return small_model(job.lightning, torch)


def small_model(package, torch):
    class Small(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def training_step(self, inputs):
            return self.layer(inputs).square().mean()

        validation_step = test_step = predict_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), betas=self.hparams.get("betas", (0.9, 0.9)))

    return Small


def train_twice_and_convert(job, make, folder, datamodule=None):
    for steps in 1, 2:
        trainer = job.trainer(job.ManagerCheckpoint(folder / "run"), max_steps=steps)
        trainer.fit(make(), datamodule or job.DataLoader(job.torch.ones(4, 3)))
    assert trainer.ckpt_path.endswith("ckpt-1")
    return ckpt.convert(folder / "run", folder / "model.pt")


def test_the_other_package(job, torch, tmp_path, monkeypatch):
    package = pytest.importorskip("pytorch_lightning")
    monkeypatch.chdir(tmp_path)
    kind, loader = small_model(package, torch), job.DataLoader(torch.ones(4, 3))

    def trainer(*others):
        saving = job.ManagerCheckpoint("run")
        return package.Trainer(accelerator="cpu", callbacks=[saving, *others], max_steps=3, **QUIET)

    stop = package.callbacks.LambdaCallback(
        on_train_batch_start=lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(package.utilities.exceptions.SIGTERMException):
        trainer(stop).fit(kind(), loader)
    trainer().fit(trained := kind(), loader)
    trainer().validate(loaded := kind(), loader, ckpt_path="last", verbose=False)
    assert loaded.layer.weight.equal(trained.layer.weight) and not list(tmp_path.rglob("*.ckpt"))
    assert ckpt.CheckpointManager("run").steps == [1, 3]
    trainer(job.ManagerCheckpoint("another"))
    job.trainer(job.ManagerCheckpoint("one"), job.ManagerCheckpoint("another"))


def test_the_other_package_alone(job, tmp_path):
    program = f"""
import sys
sys.modules["lightning"] = None
from ckpt.integrations.lightning import ManagerCheckpoint
import pytorch_lightning, torch
from {__name__} import QUIET, small_model
saving = ManagerCheckpoint(sys.argv[1])
trainer = pytorch_lightning.Trainer(accelerator="cpu", callbacks=saving, max_steps=2, **QUIET)
trainer.fit(small_model(pytorch_lightning, torch)(), torch.utils.data.DataLoader(torch.ones(4, 3)))
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, check=True)
    assert ckpt.CheckpointManager(tmp_path).steps == [2]


@pytest.mark.parametrize("is_registered", [False, True])
@pytest.mark.parametrize("is_all", [False, True], ids=["one-of-them", "all-of-them"])
def test_a_config_comes_back_as_one(
    job, base, omegaconf, tmp_path, monkeypatch, is_all, is_registered
):
    from ckpt.frameworks.objects import registry

    class Configured(base):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(*[config] * is_all)
            self.config = config

    written = {"betas": [0.5, "${rate}"], "rate": 0.25, "net": {"sizes": [{"a": 1}], "no": {}}}
    config = omegaconf.create(written | {"unused": {"unset": "???", "lazy": "${unknown:name}"}})
    monkeypatch.setattr(registry, "_BY_CLASS", {})
    monkeypatch.setattr(registry, "_BY_NAME", {})
    if is_registered:
        ckpt.register_type(type(config), omegaconf.to_container, omegaconf.create)
    path = train_twice_and_convert(job, lambda: Configured(config), tmp_path)
    loaded = Configured.load_from_checkpoint(path, weights_only=False).config
    assert loaded.betas[1] == 0.25 and loaded.net.sizes[0].a == 1
    assert omegaconf.to_container(loaded) == omegaconf.to_container(config)
    assert ckpt.diff(path, tmp_path / "run").equal


def test_a_part_of_a_config_keeps_the_values_from_outside(job, base, torch, omegaconf, tmp_path):
    class Configured(base):
        def __init__(self, net, betas):
            super().__init__()
            self.save_hyperparameters()

    class Data(job.lightning.LightningDataModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)

        def train_dataloader(self):
            return job.DataLoader(torch.ones(self.hparams.rows, 3))

    net = {"width": "${size}", "text": r"\${size}", "same": "${net.text}", "unused": "${nothing}"}
    whole = {"size": 4, "net": net, "betas": [0.5, 0.5], "data": {"rows": "${size}"}}
    config = omegaconf.create(whole)
    make = functools.partial(Configured, config.net, config.betas)
    path = train_twice_and_convert(job, make, tmp_path, Data(config.data))
    found = Configured.load_from_checkpoint(path, weights_only=False).hparams
    assert (found.net.width, found.net.text, found.net.same) == (4, "${size}", "${size}")
    assert omegaconf.is_list(found.betas) and found.betas == [0.5, 0.5]
    assert Data.load_from_checkpoint(path, weights_only=False).hparams.rows == 4


def test_code_among_the_hyperparameters_is_left_to_the_constructor(job, base, torch, tmp_path):
    default = torch.nn.HuberLoss(delta=2)

    class Composed(base):
        def __init__(self, heads, optimizer, loss=default, activation=torch.relu, width=1):
            super().__init__()
            self.save_hyperparameters()
            self.heads, self.loss = torch.nn.ModuleList(heads), loss

    def given():
        return {"heads": [torch.nn.Linear(2, 2)], "optimizer": functools.partial(torch.optim.SGD)}

    model = Composed(**given(), loss=torch.nn.HuberLoss(delta=2), width=7)
    path = train_twice_and_convert(job, lambda: model, tmp_path)
    with pytest.raises(TypeError, match="'heads' and 'optimizer'"):
        Composed.load_from_checkpoint(path)
    loaded = Composed.load_from_checkpoint(path, **given())
    assert loaded.loss is default and loaded.hparams.width == 7 and "heads" in model.hparams
    assert loaded.heads[0].weight.equal(model.heads[0].weight)


@pytest.mark.parametrize("way", ["argument", "keywords", "all-in-one"])
def test_a_module_that_would_be_swapped_is_refused_at_once(job, base, torch, tmp_path, way):
    class Plain(base):
        def __init__(self, loss=torch.nn.HuberLoss(), **more):  # noqa: B008
            super().__init__()
            self.save_hyperparameters()

    class AllInOne(base):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters(settings)

    other = torch.nn.HuberLoss(delta=2)
    model = AllInOne({"loss": other}) if way == "all-in-one" else Plain(other)
    model = Plain(losses={"a": other}) if way == "keywords" else model
    trainer = job.trainer(job.ManagerCheckpoint(tmp_path), max_steps=1)
    with pytest.raises(ckpt.InvalidArgumentError, match=r"ignore=\['loss"):
        trainer.fit(model, job.DataLoader(torch.ones(4, 3)))
    assert trainer.global_step == 0


@pytest.mark.parametrize("call", ["fit", "validate", "test", "predict"])
def test_last_is_the_latest_sound_step(job, base, torch, tmp_path, call):
    def run(call, model, **settings):
        saving = job.ManagerCheckpoint(tmp_path, every_n_train_steps=1, resume=False)
        trainer = job.trainer(saving, **settings)
        getattr(trainer, call)(model, job.DataLoader(torch.ones(4, 3)), ckpt_path="last")

    if call != "fit":
        with pytest.raises(ckpt.NotFoundError, match='ckpt_path="last"'):
            run(call, base())
    run("fit", base(), max_steps=2)
    next(tmp_path.glob("ckpt-2.data*")).write_bytes(b"")
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        run(call, model := base(), max_steps=1)
    assert not any("no last checkpoint" in str(each.message) for each in heard)
    sound = ckpt.load_tree(tmp_path / "ckpt-1", native=True)["state_dict"]
    assert model.layer.weight.equal(sound["layer.weight"])


def test_last_is_known_to_a_callback_that_the_model_brings(job, base, torch, tmp_path):
    class Bringing(base):
        def configure_callbacks(self):
            return job.ManagerCheckpoint(tmp_path)

    loader = job.DataLoader(torch.ones(4, 3))
    job.trainer(max_steps=2, enable_checkpointing=False).fit(trained := Bringing(), loader)
    job.trainer().test(loaded := Bringing(), loader, ckpt_path="last", verbose=False)
    assert loaded.layer.weight.equal(trained.layer.weight)


def test_with_no_step_last_is_lightnings_own_file(job, tmp_path):
    files = job.lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / "files", save_last=True)
    job.fit(files, max_epochs=2)
    saving = job.ManagerCheckpoint(tmp_path / "run")
    assert job.fit(saving, others=[files], ckpt_path="last").batches == 4


@pytest.mark.parametrize(
    ("keep_best", "settings", "steps"),
    [
        (1, {}, [4, 7, 8, 12]),
        (1, {"val_check_interval": 2}, [2, 4, 6, 7, 8, 12]),
        (3, {"val_check_interval": 2}, [2, 4, 6, 7, 8, 10, 12]),
        (0, {}, [7, 12]),
    ],
    ids=str,
)
def test_a_best_score_gets_a_step_of_its_own(job, tmp_path, keep_best, settings, steps):
    manager = ckpt.CheckpointManager(
        tmp_path / "run", None, keep_best=keep_best, best_metric="score"
    )
    saving = job.ManagerCheckpoint(manager, every_n_train_steps=7)
    job.fit(saving, validates=True, **settings)
    assert manager.steps == steps and "score" not in manager.metrics(7)
    if keep_best:
        each_step = job.ManagerCheckpoint(tmp_path / "all", every_n_train_steps=1)
        job.fit(each_step, validates=True, **settings)
        job.assert_same_training(saving.best_model_path, each_step.manager.path(8))


def test_a_resumed_run_knows_the_scores_to_beat(job, tmp_path):
    for epochs in 2, 4:
        manager = ckpt.CheckpointManager(tmp_path, None, keep_best=1, best_metric="score")
        job.fit(job.ManagerCheckpoint(manager, every_n_epochs=9), validates=True, max_epochs=epochs)
    assert manager.steps == [4, 8, 16]


@pytest.mark.parametrize("every", [1, 9])
def test_a_best_step_amid_accumulation_resumes_to_the_same_bits(job, tmp_path, every):
    settings = {"validates": True, "val_check_interval": 3, "accumulate_grad_batches": 2}
    manager = ckpt.CheckpointManager(tmp_path / "run", None, keep_best=1, best_metric="score")
    job.fit(job.ManagerCheckpoint(manager, every_n_train_steps=every), **settings)
    assert manager.best == 5 and manager.metrics(3)["score"] == 5
    stripped = ckpt.convert(manager.path(3), tmp_path / "stripped", strip_optimizer=True)
    assert not any("gradients" in key for key in ckpt.load(stripped))
    again = job.ManagerCheckpoint(tmp_path / "again")
    assert job.fit(again, ckpt_path=manager.path(3), **settings).batches == 5
    job.assert_same_training(tmp_path / "again", tmp_path / "run")
