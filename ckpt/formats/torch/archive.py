"""The zip file of `torch.save` and `torch.jit.save`. All its members lie in one folder:

data.pkl         the object, whose persistent ids name storages
data/KEY         the bytes of each storage
byteorder        "little" or "big"; old files have none
constants.pkl    TorchScript only: a tuple of the tensors in its code, with constants/KEY
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.errors import Error
from ckpt.formats.torch.storages import Place, Storage, Storages, untyped
from ckpt.formats.torch.unpickle import Unsupported, unpickle
from ckpt.formats.torch.values import FEW_FREE_VALUES, FREE_VALUES, plain_values
from ckpt.fs.zip_members import Member
from ckpt.storage.ranges import Read, reader_within
from ckpt.storage.zip import OTHER_METHOD, MemberStream, members_from_tail

#: What `torch.save` writes beside the storages.
_OWN_MEMBERS = {
    *("data.pkl", "byteorder", "version", ".format_version", ".storage_alignment"),
    *(".data/version", ".data/serialization_id"),
}
_TAIL_BYTES = (4 << 10, 1 << 20, MAX_HEADER_BYTES)


class Archive:
    """Reads the object at once. Its storages have no places until `place` is asked for them.

    `free` is as in `plain_values`. Raises ValueError.
    """

    def __init__(
        self, members: Sequence[Member], read: Read, verify: bool, free: int = FREE_VALUES
    ) -> None:
        self._members = {self._name_of(member): member for member in members}
        #: PyTorch can be told to leave the CRCs out.
        self.has_crcs = any(member.crc for member in members)
        self._verify, self._free = verify and self.has_crcs, free
        #: The storages, by the name of the member that should hold them.
        self.storages: dict[str, list[Storage]] = {}
        self.simplified: set[str] = set()
        #: The members that have been read, and so checked.
        self._checked: set[str] = set()
        order = self._content("byteorder", read) if "byteorder" in self._members else b"little"
        if order not in (b"little", b"big"):
            raise ValueError(f"its byte order is {order[:20]!r}")
        self._big_endian = order == b"big"
        self.value = self._object(read)
        others = (name for name in self._members if not name.startswith("data/"))
        files = {name[:80] for name in others if name and not name.endswith("/")}
        self.simplified |= files - _OWN_MEMBERS

    def missing(self) -> list[str]:
        return [name for name in self.storages if name not in self._members]

    def holds_storage(self, member: Member) -> bool:
        return self._name_of(member) in self.storages

    def place(self, member: Member, read: Read, file: int = 0, start: int = 0) -> None:
        """Give the member's storages their place, in a file in which the zip lies at `start`.

        A member that holds none is checked instead, as nothing else will read it.
        """
        name = self._name_of(member)
        offset = _data_offset(member, read)
        for storage in (storages := self.storages.get(name, ())):
            if storage.nbytes > member.size:
                raise ValueError(f"it has {member.size} bytes of the {storage.nbytes} expected")
            storage.place = Place(file, start + offset, member, self.has_crcs, self._big_endian)
        if not storages and name not in self._checked:
            MemberStream(member, read, offset, self._verify).finish()

    def _name_of(self, member: Member) -> str:
        return member.name.partition("/")[2]

    def _object(self, read: Read) -> Any:
        value = self._unpickled("data", read)
        if "constants.pkl" in self._members:
            value = value if isinstance(value, dict) else {"state": value}
            value.update(self._unpickled("constants", read))
        return value

    def _unpickled(self, name: str, read: Read) -> Any:
        data, storages = self._content(f"{name}.pkl", read), Storages()
        root, _ = unpickle(data, 0, storages.named)
        root = constants_in(root) if name == "constants" else root
        return self._plain(root, len(data), storages, f"{name}/")

    def _plain(self, root: Any, size: int, named: Iterable[Storage], folder: str) -> Any:
        """The value of records whose storages lie in `folder`, with any others that lie there."""
        storages = list(named)
        for storage in storages:
            self.storages.setdefault(folder + storage.key, []).append(storage)
        for name, member in self._members.items():
            if name not in self.storages and name.startswith(folder) and self._is_storage(name):
                storages.append(untyped(name.replace("/", "."), member.size))
                self.storages[name] = storages[-1:]
        value, simplified = plain_values(root, size, self._free, storages)
        self.simplified |= simplified
        return value

    def _is_storage(self, name: str) -> bool:
        """Whether a member in the folder of storages is one."""
        return not name.endswith("/")

    def _inner(self, name: str, read: Read) -> Any:
        """The object in a member that is itself a zip of `torch.save`, with its places."""
        member = self._member(name)
        if name in self._checked:
            raise ValueError(f"it names {name} twice")
        if not member.is_stored:
            raise Unsupported(f"its member {name} is a zip that was compressed again; unpack it")
        start, size = member.data_offset(read), member.size
        within = reader_within(read, start, size, name)
        members = _members_of(within, size)
        inner = Archive(members, within, self._verify, FEW_FREE_VALUES)
        if missing := inner.missing():
            raise ValueError(f"{name} lacks {missing[0]}")
        for each in members:
            inner.place(each, within, 0, start)
        self._checked.add(name)
        return inner.value

    def _member(self, name: str) -> Member:
        if (member := self._members.get(name)) is None:
            raise ValueError(f"it has no {name}")
        return member

    def _start(self, name: str, size: int, read: Read) -> bytes:
        member = self._member(name)
        stream = MemberStream(member, read, _data_offset(member, read), verify=False)
        return stream.read(min(size, member.size))

    def _content(self, name: str, read: Read) -> bytes:
        member = self._member(name)
        self._checked.add(name)
        try:
            if member.size > max(member.stored_size, MAX_HEADER_BYTES):
                raise Unsupported(f"it expands to over the limit of {MAX_HEADER_BYTES} bytes")
            stream = MemberStream(member, read, _data_offset(member, read), self._verify)
            data = stream.read(member.size)
            stream.finish()
        except Error:
            raise
        except ValueError as cause:
            raise type(cause)(f"in {name}, {cause}") from None
        return data


def constants_in(root: Any) -> dict[str, Any]:
    """TorchScript's constants, as its code calls them."""
    constants = root if type(root) is tuple else [root]
    return {f"CONSTANTS.c{number}": constant for number, constant in enumerate(constants)}


def _members_of(read: Read, size: int) -> list[Member]:
    """Nothing outside a zip says how long its directory is, so more and more is tried."""
    *starts, first = (max(0, size - tail) for tail in _TAIL_BYTES)
    for start in starts:
        with suppress(ValueError):
            return members_from_tail(read(start, size - start), start)
    return members_from_tail(read(first, size - first), first)


def _data_offset(member: Member, read: Read) -> int:
    if not member.is_stored and not member.is_deflated:
        raise Unsupported(OTHER_METHOD)
    return member.data_offset(read)
