"""The thirty opcodes that `torch.save` writes for a tensor, recognised in one step:

    function ( ( "storage" class key device count t Q first shape strides gradient hooks ) R t R

They also put seven values in the memo, which takes longer than all the rest. So only a call whose
values nothing fetches from there is recognised.
"""

from __future__ import annotations

import re
from functools import lru_cache
from operator import itemgetter
from typing import Any

from ckpt.caching import cached_property

#: What a call counts as, among a pickle's steps.
CALL_STEPS = 32

_GET, _COUNT = rb"(?:h.|j....)", rb"(?:K.|M..|J...[\0-\x7f])"
_SIZES = rb"(\)|%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{0,8}t)" % ((_COUNT,) * 4)
#: From the second MARK on. A LONG_BINPUT may follow each part.
_PARTS = [
    rb"\((%b%b)X(.)\0\0\0([0-9]{1,20})" % (_GET, _GET),
    rb"(%b%b)t" % (_GET, _COUNT),
    rb"Q(%b)%b" % (_COUNT, _SIZES),
    _SIZES,
    rb"([\x88\x89]%b)\)R" % _GET,
    b"t",
    b"R",
]
_CALL = re.compile(b"".join(part + rb"(?:r(....)|)" for part in _PARTS), re.DOTALL)
_KEY, _FORM = itemgetter(1, 2), itemgetter(0, 4, 6, 7, 9, 11)
_PUTS = itemgetter(3, 5, 8, 10, 12, 13, 14)
_NUMBER = re.compile(rb"[hK](.)|M(..)|[jJ](....)", re.DOTALL)
_LONG_GET = re.compile(rb"j(?=(....))", re.DOTALL)
_SHORT_GETS = frozenset(number.to_bytes(4, "little") for number in range(256))
_MOST_LONG_GETS = 1 << 18


class TensorCalls:
    """Those of a pickle of protocol 2, which fetches from its memo by BINGET and LONG_BINGET."""

    def __init__(self, pickle: bytes) -> None:
        self._pickle = pickle

    def at(self, offset: int) -> tuple[int, str, tuple[Any, ...]] | None:
        """The end, the storage's key and the `_form` of a call whose first MARK ends here."""
        if not (found := _CALL.match(self._pickle, offset)) or not (fetched := self._fetched):
            return None
        size, key = _KEY(parts := found.groups())
        if size[0] != len(key) or not fetched.isdisjoint(_PUTS(parts)):
            return None
        return found.end(), key.decode(), _form(_FORM(parts))

    @cached_property
    def _fetched(self) -> frozenset[bytes] | None:
        """All the numbers that may be fetched, unless those are too many to hold."""
        if self._pickle.count(b"j") > _MOST_LONG_GETS:
            return None
        return _SHORT_GETS.union(_LONG_GET.findall(self._pickle))


@lru_cache(maxsize=1024)
def _form(parts: tuple[bytes, ...]) -> tuple[Any, ...]:
    """Where the memo has "storage", the class, the device and the hooks' class. Then the count,
    and the arguments from `first` to `gradient`."""
    (tag, kind), (device, count), (first,), shape, strides, (hooks,) = map(_numbers, parts)
    return tag, kind, device, hooks, count, (first, shape, strides, parts[-1][0] == 0x88)


def _numbers(opcodes: bytes) -> tuple[int, ...]:
    return tuple(int.from_bytes(b"".join(parts), "little") for parts in _NUMBER.findall(opcodes))
