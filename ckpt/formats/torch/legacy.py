"""The file that `torch.save` wrote before version 1.6, which has no checksums.

five pickles    a magic number | 1001 | facts about the system | the object | the storages' keys
each storage    u64 count of elements | the elements, little-endian; in the order of the keys
"""

from __future__ import annotations

from typing import Any

from ckpt.core.dtypes import BY_NAME
from ckpt.formats.torch.storages import Place, Storage, Storages, bare_member
from ckpt.formats.torch.unpickle import CutShort, unpickle
from ckpt.formats.torch.values import plain_values
from ckpt.fs.zip_members import Member
from ckpt.storage.ranges import Read
from ckpt.storage.versioned_files import FileSet, VersionedFile
from ckpt.storage.zip import examine_members

_VERSION = 1001
_COUNT_BYTES = 8


def read_legacy(file: VersionedFile, files: FileSet) -> tuple[Any, set[str], list[str], int]:
    """The object, what was simplified, what is wrong with the storages that got no place, and
    where the save ends. Raises ValueError."""
    (value, simplified), storages, keys, at = _pickles(file)
    by_key: dict[str, list[Storage]] = {}
    for storage in storages:
        by_key.setdefault(storage.key, []).append(storage)
    if type(keys) is not list or {*map(type, keys)} - {str} or sorted(keys) != sorted(by_key):
        raise ValueError("its list of storages is not that of its tensors")
    members = []
    for key in keys:
        size = max(storage.nbytes for storage in by_key[key])
        members.append(bare_member(key, at, size, size)._replace(stop=at + _COUNT_BYTES + size))
        at = members[-1].stop

    def place(member: Member, read: Read) -> str | None:
        own = by_key[member.name]
        count = int.from_bytes(read(member.start, _COUNT_BYTES), "little")
        if count * BY_NAME.get(own[0].dtype, BY_NAME["uint8"]).itemsize != member.size:
            return f"the storage at offset {member.start} is not of the expected size"
        for storage in own:
            storage.place = Place(0, member.start + _COUNT_BYTES, member, False)
        return None

    whole = [member for member in members if member.stop <= file.size]
    problems = list(filter(None, examine_members(files, whole, place)))
    if at > file.size:
        problems.append(f"it has {file.size} bytes of the {at} expected")
    return value, simplified, problems, at


def _pickles(file: VersionedFile) -> tuple[Any, Storages, Any, int]:
    """Nothing says how long they are, so more and more of the file is tried."""
    data = file.head
    while True:
        try:
            storages = Storages()
            version, at = unpickle(data, unpickle(data)[1])
            if version != _VERSION:
                raise ValueError(f"its version is not {_VERSION}")
            root, at = unpickle(data, unpickle(data, at)[1], storages.named)
            keys, at = unpickle(data, at)
            return plain_values(root, at, storages=storages), storages, keys, at
        except CutShort:
            if not (more := file.file.read(len(data), min(3 * len(data), file.size - len(data)))):
                raise
            data += more
