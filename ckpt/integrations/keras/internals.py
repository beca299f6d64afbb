"""All that the Keras callback takes from Keras's private names.

Keras shows a callback neither the other callbacks nor the data, so both come from `fit`'s frame.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

import keras
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.random import seed_generator

from ckpt.errors import UnimplementedError

#: The first and the last batch of one execution, and the iterator that it reads them from.
Execution = tuple[int, int, Any]

_LOCALS = {"epoch_iterator", "callbacks", "initial_epoch", "epochs", "validation_data"}
#: What Keras's own callbacks carry from one epoch to the next.
_CALLBACK_STATE = {
    keras.callbacks.EarlyStopping: ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}


class Fit:
    """The call of `fit` that is running."""

    def __init__(self) -> None:
        if (found := next(_fits(sys._getframe()), None)) is None:
            raise UnimplementedError(
                "ManagerCheckpoint works only in Keras's own fit(), of a version that it knows; "
                "in another loop, call the manager's save and restore"
            )
        self._data = found["epoch_iterator"]
        self.first_epoch, self.epochs = found["initial_epoch"], found["epochs"]
        #: The list that Keras goes through, even now.
        self.callbacks: list[Any] = found["callbacks"].callbacks
        self.validates = found["validation_data"] is not None
        #: None for data of unknown length, which Keras then estimates one too high.
        self.batches_in_epoch: int | None = self._data.num_batches
        self._executions = self._data._enumerate_iterator

    def is_running_at(self, frame: FrameType | None) -> bool:
        return any(each["epoch_iterator"] is self._data for each in _fits(frame))

    def pass_through(self, epoch: Callable[[Iterator[Execution]], Iterator[Execution]]) -> None:
        """Have each epoch's executions go through a generator, which runs between them."""
        self._data._enumerate_iterator = lambda: epoch(self._executions())

    def skip(self, iterator: Iterator[Any]) -> None:
        """Read the batches of one execution, which JAX is given as one."""
        is_joined = keras.backend.backend() == "jax"
        for _ in range(1 if is_joined else self._data.steps_per_execution):
            next(iterator)

    def skip_epoch(self) -> None:
        """Move the data on, which shuffles it. An epoch that starts anew need not be read."""
        is_read = self._data.steps_per_epoch or not self.batches_in_epoch
        with self._data.catch_stop_iteration():
            for first, _, iterator in self._executions():
                if is_read:
                    self.skip(iterator)
                elif not first:
                    next(iterator)

    def build(self, model: Any) -> None:
        """Make the weights and metrics, which on TensorFlow the first batch would.

        The restore builds the optimizer if it was in use. It also says so if weights are lacking,
        which a model that has a `train_step` and no `call` need not be.
        """
        if keras.backend.backend() != "tensorflow":
            return
        optimizer, vars(model)["optimizer"] = model.optimizer, None
        try:
            with model.distribute_strategy.scope(), suppress(RuntimeError, ValueError):
                model._symbolic_build(data_batch=self._data._distributed_dataset.element_spec)
        finally:
            vars(model)["optimizer"] = optimizer


def start_at(model: Any, epoch: int | None) -> None:
    model._initial_epoch = epoch


def state_names(callback: object) -> tuple[str, ...]:
    return next(
        (names for kind, names in _CALLBACK_STATE.items() if isinstance(callback, kind)), ()
    )


def global_seeds(*, create: bool) -> Any:
    """The variable that unseeded random operations draw from. To create it draws a number."""
    if create or get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR):
        return seed_generator.global_seed_generator().state
    return None


def _fits(frame: FrameType | None) -> Iterator[dict[str, Any]]:
    """The local variables of each `fit` on the stack."""
    while frame:
        if frame.f_code.co_name == "fit" and frame.f_locals.keys() >= _LOCALS:
            yield frame.f_locals
        frame = frame.f_back
