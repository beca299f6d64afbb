"""Small runs of the Hugging Face Trainer, in the test's process or as the ranks of a job."""

import random
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate import DistributedType, PartialState
from transformers import Trainer, TrainerCallback

import ckpt
from ckpt.integrations.transformers import use_manager
from ckpt.saving.save_queue import wait_for_all
from tests.distributed.launching import join
from tests.support import assert_same

#: With 4 to a batch, an epoch has 5 batches.
TEXTS = [
    {"input_ids": text, "labels": text}
    for text in torch.randint(32, (20, 6), generator=torch.Generator().manual_seed(0))
]


def llama(seed=0):
    transformers.set_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=1, attention_dropout=0.2, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def lora(seed=0, nudged=False):
    config = peft.LoraConfig(r=2, lora_dropout=0.1, modules_to_save=["lm_head"])
    (model := llama(seed)).get_input_embeddings().weight.data[-1, -1] += nudged
    return peft.get_peft_model(model, config)


class Normed(torch.nn.Module):
    """A model that transformers knows nothing of, with buffers that change."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6)

    def forward(self, input_ids, labels):
        return {"loss": (self.norm(self.first(input_ids.float())) - labels).square().mean()}


class Following(Trainer):
    """As TRL's DPO, it has a reference model that follows the model, and as GRPO it makes the
    inputs of three steps at once. Its teacher stays as it is.
    """

    def __init__(self, *arguments, teacher=1, **settings):
        super().__init__(*arguments, **settings)
        self.reference, self.teachers = llama(2).eval(), [llama(teacher).eval()]
        self._buffered_inputs, self._step = None, 0

    def training_step(self, model, inputs, *arguments):
        if self._buffered_inputs is None or self._step % 3 == 0:
            texts = torch.randint(32, (3, *inputs["labels"].shape))
            self._buffered_inputs = [{"input_ids": text, "labels": text} for text in texts]
        if self._step % 4 == 3:
            self.reference.lm_head.weight.data.mul_(1.5)
            self.reference.model.embed_tokens.weight.data[5, 3] += 1  # where no sample shows it
        inputs, self._step = self._buffered_inputs[self._step % 3], self._step + 1
        return super().training_step(model, inputs, *arguments)

    def compute_loss(self, model, inputs, **_):
        with torch.no_grad():
            goal = sum(each(**inputs).logits for each in [self.reference, *self.teachers])
        return (model(**inputs).logits - goal).square().mean()


class Stream(torch.utils.data.IterableDataset):
    """It has no length, and another order in each epoch."""

    def __iter__(self):
        return iter(random.sample(TEXTS, len(TEXTS)))


def masking(texts):
    """A collator that draws from each of the global generators."""
    batch = transformers.default_data_collator(texts)
    batch["input_ids"][torch.rand(batch["labels"].shape) < 0.2] = random.randrange(32)
    batch["input_ids"][0, 0] = np.random.randint(32)
    return batch


class Watching(TrainerCallback):
    """Notes the steps and the saves, and raises SIGTERM in one step."""

    def __init__(self, signal_in=None):
        self.signal_in, self.steps, self.saves = signal_in, [], []

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)
        if state.global_step == self.signal_in and args.process_index == args.world_size - 1:
            wait_for_all()  # or chance would decide whether the last save is abandoned
            signal.raise_signal(signal.SIGTERM)

    def on_save(self, args, state, control, **_):
        self.saves.append(state.global_step)


def make(folder, manager=None, *, kind=Trainer, model=llama, signal_in=None, **settings):
    """`scores` gives each step's metric "score". Other settings go where their names belong."""
    names = "data_collator", "train_dataset", "model_init", "callbacks"
    given = {"train_dataset": TEXTS} | {n: settings.pop(n) for n in names if n in settings}
    if scores := settings.pop("scores", None):
        given["compute_metrics"] = lambda _: {"score": scores.get(trainer.state.global_step, 0)}
        settings = {"eval_strategy": "steps", "metric_for_best_model": "score"} | settings
    defaults = {"max_steps": 12, "save_steps": 3, "eval_steps": 3, "logging_steps": 2}
    defaults |= {"per_device_train_batch_size": 4, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, **defaults | settings
    )
    model = None if "model_init" in given else model()
    trainer = kind(model, arguments, eval_dataset=TEXTS[:4], **given)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.watching = Watching(signal_in)
    trainer.add_callback(trainer.watching)
    if manager:
        use_manager(trainer, manager)
    return trainer


