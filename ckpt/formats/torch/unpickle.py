"""Reading a pickle of any protocol as data: nothing that it names is imported or called.

`pickle.Unpickler` is not used, even with a `find_class` of our own. It allocates whatever a memo
number claims and hashes keys of any depth, so that a hundred bytes can hang or crash the process.
"""

from __future__ import annotations

import io
import itertools
import pickletools
import struct
from collections.abc import Callable
from typing import Any, cast

from ckpt.core.limits import MAX_PICKLE_STEPS
from ckpt.core.parsing import integer_fault
from ckpt.errors import Error
from ckpt.formats.torch.spans import Span, string_of
from ckpt.formats.torch.tensor_calls import CALL_STEPS, TensorCalls
from ckpt.storage.pages import Pages
from ckpt.storage.ranges import reader_in

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_MOST_KEY_PARTS = 64
#: A longer string may stay in the file. Any storage that a plain pickle holds is longer.
_SHORT = 200
#: The bytes at hand when an opcode is decoded, which suffice for all but the kinds below.
_AHEAD = 260
#: The size of the count that comes before a string or a number of any length.
_COUNTED = {"SHORT_BINBYTES": 1, "BINBYTES": 4, "BINSTRING": 4, "BINUNICODE": 4, "LONG4": 4}
_COUNTED |= {"BINBYTES8": 8, "BINUNICODE8": 8, "BYTEARRAY8": 8}
#: The number of lines that follow an opcode of the first protocol.
_LINES = dict.fromkeys(["INT", "LONG", "FLOAT", "STRING", "UNICODE", "GET", "PUT", "PERSID"], 1)
_LINES |= {"GLOBAL": 2, "INST": 2}
_LONG = {code for code, opcode in _OPCODES.items() if opcode.name in _COUNTED | _LINES}
JOBLIB = (
    "it is a file of joblib, which is more than a pickle; if you trust it, "
    "read it with joblib.load and pass the arrays to ckpt.save"
)
_u32 = struct.Struct("<I").unpack_from


class CutShort(ValueError):
    """The pickle goes on past the bytes that were given."""

    def __init__(self, message: str = "its pickle is cut short") -> None:
        super().__init__(message)


class Malformed(ValueError):
    """The bytes are no pickle."""


class Unsupported(ValueError):
    """The file may be sound, but it is beyond one of ckpt's limits."""


class Global:
    """A class, function or constant, as no more than its dotted name."""

    __slots__ = ("name",)

    def __init__(self, module: str, name: str) -> None:
        if module.endswith("joblib.numpy_pickle"):
            raise Unsupported(JOBLIB)
        self.name = ".".join((_PYTHON_2_MODULES.get(module, module), name))


class Record:
    """What a call would have made: its arguments, and all that was then put into the result."""

    __slots__ = ("args", "entries", "items", "name", "state")

    def __init__(self, maker: Any, args: Any) -> None:
        #: Empty if the maker is itself made by a call, as a nested class is before protocol 4.
        self.name: str = "" if type(maker) is Record else maker.name
        self.args: tuple[Any, ...] = tuple(args) if type(args) is tuple else (args,)
        self.state: Any = None
        self.entries: dict[Any, Any] | None = None
        self.items: list[Any] | None = None


_SET = Global("builtins", "set")


