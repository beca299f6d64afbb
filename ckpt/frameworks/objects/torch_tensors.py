"""The forms for PyTorch's tensors that are made of other tensors: sparse ones, and subclasses.

Both have the content that ckpt reads for them in a file of `torch.save`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from ckpt.frameworks.objects.form import Form
from ckpt.frameworks.torch import array_as_torch, is_wrapper

SPARSE, _SUBCLASS = "torch.sparse", "torch.subclass"
_COO = "torch.sparse_coo"
_COMPRESSED = {
    "torch.sparse_csr": ("crow_indices", "col_indices"),
    "torch.sparse_bsr": ("crow_indices", "col_indices"),
    "torch.sparse_csc": ("ccol_indices", "row_indices"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices"),
}


class SparseForm(Form):
    """It is stored as it is, since merging its duplicates would change later sums."""

    framework = "torch"

    def name(self, value: Any) -> str:
        return SPARSE

    def content(self, value: Any) -> dict[str, Any]:
        value, layout = value.detach(), str(value.layout)
        if layout == _COO:
            parts = {"indices": value._indices(), "values": value._values()}
        else:
            compressed, plain = (getattr(value, name)() for name in _COMPRESSED[layout])
            parts = {"compressed_indices": compressed, "plain_indices": plain}
            parts["values"] = value.values()
        return parts | {"shape": tuple(value.shape), "layout": layout}

    def rebuilt(self, value: Any, content: Any) -> Any:
        return _sparse_from(content).to(value.device)

    def is_mutable(self, value: Any) -> bool:
        """A detached one, as in a state dict, cannot change its number of values."""
        return isinstance(value, sys.modules["torch"].nn.Parameter)

    def update(self, value: Any, content: Any) -> None:
        with sys.modules["torch"].no_grad():
            value.copy_(self.rebuilt(value, content))


class SubclassForm(Form):
    """A tensor that wraps others, as torchao's do. It is saved as its attributes."""

    takes_saved = False

    def name(self, value: Any) -> str:
        return subclass_type(_full_name(type(value)), str(value.dtype), value.shape)

    def content(self, value: Any) -> dict[str, Any]:
        settings = {name: each for name, each in vars(value).items() if not callable(each)}
        settings.pop("_is_param", None)
        return settings | self.inner(value)

    def inner(self, value: Any) -> dict[str, Any]:
        return {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}

    def rebuilt(self, value: Any, content: Any) -> Any:
        context = value.__tensor_flatten__()[1]
        return type(value).__tensor_unflatten__(content, context, value.size(), value.stride())

    def is_mutable(self, value: Any) -> bool:
        return True

    def update(self, value: Any, content: Any) -> None:
        """The inner tensors were filled in place."""


def tensor_form(value: Any) -> Form | None:
    """None for a tensor that is one array, or a DTensor."""
    if hasattr(value, "__tensor_flatten__") and is_wrapper(value):
        return None if type(value).__module__.startswith("torch.distributed") else SubclassForm()
    is_dense = value.layout is sys.modules["torch"].strided
    return None if is_dense or str(value.layout) not in (_COO, *_COMPRESSED) else SparseForm()


def subclass_type(name: str, dtype: str, shape: Iterable[int]) -> str:
    return " ".join([f"{_SUBCLASS}:{name}", dtype, *(f"{size:d}" for size in shape)])


def dtype_named(text: str) -> Any:
    torch = import_module("torch")
    # Not `getattr`, which imports some of PyTorch's modules.
    if not isinstance(dtype := vars(torch).get(text.removeprefix("torch.")), torch.dtype):
        raise ValueError(f"PyTorch has no dtype {text!r}")
    return dtype


def _sparse_from(content: Mapping[str, Any]) -> Any:
    torch, parts = sys.modules["torch"], _as_tensors(content)
    rest = parts["values"], tuple(parts["shape"])
    if parts["layout"] == _COO:
        made = torch.sparse_coo_tensor(parts["indices"], *rest, check_invariants=True)
        merged = made.coalesce()
        return merged if torch.equal(merged.indices(), parts["indices"]) else made
    layout = {name: vars(torch)[name.removeprefix("torch.")] for name in _COMPRESSED}
    indices = parts["compressed_indices"], parts["plain_indices"]
    return torch.sparse_compressed_tensor(
        *indices, *rest, layout=layout[parts["layout"]], check_invariants=True
    )


def _subclass_maker(detail: str) -> Callable[[Any], Any] | None:
    """None unless the program has defined the class: a file must never cause an import."""
    torch, (name, _, form) = sys.modules["torch"], detail.partition(" ")
    kinds = (kind for kind in _subclasses(torch.Tensor) if hasattr(kind, "__tensor_flatten__"))
    if (kind := next((kind for kind in kinds if _full_name(kind) == name), None)) is None:
        return None

    def make(attributes: Mapping[str, Any]) -> Any:  # as `torch.load` does
        dtype, *sizes = form.split()
        shape = tuple(map(int, sizes))
        made = torch.Tensor._make_wrapper_subclass(
            kind, shape, dtype=dtype_named(dtype), device="cpu"
        )
        vars(made).update(_as_tensors(attributes))
        return made

    return make


def _as_tensors(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {n: array_as_torch(v) if isinstance(v, np.ndarray) else v for n, v in parts.items()}


def _subclasses(base: type) -> Iterator[Any]:
    kinds: list[type] = type.__subclasses__(base)
    for kind in reversed(kinds):
        yield kind
        yield from _subclasses(kind)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


#: By a type's family: what gives, for its detail, the function that makes such a tensor.
MAKERS: dict[str, Callable[[str], Callable[[Any], Any] | None]] = {
    SPARSE: lambda _: _sparse_from,
    _SUBCLASS: _subclass_maker,
}
