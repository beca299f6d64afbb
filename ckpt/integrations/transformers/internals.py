"""The private names of transformers that ckpt uses, where its `Trainer` has no public way.

A trainer gets two more base classes, one on each side of its own:

    _Around  ->  the program's subclasses  ->  _Beneath  ->  Trainer

`_Around` hands the calls below to ckpt's callbacks. `_Beneath` leaves out the files that a step
stands for. So the subclasses' own methods still run, and whatever else they write can be kept.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import send_to_device
from transformers import Trainer

from ckpt.integrations.transformers.files import checkpoint_folder, write_state

#: A callback's method for each of the trainer's. Its first argument is the one that it wraps.
WRAPPED = {
    "train": "train",
    "hyperparameter_search": "search",
    "get_resumed_dataloader": "skip_batches",
    "_inner_training_loop": "run_loop",
    "_init_training_state": "find_position",
    "_load_from_checkpoint": "load_model",
    "_load_optimizer_and_scheduler": "load_training",
    "_run_epoch": "run_epoch",
    "_maybe_log_save_evaluate": "end_step",
    "_save_checkpoint": "save",
    "_load_best_model": "load_best",
    "_finalize_training": "finish",
}
MODEL_WRITERS, MODEL_READERS = (
    ("save_model", "_save"),
    ("_load_from_checkpoint", "_load_best_model"),
)
#: What writes each of the other files of a checkpoint, and what reads it.
READER_OF = {
    "_save_optimizer_and_scheduler": "_load_optimizer_and_scheduler",
    "_save_scaler": "_load_scaler",
    "_save_rng_state": "_load_rng_state",
}
#: The callbacks that may upload the trainer's own checkpoints, with the setting that says so.
UPLOADERS = {
    "WandbCallback": ("_log_model", "checkpoint"),
    "MLflowCallback": ("_log_artifacts", True),
    "ClearMLCallback": ("_log_model", True),
    "NeptuneCallback": ("_should_upload_checkpoint", True),
    "FlyteCallback": ("sync_checkpoints", True),
}


class _Around:
    pass


class _Beneath(Trainer):  # type: ignore[misc]
    _ckpt_left_out = frozenset[str]()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.save_model(folder := checkpoint_folder(self), _internal_call=True)
        for name in () if self.args.save_only_model else READER_OF:
            getattr(self, name)(folder)
        if self.args.should_save and _overrides(self, "_save_checkpoint"):
            write_state(self, folder)


def _wrapped(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **settings: Any) -> Any:
        inner = getattr(super(_Around, self), name)
        (callback,) = (each for each in self._ckpt_callbacks if hasattr(each, WRAPPED[name]))
        return getattr(callback, WRAPPED[name])(inner, *arguments, **settings)

    return method


def _optional(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **settings: Any) -> None:
        if name not in self._ckpt_left_out:
            getattr(super(_Beneath, self), name)(*arguments, **settings)

    return method


for _name in WRAPPED:
    setattr(_Around, _name, _wrapped(_name))
for _name in (*MODEL_WRITERS, *MODEL_READERS, *READER_OF):
    setattr(_Beneath, _name, _optional(_name))


def lacking() -> list[str]:
    """The methods that this version does not have, whose wrappers would never be called."""
    names = {*WRAPPED, *MODEL_WRITERS, *READER_OF, *READER_OF.values()}
    return sorted(name for name in names if not hasattr(Trainer, name))


def attach(trainer: Any, *callbacks: Any) -> None:
    if not hasattr(trainer, "_ckpt_callbacks"):
        own = type(trainer)
        bases = (_Around, _Beneath) if own is Trainer else (_Around, own, _Beneath)
        trainer.__class__ = type(own.__name__, bases, {"__module__": own.__module__})
    handler, earlier = trainer.callback_handler, getattr(trainer, "_ckpt_callbacks", ())
    handler.callbacks[:] = [*callbacks, *(cb for cb in handler.callbacks if cb not in earlier)]
    trainer._ckpt_callbacks = callbacks


@contextmanager
def leaving_out_files(trainer: Any) -> Iterator[None]:
    """A file is still written if a subclass reads it without asking `super()`."""
    names = {name for name, reader in READER_OF.items() if not _replaces(trainer, reader)}
    if not has_own_model_files(trainer):
        names.add("save_model")
    elif not any(_replaces(trainer, reader) for reader in MODEL_READERS):
        names.add("_save" if _overrides(trainer, "_save") else "save_model")
    with setting(trainer, "_ckpt_left_out", names | {*MODEL_READERS}):
        yield


def has_own_model_files(trainer: Any) -> bool:
    """The methods of sentence-transformers are known to write and read only the model."""
    methods = (each for n in (*MODEL_WRITERS, *MODEL_READERS) for each in _overrides(trainer, n))
    return any(not each.__module__.startswith("sentence_transformers.") for each in methods)


def _overrides(trainer: Any, name: str) -> list[Any]:
    classes = type(trainer).__mro__
    own = classes[classes.index(_Around) + 1 : classes.index(_Beneath)]
    return [inspect.unwrap(vars(each)[name]) for each in own if name in vars(each)]


def _replaces(trainer: Any, name: str) -> bool:
    return any({"super", name} - {*each.__code__.co_names} for each in _overrides(trainer, name))


@contextmanager
def setting(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def unlogged_loss(trainer: Any) -> tuple[float, int]:
    """The sum of this rank's losses since the last log, and the step of that log."""
    return trainer._tr_loss.item(), trainer._globalstep_last_logged


def set_unlogged_loss(trainer: Any, total: float, since: int) -> None:
    trainer._tr_loss += total
    trainer._globalstep_last_logged = since
    trainer._total_loss_scalar -= total  # `train()` reports the mean of its own steps


def buffered_inputs(trainer: Any) -> dict[str, Any]:
    """TRL's online trainers generate for several steps at once, and count their way through."""
    names = [name for name in vars(trainer) if name.startswith("_buffered_")]
    names += ["_step"] if names and hasattr(trainer, "_step") else []
    return {name: send_to_device(getattr(trainer, name), "cpu") for name in names}


def set_buffered_inputs(trainer: Any, inputs: dict[str, Any]) -> None:
    vars(trainer).update(send_to_device(inputs, trainer.args.device))


def was_loaded(parameter: Any) -> bool:
    """`from_pretrained` marks what it has read, so as to initialize the rest."""
    return getattr(parameter, "_is_hf_initialized", False)


def kept_eval_loaders(trainer: Any) -> list[str | None]:
    """For `get_eval_dataloader`, those that the trainer keeps for their persistent workers."""
    kept = getattr(trainer, "_eval_dataloaders", ())
    if isinstance(trainer.eval_dataset, dict):
        return [name for name in kept if name in trainer.eval_dataset]
    return [None] if kept and trainer.eval_dataset is not None else []


def load_model_now(trainer: Any, folder: str) -> None:
    if not trainer.is_fsdp_enabled:  # which loads once it has sharded
        trainer._load_from_checkpoint(folder)


def save_now(trainer: Any) -> None:
    trainer._save_checkpoint(trainer.model_wrapped, None)
    trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
