"""The forms for the types of the standard library and NumPy. Their names are stored in files."""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import enum
import fractions
import pathlib
import random
import types
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np

from ckpt.core.dtypes import BY_NAME
from ckpt.frameworks.objects.configs import CONFIG, Config, list_config_form
from ckpt.frameworks.objects.form import Accessed, Conversion, Form


class EnumForm(Form):
    def name(self, value: enum.Enum) -> str:
        return f"enum:{_full_name(type(value))}"

    def content(self, value: enum.Enum) -> Any:
        return value.value

    def rebuilt(self, value: enum.Enum, content: Any) -> enum.Enum:
        return type(value)(content)


def enum_named(name: str) -> type[enum.Enum] | None:
    """The enum of this name, if the program has defined it: a file must never cause an import."""
    return next((kind for kind in _subclasses(enum.Enum) if _full_name(kind) == name), None)


def _subclasses(base: type[enum.Enum]) -> Iterator[type[enum.Enum]]:
    """The latest first, as a notebook may define a class many times."""
    for kind in reversed(base.__subclasses__()):
        yield kind
        yield from _subclasses(kind)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _in_order(items: Any) -> list[Any]:
    """A set's items in order, so that equal sets give equal files."""
    return sorted(items) if set(map(type, items)) == {int} else sorted(items, key=repr)


def _dtype_text(spec: Any) -> str:
    dtype = np.dtype(spec)
    if dtype.names or dtype.subdtype:
        raise TypeError(f"the dtype {dtype} has fields or a shape; save its `descr`")
    return str(dtype)


def _dtype_named(text: str) -> np.dtype[Any]:
    known = BY_NAME.get(text)  # NumPy knows bfloat16 and the like only once they are imported
    return known.dtype if known else np.dtype(text)


def _deque_from(state: dict[str, Any]) -> collections.deque[Any]:
    if not isinstance(state["items"], list):
        raise TypeError("its items are not a list")
    return collections.deque(state["items"], state["maxlen"])


def _fraction_from(ratio: tuple[int, int]) -> fractions.Fraction:
    numerator, denominator = ratio  # one argument could be text, such as "1e999999999"
    return fractions.Fraction(numerator, denominator)


def _set_generator(generator: np.random.Generator, state: Any) -> None:
    generator.bit_generator.state = state


DTYPE = Conversion("dtype", _dtype_text, _dtype_named)

FORMS: dict[type, Form] = {
    enum.Enum: EnumForm(),
    set: Conversion("set", _in_order, set),
    frozenset: Conversion("frozenset", _in_order, frozenset),
    collections.Counter: Conversion("counter", dict, collections.Counter),
    collections.deque: Conversion(
        "deque",
        lambda queue: {"items": list(queue), "maxlen": queue.maxlen},
        _deque_from,
    ),
    range: Conversion("range", lambda r: (r.start, r.stop, r.step), lambda ends: range(*ends)),
    slice: Conversion("slice", lambda s: (s.start, s.stop, s.step), lambda ends: slice(*ends)),
    pathlib.Path: Conversion("path", str, pathlib.Path),
    pathlib.PurePosixPath: Conversion("posix_path", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: Conversion("windows_path", str, pathlib.PureWindowsPath),
    datetime.datetime: Conversion(
        "datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat
    ),
    datetime.date: Conversion("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: Conversion("time", datetime.time.isoformat, datetime.time.fromisoformat),
    datetime.timedelta: Conversion(
        "timedelta",
        lambda span: (span.days, span.seconds, span.microseconds),
        lambda parts: datetime.timedelta(*parts),
    ),
    decimal.Decimal: Conversion("decimal", str, decimal.Decimal),
    fractions.Fraction: Conversion("fraction", fractions.Fraction.as_integer_ratio, _fraction_from),
    uuid.UUID: Conversion("uuid", str, uuid.UUID),
    argparse.Namespace: Conversion("arguments", vars, lambda state: argparse.Namespace(**state)),
    types.SimpleNamespace: Conversion(
        "namespace", vars, lambda state: types.SimpleNamespace(**state)
    ),
    np.dtype: DTYPE,
    Config: CONFIG,
    random.Random: Accessed(random.Random.getstate, random.Random.setstate),
    np.random.Generator: Accessed(lambda generator: generator.bit_generator.state, _set_generator),
    np.random.RandomState: Accessed(
        lambda generator: generator.get_state(legacy=False), np.random.RandomState.set_state
    ),
}
BY_TYPE_NAME = {form.type_name: form for form in FORMS.values() if isinstance(form, Conversion)}


def standard_form(value: object) -> Form | None:
    if isinstance(value, type):  # `np.float32` and `jnp.float32` are classes
        is_dtype = issubclass(value, np.generic) or isinstance(getattr(value, "dtype", 0), np.dtype)
        return DTYPE if is_dtype else None
    known = (FORMS[base] for base in type(value).__mro__ if base in FORMS)
    return next(known, None) or list_config_form(value)
