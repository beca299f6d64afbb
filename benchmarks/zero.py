"""Converting a ZeRO-3 folder with 2 GB of weights, beside DeepSpeed's own converter."""

import shutil
import sys
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.harness import OURS, Race, Target, verdict
from benchmarks.processes import peak_megabytes

RANKS, WIDTH, LAYERS = 4, 2047, 120


def _train(folder, layers):
    import torch

    from fixtures.trainer_jobs import load_deepspeed
    from tests.distributed.launching import join

    join()
    deepspeed = load_deepspeed()
    layer = partial(torch.nn.Linear, WIDTH, WIDTH, dtype=torch.bfloat16)
    model = torch.nn.Sequential(*(layer() for _ in range(int(layers))))
    sizes = {"reduce_bucket_size": 1e7, "stage3_prefetch_bucket_size": 1e7, "sub_group_size": 1e8}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    config["zero_optimization"] = {"stage": 3, **sizes}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.ones(1, WIDTH).bfloat16()).sum())
    engine.step()
    engine.save_checkpoint(Path(folder, "run"))


def _ours(folder, with_imports):
    def convert():
        import ckpt

        ckpt.convert(folder / "run", folder / "out/model.safetensors", durable=False)

    if not with_imports:
        import ckpt.api.convert  # noqa: F401
    return convert


def _theirs(folder, with_imports):
    def converter():
        from fixtures.trainer_jobs import load_deepspeed

        load_deepspeed()
        import huggingface_hub.serialization  # noqa: F401
        import safetensors.torch  # noqa: F401
        from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

        sys.stdout = sys.stderr = (folder / "log").open("w")
        return convert_zero_checkpoint_to_fp32_state_dict

    if not with_imports:
        converter()
    return lambda: converter()(folder / "run", folder / "out", safe_serialization=True)


def _convert_as_theirs(folder):
    _theirs(folder, True)()


def zero(folder, options):
    import ckpt
    from tests.distributed.launching import torch_job

    layers = max(1, round(LAYERS * options.scale))
    for rank in torch_job(RANKS)("-m", "benchmarks.zero", folder, layers):
        assert rank.returncode == 0, rank.stderr
    title = f"Convert {4 * layers * WIDTH**2 / 1e9:.1f} GB from ZeRO-3 on {RANKS} ranks"
    clear = partial(shutil.rmtree, folder / "out", ignore_errors=True)
    for with_imports, note in (False, "less the imports"), (True, "with the imports"):
        contenders = {
            name: partial(prepare, folder, with_imports)
            for name, prepare in {OURS: _ours, "zero_to_fp32": _theirs}.items()
        }
        yield Race(f"{title}, {note}", contenders, [Target(["zero_to_fp32"], 1 / 2)], clear, 5000)
    clear()
    with get_context("spawn").Pool(1) as pool:
        pool.apply(_convert_as_theirs, [folder])
    peak = peak_megabytes("convert", folder / "run", folder / "ours.safetensors")
    verdict(peak < 300, f"the command peaks at {peak:.0f} MB, for under 300")
    is_same = ckpt.diff(folder / "ours.safetensors", folder / "out/model.safetensors").equal
    verdict(is_same, "both give the same values")


if __name__ == "__main__":
    _train(*sys.argv[1:])
