"""What the records of a pickle stand for: containers of tensors, arrays and settings."""

from __future__ import annotations

import datetime
import posixpath
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ckpt.core.dtypes import BY_NAME
from ckpt.core.limits import MAX_NESTING, MAX_UNFOLDED_VALUES
from ckpt.core.tree.containers import leaves_in
from ckpt.errors import Error
from ckpt.formats.torch import cuts, numpy_values, paddle
from ckpt.formats.torch.pickled_storages import is_storage, storage_of
from ckpt.formats.torch.spans import Span
from ckpt.formats.torch.storages import Storage, StoredTensor, unreadable, view_of
from ckpt.formats.torch.unpickle import Global, Record, Unsupported, is_small
from ckpt.formats.torch.unplaced import MODULE_PARTS, UNSAVED_BUFFERS, is_module, with_unplaced
from ckpt.frameworks.objects.torch_tensors import SPARSE, subclass_type

#: The attribute of the saved `OrderedDict` that holds ckpt's notes.
NOTES = "_ckpt"

_ATOMS = {str, int, float, bool, bytes, type(None)}
#: What comes of a record that has not the form that its name promises.
_UNEXPECTED = (TypeError, LookupError, AttributeError, OverflowError)
#: The classes of tensors that PyTorch once pickled as any other object, and those with no values.
_TENSOR_CLASS = re.compile(r"torch\.(cuda\.)?[A-Z]\w*Tensor|torch\.nn\.parameter\.Uninitialized\w+")
#: The records, beside tensors, that the writer makes again. A parameter comes back as its tensor.
_WRITTEN_BACK = {"collections.OrderedDict", "collections.Counter", "_codecs.encode"}
_WRITTEN_BACK |= {"builtins.bytes", "builtins.bytearray", "builtins.complex"}
_WRITTEN_BACK |= {"torch._utils._rebuild_parameter"}
_TYPE_TAG = "torch.jit._pickle.restore_type_tag"
#: A value counts as one more for each so many characters of its key and its text.
_TEXT_PER_VALUE = 256
#: What a storage within the pickle counts as, since it has pickles of its own.
_VALUES_PER_STORAGE = 64
FREE_VALUES = 1 << 19
#: For a pickle of which one file may have many.
FEW_FREE_VALUES = 1 << 14


class _Module(dict[str, Any]):
    """The state dict of a module."""


class Parts(dict[str, Any]):
    """What a sparse tensor or a tensor subclass is made of."""

    def __init__(self, type_name: str, parts: dict[str, Any]) -> None:
        super().__init__(parts)
        #: As in a tree's node.
        self.type_name = type_name


