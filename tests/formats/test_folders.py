"""What the folders of other tools mean."""

import logging
import shutil
import warnings

import h5py
import numpy as np
import pytest

import ckpt
from ckpt import errors
from ckpt.formats.finding.steps import run_in, steps_in
from ckpt.fs.resolving.resolve import resolve
from tests.formats.support import refuses
from tests.support import FIXTURES, assert_same


def put(folder, files):
    """Each file with its step. Content decides the format, so any name can hold safetensors."""
    for name, step in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(step, str):
            (folder / name).write_text(step)
        else:
            tensors = step if isinstance(step, dict) else {"step": np.array(step)}
            ckpt.save(folder / name, tensors, format="safetensors", durable=False)
    return folder


def step_at(path):
    return int(ckpt.load(path)["step"])


def numbers(folder):
    return [step for step, _ in steps_in(resolve(folder))]


@pytest.mark.parametrize(
    "form",
    [
        "consolidated.0{}.pth",
        "mp_rank_0{}_model_states.pt",
        "mp_rank_0{}/model_optim_rng.pt",
        "step_100_rank{}.pt",
        "shard-{}.safetensors",
        "model.part{}.npz",
        "model-0000{}-of-00002.safetensors",
        "pytorch_model-0000{}-of-00002.bin",
        "m_0000{}.weights.h5",
    ],
)
def test_ranks_and_shards_are_not_steps(tmp_path, form):
    put(tmp_path, {form.format(rank): rank for rank in (0, 1)})
    refuses(tmp_path, errors.FailedPreconditionError, "shards")
    assert numbers(tmp_path) == []
    assert step_at(tmp_path / form.format(1)) == 1


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("consolidated.00.pth", True),
        ("consolidated.01.pth", False),
        ("model-00001-of-00001.safetensors", True),
        ("model-00002-of-00002.safetensors", False),
        ("pytorch_model-00001-of-00003.bin", False),
        ("lora_rank_16.safetensors", True),
    ],
)
def test_one_part_is_the_whole_only_if_there_can_be_no_other(tmp_path, name, whole):
    put(tmp_path, {name: 3})
    if whole:
        assert step_at(tmp_path) == 3
    else:
        refuses(tmp_path, ckpt.Error, "shards")


def test_bare_numbers_are_shards_if_their_keys_differ(tmp_path):
    put(tmp_path, {"w-1.safetensors": {"a": np.ones(1)}, "w-2.safetensors": {"b": np.ones(1)}})
    refuses(tmp_path, errors.FailedPreconditionError, "ranks or shards")


@pytest.mark.parametrize("form", ["w_{}.pt", "{}/model.pt"])
def test_bare_numbers_from_zero_may_be_ranks(tmp_path, form):
    put(tmp_path, {form.format(number): number for number in (1, 2)})
    assert step_at(tmp_path) == 2
    put(tmp_path, {form.format(0): 0})
    refuses(tmp_path, errors.FailedPreconditionError, "may be steps, or ranks")
    assert step_at(tmp_path / form.format(2)) == 2


def test_bundles_from_zero_are_steps_if_a_state_file_says_so(tmp_path):
    for number in 0, 1:
        ckpt.CheckpointManager(tmp_path, name="w").save(number, {"step": np.array(number)})
    assert step_at(tmp_path) == 1
    (tmp_path / "checkpoint").unlink()
    refuses(tmp_path, errors.FailedPreconditionError, "may be steps, or ranks")


def test_lightnings_versions_are_no_ranks(tmp_path):
    assert step_at(put(tmp_path, {f"version_{n}/checkpoints/last.ckpt": n for n in (0, 1)})) == 1


def test_orbax_steps_from_zero_are_no_ranks(tmp_path):
    for number, step in enumerate([9, 10]):
        shutil.copytree(FIXTURES / f"jax/run/{step}", tmp_path / str(number))
    assert_same(ckpt.load(tmp_path), ckpt.load(FIXTURES / "jax/run/10"))


def test_a_distcp_file_is_never_a_model(tmp_path):
    put(tmp_path, {"step_5/__0_0.distcp": 0, "step_5/__1_0.distcp": 1, "logs/out.txt": ""})
    for path in ("", "step_5", "step_5/__1_0.distcp"):
        refuses(tmp_path / path, errors.DataLossError, r"without its hidden file \.metadata")
    assert (numbers(tmp_path), numbers(tmp_path / "step_5")) == ([5], [])


