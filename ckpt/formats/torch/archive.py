"""The zip file of `torch.save` and `torch.jit.save`. All its members lie in one folder:

data.pkl         the object, whose persistent ids name storages
data/KEY         the bytes of each storage
byteorder        "little" or "big"; old files have none
constants.pkl    TorchScript only: a tuple of the tensors in its code, with constants/KEY
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.errors import Error
from ckpt.formats.torch.storages import Place, Storage, Storages
from ckpt.formats.torch.unpickle import Unsupported, unpickle
from ckpt.formats.torch.values import FREE_VALUES, plain_values
from ckpt.fs.zip_members import Member
from ckpt.storage.ranges import Read
from ckpt.storage.zip import OTHER_METHOD, MemberStream

#: What `torch.save` writes beside the storages.
_OWN_MEMBERS = {
    *("data.pkl", "byteorder", "version", ".format_version", ".storage_alignment"),
    *(".data/version", ".data/serialization_id"),
}


class Archive:
    """Reads the object at once. Its storages have no places until `place` is asked for them.

    `free` is as in `plain_values`. Raises ValueError.
    """

    def __init__(
        self, members: Sequence[Member], read: Read, verify: bool, free: int = FREE_VALUES
    ) -> None:
        self._members = {_name_of(member): member for member in members}
        #: PyTorch can be told to leave the CRCs out.
        self.has_crcs = any(member.crc for member in members)
        self._verify, self._free = verify and self.has_crcs, free
        #: The storages, by the name of the member that should hold them.
        self.storages: dict[str, list[Storage]] = {}
        self.simplified: set[str] = set()
        order = self._content("byteorder", read) if "byteorder" in self._members else b"little"
        if order not in (b"little", b"big"):
            raise ValueError(f"its byte order is {order[:20]!r}")
        self._big_endian = order == b"big"
        self.value = self._unpickled("data", read)
        if "constants.pkl" in self._members and isinstance(self.value, dict):
            constants = self._unpickled("constants", read)
            for number, constant in enumerate(constants if type(constants) is tuple else ()):
                self.value[f"CONSTANTS.c{number}"] = constant  # as the code calls it
        others = (name for name in self._members if not name.startswith("data/"))
        files = {name[:80] for name in others if name and not name.endswith("/")}
        self.simplified |= files - _OWN_MEMBERS

    def missing(self) -> list[str]:
        return [name for name in self.storages if name not in self._members]

    def holds_storage(self, member: Member) -> bool:
        return _name_of(member) in self.storages

    def place(self, member: Member, read: Read, file: int = 0, start: int = 0) -> None:
        """Give the member's storages their place, in a file in which the zip lies at `start`.

        A member that holds none is checked instead, as nothing else will read it.
        """
        name = _name_of(member)
        offset = _data_offset(member, read)
        for storage in (storages := self.storages.get(name, ())):
            if storage.nbytes > member.size:
                raise ValueError(f"it has {member.size} bytes of the {storage.nbytes} expected")
            storage.place = Place(file, start + offset, member, self.has_crcs, self._big_endian)
        if not storages and not name.endswith("data.pkl"):
            MemberStream(member, read, offset, self._verify).finish()

    def _unpickled(self, name: str, read: Read) -> Any:
        data, storages = self._content(f"{name}.pkl", read), Storages()
        root, _ = unpickle(data, 0, storages.named)
        value, simplified = plain_values(root, len(data), self._free)
        self.simplified |= simplified
        for storage in storages:
            self.storages.setdefault(f"{name}/{storage.key}", []).append(storage)
        return value

    def _content(self, name: str, read: Read) -> bytes:
        if (member := self._members.get(name)) is None:
            raise ValueError(f"it has no {name}")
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


def _name_of(member: Member) -> str:
    return member.name.partition("/")[2]


def _data_offset(member: Member, read: Read) -> int:
    if not member.is_stored and not member.is_deflated:
        raise Unsupported(OTHER_METHOD)
    return member.data_offset(read)
