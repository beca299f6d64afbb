"""The pickles of a file that was dumped to again and again.

A pickle names an earlier object by its number in a memo. Each `pickle.dump` starts a new memo,
while one `Pickler` keeps its own from dump to dump. Up to protocol 3 a pickle states each number
that it gives out, so one reading is right for both. Later ones only count, so both are tried.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ckpt.core.limits import MAX_ENTRIES
from ckpt.formats.torch.numpy_values import MAKERS
from ckpt.formats.torch.pickled_storages import is_storage
from ckpt.formats.torch.unpickle import (
    CutShort,
    Global,
    Malformed,
    Record,
    Unsupported,
    is_small,
    unpickle,
)
from ckpt.fs.trailing import PADDING
from ckpt.storage.pages import Pages

#: How much may follow the last pickle.
_MOST_PADDING = 4096
#: The starts of the pickles that only count.
_COUNTING = (b"\x80\x04", b"\x80\x05")
_UNCLEAR = (
    "its pickles do not show whether they refer to each other, as those of one Pickler do; if you "
    "trust it, read it as it was written and pass the arrays to ckpt.save"
)

Persistent = Callable[[Any], Any]


def records_in(pages: Pages, persistent: Persistent) -> Any:
    """The records of the file's one pickle, or a list with those of each. Raises ValueError."""
    root, stop = unpickle(pages, 0, persistent)
    if _is_padding(pages, stop):
        return root
    readings = [_Reading(pages, persistent, is_shared=False)]
    if pages.peek(0, 2) in _COUNTING:
        readings.append(_Reading(pages, persistent, is_shared=True))
    if not (valid := [each for each in readings if each.is_whole]):
        raise next((each.fault for each in readings if each.fault), Unsupported(_UNCLEAR))
    first, last = valid[0], valid[-1]
    if first.arrays == last.arrays and not all(map(_is_same, first.fetched, last.fetched)):
        raise Unsupported(_UNCLEAR)
    # The wrong memo may take an array apart, but it cannot make one up.
    return max(valid, key=lambda each: each.arrays).roots


class _Memo(dict[int, Any]):
    """Notes what it is asked for, with that object's number among all those of the file."""

    def __init__(self, fetched: list[tuple[int, Any]], first: int) -> None:
        self._fetched, self.first = fetched, first

    def __getitem__(self, number: int) -> Any:
        self._fetched.append((self.first + number, self.get(number)))
        return super().__getitem__(number)


class _Reading:
    """All the pickles, as if one pickler had written them or as if each had its own."""

    def __init__(self, pages: Pages, persistent: Persistent, is_shared: bool) -> None:
        self.roots: list[Any] = []
        self.fetched: list[tuple[int, Any]] = []
        self.arrays, self.is_whole = 0, False
        #: What stopped it, unless the wrong memo may be the cause.
        self.fault: ValueError | None = None
        try:
            self.is_whole = self._read(pages, persistent, is_shared)
        except (CutShort, Malformed, Unsupported) as fault:
            self.fault = fault

    def _read(self, pages: Pages, persistent: Persistent, is_shared: bool) -> bool:
        at, memo, names, protocol = 0, _Memo(self.fetched, 0), set[str](), pages.peek(0, 2)
        while not _is_padding(pages, at):
            if len(self.roots) == MAX_ENTRIES:
                raise Unsupported(f"it is over the limit of {MAX_ENTRIES} pickles")
            start = pages.peek(at, 2)
            if not is_shared and start in _COUNTING:
                memo = _Memo(self.fetched, memo.first + len(memo))
            known, asked = len(memo), len(self.fetched)
            try:
                root, at = unpickle(pages, at, persistent, memo)
            except Malformed:
                if start[0] != protocol[0]:
                    raise Unsupported(
                        f"its pickle is followed at byte {at} by other data"
                    ) from None
                if start in _COUNTING and len(self.fetched) > asked:
                    return False
                raise
            self.roots.append(root)
            made = list(map(memo.get, range(known, len(memo))))
            self.arrays += sum(map(_is_array, made))
            spelled = {each.name for each in made if type(each) is Global}
            # One pickler keeps its protocol, and spells each class and function only once.
            if is_shared and (start != protocol or spelled & names):
                return False
            names |= spelled
        return True


def _is_same(one: tuple[int, Any], other: tuple[int, Any]) -> bool:
    """Records print with their addresses, so only plain values are ever equal."""
    are_small = is_small(one[1]) and is_small(other[1])
    return one[0] == other[0] or (are_small and repr(one[1]) == repr(other[1]))


def _is_array(node: Any) -> bool:
    if type(node) is not Record:
        return False
    if node.name.startswith("torch._utils._rebuild_tensor"):
        return any(map(is_storage, node.args))
    parts = (*node.args, *node.state) if type(node.state) is tuple else node.args
    return node.name in MAKERS and any(getattr(each, "name", "") == "numpy.dtype" for each in parts)


def _is_padding(pages: Pages, at: int) -> bool:
    return pages.size - at <= _MOST_PADDING and not pages.peek(at, _MOST_PADDING).strip(PADDING)
