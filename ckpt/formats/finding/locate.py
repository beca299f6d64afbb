"""Opening the checkpoint that a path means, and telling the user of any choice that was made."""

from __future__ import annotations

import os
from collections.abc import Set
from contextlib import ExitStack, closing, suppress

from ckpt.core.source import Source
from ckpt.errors import (
    AbortedError,
    DataLossError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    PathNotFoundError,
    PermissionDeniedError,
)
from ckpt.formats import registry
from ckpt.formats.builtin import V1
from ckpt.formats.bundle.file_names import index_file
from ckpt.formats.common.probe import Probe
from ckpt.formats.finding.classify import classify
from ckpt.formats.finding.identify import Redirect, identify
from ckpt.formats.finding.joined import EVERY_PART, MODEL, Choice, Joined
from ckpt.formats.finding.parts import Kind, Parts
from ckpt.formats.finding.search import (
    Found,
    Search,
    bundle_at,
    has_foreign_index,
    note,
    offer,
)
from ckpt.formats.finding.steps import steps_in
from ckpt.formats.origins import open_with
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile

#: What trying a path as a prefix may raise when it is none. The search tells those from failures.
_NOT_A_PREFIX = (
    PathNotFoundError,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
)
_ATTEMPTS = 3


def open_source(
    location: Location,
    *,
    verify: bool = True,
    salvage: bool = False,
    format: str | None = None,
    as_folder: bool = False,
    as_typed: bool = False,
    dequantize: bool = False,
    parts: Choice = MODEL,
) -> Source:
    """Open a checkpoint of any format. `salvage` skips damaged parts, listing them in `faults`.

    With `as_folder`, a folder comes before a bundle of the same name. A path that is `as_typed`
    by a user is refused if it means both a bundle and another checkpoint. A folder with parts
    opens as `Joined`, unless only its model is asked for and one part is plainly that.
    """
    options = ReadOptions(verify, salvage, dequantize)
    wanted = None if format is None else registry.named(format)
    if not as_folder and Search(wanted).takes_prefix(location):  # the usual case, in few requests
        try:
            source = open_with(*bundle_at(location), options)
        except _NOT_A_PREFIX:
            pass
        except DataLossError:
            if not has_foreign_index(location):
                raise
        else:
            if as_typed and not wanted and (other := _way_to_namesake(location)):
                source.close()
                raise FailedPreconditionError(
                    f"{location} names both a bundle and another checkpoint; for the bundle write "
                    f"{index_file(location)}, and for the {other}"
                )
            return source
    for _ in range(_ATTEMPTS - 1):  # a writer may retire or replace what is being looked at
        with suppress(PathNotFoundError, AbortedError):
            return _open(Search(wanted, as_folder), location, options, parts)
    return _open(Search(wanted, as_folder), location, options, parts)


def names_a_folder(path: object) -> bool:
    """Whether a path, as typed, ends in a slash. A `Location` no longer shows it."""
    if not isinstance(path, str | bytes | os.PathLike):
        return False
    return os.fsdecode(path).endswith(("/", "/.", os.sep))


def files_of(location: Location) -> list[Location]:
    """The files of the checkpoint that a path means, with its manifest last."""
    driver, manifest = Search().find(location)
    with closing(manifest):
        return [*driver.files(manifest), manifest.location]


def _open(search: Search, location: Location, options: ReadOptions, choice: Choice) -> Source:
    try:
        found = search.reach(location)
        if isinstance(found, Parts) and (named := _open_named(found, options, choice.names)):
            source: Source = named
        elif isinstance(found, Parts) and (choice.kinds or found.model is None):
            source = _open_parts(search, found, options, choice)
        else:
            found = search.model_of(found) if isinstance(found, Parts) else found
            source = open_with(*_if_wanted(search, found), options)
    except DataLossError as error:
        if search.unfinished and not options.salvage:
            raise FailedPreconditionError(
                f"{search.unfinished} is a save that has not finished; open another step ({error})"
            ) from None
        if others := _passed_over(search):
            raise DataLossError(f"{error}{offer(others, 'also has')}") from None
        raise
    if search.reasons:
        note(f"{location} means {source.name}: {'; '.join(dict.fromkeys(search.reasons))}")
    return source


def _open_named(parts: Parts, options: ReadOptions, names: Set[object]) -> Joined | None:
    """The parts of these names, unless the model's own keys begin with one of them."""
    chosen = [part for part in parts.all if part.name in names]
    if not names or len(chosen) < len(names):
        return None
    joined = _open_parts(Search(), parts._replace(all=chosen), options, EVERY_PART)
    model = joined.sources.get(parts.model) if parts.model else None
    if model and any(key.partition("/")[0] in names for key in model.infos()):
        joined.close()
        return None
    return joined


def _open_parts(search: Search, parts: Parts, options: ReadOptions, choice: Choice) -> Joined:
    kinds, named, _ = choice if choice.kinds else EVERY_PART
    sources = {}
    advice = "copy them too. If an edit was killed, they are in a hidden folder .ckpt-new-*"
    faults: list[Error] = [
        DataLossError(f"{parts.folder / name} has a config but no weights; {advice}")
        for name in parts.hollow
    ]
    with ExitStack() as on_failure:
        for part in (part for part in parts.all if part.kind & kinds):
            finder = search if part.kind is Kind.COMPONENT else Search()
            try:
                sources[part] = open_with(*_if_wanted(finder, finder.part(parts, part)), options)
            except DataLossError as fault:
                faults.append(fault)
            else:
                on_failure.callback(sources[part].close)
        if faults and not (options.salvage and sources):
            raise faults[0]
        if not sources:
            raise PathNotFoundError(f"{parts.folder} has no parts")
        joined = Joined(parts, sources, named, faults)
        on_failure.pop_all()
    return joined


def _if_wanted(search: Search, found: Found) -> Found:
    driver, manifest = found
    if search.wanted and driver is not search.wanted:
        manifest.close()
        raise InvalidArgumentError(
            f"{manifest.location} has the format {driver.name}, not {search.wanted.name}; "
            "drop format="
        )
    return found


def _passed_over(search: Search) -> list[str]:
    """The other steps of the run, to offer when the chosen one is damaged."""
    if search.choice:
        folder, chosen = search.choice
        with suppress(Error):
            return [step.name for _, step in steps_in(folder) if step.name != chosen]
    return []


def _way_to_namesake(prefix: Location) -> str | None:
    """How to open a local checkpoint with the bundle's name. A remote look costs two requests."""
    with suppress(Error):
        if prefix.root or not (stat := prefix.find()):
            return None
        if stat.is_dir:
            return f"folder {prefix}/" if classify(prefix).leads_to_checkpoint() else None
        if stat.size:
            with closing(VersionedFile(prefix)) as file:
                found = identify(Probe(file))
            # TensorFlow itself puts a bundle before a V1 file or a state file of that name.
            if found not in (V1, Redirect.STATE_FILE):
                return "file give it another name"
    return None
