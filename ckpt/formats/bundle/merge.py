"""Making one bundle of several, or a copy of one, without decoding any tensor."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import reduce

from ckpt.core.tree.value import Tree
from ckpt.errors import Error, InvalidArgumentError
from ckpt.formats.bundle.commit import BundleLayout, NewIndex
from ckpt.formats.bundle.entries import Header
from ckpt.formats.bundle.file_names import delete_bundle, index_file, shard_file
from ckpt.formats.bundle.index_builder import IndexBuilder, Review
from ckpt.formats.bundle.reader import Bundle
from ckpt.fs.location import Location
from ckpt.storage.commit.begin import begin_commit
from ckpt.storage.options import SaveOptions
from ckpt.storage.versioned_files import confirm_unchanged


def merge_bundles(
    parts: Sequence[Location],
    prefix: Location,
    options: SaveOptions,
    review: Review,
    *,
    gaps_allowed: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> None:
    """Join the parts under `prefix`. They are deleted after the commit, and only then."""
    read = _assemble(parts, prefix, options, review, gaps_allowed=gaps_allowed, progress=progress)
    try:
        spent = [part for part, version in read if _is_spent(part, version, prefix)]
        delete_bundle(*spent, durable=options.durable)
    except Error as error:
        warnings.warn(f"{prefix} is saved, but its parts are left: {error}", stacklevel=2)


def copy_bundle(source: Location, target: Location, *, overwrite: bool = True) -> None:
    """The copy appears whole or not at all, and shares no file with the source."""
    _assemble([source], target, SaveOptions(overwrite), gaps_allowed=True, copying=True)


def _assemble(
    parts: Sequence[Location],
    prefix: Location,
    options: SaveOptions,
    review: Review | None = None,
    *,
    gaps_allowed: bool,
    progress: Callable[[int, int], object] | None = None,
    copying: bool = False,
) -> list[tuple[Location, str]]:
    """Returns each part with the version that was read."""
    if not parts:
        raise InvalidArgumentError(f"{prefix}: there are no parts to merge")
    builder = IndexBuilder(str(prefix), Header())
    files: list[Location] = []
    headers, versions = [], []
    for part in parts:
        with closing(Bundle(part)) as bundle:
            header, numbers = bundle.index.header, dict[int, int]()
            if copying:  # a copy keeps the names of its files
                numbers = {number: number for number in range(header.num_shards)}
            builder.absorb(bundle.index, numbers, len(files))
            bundle.check_sizes(bundle.infos())
            files += [shard_file(part, number, header.num_shards) for number in numbers]
            headers.append(header)
            versions.append(bundle.files.version)
    builder.header = _joined(headers, prefix)
    builder.check_slices(gaps_allowed=gaps_allowed)
    if review:
        review(builder.tensors())

    with begin_commit(BundleLayout(prefix), options, len(files) or 1) as commit:
        done = [0, *itertools.accumulate(file.stat().size for file in files if progress)]
        for number, file in enumerate(files, 1):
            commit.adopt(file, may_link=not copying)
            if progress:
                progress(done[number], done[-1])
        if not files:
            commit.add_shard(0)
        for part, version in zip(parts, versions, strict=True):
            confirm_unchanged(index_file(part), version)
        commit.publish(NewIndex(builder))
    return list(zip(parts, versions, strict=True))


def _joined(headers: Sequence[Header], prefix: Location) -> Header:
    if len({header.big_endian for header in headers}) > 1:
        raise InvalidArgumentError(f"{prefix}: the parts differ in byte order; convert them first")
    metadata: dict[str, str] = {}
    for header in headers:
        for name, text in header.metadata.items():
            if metadata.setdefault(name, text) != text:
                raise InvalidArgumentError(
                    f"{prefix}: the parts give metadata {name!r} as {metadata[name]!r} and {text!r}"
                )
    trees = map(Tree.from_json, dict.fromkeys(header.structure for header in headers))
    structure = reduce(lambda joint, tree: joint.merge(tree, str(prefix)), trees).to_json()
    return Header(big_endian=headers[0].big_endian, metadata=metadata, structure=structure)


def _is_spent(part: Location, version: str, prefix: Location) -> bool:
    """Whether the part may be deleted.

    Not if it was saved again since it was read, or if it is the merged bundle itself, reached by
    another spelling, link or mount.
    """
    stat = index_file(part).find()
    if stat is None or stat.version != version:
        return False
    return part.name.casefold() != prefix.name.casefold() or stat != index_file(prefix).find()
