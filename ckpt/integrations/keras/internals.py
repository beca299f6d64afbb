"""All that the Keras callback takes from Keras's private names.

Keras shows a callback neither the other callbacks nor the data, so both come from `fit`'s frame.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from types import FrameType
from typing import Any

import keras
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.random import seed_generator
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

from ckpt.errors import UnimplementedError

#: The first and the last batch of one execution, and the iterator that it reads them from.
Execution = tuple[int, int, Any]

_LOCALS = {
    *("self", "epoch_iterator", "callbacks", "initial_epoch", "epochs", "batch_size"),
    *("validation_data", "validation_batch_size", "validation_steps", "validation_freq"),
}
#: What Keras's own callbacks carry from one epoch to the next.
_CALLBACK_STATE = {
    keras.callbacks.EarlyStopping: ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: (
        "best",
        "_batches_seen_since_last_saving",
        "_last_batch_seen",
    ),
    keras.callbacks.CSVLogger: ("keys",),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}


class Data:
    """The training or the validation data, as Keras goes through it in passes."""

    def __init__(self, iterator: Any, model: Any) -> None:
        self._iterator, self._adapter = iterator, iterator.data_adapter
        self._backend = keras.backend.backend()
        #: None for data of unknown length, which Keras then estimates one too high.
        self.batches_in_pass: int | None = iterator.num_batches
        #: Whether a pass may end before the data does.
        self.stops_short = bool(iterator.steps_per_epoch)
        #: Whether its order goes by the number of the pass alone.
        self.is_arrays = isinstance(self._adapter, ArrayDataAdapter)
        #: Whether a thread makes the batches before they are asked for.
        self.reads_ahead = not self.is_arrays and (
            self._backend == "tensorflow"
            or isinstance(self._adapter, TFDatasetAdapter)
            or getattr(self._adapter, "enqueuer", None) is not None
        )
        makers = type(model).make_train_function, type(model).make_test_function
        is_keras_own = all(each.__module__.startswith("keras.") for each in makers)
        self._takes_any_iterator = is_keras_own or self._backend != "tensorflow"

    @property
    def layout(self) -> dict[str, int | None]:
        """What a place in a pass depends on."""
        return {
            "batch_size": getattr(self._adapter, "_batch_size", None),
            "steps_per_epoch": self.batches_in_pass,
            "steps_per_execution": self._iterator.steps_per_execution,
        }

    def pass_through(self, each_pass: Callable[[Iterator[Execution]], Iterator[Execution]]) -> None:
        """Have each pass's executions go through a generator, which runs between them."""
        executions = self._iterator._enumerate_iterator
        self._iterator._enumerate_iterator = lambda: each_pass(executions())

    def before_turns(self, tell: Callable[[bool], None]) -> None:
        """Tell whenever the data may shuffle itself, and whether that is as a pass begins."""

        def told(is_beginning: bool, turn: Callable[[], Any]) -> Any:
            tell(is_beginning)
            return turn()

        self._adapter.on_epoch_begin = partial(told, True, self._adapter.on_epoch_begin)
        self._adapter.on_epoch_end = partial(told, False, self._adapter.on_epoch_end)
        if self.stops_short:  # then it starts anew at the end of some pass
            self._iterator._get_iterator = partial(told, False, self._iterator._get_iterator)

    def showing_first(self, iterator: Iterator[Any], show: Callable[[Any], None]) -> Iterator[Any]:
        def shown(batch: Any) -> Any:
            show(batch)
            return batch

        first = map(shown, islice(iterator, 1))
        if self._backend != "tensorflow":
            return chain(first, iterator)
        # On TensorFlow, Keras knows the end of the data only by TensorFlow's own iterator.
        is_read = self._takes_any_iterator and (batches := list(first))
        return chain(batches, iterator) if is_read else iterator

    def stand_in(self, first: int) -> Iterator[Any] | None:
        """As many items as are left from this batch on, if the next pass starts anew."""
        is_whole = self.batches_in_pass and not self.stops_short
        return iter(range(first, self.batches_in_pass or 0)) if is_whole else None

    def read(self, iterator: Iterator[Any]) -> bool:
        """Read the batches of one execution, which JAX is given as one. False if there is none."""
        count = 1 if self._backend == "jax" else self._iterator.steps_per_execution
        return sum(1 for _ in islice(iterator, count)) > 0

    def read_pass(self) -> None:
        """Keras's loop, without the model. On PyTorch it gets the batches, and no iterator."""
        with self._iterator.catch_stop_iteration():
            for _, _, iterator in self._iterator:
                if not isinstance(iterator, list) and not self.read(iterator):
                    raise StopIteration


class Fit:
    """The call of `fit` that is running."""

    def __init__(self) -> None:
        if (found := next(_fits(sys._getframe()), None)) is None:
            raise UnimplementedError(
                "ManagerCheckpoint works only in Keras's own fit(), of a version that it knows; "
                "in another loop, call the manager's save and restore"
            )
        self._given, self._model = dict(found), found["self"]
        self._iterator = found["epoch_iterator"]
        self.data = Data(self._iterator, self._model)
        self.first_epoch, self.epochs = found["initial_epoch"], found["epochs"]
        #: The list that Keras goes through, even now.
        self.callbacks: list[Any] = found["callbacks"].callbacks
        self.validates = found["validation_data"] is not None

    def is_running_at(self, frame: FrameType | None) -> bool:
        return any(each["epoch_iterator"] is self._iterator for each in _fits(frame))

    def validation(self) -> Data | None:
        """None until the first validation."""
        iterator = getattr(self._model, "_eval_epoch_iterator", None)
        return None if iterator is None else Data(iterator, self._model)

    def begin_validation(self, epoch: int) -> Data | None:
        """Do to the validation data what `fit` does before it reads any, if it would now."""
        given, model = self._given, self._model
        if not (self.validates and model._should_eval(epoch, given["validation_freq"])):
            return None
        if model._eval_epoch_iterator is None:
            is_tensorflow = keras.backend.backend() == "tensorflow"
            model._eval_epoch_iterator = type(self._iterator)(
                x=given["val_x"],
                y=given["val_y"],
                sample_weight=given["val_sample_weight"],
                batch_size=given["validation_batch_size"] or given["batch_size"],
                steps_per_epoch=given["validation_steps"],
                steps_per_execution=model.steps_per_execution,
                **({"distribute_strategy": model.distribute_strategy} if is_tensorflow else {}),
            )
        model._eval_epoch_iterator.reset()
        return self.validation()

    def put_off_last_swap(self) -> None:
        """In the last epoch `SwapEMAWeights` would drop the trained weights before their save."""
        for each in self._swappers():
            each.set_params(each.params | {"epochs": 0})

    def end_last_swap(self) -> None:
        for each in self._swappers():
            if each._ema_weights_in_model:
                each._finalize_ema_values()

    def _swappers(self) -> list[Any]:
        kind = keras.callbacks.SwapEMAWeights
        return [each for each in self.callbacks if isinstance(each, kind) and each.swap_on_epoch]

    def build(self) -> None:
        """Make the weights and metrics, which on TensorFlow the first batch would.

        The restore builds the optimizer if it was in use. It also says so if weights are lacking,
        which a model that has a `train_step` and no `call` need not be.
        """
        if keras.backend.backend() != "tensorflow":
            return
        model = self._model
        optimizer, vars(model)["optimizer"] = model.optimizer, None
        try:
            with model.distribute_strategy.scope(), suppress(RuntimeError, ValueError):
                model._symbolic_build(data_batch=self._iterator._distributed_dataset.element_spec)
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
