"""What a step holds of a `Trainer`'s modules: all but their base, which the program loads itself.

The base is the frozen part of a PEFT model, and of any other module of the trainer's, such as a
reference model. A step has only its digests. A tensor that changes leaves the base for good.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from ckpt.converting.counterparts import ADAPTER_PART
from ckpt.converting.release import UNUSED_COPY
from ckpt.core.keys import some
from ckpt.errors import FailedPreconditionError
from ckpt.frameworks.groups.torch import TorchGroup
from ckpt.integrations.transformers import internals
from ckpt.integrations.transformers.position import digest_of_tensors

#: A list of modules is short, and a list of examples is not to be searched.
_MOST_LISTED = 64


class Weights:
    """Every rank makes each call. A tensor's name is its key in a step."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        #: The names that the first rank would have in the base.
        self._loadable = set[str]()
        #: The digest of each tensor of the base, and a sample of this rank's part of it.
        self.base: dict[str, str] = {}
        self._samples: dict[str, str] = {}
        self._has_begun = False

    def survey(self) -> None:
        """FSDP has yet to replace the parameters, which tell where they are from."""
        own, self._has_begun = set(_loadable(self._trainer)), False
        self._loadable = TorchGroup(None).agree(lambda: own, lambda each: each[0])

    def begin(self) -> None:
        """A resumed run has its step's base by now."""
        if self._has_begun:
            return
        tensors = _tensors(self._trainer)
        self._take_as_base(self._digests(sorted(self._loadable & tensors.keys()), tensors), tensors)

    def require(self, base: Mapping[str, str], where: str) -> None:
        """Go on with a step's base, if this is the same."""
        self.drop_changed()
        tensors = _tensors(self._trainer)
        unknown = sorted(base.keys() & tensors.keys() - self.base.keys())
        now = self.base | self._digests(unknown, tensors)
        other = [name for name, digest in base.items() if now.get(name) != digest]
        if other and self._has_begun and {*other} <= {*unknown}:
            raise FailedPreconditionError(
                f"{where} lacks {some(other)}, which the run changed only later. All steps are "
                "safe: set load_best_model_at_end=False to end with the last, or restore this one "
                "into a newly loaded model with strict=False"
            )
        if other:
            raise FailedPreconditionError(
                f"{where} holds what was trained on another base model, which differs in "
                f"{some(other)}. Load the same base in the same dtype, after the same seed if any "
                "of it starts at random; to start afresh, use a new folder"
            )
        self._take_as_base(base, tensors)

    def drop_changed(self) -> None:
        """Another module that changes does so as a whole, if too slowly for a sample to show."""
        if not self.base:
            return
        tensors = _tensors(self._trainer)

        def look() -> set[str]:
            names = (n for n in self.base if n in tensors and not _trains(n, tensors[n]))
            return self.base.keys() - {n for n in names if _sample(tensors[n]) == self._samples[n]}

        changed = TorchGroup(None).agree(look, lambda each: set[str]().union(*each))
        moving = {_owner_of(name) for name in changed} - {"model"}
        kept = (n for n in self.base if n not in changed and _owner_of(n) not in moving)
        self.base = {name: self.base[name] for name in kept}

    def state(self, *, whole: bool) -> dict[str, Any]:
        """The live objects, for the manager to save or restore. `whole` is more than the model."""
        trainer, model = self._trainer, _model_of(self._trainer)
        held = {name: each for name, each in _tensors(trainer).items() if name not in self.base}
        has_base = any(_owner_of(name) == "model" for name in self.base)
        state = {"model": _module_of(held, "model") if has_base else model}
        if not whole:
            return state
        state |= {"optimizer": _unwrapped(trainer.optimizer), "scheduler": trainer.lr_scheduler}
        if loose := self._loose(trainer.optimizer):
            state["other_parameters"] = loose
        if trainer.accelerator.scaler is not None:
            state["scaler"] = trainer.accelerator.scaler
        others = {owner: _module_of(held, owner) for owner in sorted({*map(_owner_of, held)})}
        others.pop("model", None)
        return state | others | _other_optimizers(trainer)

    def loose_gradients(self) -> list[Any]:
        """The trainer clears only the model's gradients, so these last from step to step."""
        loose = self._loose(*_optimizers(self._trainer))
        return [None if each.grad is None else each.grad.cpu() for each in loose]

    def set_loose_gradients(self, gradients: list[Any]) -> None:
        loose = self._loose(*_optimizers(self._trainer))
        for each, gradient in zip(loose, gradients, strict=False):
            each.grad = None if gradient is None else gradient.to(each.device)

    def _loose(self, *optimizers: Any) -> list[Any]:
        """The parameters that train outside the model, such as a loss's."""
        own = set(_model_of(self._trainer).parameters())
        return [each for each in chain(*map(_parameters_of, optimizers)) if each not in own]

    def _take_as_base(self, base: Mapping[str, str], tensors: Mapping[str, Any]) -> None:
        self.base, self._samples = dict(base), {name: _sample(tensors[name]) for name in base}
        self._has_begun = True

    def _digests(self, names: list[str], tensors: Mapping[str, Any]) -> dict[str, str]:
        """Shards are gathered, a tensor at a time, so the number of ranks makes no difference."""
        group = TorchGroup(None)

        def digest(tensor: Any) -> str:
            if hasattr(tensor, "full_tensor"):
                tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
            return "" if group.rank else digest_of_tensors(_stored(tensor))

        return group.agree(lambda: {n: digest(tensors[n]) for n in names}, lambda each: each[0])