def unpickle(
    content: bytes | Pages,
    at: int = 0,
    persistent: Callable[[Any], Any] = lambda name: name,
    memo: dict[int, Any] | None = None,
) -> tuple[Any, int]:
    """The value of the pickle that starts at `at`, and where it ends. Raises ValueError.

    `persistent` gives what stands for a persistent id. Given a file's pages, it leaves each long
    string where it is, as a `Span`. `memo` has the objects of earlier pickles, and gains its own.
    """
    is_lazy = isinstance(content, Pages)
    pages = content if isinstance(content, Pages) else _pages_of(content)
    # `at` counts from the `start` of the bytes at hand, and more are fetched past their `edge`.
    start, data, edge, stream = 0, b"", -1, io.BytesIO()
    stack: list[Any] = []
    below: list[list[Any]] = []  # the stacks that marks have put aside
    is_usual = memo is None and isinstance(content, bytes) and content.startswith(b"\x80\2", at)
    call_at = TensorCalls(cast(bytes, content) if is_usual else b"").at
    memo = {} if memo is None else memo
    try:
        # The opcodes that come with every tensor are decoded here, ten times as fast as the rest.
        for _ in (steps := itertools.repeat(None, MAX_PICKLE_STEPS)):
            if at > edge:
                at += start
                start, data = pages.holding(at, _AHEAD)
                at, edge, stream = at - start, len(data) - _AHEAD, io.BytesIO(data)
            code = data[at]
            at += 1
            if code == 0x72:  # LONG_BINPUT
                at += 4
                memo[_u32(data, at - 4)[0]] = stack[-1]
            elif code == 0x68:  # BINGET
                stack.append(memo[data[at]])
                at += 1
            elif code == 0x94:  # MEMOIZE
                memo[len(memo)] = stack[-1]
            elif code == 0x4B:  # BININT1
                stack.append(data[at])
                at += 1
            elif code == 0x28:  # MARK
                if is_usual and stack and (call := call_at(start + at)):
                    end, key, (tag, kind, device, hooks, count, view) = call
                    storage = persistent((memo[tag], memo[kind], key, memo[device], count))
                    stack[-1] = Record(stack[-1], (storage, *view, Record(memo[hooks], ())))
                    at = end - start
                    next(itertools.islice(steps, CALL_STEPS, CALL_STEPS), None)
                else:
                    below.append(stack)
                    stack = []
            elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                args = stack.pop()
                stack[-1] = Record(stack[-1], args)
            elif code == 0x74:  # TUPLE
                below[-1].append(tuple(stack))
                stack = below.pop()
            elif code == 0x85:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif (
                code == 0x58 and at <= edge and (size := _u32(data, at)[0]) <= _SHORT
            ):  # BINUNICODE
                at += 4 + size
                stack.append(data[at - size : at].decode("utf-8", "surrogatepass"))
            elif code == 0x29:  # EMPTY_TUPLE
                stack.append(())
            elif code == 0x89:  # NEWFALSE
                stack.append(False)
            elif code == 0x86:  # TUPLE2
                second = stack.pop()
                stack[-1] = (stack[-1], second)
            elif code == 0x4D:  # BININT2
                at += 2
                stack.append(data[at - 2] | data[at - 1] << 8)
            elif code == 0x51:  # BINPERSID
                stack[-1] = persistent(stack[-1])
            elif code == 0x7D:  # EMPTY_DICT
                stack.append({})
            elif code == 0x75:  # SETITEMS
                _put(below[-1][-1], stack)
                stack = below.pop()
            elif code == 0x73:  # SETITEM
                _put(stack[-3], [stack.pop(-2), stack.pop()])
            elif code == 0x62:  # BUILD
                state = stack.pop()
                stack[-1].state = state
            elif code == 0x6A:  # LONG_BINGET
                at += 4
                stack.append(memo[_u32(data, at - 4)[0]])
            elif code == 0x2E:  # STOP
                return stack[-1], start + at
            else:
                if code in _LONG:
                    name, argument, size = _long(code, pages, start + at, is_lazy)
                    at += size
                else:
                    stream.seek(at)
                    try:
                        name, argument = _decoded(code, stream)
                    finally:
                        at = stream.tell()
                if name in _AFTER_A_MARK:
                    items, stack = stack, below.pop()
                    _AFTER_A_MARK[name](stack, [argument, *items] if name == "INST" else items)
                elif name == "PERSID":
                    stack.append(persistent(argument))
                else:
                    _step(name, argument, stack, memo)
    except (Unsupported, CutShort, Error):
        raise
    except (ValueError, LookupError, TypeError, AttributeError, struct.error, Warning) as error:
        at += start
        if at >= pages.size:
            raise CutShort from None
        raise Malformed(f"its pickle is malformed at byte {at}: {str(error)[:100]}") from None
    raise Unsupported(f"its pickle is over the limit of {MAX_PICKLE_STEPS} steps")


def is_small(key: Any) -> bool:
    """Whether hashing or printing it is quick. A tuple may hold another twice, at every level."""
    parts = [key]
    for part in parts:
        if type(part) is tuple:
            parts += part[:_MOST_KEY_PARTS]
        if len(parts) > _MOST_KEY_PARTS or type(part) in (list, dict):
            return False
    return True


def _pages_of(data: bytes) -> Pages:
    return Pages(reader_in(data), len(data), len(data), forward=True, head=data)