@pytest.mark.parametrize(
    "names",
    [
        ["epoch=9-step=90.ckpt", "epoch=10-step=100.ckpt"],
        ["step=90-epoch=9.ckpt", "step=100-epoch=10.ckpt"],
        ["epoch=8-val_loss=0.31-step=90.ckpt", "epoch=9-val_loss=nan-step=100.ckpt"],
        ["weights.90-0.35.h5", "weights.100--1.20.h5"],
        ["model_00090.weights.h5", "model_00100.weights.h5"],
        ["gpu0_step90.pt", "gpu0_step100.pt"],
        ["checkpoint-90/pytorch_model.bin", "checkpoint-100/pytorch_model.bin"],
        ["iter_0000090/mp_rank_00/m.pt", "iter_0000100/mp_rank_00/m.pt"],
        ["90/default/m.pt", "100/default/m.pt"],
    ],
    ids=lambda names: names[0],
)
def test_the_names_of_steps(tmp_path, names):
    clutter = {"runs/a/events.out.tfevents.1": "", "tmp-checkpoint-110/model.safetensors": 110}
    put(tmp_path, dict(zip(names, (90, 100), strict=True)) | clutter | {"optimizer_110.pt": 0})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (step_at(tmp_path), numbers(tmp_path)) == (100, [90, 100])


def test_runs_with_other_settings_are_not_steps(tmp_path):
    put(tmp_path, {"lr0.1-100.pt": 1, "lr0.01-200.pt": 2})
    refuses(tmp_path, errors.FailedPreconditionError, "add one of these names")


def test_a_model_folder_means_its_weights(tmp_path, caplog):
    state = dict.fromkeys(
        ["optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin"], 0
    )
    put(tmp_path, state | {"config.json": "{}", "tf_model.h5": 1, "pytorch_model.bin": 2})
    assert step_at(tmp_path) == 2
    put(tmp_path, {"model.safetensors": 3, "consolidated.safetensors": 4})
    with caplog.at_level(logging.INFO, "ckpt"):
        assert step_at(tmp_path) == 3
    assert "model.safetensors" in caplog.text and "optimizer.pt" in caplog.text


def test_training_state_is_not_taken_for_a_lost_model(tmp_path):
    put(tmp_path, {"optimizer.pt": 0, "scheduler.pt": 0})
    refuses(tmp_path, errors.PathNotFoundError, "no model in")


def test_a_step_that_broke_off_is_not_passed_over(tmp_path):
    put(tmp_path, {"checkpoint-1/model.safetensors": 1, "checkpoint-2/config.json": "{}"})
    refuses(tmp_path, errors.PathNotFoundError, "checkpoint-2")


def test_a_trailing_slash_means_the_folder(tmp_path):
    put(tmp_path, {"run/step-2.pt": 2})
    ckpt.save(tmp_path / "other", {"step": np.array(1)})
    for file in tmp_path.glob("other.*"):
        file.rename(tmp_path / file.name.replace("other", "run"))
    assert step_at(f"{tmp_path}/run/") == 2
    assert step_at(tmp_path / "run.index") == 1
    refuses(tmp_path / "run", errors.FailedPreconditionError, r"run\.index, and for the folder")


def test_a_rollback_abandons_steps(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path / "run", None, durable=False)
    for step in (10, 20, 30, 40, 25, 35):
        manager.save(step, {"w": np.array(float(step))})
    assert run_in(resolve(tmp_path / "run")).abandoned == {30, 40}
    assert ckpt.load(ckpt.average(tmp_path / "run", tmp_path / "m", last=3))["w"] == 80 / 3
    with pytest.raises(errors.FailedPreconditionError, match="abandoned 30, 40"):
        ckpt.average(tmp_path / "run", tmp_path / "n", last=5)


def test_a_stale_state_file_beside_the_only_checkpoint(tmp_path):
    ckpt.save(tmp_path / "net-18", {"step": np.array(18)})
    put(tmp_path, {"checkpoint": 'model_checkpoint_path: "net-30"'})
    refuses(tmp_path, errors.DataLossError, "net-30.*missing.*has 'net-18'$")
    assert step_at(tmp_path / "net-18") == 18


def test_the_last_steps_are_not_averaged_by_a_damaged_state_file(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path / "run", None, durable=False)
    for step in (10, 30, 20):
        manager.save(step, {"w": np.array(float(step))})
    (tmp_path / "run/checkpoint").write_bytes(bytes(100))
    with pytest.raises(errors.DataLossError, match="run/checkpoint"):
        ckpt.average(tmp_path / "run", tmp_path / "m", last=2)
    assert numbers(tmp_path / "run") == [10, 20, 30]


def test_a_damaged_latest_step_points_at_the_others(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path, durable=False)
    for step in (1, 2):
        manager.save(step, {"w": np.ones(2)})
    (tmp_path / "ckpt-2.index").write_bytes(b"")
    refuses(tmp_path, errors.DataLossError, "ckpt-2.index.*empty.*also has 'ckpt-1'")


@pytest.mark.parametrize("name", ["m.h5", "weights"])
@pytest.mark.parametrize("size", [512, 8192, 1 << 20])
def test_hdf5_after_a_user_block(tmp_path, name, size):
    with h5py.File(tmp_path / name, "w", userblock_size=size) as file:
        file["step"] = 7
    assert step_at(tmp_path / name) == 7


def test_a_safetensors_header_may_start_with_spaces(tmp_path):
    header = b' \n{"step":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}'
    (tmp_path / "m").write_bytes(len(header).to_bytes(8, "little") + header + b"\7")
    assert step_at(tmp_path / "m") == 7


