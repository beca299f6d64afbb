"""Small training jobs, each around a kind of object that loads its state in a way of its own."""

import io
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils

WIDTH = 64


def layers():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 3))


@dataclass
class Job:
    model: nn.Module
    optimizer: optim.Optimizer
    others: dict = field(default_factory=dict)

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, **self.others}

    def train(self, step):
        """Takes a step, and gives what the model then makes of the batch."""
        dtype = next(p.dtype for p in self.model.parameters() if p.requires_grad)
        batch = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(step)).to(dtype)

        @torch.enable_grad()
        def closure():
            self.optimizer.zero_grad()
            loss = self.model(batch).float().square().mean()
            loss.backward()
            return loss

        torch.manual_seed(step)
        self.optimizer.step(closure)
        outputs = [self.model(batch)]
        for other in self.others.values():
            if isinstance(other, swa_utils.AveragedModel):
                other.update_parameters(self.model)
                outputs.append(other(batch))
            else:
                other.step()
        return torch.cat(outputs).detach()

    def load_as_pytorch_does(self, old):
        torch.save(
            {name: part.state_dict() for name, part in old.state.items()}, file := io.BytesIO()
        )
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for name, part in self.state.items():
            part.load_state_dict(saved[name])


def job(make_model=layers, make_optimizer=optim.AdamW, **others):
    def build():
        model = make_model()
        optimizer = make_optimizer([p for p in model.parameters() if p.requires_grad], lr=0.01)
        return Job(model, optimizer, {n: make(model, optimizer) for n, make in others.items()})

    return build


def first_layer(change):
    def make():
        model = layers()
        model[0] = change(model[0])
        return model

    return make


def in_bfloat16():
    return layers().bfloat16()


def tied():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    model[2].weight = model[0].weight
    return model


def quantization_aware():
    from torch.ao.quantization import get_default_qat_qconfig, prepare_qat

    model = nn.Sequential(nn.Linear(WIDTH, 8), nn.ReLU(), nn.Linear(8, 3)).train()
    model.qconfig = get_default_qat_qconfig("x86")
    return prepare_qat(model)


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3))


def recomputed(layer):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(layer)


class Transposing(nn.Linear):
    """Its files hold the weight transposed, so what it loads must not be a view of its own."""

    def __init__(self, _):
        super().__init__(WIDTH, WIDTH)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}weight"] = state[f"{prefix}weight"].T.contiguous()

    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, *rest)


def halved(layer):
    def split(module, state, prefix, _):
        state[f"{prefix}upper"], state[f"{prefix}lower"] = state.pop(f"{prefix}weight").chunk(2)

    def join(module, state, prefix, *_):
        halves = [state.pop(f"{prefix}upper"), state.pop(f"{prefix}lower")]
        state[f"{prefix}weight"] = torch.cat(halves)

    layer.register_state_dict_post_hook(split)
    layer.register_load_state_dict_pre_hook(join)
    return layer


class Centering(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.means = []

    def forward(self, batch):
        self.means.append(batch.mean(0))
        return batch - torch.stack(self.means).mean(0)

    def get_extra_state(self):
        return {"means": self.means}

    def set_extra_state(self, state):
        self.means = list(state["means"])


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 3, sparse=True)

    def forward(self, batch):
        return self.table((batch.abs() * 3).long().clamp(max=9)).mean(1)


class Mixing(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.register_buffer("links", (torch.rand(8, 8) > 0.6).float().to_sparse())

    def forward(self, batch):
        assert self.links.is_coalesced()
        return self.links @ batch


def int8_weights():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := layers(), Int8WeightOnlyConfig(), lambda _, name: name == "0")
    model[0].requires_grad_(False)
    return model


def bitsandbytes_layer(name, **options):
    import bitsandbytes

    def change(_):
        kind = getattr(bitsandbytes.nn, name)
        return kind(WIDTH, WIDTH, **options).to("cpu").requires_grad_(False)

    return first_layer(change)()


def lora():
    import peft

    return peft.get_peft_model(layers(), peft.LoraConfig(target_modules=["0"], lora_dropout=0.2))