def trained(*arguments, **settings):
    (trainer := make(*arguments, **settings)).train()
    return trainer


def preempted(*arguments, **settings):
    try:
        trained(*arguments, **settings)
    except SystemExit as stop:
        assert stop.code == 143
    else:
        raise AssertionError("the run went on")


def weights(trainer):
    state = trainer.model.state_dict().items()
    return {name: getattr(each, "full_tensor", each.clone)().numpy() for name, each in state}


def assert_same_training(actual, expected):
    def log(trainer):
        names = "step", "epoch", "loss", "learning_rate", "grad_norm", "eval_loss"
        return [list(map(entry.get, names)) for entry in trainer.state.log_history]

    assert_same(weights(actual), weights(expected))
    assert log(actual) == log(expected)
    for name in "global_step", "best_metric", "best_global_step", "total_flos":
        assert getattr(actual.state, name) == getattr(expected.state, name), name


def assert_resumes(folder, stops, make=make, **settings):
    """A run that is stopped in each of these steps ends as that of a plain Trainer does."""
    (plain := make(folder / "plain", **settings)).train()
    for stop in stops:
        try:
            make(folder / "run", folder / "run", signal_in=stop, **settings).train()
        except SystemExit:
            assert stop == ckpt.CheckpointManager(folder / "run").latest
    (resumed := make(folder / "run", folder / "run", **settings)).train()
    assert resumed.watching.steps == plain.watching.steps[stops[-1] :]
    assert_same_training(resumed, plain)
    return resumed


def make_sharded(folder, manager=None, **settings):
    """accelerate keeps FSDP from the CPU by a list of kinds of device, so one stands for it."""
    kinds = SimpleNamespace(**DistributedType.__members__ | {"MULTI_NEURON": "MULTI_CPU"})
    PartialState(cpu=True, backend="gloo")
    with mock.patch("accelerate.state.DistributedType", kinds):
        return make(folder, manager, fsdp=True, fsdp_config={"version": 2}, **settings)


def as_ranks(how, folder):
    folder, maker = Path(folder), {"ddp": make, "fsdp": make_sharded}[how]
    drawn = {"make": maker, "data_collator": masking, "per_device_train_batch_size": 2}
    best = {"scores": {3: 1, 6: 2}, "load_best_model_at_end": True, "save_total_limit": 1}
    trainer = assert_resumes(folder / "best", [4, 5, 9], **drawn, **best)
    is_sharded = all(hasattr(each, "full_tensor") for each in trainer.model.parameters())
    assert trainer.args.world_size == 2 and is_sharded == (how == "fsdp")
    assert_resumes(folder / "lora", [4, 8], model=lora, gradient_accumulation_steps=2, **drawn)
    assert_resumes(folder / "following", [2, 5], kind=Following, **drawn)
    alone = folder / "alone"  # a run that one process began
    with pytest.raises(ckpt.FailedPreconditionError, match="another base model"):
        maker(alone, alone, model=lambda: lora(nudged=True)).train()
    (trainer := maker(alone, alone, model=lora, max_steps=3)).train()
    assert trainer.watching.steps == [2, 3]
    staged = ckpt.CheckpointManager(folder / "staged", staging_dir=folder / "staging")
    if how == "fsdp":
        with pytest.raises(ckpt.Error, match="staging_dir"):
            maker(folder, staged)
    else:
        preempted(folder, staged, signal_in=4)
        assert trained(folder, staged).watching.steps[0] == 5
        assert_resumes(folder / "stream", [7], train_dataset=Stream(), **drawn)
        assert_resumes(folder / "own", [7], model=Normed, ddp_broadcast_buffers=False, **drawn)


if __name__ == "__main__":
    if sys.argv[1] == "alone":
        trained(*[Path(sys.argv[2], "alone")] * 2, model=lora, max_steps=1)
    else:
        join()
        as_ranks(*sys.argv[1:])
