"""Writing a Flax msgpack file in one pass, with the bytes that Flax's own `to_bytes` gives.

Flax refuses a name that its target lacks, and bytes after the end. So any notes come first, under
the name of the entry that follows them, and Flax keeps only that second value.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from msgspec import msgpack

from ckpt.core.dtypes import bytes_of
from ckpt.core.geometry import Shape, runs
from ckpt.core.source import CHUNK_BYTES, Chunk, Source, TensorInfo, stream
from ckpt.core.tree.nodes import SCALAR, Branch, Leaf, stored_leaves
from ckpt.errors import InvalidArgumentError
from ckpt.formats.common.jax_containers import with_empty_states
from ckpt.formats.common.notes import Notes
from ckpt.formats.common.spelled import Spelled, long_integers, unspellable
from ckpt.formats.flax import ARRAY, CHUNKED, COMPLEX, NOTES, NUMPY_SCALAR, SUFFIXES, is_named_map
from ckpt.fs.location import Location, NewFile
from ckpt.storage.commit.single_file import new_file
from ckpt.storage.options import SaveOptions

#: Flax's limit for an array in one piece.
_MOST_ARRAY_BYTES = 1 << 30
#: Below this size a copy of an array costs less than a view of its bytes.
_COPIED_BYTES = 1 << 14


def unsupported(source: Source) -> dict[str, str]:
    return unspellable(source, "Flax") | long_integers(source, "msgpack")


def write_flax(source: Source, target: Location, options: SaveOptions) -> None:
    spelled = Spelled(with_empty_states(source))
    start = _start(spelled, target)
    infos = spelled.source.infos()
    size_hint = len(start) + sum(info.nbytes + len(key) + 64 for key, info in infos.items())
    with new_file(target, options, size_hint) as file:
        file.write(start)
        _Packer(spelled, file).entries(spelled.root)


def _start(spelled: Spelled, target: Location) -> bytes:
    """All that comes before the first entry."""
    names, notes = list(spelled.root.children), spelled.notes
    if not (notes.keys or notes.lists) and _is_plain(spelled.root):
        notes.structure = None
    if not names:
        if notes != Notes(structure=notes.structure) or not target.name.lower().endswith(SUFFIXES):
            raise InvalidArgumentError(
                f"{target}: a Flax file without values has no place for metadata, and is known "
                "only by a name that ends in .msgpack"
            )
        return _map(0)
    first = _value(str(names[0]))
    if not is_named_map(_map(1) + first):
        raise InvalidArgumentError(
            f"{target} would not be recognised, as it would start with the name {names[0]!r:.100}; "
            "rename that"
        )
    if not notes:
        return _map(len(names))
    text = notes.encode().encode()
    return _map(len(names) + 1) + first + _extension(NOTES, len(text)) + text


def _is_plain(branch: Branch) -> bool:
    """Whether the file itself says all that the tree does."""
    if branch.kind != "dict" or branch.fields is not None or branch.types or branch.versions:
        return False
    return not any(branch.weights) and all(
        type(name) is str
        and (_is_plain(child) if isinstance(child, Branch) else not (child.types or child.role))
        for name, child in branch.children.items()
    )


class _Packer:
    def __init__(self, spelled: Spelled, file: NewFile) -> None:
        self._write, self._settings = file.write, spelled.settings()
        keys = (leaf.key for leaf in stored_leaves(spelled.root) if leaf.kind == "array")
        self._tensors = stream(spelled.source, filter(None, keys))

    def entries(self, branch: Branch) -> None:
        for name, child in branch.children.items():
            start = _value(str(name))
            if isinstance(child, Branch):
                self._write(start + _map(len(child.children)))
                self.entries(child)
            elif child.key is None or child.kind != "array":
                self._write(
                    start + _value(None if child.key is None else self._settings[child.key])
                )
            else:
                self._tensor(start, child)

    def _tensor(self, start: bytes, leaf: Leaf) -> None:
        _, info, chunks = next(self._tensors)
        if info.nbytes > _MOST_ARRAY_BYTES:
            self._write(start)
            self._in_parts(info, chunks)
            return
        code = NUMPY_SCALAR if SCALAR in leaf.types and not info.shape else ARRAY
        self._write(start + _array(code, info.dtype.name, info.shape, info.nbytes))
        for _, array in chunks:
            self._write(array.tobytes() if info.nbytes < _COPIED_BYTES else bytes_of(array))

    def _in_parts(self, info: TensorInfo, chunks: Iterable[Chunk]) -> None:
        count = sum(1 for _ in runs(info.shape, CHUNK_BYTES // info.dtype.itemsize))
        shape = {str(axis): size for axis, size in enumerate(info.shape)}
        self._write(_map(3) + b"".join(map(_value, [CHUNKED, True, "shape", shape, "chunks"])))
        self._write(_map(count))
        for number, (_, array) in zip(range(count), chunks, strict=True):
            self._write(_value(str(number)))
            self._write(_array(ARRAY, info.dtype.name, (array.size,), array.nbytes))
            self._write(bytes_of(array))


def _value(value: Any) -> bytes:
    if isinstance(value, complex):
        value = msgpack.Ext(COMPLEX, msgpack.encode((value.real, value.imag)))
    try:
        return msgpack.encode(value)
    except UnicodeEncodeError:  # bytes that were no text
        return msgpack.encode(value.encode(errors="surrogateescape"))


@lru_cache(1024)
def _array(code: int, dtype: str, shape: Shape, size: int) -> bytes:
    """All that comes before an array's elements."""
    start = b"\x93" + _value(list(map(int, shape))) + _value(dtype) + _sized(0xC4, "BHI", size)
    return _extension(code, len(start) + size) + start


def _map(count: int) -> bytes:
    return bytes([0x80 + count]) if count < 16 else _sized(0xDE, "HI", count)


def _extension(code: int, size: int) -> bytes:
    if size in (1, 2, 4, 8, 16):
        return bytes([0xD3 + size.bit_length(), code])
    return _sized(0xC7, "BHI", size) + bytes([code])


def _sized(first: int, forms: str, size: int) -> bytes:
    """A length in the shortest of the forms, whose first bytes count up from `first`."""
    step = next(at for at, form in enumerate(forms) if size < 256 ** struct.calcsize(f">{form}"))
    return struct.pack(f">B{forms[step]}", first + step, size)
