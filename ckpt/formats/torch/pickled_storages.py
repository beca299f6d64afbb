"""The storage of a tensor that Python's own pickler met, which lies within the pickle.

_load_from_bytes(a legacy file of just that storage)
"""

from __future__ import annotations

from typing import Any

from ckpt.formats.torch.spans import Span
from ckpt.formats.torch.storages import Storage, Storages, place_of
from ckpt.formats.torch.unpickle import Record, Unsupported, unpickle

LOAD = "torch.storage._load_from_bytes"

#: Enough for the five pickles of such a file, and the count after them.
_HEAD_BYTES = 1024
_PICKLES, _COUNT_BYTES = 5, 8


def span_of(data: Any) -> Span | None:
    """Where a pickle has these bytes, if they were left in the file."""
    if type(data) is Record and data.name == "_codecs.encode" and data.args:
        return data.args[0] if type(data.args[0]) is Span and data.args[0].is_text else None
    return data if type(data) is Span and not data.is_text else None


def is_storage(node: Any) -> bool:
    return type(node) is Storage or (type(node) is Record and node.name == LOAD)


def storage_of(node: Any) -> Any:
    """The storage that a record stands for. Anything else stays as it is. Raises ValueError."""
    if type(node) is not Record or node.name != LOAD:
        return node
    if not node.args or (span := span_of(node.args[0])) is None:
        raise Unsupported("its tensors were pickled with protocol 0, or within a compressed file")
    head, at, storages = span.start(_HEAD_BYTES), 0, Storages()
    for _ in range(_PICKLES):
        _, at = unpickle(head, at, storages.named)
    elements = span.after(head[: at + _COUNT_BYTES])
    if len(storages) != 1 or not elements.may_hold(storages[0].nbytes):
        raise ValueError(f"the storage at offset {span.offset} is not of the expected size")
    (storage,) = storages
    storage.key, storage.place = str(span.offset), place_of([elements], storage.nbytes)
    return storage
