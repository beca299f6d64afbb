"""Merging a LoRA into a model of 2 GB, beside loading, merging and saving it with PEFT."""

import shutil
from functools import partial
from multiprocessing import get_context

from benchmarks.harness import OURS, Race, Target, verdict
from benchmarks.processes import peak_megabytes

#: The layers that make 2 GB in each dtype.
LAYERS = {"bfloat16": 14, "float32": 6}


def _libraries():
    import peft
    import transformers

    transformers.logging.disable_progress_bar()
    return peft, transformers.LlamaForCausalLM


def _save(folder, dtype, layers):
    import torch

    peft, llama = _libraries()
    config = llama.config_class(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=layers, num_key_value_heads=8
    )
    with torch.device("meta"):
        model = llama(config).to(getattr(torch, dtype))
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.uniform_(-0.05, 0.05)
    model.save_pretrained(folder / "base")
    settings = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(folder / "adapter")


def _ours(folder):
    import ckpt

    ckpt.convert(folder / "base", f"{folder}/merged/", lora=folder / "adapter", durable=False)


def _theirs(folder):
    peft, llama = _libraries()
    model = peft.PeftModel.from_pretrained(
        llama.from_pretrained(folder / "base"), folder / "adapter"
    )
    model.merge_and_unload().save_pretrained(folder / "merged")


def _prepare(merge, folder, import_first):
    if import_first and merge is _theirs:
        _libraries()
    return partial(merge, folder)


def lora(folder, options):
    for dtype, layers in LAYERS.items():
        with get_context("spawn").Pool(1) as pool:
            pool.apply(_save, (folder, dtype, max(1, round(layers * options.scale))))
        size = (folder / "base/model.safetensors").stat().st_size
        title = f"Merge a LoRA of rank 16 into {size / 1e9:.1f} GB of {dtype}"
        clear = partial(shutil.rmtree, folder / "merged", ignore_errors=True)
        for import_first, note in (True, "less PEFT's imports"), (False, "with PEFT's imports"):
            contenders = {
                name: partial(_prepare, merge, folder, import_first)
                for name, merge in {OURS: _ours, "PEFT": _theirs}.items()
            }
            yield Race(f"{title}, {note}", contenders, [Target(["PEFT"], 1 / 2)], clear, 5000)
        clear()
        paths = folder / "base", f"{folder}/merged/", "--lora", folder / "adapter"
        peak = peak_megabytes("convert", *paths)
        verdict(peak < 300, f"the command peaks at {peak:.0f} MB, for under 300")
