"""Reading NumPy's npz: a zip of arrays, with ckpt's notes in its comment.

Notes too long for a comment lie before the zip's directory, where other readers pass over them.
The comment is then `ckpt notes: OFFSET SIZE CRC32`. Notes in the comment hold their own CRC.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from ckpt.core.collector import collector_paused
from ckpt.core.dtypes import unknown_dtype
from ckpt.core.source import Source, SourceInfo, TensorInfo
from ckpt.core.tree.value import Tree
from ckpt.errors import DataLossError, Error
from ckpt.formats.common import notes
from ckpt.formats.common.permuted import PermutedSource
from ckpt.formats.npz import npy
from ckpt.fs.zip_members import Member
from ckpt.storage.options import ReadOptions
from ckpt.storage.ranges import Read
from ckpt.storage.reading.checksums import CRC32, MISMATCH, Checksum
from ckpt.storage.reading.diagnose import ADVICE
from ckpt.storage.reading.extents import Elements, Extent, StoredBytes, Streamed
from ckpt.storage.versioned_files import FileSet, VersionedFile
from ckpt.storage.zip import (
    OTHER_METHOD,
    MemberStream,
    check_undecoded,
    examine_members,
    read_directory,
)
from ckpt.storage.zip_recovery import recover_members

SUFFIX = ".npy"
POINTER = "ckpt notes: {} {} {}"

_POINTER = re.compile(POINTER.replace("{}", r"(\d{1,20})").encode())
#: What is left of a comment that ckpt wrote after any one flipped bit, or a run of zeros.
_OURS = re.compile(rb'^\{"ckpt":|^.{10}"crcs":"|^ckpt notes: |^.{12}\d+ \d+ \d+$|\0\0', re.DOTALL)

#: What a member holds, and its one extent unless there is nothing to read.
_Tensor = tuple[TensorInfo, tuple[Extent, ...]]


@collector_paused()
def open_npz(file: VersionedFile, options: ReadOptions) -> Source:
    name, files = str(file.location), FileSet(file)
    everything, comment, faults = _contents(file, options.salvage)
    members = [member for member in everything if not member.name.endswith("/")]
    infos, extents, crcs, simplified = {}, {}, {}, set[str]()
    #: By where its member starts: what an array of objects holds.
    objects: dict[int, Any] = {}
    with file.reading():
        try:
            kept = _read_notes(file, comment, options.verify)
        except DataLossError as fault:
            kept = notes.Notes()
            faults.append(fault)
        found = examine_members(
            files, members, partial(_tensor_or_fault, name, options, simplified, objects)
        )
    last: dict[str, int] = {}
    for member, tensor in zip(members, found, strict=True):
        if isinstance(tensor, DataLossError):
            faults.append(tensor)
        else:  # of two with one name the later counts, as in NumPy
            stem = member.name.removesuffix(SUFFIX)
            key = kept.keys.get(stem, stem)
            infos[key], extents[key] = tensor
            crcs[key], last[key] = (member.crc, member.size), member.start
    pickled = {key: objects[start] for key, start in last.items() if start in objects}
    for key in pickled:
        del infos[key]
    if faults and not options.salvage:
        raise faults[0]
    if comment and not _OURS.search(comment):
        simplified.add("the zip's comment")
    tree = Tree.from_json(kept.structure)
    about = SourceInfo(name, "npz", kept.metadata, tree, options.verify, faults, simplified)
    source = _Npz(about, files, infos, extents, verify=options.verify)
    source.tied = notes.believed_ties(source, kept.ties if options.verify else {}, crcs.get)
    if not pickled:
        return source
    from ckpt.formats.npz.pickled import with_pickled

    return with_pickled(source, last, pickled)


class _Npz(PermutedSource):
    tied: Mapping[str, str]

    def ties(self) -> Mapping[str, str]:
        return self.tied


def _contents(
    file: VersionedFile, salvage: bool
) -> tuple[list[Member], bytes, list[DataLossError]]:
    """The members, the comment, and any fault in the directory."""
    try:
        directory = read_directory(file)
    except DataLossError as fault:
        if not salvage:
            raise DataLossError(f"{fault}{ADVICE}") from None
        with file.reading():
            return recover_members(file), b"", [fault]
    faults = [DataLossError(f"{file.location}: the zip's directory is damaged")]
    return directory.members, directory.comment, [] if directory.complete else faults


def _tensor_or_fault(
    name: str,
    options: ReadOptions,
    simplified: set[str],
    objects: dict[int, Any],
    member: Member,
    read: Read,
) -> _Tensor | DataLossError:
    try:
        info, extents = _tensor(member, read, options.verify, simplified, objects)
        if info.unreadable:  # only a search for damage pays to read what it cannot use
            check_undecoded(member, read, whole=options.verify and options.salvage)
        return info, extents
    except DataLossError as fault:
        return fault
    except Error:
        raise
    except (ValueError, OverflowError) as cause:
        return DataLossError(
            f"{name}: {member.name.removesuffix(SUFFIX)!r}, at offset {member.start}, is "
            f"damaged: {cause}. `ckpt convert --salvage` keeps the other tensors"
        )


def _tensor(
    member: Member, read: Read, verify: bool, simplified: set[str], objects: dict[int, Any]
) -> _Tensor:
    """Raises ValueError."""
    offset, is_stored = member.data_offset(read), member.is_stored
    if not is_stored and not member.is_deflated:
        return _unreadable(member, OTHER_METHOD)
    if not member.name.endswith(SUFFIX):
        return _unreadable(member, "it is not an array")
    stream = MemberStream(member, read, offset, verify)
    layout = npy.read_layout(stream)
    info, size = layout.info, stream.left
    if layout.stored.hasobject:
        from ckpt.formats.npz.pickled import pickled_member  # slow to import

        objects[member.start] = pickled_member(member, read, stream)
        return info, ()
    if layout.stored.kind == "U":  # ckpt's strings are bytes
        simplified.add("numpy.str_")
    if not info.dtype.is_numeric:
        info = TensorInfo(info.dtype, info.shape, (), member.size, info.unreadable)
    if not size:  # with no elements, nothing else would check its header
        stream.finish()
    if not size or info.unreadable:
        return info, ()
    if is_stored and info.dtype.is_numeric:
        start, checksum = offset + member.size - size, Checksum(CRC32, (member.crc,), 0, stream.crc)
        return info, (
            Extent(0, start, size, None, layout.strides, checksum, None, layout.big_endian),
        )
    codec = Streamed(partial(_elements, member, verify))
    return info, (Extent(0, offset, member.stored_size, strides=layout.strides, codec=codec),)


def _unreadable(member: Member, why: str) -> _Tensor:
    return TensorInfo(unknown_dtype("unknown"), (), (), member.size, why), ()


def _elements(member: Member, verify: bool, stored: StoredBytes) -> Elements:
    return npy.ArrayElements(MemberStream(member, stored.read, 0, verify))


def _read_notes(file: VersionedFile, comment: bytes, verify: bool) -> notes.Notes:
    if not _OURS.search(comment):
        return notes.Notes()
    if pointer := _POINTER.fullmatch(comment):
        offset, size, crc = map(int, pointer.groups())
        text = file.file.read(offset, size) if offset + size <= file.size else b""
        is_intact = zlib.crc32(text) == crc
    else:
        text, at = comment, len(notes.BEFORE_CRCS)
        is_intact = not text.endswith(b'"crcs":"', 0, at) or notes.sealed(text, at) == text
    if verify and not is_intact:
        raise DataLossError(f"{file.location}: the text of ckpt's notes in it {MISMATCH}{ADVICE}")
    return notes.Notes.decode(text, file.location)
