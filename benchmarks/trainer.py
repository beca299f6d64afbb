"""How long a save holds up the Hugging Face Trainer, in its own loop."""

import multiprocessing
import os
import tempfile
import time

import ckpt
from benchmarks.harness import OURS, Race, Target, report

ITS_OWN = "the Trainer's own"
#: A weight and AdamW's two moments, in float32.
_BYTES_PER_WEIGHT = 12


def _model(megabytes):
    """Half of the weights are in the layers, and the rest in the embedding and the head."""
    from transformers import LlamaConfig, LlamaForCausalLM

    weights, width = megabytes * 10**6 // _BYTES_PER_WEIGHT, 512
    layer = 4 * width * width + 3 * width * 4 * width
    layers = max(1, weights // 2 // layer)
    config = LlamaConfig(
        vocab_size=max(8, (weights - layers * layer) // 2 // width),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
    )
    return LlamaForCausalLM(config)


def _seconds_of_saves(name, folder, megabytes, saves):
    """From each step's end to its epoch's, with only a save between every second pair."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    import torch
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    manager, seconds = ckpt.CheckpointManager(folder), []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            # In a real run, the steps before a save outlast a write, or getting its memory ready.
            time.sleep(0 if len(seconds) != 1 else megabytes / 500)
            manager.wait()
            self.start = time.perf_counter()

        def on_epoch_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.start)

    text = torch.arange(8)
    settings = {"save_steps": 2, "save_total_limit": 2, "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(folder, max_steps=2 * saves, **settings)
    texts = [{"input_ids": text, "labels": text}]
    trainer = Trainer(_model(megabytes), arguments, train_dataset=texts, callbacks=[Clock])
    trainer.remove_callback(PrinterCallback)
    if name == OURS:
        ckpt.integrations.transformers.use_manager(trainer, manager)
    trainer.train()
    return seconds[1::2]


def held_up(folder, options):
    megabytes, times = int(1000 * options.scale), {}
    for name in OURS, ITS_OWN:
        with (
            tempfile.TemporaryDirectory(dir=folder) as run,
            multiprocessing.get_context("spawn").Pool(1) as pool,
        ):
            times[name] = pool.apply(_seconds_of_saves, (name, run, megabytes, options.rounds + 1))
    for which, part in ("the first save", slice(1)), ("a later save", slice(1, None)):
        title = f"The Trainer is held up by {which} of {megabytes} MB"
        report(Race(title, {}, [Target([ITS_OWN], 0.2)]), {n: t[part] for n, t in times.items()})
