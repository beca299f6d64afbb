"""Healthy training in each tool gives its metrics and no suspect."""

import numpy as np
import pytest

import ckpt

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


def check_healthy(history, steps):
    assert [step.step for step in history.steps] == list(steps)
    assert (history.suspects, history.frozen) == ((), ())
    assert any((tensor.update_ratios[1:] > 0).all() for tensor in history.tensors)


def test_trainer(tmp_path, torch, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=32, n_layer=2, n_head=2)
    rows = [torch.arange(start, start + 8) for start in range(24)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    every = {"save_steps": 10, "eval_steps": 10, "logging_steps": 5, "eval_strategy": "steps"}
    quiet = {"report_to": [], "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=100,
        learning_rate=1e-2,
        warmup_steps=30,
        metric_for_best_model="loss",
        **every,
        **quiet,
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    history = ckpt.history(tmp_path)
    check_healthy(history, range(10, 101, 10))
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert [step.metrics["eval_loss"] for step in history.steps] == losses
    assert losses[-1] < losses[0] / 4
    assert (history.best, history.best_by) == (trainer.state.best_global_step, "Trainer's choice")


def conv_net(torch):
    nn = torch.nn
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 1)
    images = 50 * torch.randn(64, 1, 6, 6)
    return nn.Sequential(*layers), images, images.mean((1, 2, 3)) / 8


def test_distributed_checkpoint(tmp_path, torch):
    import torch.distributed.checkpoint as dcp

    net, images, targets = conv_net(torch)
    adam = torch.optim.Adam(net.parameters(), 1e-2)
    for step in range(21):
        loss = (net(images)[:, 0] - targets).square().mean()
        adam.zero_grad()
        loss.backward()
        adam.step()
        if step % 5 == 0:
            state = {"model": net.state_dict(), "optim": adam.state_dict(), "loss": loss.item()}
            dcp.save(state, checkpoint_id=tmp_path / f"step_{step}")
    history = ckpt.history(tmp_path)
    check_healthy(history, range(0, 21, 5))
    assert history.steps[-1].metrics == {"loss": loss.item()}


def test_lightning(tmp_path, torch):
    lightning = pytest.importorskip("lightning")
    net, images, targets = conv_net(torch)

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            loss = (self.net(batch[0])[:, 0] - batch[1]).square().mean()
            self.log("fit", -loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    model = Model()
    model.net = net
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{epoch}-{step}-{fit:.2f}", "fit", mode="max", save_top_k=-1, save_last=True
    )
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    loader = torch.utils.data.DataLoader(list(zip(images, targets, strict=True)), 16)
    lightning.Trainer(max_epochs=10, callbacks=[saver], **quiet).fit(model, loader)
    history = ckpt.history(tmp_path)
    check_healthy(history, range(4, 41, 4))
    (best,) = (step for step in history.steps if step.step == history.best)
    assert (best.path, history.best_by) == (saver.best_model_path, "highest fit")
    assert best.metrics["fit"] == pytest.approx(saver.best_model_score.item())


def test_orbax(tmp_path):
    jax, optax, ocp = map(pytest.importorskip, ["jax", "optax", "orbax.checkpoint"])
    random = np.random.default_rng(0)
    inputs = random.standard_normal((64, 16), "f4")
    params = {"kernel": 0.1 * random.standard_normal((16, 16), "f4"), "bias": np.zeros(16, "f4")}
    gradient = jax.jit(
        jax.value_and_grad(lambda p: ((inputs @ p["kernel"] + p["bias"] - inputs - 1) ** 2).mean())
    )
    adam, losses = optax.adam(0.05), []
    moments = adam.init(params)
    options = ocp.CheckpointManagerOptions(best_fn=lambda m: m["loss"], best_mode="min")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in range(41):
            loss, grads = gradient(params)
            if step % 10 == 0:
                losses.append(float(loss))
                state = ocp.args.StandardSave({"params": params, "opt": moments})
                manager.save(step, args=state, metrics={"loss": losses[-1]})
            updates, moments = adam.update(grads, moments)
            params = optax.apply_updates(params, updates)
    history = ckpt.history(tmp_path)
    check_healthy(history, range(0, 41, 10))
    assert [step.metrics for step in history.steps] == [{"loss": loss} for loss in losses]
    assert history.best == manager.best_step()
