"""One checkpoint made of several whole files, and the JSON file that lists them.

{"weight_map": {"a tensor": "its file", "a layer of Keras": ["its", "files"]}}
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TypeVar

from ckpt.core.composite import Composite
from ckpt.core.keys import natural_order, some
from ckpt.core.parsing import malformed_as, parse_json
from ckpt.core.source import Source, SourceInfo
from ckpt.errors import DataLossError, Error, PathNotFoundError
from ckpt.fs.location import Location
from ckpt.storage.inner_names import require_inside
from ckpt.storage.options import ReadOptions
from ckpt.storage.threads import each
from ckpt.storage.versioned_files import FileSet, VersionedFile, confirm_unchanged

#: Each shard, with the names that are known to be in it.
Shards = Mapping[Location, Sequence[str]]

_Found = TypeVar("_Found")
_MAX_LIST_BYTES = 100_000_000  # as for the header of a safetensors file


def encode_shard_list(files: Mapping[str, str], total_size: int) -> bytes:
    fields = {"metadata": {"total_size": total_size}, "weight_map": dict(sorted(files.items()))}
    return json.dumps(fields, indent=2).encode() + b"\n"


def read_weight_map(listing: VersionedFile) -> dict[str, list[str]]:
    """Each file, relative to the list's folder and inside it, with the names that are in it."""

    def unusable(cause: ValueError) -> DataLossError:
        return DataLossError(
            f"{listing.location} is not a usable list of shards: {cause}; fetch it again"
        )

    with listing.reading(), malformed_as(unusable):
        if listing.size > _MAX_LIST_BYTES:
            raise ValueError(
                f"{listing.size} bytes of JSON are over the limit of {_MAX_LIST_BYTES}"
            )
        return _by_file(parse_json(listing.file.read(0, listing.size), _each_name_once))