def _loadable(trainer: Any) -> Iterator[str]:
    """The names of the tensors that no optimizer changes, and that a new process has again."""
    model, tensors = _model_of(trainer), _tensors(trainer)
    is_peft = any(hasattr(module, "peft_config") for module in model.modules())
    trained = {*chain(*map(_parameters_of, _optimizers(trainer)))} - {*model.parameters()}
    trained |= {each for each in model.parameters() if each.requires_grad}
    trained |= _saved_embeddings(model) if is_peft else set(model.parameters())
    buffers = {name for name, each in tensors.items() if not isinstance(each, torch.nn.Parameter)}
    # GPTQ and its like keep a layer's codes and scales as buffers.
    codes = (n for n in buffers if tensors[n].ndim > 1 and not tensors[n].is_floating_point())
    quantized = {name.rpartition(".")[0] for name in codes if name.endswith("weight")}
    size = sum(each.numel() for each in model.parameters())
    for owner in {*map(_owner_of, tensors)} - (set() if is_peft else {"model"}):
        frozen = {
            name: each
            for name, each in tensors.items()
            if _owner_of(name) == owner and each not in trained
            if not (owner == "model" and ADAPTER_PART.search(name))
            if name not in buffers or name.rpartition(".")[0] in quantized
        }
        # What from_pretrained did not load may be random, but not if it never loaded the module.
        fresh = {n for n in frozen.keys() - buffers if not internals.was_loaded(frozen[n])}
        if sum(frozen[name].numel() for name in fresh) > size / 4:
            fresh = {name for name in fresh if UNUSED_COPY in name}  # of a head, say
        yield from frozen.keys() - fresh


def _trains(name: str, tensor: Any) -> bool:
    """A teacher's parameters often ask for gradients that they never get."""
    return _owner_of(name) == "model" and bool(tensor.requires_grad)


def _saved_embeddings(model: Any) -> set[Any]:
    """As PEFT does, keep the embeddings if they are resized, and those that an adapter targets."""
    saved = set()
    for each in model.modules():
        if hasattr(each, "get_output_embeddings") and hasattr(each, "peft_config"):
            try:
                layers = [each.get_input_embeddings(), each.get_output_embeddings()]
            except (AttributeError, NotImplementedError):
                continue
            is_resized = _may_be_resized(each.config)
            for layer in layers:
                if isinstance(layer, torch.nn.Module) and (is_resized or _is_targeted(layer)):
                    saved.update(layer.parameters())
    return saved


def _is_targeted(layer: Any) -> bool:
    return isinstance(getattr(layer, "base_layer", None), torch.nn.Linear | torch.nn.Embedding)


def _may_be_resized(config: Any) -> bool:
    """The base's own config is in its folder, or in the Hub's cache. The Hub is never asked."""

    def size(config: Any) -> Any:
        return getattr(config.get_text_config(), "vocab_size", None)

    if not getattr(config, "name_or_path", None) or not size(config):
        return False
    options = {"local_files_only": True, "revision": getattr(config, "_commit_hash", None)}
    try:
        stored = type(config).get_config_dict(config.name_or_path, **options)[0]
        return not stored or bool(size(type(config).from_dict(stored)) != size(config))
    except (OSError, ValueError):
        return True