def optimizer_from(module, name, **options):
    def make(parameters, lr):
        return getattr(__import__(module, fromlist=[name]), name)(parameters, lr=lr, **options)

    return make


def accelerated(parameters, lr):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(optim.AdamW(parameters, lr))


def grouped(parameters, lr):
    return optim.AdamW([{"params": parameters[:2], "lr": 0.1}, {"params": parameters[2:]}], lr)


def named():
    model = layers()
    return Job(model, optim.Adam(model.named_parameters()))


def scheduled(_, optimizer):
    stages = [lr_scheduler.LambdaLR(optimizer, lambda n: n / 2), lr_scheduler.StepLR(optimizer, 1)]
    return lr_scheduler.SequentialLR(optimizer, stages, [2])


def warming_up(_, optimizer):
    from transformers import get_linear_schedule_with_warmup

    return get_linear_schedule_with_warmup(optimizer, 2, 10)


_OPTIMIZERS = "Adadelta Adafactor Adagrad Adam Adamax ASGD LBFGS NAdam RAdam RMSprop Rprop"
JOBS = {name: job(make_optimizer=getattr(optim, name)) for name in _OPTIMIZERS.split()} | {
    "SGD": job(make_optimizer=optim.SGD),
    "SGD with momentum": job(make_optimizer=partial(optim.SGD, momentum=0.9)),
    "fused AdamW": job(make_optimizer=partial(optim.AdamW, fused=True, amsgrad=True)),
    "Muon": job(partial(nn.Linear, WIDTH, 3, bias=False), optim.Muon),
    "SparseAdam": job(Lookup, optim.SparseAdam),
    "sparse momentum": job(Lookup, partial(optim.SGD, momentum=0.9)),
    "NAdam in bfloat16": job(in_bfloat16, optim.NAdam),
    "float32 state in bfloat16": job(
        in_bfloat16, optimizer_from("transformers", "Adafactor", relative_step=False)
    ),
    "torchao's 8-bit AdamW": job(make_optimizer=optimizer_from("torchao.optim", "AdamW8bit")),
    "torchao's 4-bit AdamW": job(make_optimizer=optimizer_from("torchao.optim", "AdamW4bit")),
    "bitsandbytes' AdamW": job(make_optimizer=optimizer_from("bitsandbytes.optim", "AdamW8bit")),
    "accelerate's optimizer": job(make_optimizer=accelerated),
    "groups and schedulers": job(make_optimizer=grouped, scheduler=scheduled),
    "transformers' schedule": job(scheduler=warming_up),
    "named parameters": named,
    "averaged model": job(average=lambda model, _: swa_utils.AveragedModel(model)),
    "tied weights": job(tied),
    "compiled": job(lambda: torch.compile(layers(), backend="eager")),
    "a compiled layer": job(first_layer(partial(torch.compile, backend="eager"))),
    "recomputed": job(first_layer(recomputed)),
    "DataParallel": job(lambda: nn.DataParallel(layers())),
    "scripted": job(lambda: torch.jit.script(layers())),
    "lazy": job(lazy),
    "quantization-aware": job(quantization_aware),
    "weight_norm": job(first_layer(parametrizations.weight_norm)),
    "spectral_norm": job(first_layer(parametrizations.spectral_norm)),
    "orthogonal": job(first_layer(parametrizations.orthogonal)),
    "old weight_norm": job(first_layer(nn.utils.weight_norm)),
    "old spectral_norm": job(first_layer(nn.utils.spectral_norm)),
    "pruned": job(first_layer(partial(prune.random_unstructured, name="weight", amount=0.5))),
    "a transposing load": job(first_layer(Transposing)),
    "hooks that split and join": job(first_layer(halved)),
    "extra state": job(first_layer(Centering)),
    "a sparse buffer": job(first_layer(Mixing)),
    "torchao's int8 weights": job(int8_weights),
    "4-bit weights": job(partial(bitsandbytes_layer, "Linear4bit", compress_statistics=False)),
    "8-bit weights": job(partial(bitsandbytes_layer, "Linear8bitLt", has_fp16_weights=False)),
    "LoRA": job(lora),
}