def _each_name_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A flipped bit can turn one tensor's name into another's, and JSON would keep only one."""
    if len(fields := dict(pairs)) < len(pairs):
        twice, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ValueError(f"it has {twice!r} twice")
    return fields


def _by_file(fields: object) -> dict[str, list[str]]:
    malformed = ValueError('it has no "weight_map" from tensors to file names')
    if not isinstance(fields, dict) or not isinstance(fields.get("weight_map"), dict):
        raise malformed
    names: dict[str, list[str]] = {}
    for name, files in fields["weight_map"].items():
        for file in files if isinstance(files, list) else [files]:
            if not isinstance(file, str):
                raise malformed
            names.setdefault(file, []).append(name)
    for file in names:
        require_inside(file)
    return dict(sorted(names.items()))


def listed_shards(listing: VersionedFile) -> Shards:
    shards: dict[Location, list[str]] = {}
    for file, names in read_weight_map(listing).items():  # a file may be spelled in two ways
        shards.setdefault(listing.location.parent / file, []).extend(names)
    return shards


def listed_files(listing: VersionedFile) -> list[Location]:
    return list(listed_shards(listing))


def homes_of(
    listing: Location, listed: Shards, held: Mapping[Location, Iterable[str]], options: ReadOptions
) -> tuple[dict[str, Location], list[Error]]:
    """The shard to read each tensor from, given what each holds, and where the list misfits them.

    transformers loads whole shards in the order of their names, so it also takes what the list
    omits, and of two copies the last. Only a salvage goes on where the list wants another copy.
    """
    named = {key: shard for shard, keys in listed.items() for key in keys}
    holders, misfits = defaultdict(list), defaultdict(list)
    for shard in listed:
        for key in held.get(shard, ()):
            holders[key].append(shard)
    homes, faults = {}, list[Error]()
    for key, shards in holders.items():
        homes[key] = named[key] if named.get(key) in shards else shards[-1]
        if len(shards) > 1 or key not in named:
            misfits[tuple(shards), named.get(key)].append(key)
    for (places, wanted), keys in misfits.items():
        fault = DataLossError(f"{listing}: {_misfit(some(keys), places, wanted)}")
        fault._loses_nothing = len(places) == 1 or wanted == places[-1]
        if not (fault._loses_nothing or options.salvage):
            raise fault
        faults.append(fault)
    return homes, faults


def _misfit(keys: str, shards: Sequence[Location], wanted: Location | None) -> str:
    last = shards[-1].name
    if len(shards) == 1:
        return (
            f"it omits {keys}, which {last} holds. ckpt, transformers and vLLM load whole shards, "
            "but a loader that goes by the list would miss that"
        )
    both = f"{' and '.join(shard.name for shard in shards)} each hold {keys}"
    if wanted == shards[-1]:
        return (
            f"{both}. ckpt and transformers take the listed copy in {last}, but vLLM takes "
            "whichever it reads last"
        )
    return (
        f"{both}. transformers takes the copy in {last}, which the list does not name; name it "
        "there if it is meant, or keep the listed one with `ckpt convert --salvage`"
    )


def examine_shards(
    manifest: VersionedFile,
    shards: Shards,
    examine: Callable[[VersionedFile], _Found],
    options: ReadOptions,
) -> tuple[FileSet, list[_Found], list[Error]]:
    """Read each shard's header, for a format that makes one source of all its shards.

    Returns the sound shards as data files, what was found in each, and the others' faults.
    """

    def attempt(location: Location) -> tuple[Location, str, _Found] | Error:
        try:
            if location == manifest.location:
                return location, manifest.version, examine(manifest)
            with closing(_open_shard(manifest.location, location, shards[location])) as shard:
                return location, shard.version, examine(shard)
        except DataLossError as fault:
            if options.salvage:
                return fault
            raise

    try:
        results = each(attempt, list(shards), manifest.location)
    finally:
        confirm_unchanged(manifest.location, manifest.version)  # or they may be another save's
    sound = [result for result in results if not isinstance(result, Error)]
    files = FileSet(manifest, [shard[0] for shard in sound], [shard[1] for shard in sound])
    faults = [result for result in results if isinstance(result, Error)]
    return files, [found for _, _, found in sound], faults


def _open_shard(manifest: Location, shard: Location, names: Sequence[str]) -> VersionedFile:
    try:
        return VersionedFile(shard)
    except PathNotFoundError:
        raise DataLossError(
            f"{shard} is missing{f', with {some(names)}' if names else ''}; put it back beside "
            f"{manifest.name}, or keep the rest with `ckpt convert --salvage`"
        ) from None


def open_shards(
    manifest: VersionedFile,
    shards: Shards,
    open_one: Callable[[VersionedFile, ReadOptions], Source],
    options: ReadOptions,
    format: str,
    *,
    lists_tensors: bool = False,
) -> Source:
    """Open each shard as a source of its own, and join them. The manifest stays the caller's."""
    with ExitStack() as on_failure:
        sources, faults = {}, list[Error]()
        for location in sorted(shards, key=lambda shard: natural_order(shard.path)):
            try:
                file = _open_shard(manifest.location, location, shards[location])
                on_failure.callback(file.close)
                sources[location] = open_one(file, options)
            except DataLossError as fault:
                if not options.salvage:
                    raise
                faults.append(fault)
            else:
                on_failure.callback(sources[location].close)
                faults += sources[location].about.faults
        held = {location: source.infos() for location, source in sources.items()}
        if lists_tensors:
            homes, misfits = homes_of(manifest.location, shards, held, options)
        else:
            homes, misfits = _only_homes(manifest.location, held), []
        checksummed = all(source.about.checksummed for source in sources.values())
        name = str(manifest.location)
        about = SourceInfo(name, format, checksummed=checksummed, faults=faults + misfits)
        homed = {key: (sources[homes[key]], key) for keys in held.values() for key in keys}
        on_failure.pop_all()
    return Composite(about, list(sources.values()), homed)


def _only_homes(listing: Location, held: Mapping[Location, Iterable[str]]) -> dict[str, Location]:
    homes: dict[str, Location] = {}
    for shard, keys in held.items():
        for key in keys:
            if (other := homes.setdefault(key, shard)) != shard:
                raise DataLossError(
                    f"{listing}: {key!r} is in both {other} and {shard}, so they are "
                    "from different saves; copy them again"
                )
    return homes
