"""Opening a file of `torch.save`, a list of such files, or another of PyTorch's archives."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.collector import collector_paused
from ckpt.core.dtypes import BY_NAME, DType
from ckpt.core.keys import OBJECT_GRAPH_KEY, some
from ckpt.core.parsing import malformed_as
from ckpt.core.source import Source, SourceInfo, TensorInfo
from ckpt.core.tree.containers import Place, Unwrap
from ckpt.core.tree.value import Tree
from ckpt.errors import DataLossError, Error
from ckpt.formats.common.notes import Notes
from ckpt.formats.common.shard_sets import listed_shards, open_shards
from ckpt.formats.torch import is_export, is_package
from ckpt.formats.torch.archive import Archive
from ckpt.formats.torch.export import Export
from ckpt.formats.torch.legacy import read_legacy
from ckpt.formats.torch.package import Package
from ckpt.formats.torch.partial import refuse_part
from ckpt.formats.torch.source import as_nested, damaged, leaves_of, source_of
from ckpt.formats.torch.storages import StoredTensor
from ckpt.formats.torch.values import NOTES
from ckpt.frameworks.tensor import SlicedTensor
from ckpt.fs.trailing import check_trailing
from ckpt.fs.zip_members import Member
from ckpt.storage.options import ReadOptions
from ckpt.storage.ranges import Read, reader_of
from ckpt.storage.reading.faults import listing_faults
from ckpt.storage.versioned_files import FileSet, VersionedFile
from ckpt.storage.zip import examine_members, read_directory
from ckpt.storage.zip_recovery import recover_members

_SALVAGE = ", or keep the intact tensors with `ckpt convert --salvage`"


class Saved(NamedTuple):
    """What one file holds."""

    value: Any
    simplified: set[str]
    has_crcs: bool
    #: What salvage has passed over.
    faults: list[Error]


def read_saved(file: VersionedFile, files: FileSet, options: ReadOptions) -> Saved:
    explain = partial(damaged, str(file.location))
    with file.reading(), malformed_as(explain):
        if file.head.startswith(b"PK"):
            saved, simplified, has_crcs, problems, end = _read_zip(file, files, options)
        else:
            (saved, simplified, problems, end), has_crcs = read_legacy(file, files), False
        if problems and not options.salvage:
            raise explain(problems[0], _SALVAGE)
        faults = list(map(explain, problems))
        try:
            simplified |= check_trailing(file.location, file.file.read, end, file.size)
        except DataLossError as fault:
            if not options.salvage:
                raise
            faults.append(fault)
    return Saved(saved, simplified, has_crcs, faults)


@collector_paused()
def open_torch(file: VersionedFile, options: ReadOptions, format: str = "torch") -> Source:
    name, files = str(file.location), FileSet(file)
    saved, simplified, has_crcs, faults = read_saved(file, files, options)
    if (text := getattr(saved, NOTES, None)) is None:
        notes, nested = Notes(), as_nested(saved)
        leaves, tree = leaves_of(nested, name)
        simplified |= set() if nested is saved else {"a value outside any dict"}
    else:
        notes = Notes.decode(text, name)
        tree = Tree.from_json(notes.structure)
        leaves, _ = leaves_of(saved, name, _packing(tree, name))
        simplified -= _noted(tree, leaves, name) if simplified else set()
    refuse_part(saved, leaves, file.location)
    with malformed_as(partial(damaged, name)):
        for key in notes.dtypes.keys() & leaves.keys():
            leaves[key] = _retyped(leaves[key], BY_NAME[notes.dtypes[key]])
    if notes.object_graph is not None:
        leaves[OBJECT_GRAPH_KEY] = notes.object_graph
    checked = has_crcs and options.verify
    about = SourceInfo(name, format, notes.metadata, tree, checked, faults, simplified)
    return source_of(about, files, leaves, options.verify)


def open_pt2(file: VersionedFile, options: ReadOptions) -> Source:
    return open_torch(file, options, "pt2")


def open_torch_shards(listing: VersionedFile, options: ReadOptions) -> Source:
    """`pytorch_model.bin.index.json`, which has the form of safetensors' list."""
    with closing(listing):
        shards = listed_shards(listing)
        source = open_shards(listing, shards, open_torch, options, "torch", lists_tensors=True)
    listed = {key for keys in shards.values() for key in keys}
    if (absent := listed - source.infos().keys()) and not listing_faults(source, only_losses=True):
        raise DataLossError(
            f"{source.name} lists {some(sorted(absent))}, which its shards lack; "
            "the files may come from different saves"
        )
    return source


def _read_zip(
    file: VersionedFile, files: FileSet, options: ReadOptions
) -> tuple[Any, set[str], bool, list[str], int]:
    """The object, what was simplified, whether it has CRCs, damage that spares some tensors, and
    where the zip ends."""
    problems: list[str] = []
    try:
        directory = read_directory(file)
        members, end = directory.members, directory.end
    except DataLossError:
        problems.append("the zip's directory, at its end, cannot be read")
        if not options.salvage:
            return None, set(), False, problems, file.size
        members, end = recover_members(file), file.size
    names = [member.name for member in members]
    layout = Export if is_export(names) else Package if is_package(names) else Archive
    archive = layout(members, reader_of(files), options.verify)

    def place(member: Member, read: Read) -> str | None:
        try:
            archive.place(member, read)
        except Error:
            raise
        except ValueError as cause:
            return f"in {member.name!r}, at offset {member.start}, {cause}"
        return None

    problems += filter(None, examine_members(files, members, place))
    if missing := archive.missing():
        problems.append(f"it lacks the storages {some(missing)}")
    return archive.value, archive.simplified, archive.has_crcs, problems, end


def _noted(tree: Tree, leaves: dict[str, Any], name: str) -> set[str]:
    """The dtypes and devices that the notes know, and that the writer therefore makes again."""
    with suppress(DataLossError):
        kinds = {leaf.key: leaf.types[-1] for _, leaf in tree.leaves(name) if leaf.types}
        dtypes = {str(leaves[key]) for key in leaves if kinds.get(key) == "torch.dtype"}
        return dtypes | {"torch.device"}.intersection(kinds.values())
    return set()


def _packing(tree: Tree, name: str) -> Unwrap:
    """Makes one array of each list that the notes have as one setting."""

    @cache
    def settings() -> Collection[str]:
        with suppress(DataLossError):
            return tree.settings(name)
        return ()

    def pack(place: Place) -> None:
        is_list = type(place.value) in (list, tuple) and "/".join(place.route) in settings()
        if is_list and {*map(type, place.value)} in ({bool}, {int}, {float}):
            place.value = np.array(place.value)

    return pack


def _retyped(leaf: Any, dtype: DType) -> Any:
    """The notes name the dtypes that PyTorch lacks, and those of settings that were cast."""
    if type(leaf) is StoredTensor and dtype.is_numeric and leaf.info.dtype == dtype.dtype:
        info = replace(leaf.info, dtype=dtype)
        return StoredTensor(info, leaf.storage, leaf.first, leaf.strides, leaf.signs)
    if isinstance(leaf, int | float | complex) and dtype.is_numeric:
        with np.errstate(all="ignore"):
            array = np.array(leaf).astype(dtype.dtype)
        is_same = repr(array.item()) == repr(leaf)  # or PyTorch has changed it since
        return SlicedTensor(TensorInfo(dtype, ()), [array]) if is_same else leaf
    if type(leaf) is StoredTensor:  # PyTorch has changed it since, and kept the notes
        return leaf
    raise ValueError(f"its notes call a value {dtype} that cannot be")