def _model_of(trainer: Any, module: Any = None) -> Any:
    """An evaluation leaves FSDP with gathered copies in place of the parameters that train."""
    module = trainer.model if module is None else module
    if trainer.is_fsdp_enabled:
        from torch.distributed.fsdp import FSDPModule

        for each in module.modules():
            if isinstance(each, FSDPModule):
                each.reshard()
    return trainer.accelerator.unwrap_model(module, keep_torch_compile=False)


def _tensors(trainer: Any) -> dict[str, Any]:
    """Those of the model, and what the trainer's other modules have besides."""
    model = _model_of(trainer)
    tensors = {f"model/{name}": each for name, each in _tensors_of(model).items()}
    known = {*model.parameters(), *model.buffers(), *_parameters_of(trainer.optimizer)}
    for owner, module in _attributes(trainer, torch.nn.Module):
        if module is not trainer.model and module is not trainer.model_wrapped:
            own = _tensors_of(_model_of(trainer, module))
            tensors |= {f"{owner}/{name}": each for name, each in own.items() if each not in known}
            known.update(own.values())
    return tensors


def _tensors_of(model: Any) -> dict[str, Any]:
    """A model's state, without what is made only for `state_dict`, such as a quantizer's notes."""
    own = {*map(id, model.parameters()), *map(id, model.buffers())}
    return {n: each for n, each in model.state_dict(keep_vars=True).items() if id(each) in own}


def _attributes(trainer: Any, kinds: Any) -> Iterator[tuple[str, Any]]:
    """The trainer's attributes of these kinds, also within a list or a dict, by their keys."""
    for name, value in sorted(vars(trainer).items()):
        members: Iterable[tuple[Any, Any]] = ()
        if isinstance(value, kinds):
            yield f"self.{name}", value
        elif type(value) in (list, tuple, dict):
            members = value.items() if isinstance(value, dict) else enumerate(value)
        for place, (_, each) in enumerate(islice(members, _MOST_LISTED)):
            if isinstance(each, kinds):
                yield f"self.{name}.{place}", each


def _optimizers(trainer: Any) -> list[Any]:
    return [trainer.optimizer, *_other_optimizers(trainer).values()]


def _other_optimizers(trainer: Any) -> dict[str, Any]:
    """With their schedulers."""
    kinds = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
    found = {name: _unwrapped(each) for name, each in _attributes(trainer, kinds)}
    main = _unwrapped(trainer.optimizer), trainer.lr_scheduler
    return {name: each for name, each in found.items() if each not in main}


def _unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def _owner_of(name: str) -> str:
    return name.partition("/")[0]


def _module_of(tensors: Mapping[str, Any], owner: str) -> Any:
    """A module that has some of another's parameters and buffers themselves, by the same names."""
    top = torch.nn.Module()
    for name, tensor in tensors.items():
        if _owner_of(name) == owner:
            module, (*path, last) = top, name.partition("/")[2].split(".")
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, torch.nn.Module())
                module = getattr(module, part)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            (module.register_parameter if is_parameter else module.register_buffer)(last, tensor)
    return top


def _stored(tensor: Any) -> list[Any]:
    """The plain tensors behind one: a DTensor's shard, or a quantized weight's codes and scales."""
    if not hasattr(tensor, "__tensor_flatten__"):
        scales = getattr(getattr(tensor, "quant_state", None), "absmax", None)
        return [each.data for each in (tensor, scales) if each is not None and not each.is_meta]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [each for part in parts if isinstance(part, torch.Tensor) for each in _stored(part)]


def _sample(tensor: Any) -> str:
    """Some values of each row and of each column, which is quick enough for every save."""
    samples = []
    for each in _stored(tensor):
        if each.ndim > 1 and each.numel():
            rows = each.flatten(1)
            every = 1 if rows.shape[1] > 1 else 1024  # codes of 4 bits lie in one long column
            each = torch.cat([rows[len(rows) // 2], rows[::every, 0]])
        samples.append(each)
    return digest_of_tensors(samples)