def _long(code: int, pages: Pages, at: int, is_lazy: bool) -> tuple[str, Any, int]:
    """An opcode whose argument may have any length: its name, that argument, and its size."""
    name = _OPCODES[code].name
    if name in _LINES:
        data = pages.peek(at, size := _AHEAD)
        while data.count(b"\n") < _LINES[name]:
            if at + size >= pages.size:
                raise CutShort
            data = pages.peek(at, size := 4 * size)
        return *_decoded(code, stream := io.BytesIO(data)), stream.tell()
    width = _COUNTED[name]
    size = int.from_bytes(pages.peek(at, width), "little")
    if at + width + size > pages.size:
        raise CutShort
    if name == "LONG4":
        value: Any = int.from_bytes(pages.peek(at + width, size), "little", signed=True)
    elif is_lazy and size > _SHORT:
        value = Span(pages.peek, at + width, size, name)
    else:
        value = string_of(name, pages.peek(at + width, size))
    return name, value, width + size


def _decoded(code: int, stream: io.BytesIO) -> tuple[str, Any]:
    if code not in _OPCODES:
        raise ValueError(f"there is no opcode {code}")
    opcode = _OPCODES[code]
    if opcode.name in ("GLOBAL", "INST"):
        module, name = (stream.readline().decode().removesuffix("\n") for _ in range(2))
        return opcode.name, Global(module, name)
    if opcode.name == "STRING":  # `pickletools` takes only ASCII, and Python 2 wrote arrays so
        return opcode.name, stream.readline().rstrip()[1:-1].decode("unicode-escape")
    return opcode.name, opcode.arg.reader(stream) if opcode.arg else None


def _step(name: str, argument: Any, stack: list[Any], memo: dict[int, Any]) -> None:
    match name:
        case "PUT" | "BINPUT":
            memo[argument] = stack[-1]
        case "GET":
            stack.append(memo[argument])
        case "EMPTY_LIST":
            stack.append([])
        case "APPEND":
            _extend(stack[-2], [stack.pop()])
        case "TUPLE3":
            stack.append((stack.pop(-3), stack.pop(-2), stack.pop()))
        case "NONE" | "NEWTRUE":
            stack.append(None if name == "NONE" else True)
        case "EMPTY_SET":
            stack.append(Record(_SET, ()))
        case "STACK_GLOBAL":
            stack.append(Global(stack.pop(-2), stack.pop()))
        case "NEWOBJ_EX":
            stack.append(Record(stack.pop(-3), stack.pop(-2)))
            stack[-1].state = stack.pop(-2) or None
        case "STRING" | "SHORT_BINSTRING":
            stack.append(string_of(name, argument.encode("latin-1")))
        case "EXT1" | "EXT2" | "EXT4":
            stack.append(Global("copyreg", f"extension_{argument}"))
        case "DUP":
            stack.append(stack[-1])
        case "POP":
            stack.pop()
        case "PROTO" | "FRAME" | "READONLY_BUFFER":
            pass
        case "NEXT_BUFFER":
            raise Unsupported("its arrays were saved outside of its pickle, as out-of-band buffers")
        case "LONG4" if fault := integer_fault(argument):
            raise Unsupported(fault)
        case _:  # a number, text, bytes or a global
            stack.append(argument)


def _put(target: Any, pairs: list[Any]) -> None:
    if type(target) is not dict:
        target.entries = target.entries or {}
        target = target.entries
    for at in range(0, len(pairs), 2):
        if type(key := pairs[at]) is tuple and not is_small(key):
            raise Unsupported(f"a key is over the limit of {_MOST_KEY_PARTS} parts")
        target[key] = pairs[at + 1]


def _extend(target: Any, items: list[Any]) -> None:
    if type(target) is not list:
        target.items = target.items or []
        target = target.items
    target += items


def _new_dict(stack: list[Any], pairs: list[Any]) -> None:
    stack.append({})
    _put(stack[-1], pairs)


def _new_instance(stack: list[Any], items: list[Any]) -> None:
    stack.append(Record(items[0], tuple(items[1:])))


#: What is done with the stack, and the items that were above its last mark.
_AFTER_A_MARK: dict[str, Callable[[list[Any], list[Any]], None]] = {
    "APPENDS": lambda stack, items: _extend(stack[-1], items),
    "ADDITEMS": lambda stack, items: _extend(stack[-1], items),
    "LIST": lambda stack, items: stack.append(items),
    "DICT": _new_dict,
    "FROZENSET": lambda stack, items: stack.append(Record(_SET, (items,))),
    "OBJ": _new_instance,
    "INST": _new_instance,
    "POP_MARK": lambda stack, items: None,
}
