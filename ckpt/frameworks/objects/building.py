"""Having the objects of TensorFlow and Keras make their variables, or tell when they have.

Like `tracking.py`, which says what they hold, this takes private names.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any

from ckpt.frameworks.objects.tracking import (
    MODEL,
    V1,
    WAITING,
    Waiting,
    counts_products,
    is_unbuilt,
    optimizer_names,
    slot_identifier,
    unwrapped,
)
from ckpt.frameworks.tensorflow import is_a

_ON_BUILD, _UNORDERED = "_ckpt_on_build", "_ckpt_unordered"


def make_slots(optimizer: Any, weights: list[Any]) -> None:
    """Build a legacy optimizer. Its first step tells the order that the weights are meant in."""
    names, attributes = optimizer_names(optimizer), vars(optimizer)
    assert names is not None
    _build(optimizer, weights)

    def put_in_order(var_list: list[Any]) -> None:
        for slots in optimizer._slots.values() if is_a(optimizer, V1) else [optimizer._slots]:
            for key in filter(slots.__contains__, map(slot_identifier, var_list)):
                slots[key] = slots.pop(key)
        attributes.pop(_UNORDERED, None)

    attributes[_UNORDERED] = True
    _before_next(optimizer, names.build, put_in_order)


def is_unordered(optimizer: Any) -> bool:
    return _UNORDERED in vars(optimizer)


def settle(holder: Any) -> None:
    """Have an object that computes with copies of its variables make them again."""
    if is_a(holder, "keras.Normalization", "tf_keras.Normalization"):
        holder.finalize_state()
    elif counts_products(holder):

        def count_products(*_: Any) -> None:
            if sys.modules["tensorflow"].executing_eagerly():  # a traced function does not count
                holder._u_product_counter = int(holder.iterations) + 1

        _before_next(holder, "update_step", count_products)


def unbuilt_optimizer(model: Any) -> Any:
    """The optimizer of a compiled model, if the model could build it now."""
    is_model = is_a(model, MODEL, "tf_keras.Model")
    optimizer = unwrapped(vars(model).get("optimizer")) if is_model else None
    is_ready = optimizer_names(optimizer) and is_unbuilt(optimizer) and model.built
    return optimizer if is_ready and model.trainable_variables else None


def build_optimizer(model: Any) -> None:
    _build(optimizer := unwrapped(model.optimizer), model.trainable_variables)
    if counts_products(optimizer):  # to build it in the first step would trace that twice
        optimizer._u_product_counter += len(model.trainable_variables)


def _build(optimizer: Any, weights: list[Any]) -> None:
    names = optimizer_names(optimizer)
    assert names is not None
    stop_waiting(optimizer)
    strategy = vars(optimizer).get("_distribution_strategy")
    with strategy.scope() if strategy else nullcontext():
        getattr(optimizer, names.build)(weights)


def stop_waiting(optimizer: Any) -> None:
    vars(optimizer).pop(WAITING, None)
    if _ON_BUILD in vars(optimizer):
        vars(optimizer)[_ON_BUILD] = None


def wait_for_build(optimizer: Any, arrays: list[Waiting], then: Callable[[], None]) -> None:
    vars(optimizer)[WAITING] = arrays
    after_build(optimizer, then)


def after_build(holder: Any, then: Callable[[], None]) -> None:
    """Call `then` once a layer or an optimizer has made its variables. The last such call wins."""
    method = names.build if (names := optimizer_names(holder)) else "build"
    attributes, build = vars(holder), getattr(holder, method)
    is_wrapped = method in attributes  # Keras wraps a layer's method itself

    @wraps(build)
    def build_and_tell(*arguments: Any, **named: Any) -> Any:
        result = build(*arguments, **named)
        if is_wrapped:
            attributes[method] = build
        else:
            attributes.pop(method, None)
        if waiter := attributes.pop(_ON_BUILD, None):
            waiter()
        return result

    if _ON_BUILD not in attributes:
        attributes[method] = build_and_tell
    attributes[_ON_BUILD] = then


def _before_next(holder: Any, method: str, first: Callable[..., None]) -> None:
    attributes, call = vars(holder), getattr(holder, method)
    shadowed = {method: call} if method in attributes else {}

    def call_once(*arguments: Any) -> Any:
        attributes.pop(method, None)
        attributes.update(shadowed)
        first(*arguments)
        return call(*arguments)

    attributes[method] = call_once


def awaits_build(holder: Any) -> bool:
    return vars(holder).get(_ON_BUILD) is not None


def when_attached(holder: Any, name: str, then: Callable[[Any], None]) -> None:
    """Call `then` with the child that a TensorFlow object gains under a name."""
    if not is_a(holder, "tensorflow.Trackable"):
        return
    holder._maybe_initialize_trackable()
    holder._deferred_dependencies[name] = [
        SimpleNamespace(
            restore=then, checkpoint=SimpleNamespace(restore_uid=0), is_simple_variable=bool
        )
    ]
