"""Small folders in the layouts of Hugging Face's libraries, made without them."""

import json
from pathlib import Path

import numpy as np

import ckpt

CONFIG = {"model_type": "m", "torch_dtype": "float32", "text": {"model_type": "t", "dtype": None}}


def weights(value=0):
    return {"a": np.arange(64, dtype="f4") + value, "b": np.full(64, value, "f4")}


def write(files):
    """A number stands for weights that hold it, and a dict for JSON."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            format = "torch" if str(name).endswith((".bin", ".pkl")) else None
            ckpt.save(name, weights(content), format=format, durable=False)
        else:
            Path(name).write_text(content if isinstance(content, str) else json.dumps(content))


def write_shards(folder, value, stem="model", variant=""):
    name = ".".join(filter(None, [stem, variant, "safetensors"]))
    ckpt.save(f"{folder}/{name}", weights(value), max_shard_size=256, durable=False)
    listing = ".".join(filter(None, [stem, "safetensors.index", variant, "json"]))
    Path(folder, f"{name}.index.json").rename(Path(folder, listing))


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def identities(folder):
    """What shows that a file was neither changed nor made again."""
    paths = (path for path in Path(folder).rglob("*") if path.is_symlink() or path.is_file())
    stats = {path.relative_to(folder).as_posix(): path.lstat() for path in paths}
    return {name: (s.st_ino, s.st_mtime_ns, s.st_size, s.st_mode) for name, s in stats.items()}


def values_in(path, **how):
    """The number in each part's weights."""
    loaded = ckpt.load(path, **how)
    return {key[:-2]: int(loaded[key][0]) for key in loaded if f"/{key}".endswith("/b")}


def trainer_step(folder, value=0):
    write({f"{folder}/config.json": CONFIG, f"{folder}/model.safetensors": value})
    write({f"{folder}/trainer_state.json": {"global_step": value}, f"{folder}/vocab.txt": "a"})
    state = {"state": {0: {"exp_avg": np.full(1000, value, "f4")}}, "param_groups": [{"lr": 0.1}]}
    ckpt.save(f"{folder}/optimizer.pt", state, durable=False)
    ckpt.save(f"{folder}/scheduler.pt", {"last_epoch": value}, durable=False)


def pipeline(folder, value=0, components=("unet", "vae")):
    index = {name: ["diffusers", "X"] for name in (*components, "scheduler")}
    write({f"{folder}/model_index.json": index, f"{folder}/scheduler/scheduler_config.json": {}})
    for at, name in enumerate(components):
        write({f"{folder}/{name}/config.json": {"_class_name": name}})
        write({f"{folder}/{name}/diffusion_pytorch_model.safetensors": value + at})


def sentence_model(folder, value=0):
    modules = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]
    files = {"config.json": CONFIG, "model.safetensors": value, "modules.json": json.dumps(modules)}
    files |= {"1_Pooling/config.json": {}, "2_Dense/config.json": {"out_features": 64}}
    files |= {"2_Dense/model.safetensors": value + 1}
    write({f"{folder}/{name}": content for name, content in files.items()})
