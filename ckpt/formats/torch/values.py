"""What the records of a pickle stand for: containers of tensors, arrays and settings."""

from __future__ import annotations

import datetime
import posixpath
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from ckpt.core.dtypes import BY_NAME
from ckpt.core.limits import MAX_NESTING, MAX_UNFOLDED_VALUES
from ckpt.formats.torch import cuts, numpy_values
from ckpt.formats.torch.storages import Storage, StoredTensor, unreadable, view_of
from ckpt.formats.torch.unpickle import Global, Record, Unsupported, is_small
from ckpt.frameworks.objects.torch_tensors import SPARSE, subclass_type

#: The attribute of the saved `OrderedDict` that holds ckpt's notes.
NOTES = "_ckpt"

_ATOMS = {str, int, float, bool, bytes, type(None)}
#: What comes of a record that has not the form that its name promises.
_UNEXPECTED = (TypeError, LookupError, AttributeError, OverflowError)
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
#: The records, beside tensors, that the writer makes again. A parameter comes back as its tensor.
_WRITTEN_BACK = {"collections.OrderedDict", "collections.Counter", "_codecs.encode"}
_WRITTEN_BACK |= {"builtins.bytes", "builtins.bytearray", "builtins.complex"}
_WRITTEN_BACK |= {"torch._utils._rebuild_parameter"}
#: A value counts as one more for each so many characters of its key and its text.
_TEXT_PER_VALUE = 256
FREE_VALUES = 1 << 19


class _Module(dict[str, Any]):
    """The state dict of a module."""


class Parts(dict[str, Any]):
    """What a sparse tensor or a tensor subclass is made of."""

    def __init__(self, type_name: str, parts: dict[str, Any]) -> None:
        super().__init__(parts)
        #: As in a tree's node.
        self.type_name = type_name


def plain_values(root: Any, pickle_bytes: int, free: int = FREE_VALUES) -> tuple[Any, set[str]]:
    """Dicts, lists and tuples, whose leaves are `StoredTensor`s, arrays and Python values.

    Also gives the names of what was simplified to make them. The pickle may unfold to `free`
    values more than it has bytes. Raises ValueError.
    """
    most = free + min(pickle_bytes, MAX_UNFOLDED_VALUES + pickle_bytes // _TEXT_PER_VALUE)
    values = _Values(most)
    return values.plain(root), values.simplified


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
                return _TENSORS[node.name](*node.args)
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
        if (name := getattr(node, "name", "torch.Storage")) not in _WRITTEN_BACK:
            self.simplified.add(name.removeprefix("torch._utils._rebuild_")[:80] or "object")
        if type(node) is Storage:
            count = node.nbytes // BY_NAME.get(node.dtype, BY_NAME["uint8"]).itemsize
            return view_of(node, 0, (count - node.first,), (1,))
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
                return self.plain((state or args)[0])
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                if type(data := self.plain(args[0])) is StoredTensor:
                    data.is_parameter = True
                return data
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
                return {"values": view_of(*args[:4]), **parameters}
            case "copyreg._reconstructor":  # an instance, before protocol 2
                return self._instance(record, () if args[2] is None else args[2:])
        return self._instance(record, args)

    def _state_dict(self, record: Record) -> dict[Any, Any]:
        pairs = record.args[0] if record.args else (record.entries or {}).items()
        items = self._dict(pairs)
        kept = record.state.keys() & {"_metadata", NOTES} if type(record.state) is dict else ()
        if kept:
            items = OrderedDict(items)
            vars(items).update({name: self.plain(record.state[name]) for name in kept})
        return items

    def _instance(self, record: Record, args: tuple[Any, ...]) -> Any:
        """Whatever an instance of an unknown class holds."""
        attributes = _attributes(record.state)
        if all(part in attributes for part in _MODULE_PARTS):
            return self._module(attributes)
        if record.name.startswith("__torch__.") and type(record.state) is dict:
            return self._script_module(attributes)
        if record.entries is not None:
            beside = self._dict(
                pair for pair in attributes.items() if pair[0] not in record.entries
            )
            tensors = {name: value for name, value in beside.items() if _has_tensor(value)}
            return self._dict(record.entries.items()) | tensors
        if record.items is not None:
            return self.plain(record.items)
        if args and not attributes:  # a named tuple, or one value such as an enum's
            return self.plain(args[0] if len(args) == 1 else args)
        return self._dict(({"args": args, **attributes} if args else attributes).items())

    def _module(self, attributes: dict[Any, Any]) -> _Module:
        parameters, buffers, modules = (self.plain(attributes[part]) for part in _MODULE_PARTS)
        unsaved = self.plain(attributes.get("_non_persistent_buffers_set", ()))
        buffers = {name: buffer for name, buffer in buffers.items() if name not in unsaved}
        return _dotted({**parameters, **buffers, **modules})

    def _script_module(self, attributes: dict[Any, Any]) -> _Module:
        """Only its code says which attributes are parameters, so all tensors are kept."""
        # A recurrent layer lists its parameters a second time.
        members = self._dict(pair for pair in attributes.items() if pair[0] != "_flat_weights")
        return _dotted({name: member for name, member in members.items() if _has_tensor(member)})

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


def _dotted(members: dict[Any, Any]) -> _Module:
    state = _Module()
    for name, member in members.items():
        if type(member) is _Module:
            state.update((f"{name}.{inner}", value) for inner, value in member.items())
        elif member is not None:
            state[name] = member
    return state


def _has_tensor(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_tensor, value.values() if isinstance(value, dict) else value))
    return type(value) is StoredTensor


def _rank(item: Any) -> str:
    """An order for a set. Records keep theirs, as they print with their addresses."""
    return repr(item) if type(item) in (*_ATOMS, tuple) and is_small(item) else ""


def dtype_name(dtype: Global) -> str:
    return dtype.name.removeprefix("torch.")


def _tensor(*args: Any) -> StoredTensor:
    storage, first, shape, strides = args[:4]
    return view_of(storage, first, shape, strides, args[6] if len(args) > 6 else None)


def _tensor_with_dtype(*args: Any) -> StoredTensor:
    storage, first, shape, strides, _, _, dtype, *flags = args
    return view_of(storage, first, shape, strides, flags[0] if flags else None, dtype_name(dtype))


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
    "torch.jit._pickle.restore_type_tag": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _first,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    **{
        f"{module}.{pure}{system}Path": _path
        for module in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for system in ("Posix", "Windows")
    },
}
