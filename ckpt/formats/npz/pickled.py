"""Arrays of objects, such as a dict that `np.save` was given: a header, and then a pickle."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ckpt.core.limits import MAX_EXPANSION
from ckpt.core.source import Source
from ckpt.formats.torch.plain_pickle import value_at
from ckpt.formats.torch.source import leaves_of, note_counter, source_of
from ckpt.formats.torch.storages import unreadable
from ckpt.formats.torch.unpickle import Unsupported
from ckpt.fs.zip_members import Member
from ckpt.storage.pages import REMOTE_PAGE_BYTES, Pages
from ckpt.storage.ranges import Read
from ckpt.storage.reading.extent_reader import ExtentSource
from ckpt.storage.zip import MemberStream

#: What a compressed pickle may expand to beyond the usual limit.
_FREE_BYTES = 1 << 20


class _Ordinary:
    """Stands in the nesting for an array that is not pickled."""


def pickled_at(content: bytes | Pages, start: int) -> tuple[Any, int | None]:
    """The value, and where its pickle ends if that is known. Raises ValueError."""
    try:
        return value_at(content, start)
    except Unsupported as cause:
        return unreadable(str(cause), "object"), None


def pickled_member(member: Member, read: Read, stream: MemberStream) -> Any:
    """`stream` is past the header. One CRC covers all the arrays, so it is checked at once."""
    if member.is_stored:
        stop, size = member.data_offset(read) + member.size, stream.left
        stream.finish()
        return pickled_at(Pages(read, stop, REMOTE_PAGE_BYTES), stop - size)[0]
    if stream.left > (most := _FREE_BYTES + MAX_EXPANSION * member.stored_size):
        return unreadable(f"its pickle expands to over the limit of {most} bytes", "object")
    data = stream.read(stream.left)
    stream.finish()
    return pickled_at(data, 0)[0]


def with_pickled(arrays: ExtentSource, keys: Iterable[Any], values: Mapping[Any, Any]) -> Source:
    """The ordinary arrays with the pickled values. `keys` are those of both, in their order."""
    nested = {key: values[key] if key in values else _Ordinary() for key in keys}
    leaves, tree = leaves_of(nested, arrays.name, note_counter)
    simplified = {*arrays.about.simplified, "pickled objects"}
    about = replace(arrays.about, tree=tree, simplified=simplified)
    return source_of(about, arrays.files, leaves, verify=False, beside=arrays)
