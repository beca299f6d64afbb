"""Writing the pickle of a PyTorch file, in the part of protocol 2 that `weights_only` takes.

`pickle.Pickler` imports whatever it names, so it writes only the plain values here.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import Shape
from ckpt.core.source import TensorInfo
from ckpt.formats.torch.storages import STORAGE_CLASSES
from ckpt.storage.reading.plan import c_strides

#: The memo's lower numbers are left to the plain values, each of which starts again at 0.
_FIRST_MEMO = 32


class Placeholder:
    """Stands for a tensor whose values are the whole storage of this key."""

    __slots__ = ("info", "storage")

    def __init__(self, info: TensorInfo, storage: str) -> None:
        self.info, self.storage = info, storage

    @property
    def ndim(self) -> int:
        return len(self.info.shape)


class Numbers:
    """A long list or tuple, which ckpt holds as one array and PyTorch is to get as it was."""

    ndim = 1

    def __init__(self, items: list[Any] | tuple[Any, ...]) -> None:
        self.items = items


class NumpyValue:
    """A scalar or an array that is to stay NumPy's, which `weights_only` refuses."""

    def __init__(self, array: Array) -> None:
        self.array, self.ndim = array, array.ndim


class DictConfig(dict[Any, Any]):
    """OmegaConf's, which `weights_only` refuses here as it does in Lightning's own files."""


class ListConfig(list[Any]):
    """As `DictConfig`."""


class DictConfigClass(str):
    """Stands for that class itself, whatever the text."""


class TorchName(str):
    """Stands for a dtype or a device of PyTorch's, as that prints it."""


@dataclass(eq=False, slots=True)
class Call:
    """Stands for what a class or a function gives for these arguments."""

    module: str
    name: str
    arguments: tuple[Any, ...]


@dataclass(eq=False, slots=True)
class Instance:
    """Stands for an object that is made bare, and then given its state."""

    module: str
    name: str
    state: Any


def pickled(nested: Any) -> bytes:
    """The pickle of dicts, lists and tuples. A dict with attributes becomes an `OrderedDict`."""
    return pickle.PROTO + b"\x02" + _Pickler().value(nested) + pickle.STOP


class _Pickler:
    def __init__(self) -> None:
        self._memo: dict[bytes, bytes] = {}
        self._tensors: dict[tuple[str, Shape], tuple[bytes, bytes]] = {}
        self._objects: dict[Call | Instance, bytes] = {}

    def value(self, value: Any) -> bytes:
        if (kind := type(value)) in (str, int, bool, float):  # the usual cases come first
            return _plain(value)
        if kind is Placeholder:
            return self._tensor(value)
        if kind is dict:
            return self._dict(value)
        if isinstance(value, Call | Instance):
            if value not in self._objects:  # one may stand at thousands of places
                self._objects[value] = self._object(value)
            return self._objects[value]
        if isinstance(value, Numbers):
            return _plain(value.items)
        if isinstance(value, NumpyValue):
            return _plain(value.array[()])
        if isinstance(value, np.ndarray):  # a string or a setting
            return self.value(value.item())
        if isinstance(value, Counter):  # as in the state of `MultiStepLR`
            counter = self._global("collections", "Counter")
            return counter + self._dict(dict(value)) + pickle.TUPLE1 + pickle.REDUCE
        if isinstance(value, TorchName) and value.startswith("torch."):
            return pickle.GLOBAL + f"torch\n{value.removeprefix('torch.')}\n".encode()
        if isinstance(value, TorchName):
            device = self._global("torch", "device")
            return device + _plain(str(value)) + pickle.TUPLE1 + pickle.REDUCE
        if isinstance(value, DictConfigClass):
            return self._global("omegaconf.dictconfig", "DictConfig")
        if isinstance(value, DictConfig | ListConfig):
            name, plain = type(value).__name__, value.copy()
            config = self._global(f"omegaconf.{name.lower()}", name)
            return config + self.value(plain) + pickle.TUPLE1 + pickle.REDUCE
        if isinstance(value, dict):
            return self._dict(value)
        if isinstance(value, list):
            return pickle.EMPTY_LIST + self._marked(value, pickle.APPENDS)
        if isinstance(value, tuple):
            return self._marked(value, pickle.TUPLE)
        # `weights_only` refuses the pickle of empty bytes.
        return _plain(bytearray() if value == b"" else value)

    def _object(self, value: Call | Instance) -> bytes:
        maker = self._global(value.module, value.name)
        if isinstance(value, Call):
            return maker + self.value(value.arguments) + pickle.REDUCE
        return maker + pickle.EMPTY_TUPLE + pickle.NEWOBJ + self.value(value.state) + pickle.BUILD

    def _marked(self, values: Iterable[Any], opcode: bytes) -> bytes:
        return b"".join([pickle.MARK, *map(self.value, values), opcode])

    def _dict(self, value: dict[Any, Any]) -> bytes:
        attributes = getattr(value, "__dict__", None)
        start = self._ordered_dict() if attributes else pickle.EMPTY_DICT
        items = self._marked(chain.from_iterable(value.items()), pickle.SETITEMS)
        return start + items + (self._dict(attributes) + pickle.BUILD if attributes else b"")

    def _tensor(self, tensor: Placeholder) -> bytes:
        """Tensors of one dtype and shape differ only in the name of their storage."""
        form = tensor.info.dtype.name, tensor.info.shape
        if (around := self._tensors.get(form)) is None:
            known, around = len(self._memo), self._around_storage(tensor.info)
            if len(self._memo) == known:  # or the next is shorter, as it defines nothing
                self._tensors[form] = around
        return _text(tensor.storage).join(around)

    def _around_storage(self, info: TensorInfo) -> tuple[bytes, bytes]:
        """In the opcodes of `torch.save`, which ckpt's reader takes in one step."""
        dtype = info.dtype.name.removeprefix("q")
        kind = STORAGE_CLASSES.get(dtype)
        before = [
            self._global("torch._utils", "_rebuild_tensor_v2" if kind else "_rebuild_tensor_v3"),
            pickle.MARK * 2,
            self._shared(_text("storage")),
            self._global(*(("torch", kind) if kind else ("torch.storage", "UntypedStorage"))),
        ]
        after = [
            self._shared(_text("cpu")),
            _plain(info.size if kind else info.nbytes),
            pickle.TUPLE + pickle.BINPERSID,
            _plain(0),
            *map(_sizes, (info.shape, c_strides(info.shape))),
            pickle.NEWFALSE,
            self._ordered_dict(),  # of hooks
            b"" if kind else self._global("torch", dtype),
            pickle.TUPLE + pickle.REDUCE,
        ]
        return b"".join(before), b"".join(after)

    def _ordered_dict(self) -> bytes:
        return self._global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE

    def _global(self, module: str, name: str) -> bytes:
        return self._shared(pickle.GLOBAL + f"{module}\n{name}\n".encode())

    def _shared(self, opcodes: bytes) -> bytes:
        """A value that is spelled once, and fetched from the memo from then on."""
        if opcodes in self._memo:
            return pickle.BINGET + self._memo[opcodes]
        number = self._memo[opcodes] = bytes([_FIRST_MEMO + len(self._memo)])
        return opcodes + pickle.BINPUT + number


def _plain(value: Any) -> bytes:
    return pickle.dumps(value, 2)[2:-1]


def _text(text: str) -> bytes:
    """Without the entry in the memo that `_plain` makes."""
    encoded = text.encode()
    return pickle.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded


def _sizes(sizes: Shape) -> bytes:
    return b"".join([pickle.MARK, *map(_plain, map(int, sizes)), pickle.TUPLE])