def test_text_is_not_called_damaged(tmp_path):
    put(tmp_path, {"config.json": '{"hidden_size": 8}'})
    with pytest.raises(errors.DataLossError, match="it is text") as raised:
        ckpt.open(tmp_path / "config.json")
    assert "damaged" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.heavy
def test_the_folders_of_transformers_and_its_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    pytest.importorskip("accelerate")
    config = transformers.GPT2Config(vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2Model(config)
    model.forward = lambda input_ids: {"loss": model.wte(input_ids).square().mean()}
    arguments = transformers.TrainingArguments(
        tmp_path / "out", max_steps=10, save_steps=5, report_to=[], use_cpu=True, disable_tqdm=True
    )
    data = [{"input_ids": torch.arange(4)}] * 8
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    wanted = {key: value.numpy() for key, value in model.state_dict().items()}
    np.testing.assert_equal(ckpt.load(tmp_path / "out"), wanted)
    trainer.save_model()
    np.testing.assert_equal(ckpt.load(tmp_path / "out"), wanted)
    assert ckpt.inspect(tmp_path / "out").steps == (5, 10)

    model.save_pretrained(tmp_path / "hub", max_shard_size=1500)
    np.testing.assert_equal(ckpt.load(tmp_path / "hub"), wanted)
    (tmp_path / "hub/model.safetensors.index.json").unlink()
    refuses(tmp_path / "hub", errors.FailedPreconditionError, "not the JSON file that lists")
    max((tmp_path / "hub").glob("model-*")).unlink()
    refuses(tmp_path / "hub", errors.DataLossError, r"only \d of \d shards")


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
def test_the_folders_of_lightning(tmp_path):
    torch, lightning = map(pytest.importorskip, ["torch", "lightning"])

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for epochs in (1, 3):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1, save_last=True)
        trainer = lightning.Trainer(
            default_root_dir=tmp_path,
            max_epochs=epochs,
            callbacks=[saver],
            logger=lightning.pytorch.loggers.CSVLogger(tmp_path),
            accelerator="cpu",
            enable_progress_bar=False,
        )
        trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(4, 2)))
    (tmp_path / "lightning_logs/version_2").mkdir()  # as a test run leaves it
    for path in ("", "lightning_logs", "lightning_logs/version_1/checkpoints"):
        weight = ckpt.load(tmp_path / path, include="state_dict/*")["state_dict/layer.weight"]
        np.testing.assert_equal(weight, model.layer.weight.detach().numpy())
        assert numbers(tmp_path / path) == [4, 8, 12]


@pytest.mark.parametrize("lost", [2, 3])
def test_a_recorded_step_that_has_lost_its_index_is_not_passed_over(tmp_path, lost):
    manager = ckpt.CheckpointManager(tmp_path / "run")
    for step in 1, 2, 3:
        manager.save(step, {"w": np.full(2, float(step))})
    (tmp_path / f"run/ckpt-{lost}.index").unlink()
    with pytest.raises(ckpt.DataLossError, match=f"ckpt-{lost}.index is missing"):
        ckpt.average(tmp_path / "run", tmp_path / "mean", last=2)
    path = tmp_path / ("run" if lost == 3 else "run/ckpt-2")
    refuses(path, errors.DataLossError, f"ckpt-{lost}.index is missing")
    assert [each.step for each in ckpt.history(tmp_path / "run").steps] == [1, 2, 3]


def test_a_dcp_folder_that_has_lost_every_shard_is_damaged(tmp_path):
    shutil.copy(FIXTURES / "torch/dcp/.metadata", tmp_path)
    with pytest.raises(ckpt.DataLossError, match="distcp"):
        ckpt.load(tmp_path)


def test_the_names_that_an_archive_offers_lead_into_it(tmp_path):
    put(tmp_path / "models", {"a/best.pt": 1, "a/other.pt": 2})
    for kind in "zip", "gztar":
        archive = shutil.make_archive(tmp_path / "all", kind, tmp_path / "models")
        refuses(f"{archive}/a", errors.FailedPreconditionError, "add one of these names")
        assert step_at(f"{archive}/a/other.pt") == 2


@pytest.mark.parametrize("sample", ["model.pdparams", "agent.zip"])
def test_paddles_files_and_agents_are_checkpoints_of_their_folder(tmp_path, sample):
    for step in 9, 10:
        shutil.copy(FIXTURES / "pickles" / sample, tmp_path / f"{step}_steps_{sample}")
    assert "10_steps" in ckpt.inspect(tmp_path).path
    put(tmp_path, {"evaluations.npz": 1})
    refuses(tmp_path, errors.FailedPreconditionError, "add one of these names")


def test_a_side_file_is_not_taken_for_the_model_of_a_trainers_steps(tmp_path):
    put(tmp_path, {"checkpoint-9/model.safetensors": 9, "stats.npz": 0})
    refuses(tmp_path, errors.FailedPreconditionError, "'checkpoint-9', 'stats.npz'")
    (tmp_path / "stats.npz").rename(tmp_path / "final.npz")
    assert step_at(tmp_path) == 0
