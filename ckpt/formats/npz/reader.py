"""Reading NumPy's npz: a zip of arrays, with ckpt's notes in its comment.

Notes too long for a comment lie before the zip's directory, where other readers pass over them.
The comment is then `ckpt notes: OFFSET SIZE CRC32`.
"""

from __future__ import annotations

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ckpt.core.source import Advance, Source, SourceInfo, TensorInfo
from ckpt.core.tree import Tree
from ckpt.edits.transpose import transposed
from ckpt.errors import DataLossError, Error, UnimplementedError
from ckpt.formats import notes
from ckpt.formats.npz import npy
from ckpt.fs.zip_members import Member
from ckpt.storage.options import ReadOptions
from ckpt.storage.snapshot import ReadAhead, each
from ckpt.storage.stream_reader import Elements, Job, SequentialSource
from ckpt.storage.versioned_files import VersionedFile
from ckpt.storage.zip import MemberStream, read_directory

SUFFIX = ".npy"
POINTER = "ckpt notes: {} {} {}"

_POINTER = re.compile(POINTER.replace("{}", r"(\d{1,20})").encode())
_USUAL_HEADERS_BYTES = 1024  # a member's two headers, apart from its name
_HEADER_GAP_BYTES = 32 << 10
_BATCH_BYTES = 8 << 20  # what one thread takes on at a time


def open_npz(file: VersionedFile, options: ReadOptions) -> Source:
    source = _Npz(file, options.verify, options.salvage)
    if not source.fortran_keys:
        return source
    by_rank = defaultdict(set)
    for key in source.fortran_keys:
        by_rank[len(source.infos()[key].shape)].add(key)
    return transposed(source, [(keys.__contains__, range(n)[::-1]) for n, keys in by_rank.items()])


class _Npz(SequentialSource):
    """Shows an array in Fortran order as it is stored: transposed."""

    def __init__(self, snapshot: VersionedFile, verify: bool, salvage: bool) -> None:
        self._snapshot, self._verify = snapshot, verify
        self.about = SourceInfo(str(snapshot.location), "npz")
        self._faults: list[DataLossError] = []
        self._arrays: dict[str, tuple[Member, npy.Layout]] = {}
        directory = read_directory(snapshot)
        if not directory.complete:
            self._fault(DataLossError(f"{self.name}: the zip's directory is damaged"), salvage)
        members = [member for member in directory.members if not member.name.endswith("/")]
        with snapshot.reading():
            kept = self._read_notes(directory.comment)
            batches = _batches(members)
            layouts = each(self._read_layouts, batches, snapshot.location)
        tree = Tree.from_json(kept.structure)
        self.about = SourceInfo(self.name, "npz", kept.metadata, tree, verify, self._faults)
        for member, layout in zip(members, (x for batch in layouts for x in batch), strict=True):
            name = member.name.removesuffix(SUFFIX)
            if isinstance(layout, DataLossError):
                self._fault(layout, salvage)
            else:  # of two with one name the later counts, as in NumPy
                self._arrays[kept.keys.get(name, name)] = member, layout
        self._infos = {
            key: TensorInfo(layout.dtype, layout.shape, (), member.size)
            for key, (member, layout) in self._arrays.items()
        }
        self.fortran_keys = [key for key, (_, layout) in self._arrays.items() if layout.fortran]

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def close(self) -> None:
        self._snapshot.close()

    def check(self, keys: Sequence[str]) -> None:
        for key in keys:
            if refusal := self._arrays[key][1].refusal:
                raise UnimplementedError(
                    f"{self.name}: {key!r} {refusal}; leave it out with exclude= (--exclude)"
                )

    def begin(self, key: str, part: int) -> Elements:
        return self._elements(self._arrays[key][0], ReadAhead(self._snapshot.file))

    @contextmanager
    def reading(self, key: str, part: int) -> Iterator[None]:
        with self._snapshot.reading(), self._blaming(self._arrays[key][0]):
            yield

    def run(self, jobs: Sequence[Job], advance: Advance) -> None:
        wanted = {self._arrays[job.key][0]: job for job in jobs}

        def read(members: list[Member]) -> None:
            # Of a large member only the headers are read ahead: the rest needs no copy.
            spans = [(m.start, m.stop) if m.stored_size < 1 << 18 else _head(m) for m in members]
            file = ReadAhead(self._snapshot.file, spans, _HEADER_GAP_BYTES)
            for member in members:
                with self._blaming(member):
                    self.deliver(wanted[member], self._elements(member, file), advance)

        with self._snapshot.reading():
            members = sorted(wanted, key=lambda member: member.start)
            each(read, _batches(members), self._snapshot.location)

    def _elements(self, member: Member, file: ReadAhead) -> Elements:
        return npy.ArrayElements(MemberStream(file, member, self._verify))

    def _read_layouts(self, members: list[Member]) -> list[npy.Layout | DataLossError]:
        file = ReadAhead(self._snapshot.file, map(_head, members), _HEADER_GAP_BYTES)
        layouts: list[npy.Layout | DataLossError] = []
        for member in members:
            try:
                with self._blaming(member):
                    layouts.append(self._read_layout(member, file))
            except DataLossError as fault:
                layouts.append(fault)
        return layouts

    def _read_layout(self, member: Member, file: ReadAhead) -> npy.Layout:
        stream = MemberStream(file, member, self._verify)
        if not member.name.endswith(SUFFIX):
            return npy.refused("is not an array")
        layout = npy.read_layout(stream)
        if not stream.left:  # with no elements, nothing else would check its header
            stream.finish()
        return layout

    def _read_notes(self, comment: bytes) -> notes.Notes:
        if pointer := _POINTER.fullmatch(comment):
            offset, size, crc = map(int, pointer.groups())
            inside = offset + size <= self._snapshot.size
            text = self._snapshot.file.read(offset, size) if inside else b""
            return notes.Notes.decode(text if zlib.crc32(text) == crc else b"", self.name)
        ours = comment.startswith(notes.START.encode())
        return notes.Notes.decode(comment, self.name) if ours else notes.Notes()

    def _fault(self, fault: DataLossError, salvage: bool) -> None:
        if not salvage:
            raise fault
        self._faults.append(fault)

    @contextmanager
    def _blaming(self, member: Member) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except ValueError as error:
            raise DataLossError(
                f"{self.name}: {member.name.removesuffix(SUFFIX)!r}, at offset {member.start}, is "
                f"damaged: {error}. `ckpt convert --salvage` keeps the other tensors"
            ) from None


def _head(member: Member) -> tuple[int, int]:
    return member.start, min(member.stop, member.start + len(member.name) + _USUAL_HEADERS_BYTES)


def _batches(members: list[Member]) -> list[list[Member]]:
    """Neighbours together, in the same order."""
    batches: list[list[Member]] = []
    for member in members:
        if not batches or member.stop - batches[-1][0].start > _BATCH_BYTES:
            batches.append([])
        batches[-1].append(member)
    return batches