def plain_values(
    root: Any, pickle_bytes: int, free: int = FREE_VALUES, storages: Iterable[Storage] | None = None
) -> tuple[Any, set[str]]:
    """Dicts, lists and tuples, whose leaves are `StoredTensor`s, arrays and Python values.

    Also gives the names of what was simplified to make them. The pickle may unfold to `free`
    values more than it has bytes. `storages` are those that lie beside it in its file. No storage
    is dropped. Raises ValueError.
    """
    most = free + min(pickle_bytes, MAX_UNFOLDED_VALUES + pickle_bytes // _TEXT_PER_VALUE)
    values = _Values(most)
    return with_unplaced(root, storages, values.plain, most), values.simplified


class _Values:
    """A pickle can name one list many times at every level, so each is made once, and is charged
    for all that it unfolds to whenever it is named."""

    def __init__(self, most: int) -> None:
        self._most, self._count, self._depth, self._deepest = most, 0, 0, 0
        #: By id: the value, how many it unfolds to, its height, and what must outlive that id.
        self._made: dict[int, tuple[Any, int, int, Any]] = {}
        self.simplified: set[str] = set()

    def plain(self, node: Any) -> Any:
        kind = type(node)
        if kind in _ATOMS:
            self._charge(1 + len(node) // _TEXT_PER_VALUE if kind is str or kind is bytes else 1)
            return node
        if kind is Global:
            self.simplified.add(node.name[:80])
            return self.plain(node.name)
        if kind is Record and node.name in _TENSORS:
            self._charge(1)
            try:
                if type(first := node.args[0]) is Record:
                    self._charge(_VALUES_PER_STORAGE)
                    return _TENSORS[node.name](storage_of(first), *node.args[1:])
                return _TENSORS[node.name](*node.args)
            except Error:
                raise
            except _UNEXPECTED as error:
                raise ValueError(f"a tensor is malformed: {str(error)[:100]}") from None
        if made := self._made.get(id(node)):
            self._charge(made[1], made[2])
            return made[0]
        self._made[id(node)] = None, 1, 0, node  # what refers back to its own container gets None
        count, deepest = self._count, self._deepest
        self._depth = self._deepest = self._depth + 1
        self._charge(1)
        try:
            value = self._make(node)
        except Error:
            raise
        except _UNEXPECTED:  # one odd object does not block the rest
            value = unreadable(f"ckpt cannot make out this {getattr(node, 'name', 'value')[:80]}")
        self._depth -= 1
        self._made[id(node)] = value, self._count - count, self._deepest - self._depth, node
        self._deepest = max(deepest, self._deepest)
        return value

    def _charge(self, count: int, height: int = 0) -> None:
        self._count += count
        if self._count > self._most:
            raise Unsupported(f"it unfolds to over the limit of {self._most} values")
        if self._depth + height > self._deepest:
            self._deepest = self._depth + height
        if self._deepest > MAX_NESTING:
            raise Unsupported(f"it is nested over the limit of {MAX_NESTING} deep")

    def _make(self, node: Any) -> Any:
        if type(node) is dict:
            return self._dict(node.items())
        if type(node) in (list, tuple):
            return type(node)([self.plain(item) for item in node])
        if type(node) is Span:
            return self.plain(node.value())
        if (name := getattr(node, "name", "torch.Storage")) not in _WRITTEN_BACK:
            self.simplified.add(name.removeprefix("torch._utils._rebuild_")[:80] or "object")
        if is_storage(node):
            storage = storage_of(node)
            return view_of(storage, 0, (storage.count,), (1,))
        if node.name in numpy_values.MAKERS:
            return numpy_values.numpy_value(node, self.plain)
        if node.name in _OF_ARGUMENTS:
            return _OF_ARGUMENTS[node.name](*map(self.plain, node.args))
        return self._record(node)

    def _record(self, record: Record) -> Any:
        args, state = record.args, record.state
        match record.name:
            case "collections.OrderedDict":
                return self._state_dict(record)
            case "collections.Counter":
                return Counter(self._dict(args[0].items()))
            case "collections.defaultdict":
                return self._dict((record.entries or {}).items())
            case "collections.deque":
                return self.plain(record.items or list(args[0] if args else ()))
            case "builtins.set" | "builtins.frozenset":
                return self.plain(sorted(args[0] if args else record.items or (), key=_rank))
            case "builtins.getattr":  # a member of an enum, or a bound method
                return self.plain(args[1])
            case "_io.BytesIO":
                return self.plain(state[0])
            case "torch.nn.parameter.Parameter" | "torch.autograd.variable.Variable":
                # A state of five begins with the tensor. One of three has only flags.
                data = state[0] if type(state) is tuple and len(state) == 5 else args[0]
                return self._tensor(data, record.name.endswith("Parameter"))
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return self._tensor(args[0], is_parameter=True)
            case "torch._tensor._rebuild_from_type" | "torch._tensor._rebuild_from_type_v2":
                if args[0].name != "torch._utils._rebuild_wrapper_subclass":
                    return self.plain(Record(args[0], args[2]))
                kind, dtype, shape = self.plain(args[2][:3])
                if cuts.is_cut(kind):
                    return cuts.cut_tensor(kind, dtype, shape, args[3], self.plain)
                parts = self.plain(args[3])
                is_made = type(parts) is dict and not kind.startswith("torch.distributed")
                return Parts(subclass_type(kind, dtype, shape), parts) if is_made else parts
            case "torch._utils._rebuild_qtensor":
                names = ("scale", "zero_point", "axis")
                parameters = self._dict(zip(names, args[4][1:], strict=False))
                return {"values": view_of(storage_of(args[0]), *args[1:4]), **parameters}
            case "torch.fx.graph_module.reduce_graph_module" | (
                "torch.fx.graph_module.reduce_package_graph_module"
            ):
                return self._module(args[0])
            case "torch._dynamo.eval_frame.OptimizedModule" if args:  # from `torch.compile`
                return _dotted({"_orig_mod": self.plain(args[0])})
            case "jax._src.array._reconstruct_array" | (
                "jax._src.device_array.reconstruct_device_array"
            ):
                return self.plain(_remade(args[0], args[1], state=args[2]))
            case "builtins.tuple" if len(args[0]) == 2 and type(args[0][0]) is str:
                self.simplified.add(paddle.TENSOR)  # which it pickles after its name
                return self.plain(args[0][1])
            case "builtins.eval" if args[0] == "data":  # one of Paddle's without a name
                return self.plain(args[1]["data"])
            case "copyreg._reconstructor":  # an instance, before protocol 2
                given = () if args[2] is None else args[2:]
                return self.plain(_remade(args[0], given, state, record))
            case "copyreg.__newobj__":
                return self.plain(_remade(args[0], args[1:], state, record))
            case name if _TENSOR_CLASS.fullmatch(name):
                if type(state) is tuple and type(state[0]) is Storage:
                    return view_of(*state)
                return unreadable(f"it is a {name[:80]} with no stored values")
            case name if name.startswith("omegaconf.") and type(state) is dict:
                for field in state.keys() & {"_content", "_val", "content", "val"}:
                    return self.plain(state[field])
        return self._instance(record)

    def _tensor(self, node: Any, is_parameter: bool) -> Any:
        if type(data := self.plain(node)) is StoredTensor:
            data.is_parameter = is_parameter
        return _if_tensor(data)

    def _state_dict(self, record: Record) -> dict[Any, Any]:
        pairs = record.args[0] if record.args else (record.entries or {}).items()
        items = self._dict(pairs)
        kept = record.state.keys() & {"_metadata", NOTES} if type(record.state) is dict else ()
        if kept:
            items = OrderedDict(items)
            vars(items).update({name: self.plain(record.state[name]) for name in kept})
        return items

    def _instance(self, record: Record) -> Any:
        """Whatever an instance of an unknown class holds."""
        args, attributes = record.args, _attributes(record.state)
        if is_module(attributes):
            return self._module(attributes)
        if record.name.startswith("__torch__.") and type(record.state) is dict:
            return self._script_module(attributes)
        fields = {"args": args, **attributes} if args else attributes
        if record.entries is not None:
            beside = (pair for pair in fields.items() if pair[0] not in record.entries)
            return self._dict(record.entries.items()) | self._with_tensors(beside)
        if record.items is not None:
            items, tensors = self.plain(record.items), self._with_tensors(fields.items())
            return dict(enumerate(items)) | tensors if tensors else items
        if args and not attributes:  # a named tuple, or one value such as an enum's
            return self.plain(args[0] if len(args) == 1 else args)
        return self._dict(fields.items())

    def _with_tensors(self, pairs: Iterable[Any]) -> dict[Any, Any]:
        return {name: value for name, value in self._dict(pairs).items() if _has_tensor(value)}

    def _module(self, attributes: dict[Any, Any]) -> _Module:
        parameters, buffers, modules = (self.plain(attributes[part]) for part in MODULE_PARTS)
        unsaved = self.plain(attributes.get(UNSAVED_BUFFERS, ()))
        buffers = {name: buffer for name, buffer in buffers.items() if name not in unsaved}
        own = {name: each for name, each in {**parameters, **buffers}.items() if each is not None}
        return _dotted({**{name: _if_tensor(each) for name, each in own.items()}, **modules})

    def _script_module(self, attributes: dict[Any, Any]) -> _Module:
        """Only its code says which attributes are parameters, so all tensors are kept."""
        # A recurrent layer lists its parameters a second time.
        members = (pair for pair in attributes.items() if pair[0] != "_flat_weights")
        return _dotted(self._with_tensors(members))

    def _dict(self, pairs: Iterable[Any]) -> dict[Any, Any]:
        made: dict[Any, Any] = {}
        for key, child in pairs:
            name, count = key if type(key) is str else self._name(key, len(made)), self._count
            if name in made:
                raise Unsupported(f"two of its values have the name {name!r}")
            made[name] = self.plain(child)
            if type(name) is str and len(name) > _TEXT_PER_VALUE:  # it is in every key below
                self._charge((self._count - count) * (len(name) // _TEXT_PER_VALUE))
        return made

    def _name(self, key: Any, position: int) -> Any:
        """A key that is no text or number is spelled. One that has no spelling, as a parameter in
        an optimizer's state, is numbered."""
        name = self.plain(key)
        if type(key) is bytes or type(key) not in _ATOMS:
            self.simplified.add(f"{type(name).__name__} as a key")
        if hasattr(name, "item") and not name.shape:
            name = name.item()
        if type(name) is bytes:
            return name.decode("utf-8", "surrogateescape")
        if type(name) is tuple and all(type(part) in _ATOMS for part in name):
            return str(name)
        return name if type(name) in _ATOMS else position


def _attributes(state: Any) -> dict[Any, Any]:
    match state:
        case None:
            return {}
        case dict():
            return state
        case Record(entries=dict(entries)):
            return entries
        case (dict() | None as own, dict(slots)):
            return {**(own or {}), **slots}
    return {"state": state}


def _remade(maker: Any, args: Any, state: Any, filled: Record | None = None) -> Record:
    """The record of a call that another call makes."""
    record = Record(maker, args)
    record.state = state
    if filled:
        record.entries, record.items = filled.entries, filled.items
    return record


def _if_tensor(value: Any) -> Any:
    """A weight of an unknown class must not pass for one of its flags."""
    return value if _has_tensor(value) else unreadable("ckpt finds no values in this weight")


def _dotted(members: dict[Any, Any]) -> _Module:
    state = _Module()
    for name, member in members.items():
        if type(member) is _Module:
            state.update((f"{name}.{inner}", value) for inner, value in member.items())
        elif member is not None:
            state[name] = member
    return state


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, StoredTensor | np.ndarray) for leaf in leaves_in(value))


def _rank(item: Any) -> str:
    """An order for a set. Records keep theirs, as they print with their addresses."""
    return repr(item) if type(item) in (*_ATOMS, tuple) and is_small(item) else ""


def dtype_name(dtype: Global) -> str:
    return dtype.name.removeprefix("torch.")


def _tensor(*args: Any) -> StoredTensor:
    storage, first, shape, strides = args[:4]
    return view_of(storage, first, shape, strides, _untagged(args[6]) if len(args) > 6 else None)


def _tensor_with_dtype(*args: Any) -> StoredTensor:
    storage, first, shape, strides, _, _, dtype, *flags = args
    signs = _untagged(flags[0]) if flags else None
    return view_of(storage, first, shape, strides, signs, dtype_name(dtype))


def _untagged(node: Any) -> Any:
    """TorchScript wraps each dict in a note of its type."""
    return node.args[0] if type(node) is Record and node.name == _TYPE_TAG else node


def _meta_tensor(dtype: Global, shape: Any, *_: Any) -> StoredTensor:
    shape = shape.args[0] if type(shape) is Record else shape
    return unreadable("it was on the meta device, so it has no values", dtype_name(dtype), shape)


def _sparse(layout: str, parts: tuple[Any, ...]) -> dict[str, Any]:
    is_coo = layout == "torch.sparse_coo"
    indices = ["indices"] if is_coo else ["compressed_indices", "plain_indices"]
    named = dict(zip([*indices, "values", "shape"], parts, strict=False), layout=layout)
    return Parts(SPARSE, named)


def _bytes(data: Any = b"", encoding: str = "latin-1") -> bytes:
    """Before protocol 3, bytes are pickled as text."""
    return data.encode("latin-1") if type(data) is str else bytes(memoryview(data))


def _date(kind: type[datetime.date]) -> Callable[..., str]:
    """Both classes take their pickled bytes. A time zone is not kept."""
    make: Any = kind
    return lambda state, *_: str(make(_bytes(state)).isoformat())


def _path(*parts: str) -> str:
    return posixpath.join("", *parts)


def _first(value: Any, *_: Any) -> Any:
    return value


def _from_device(data: Any, dtype: str, *_: Any) -> Any:
    """NumPy has no bfloat16, so PyTorch hands it such a tensor as float32."""
    wanted = BY_NAME[dtype.removeprefix("torch.")]
    if type(data) is not StoredTensor:
        return data.astype(wanted.dtype)
    why = f"it is stored as {data.info.dtype}, and PyTorch would cast it to {wanted}"
    return data if data.info.dtype is wanted else unreadable(why, wanted.name, data.info.shape)


#: Given a record's own arguments.
_TENSORS: dict[str, Callable[..., StoredTensor]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
}
#: Given the plain values of a record's arguments.
_OF_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.complex": complex,
    "datetime.date": _date(datetime.date),
    "datetime.datetime": _date(datetime.datetime),
    "datetime.timedelta": lambda *parts: datetime.timedelta(*parts).total_seconds(),
    "torch.device": lambda kind, *index: ":".join([kind, *(f"{number:d}" for number in index)]),
    _TYPE_TAG: _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_xla_tensor": _from_device,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    **{
        f"{module}.{pure}{system}Path": _path
        for module in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for system in ("Posix", "Windows")
    },
}
