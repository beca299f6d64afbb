"""`Destination`: the one front for every write, by one process or by many.

It resolves the path and the options, picks the format, puts the write after the background saves
to the same place, checks what it would replace or hide, and refuses what the format cannot hold.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.progress import Progress, reporting, total_bytes
from ckpt.core.sizes import parse_size
from ckpt.core.source import Source, TensorInfo
from ckpt.edits.metered import Metered
from ckpt.edits.names.rekey import without
from ckpt.errors import InvalidArgumentError, PermissionDeniedError
from ckpt.formats import registry
from ckpt.formats.builtin import BUNDLE
from ckpt.formats.bundle.detection import refuse_foreign_index
from ckpt.formats.bundle.file_names import delete_bundle, index_file
from ckpt.formats.common.probe import LIST_ENDING, is_file
from ckpt.formats.driver import Driver, Feature, FormatWriter
from ckpt.formats.finding.folders import is_bundle
from ckpt.formats.finding.locate import names_a_folder
from ckpt.fs.backends.lent_files import ONE_FILE, is_file_object, name_of
from ckpt.fs.backends.lent_writing import to_write
from ckpt.fs.backends.local import LOCAL
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, Writable, resolve
from ckpt.saving import overwrite_checks, save_queue
from ckpt.saving.folder_write import occupant_of, write_folder
from ckpt.saving.name_checks import broken_promise, refuse_short_names
from ckpt.saving.outline import Outline
from ckpt.saving.overlap import refuse_overlap
from ckpt.storage.commit.single_file import taken
from ckpt.storage.incremental import Incremental
from ckpt.storage.options import SaveOptions
from ckpt.tensorflow.state_file import STATE_FILE

#: What to say when a format lacks a feature. `able` stands for the formats that have it.
_LACKS = {
    Feature.SHARDS: "{format} is written as one file or one folder, without shards; "
    "drop max_shard_size (--max-shard-size), or write {able}",
    Feature.SLICES: "only {able} can store partitions, and not {format}",
    Feature.OBJECT_GRAPH: "TensorFlow reads an object graph only from {able}, not {format}; "
    "drop object_graph=True, or save to a prefix",
    Feature.MANY_WRITERS: "many workers can write only {able}, and not {format}; "
    "drop executor= (--scheduler)",
    Feature.BLOCK_CHECKSUMS: "ckpt adds block checksums only to {able}, not {format}; "
    "drop block_checksums (--block-checksums)",
    Feature.INCREMENTAL: "only {able} can share data with another, and not {format}; "
    "drop base= or incremental= (--incremental)",
}


@dataclass(frozen=True)
class Destination:
    """Where and how to write. Making one changes nothing."""

    #: As the caller gave it, to be given back. It may hold a password, so messages show `location`.
    path: str
    location: Location
    format: Driver
    options: SaveOptions
    #: Refuse "-", which `save` takes for a name but which is a slip in a command.
    strict: bool = False
    #: The caller said which format is meant, whatever the name suggests.
    deliberate: bool = False
    #: Look at all that lies at the place. Saves to a remote store look only at the name itself.
    wary: bool = False
    #: The write edits a checkpoint in place, so its name promises nothing new.
    in_place: bool = False
    #: The name is a prefix by definition, so it stands for no file or folder.
    only_prefix: bool = False

    @classmethod
    def of(
        cls,
        path: Writable,
        storage_options: StorageOptions = None,
        *,
        format: str | None = None,
        overwrite: bool = True,
        durable: bool = True,
        max_shard_size: int | str | None = None,
        object_graph: bool = False,
        block_checksums: bool | None = None,
        strict: bool = False,
        in_place: bool = False,
    ) -> Destination:
        """What a user's arguments mean.

        Without `format`, the path's suffix chooses it. An edit `in_place`, and a name without such
        a suffix, keep the format of the checkpoint that they replace.
        """
        location, is_lent = place_of(path, storage_options), is_file_object(path, "write")
        typed = location.path if is_lent else os.fspath(cast(PathLike, path))
        shard_size = None if max_shard_size is None else parse_size(max_shard_size)
        options = SaveOptions(overwrite, durable, shard_size, block_checksums)
        wary, kept = strict or location.fs is LOCAL, None
        is_open = not (registry.writer_by_suffix(location.name) or object_graph or shard_size)
        as_folder = names_a_folder(typed)
        if is_lent:
            kept = registry.for_file_object(typed, format)
            if shard_size is not None or typed.lower().endswith(LIST_ENDING):
                raise InvalidArgumentError(f"{location} cannot take shards: {ONE_FILE}")
        elif format is None and (in_place or as_folder or (wary and is_open and overwrite)):
            with suppress(PermissionDeniedError):
                kept = overwrite_checks.format_to_keep(location, in_place, as_folder)
        driver = kept or registry.for_writing(typed, format)
        target = cls(typed, location, driver, options, strict, format is not None, wary, in_place)
        if object_graph:
            target.require(Feature.OBJECT_GRAPH)
        if shard_size is not None:
            target.require(Feature.SHARDS)
        if block_checksums:
            target.require(Feature.BLOCK_CHECKSUMS)
        return target

    @classmethod
    def of_bundle(
        cls, path: PathLike, storage_options: StorageOptions, **settings: Any
    ) -> Destination:
        """`of`, for the calls that can write only a bundle."""
        refuse_file_object(path, "this call writes a bundle, which has several files")
        target = cls.of(path, storage_options, **settings)
        if target.format is not BUNDLE:
            raise InvalidArgumentError(
                f"{target.location} names a {target.format.name} file; only save() and convert() "
                "write those. For a bundle, choose another name or pass format='bundle'"
            )
        return target

    @classmethod
    def at_prefix(cls, prefix: Location, options: SaveOptions | None = None) -> Destination:
        """A bundle, whatever its name promises: a manager's step, or an op's output."""
        options = options or SaveOptions()
        return cls(prefix.url, prefix, BUNDLE, options, deliberate=True, only_prefix=True)

    def sharing(self, incremental: Incremental | None) -> Destination:
        return replace(self, options=replace(self.options, incremental=incremental))

    def require(self, feature: Feature) -> None:
        if not self.format.can(feature):
            able = " or ".join(each.name for each in registry.drivers() if each.can(feature))
            lack = _LACKS[feature].format(able=f"a {able} checkpoint", format=self.format.name)
            raise InvalidArgumentError(f"{self.location}: {lack}")

    def submit(self, job: Callable[[], None], *others: Location) -> None:
        """Run a write in the background, after the earlier ones to this place or the `others`."""
        self._writer.load()
        save_queue.submit(self._checkpoint, job, *others)

    def begin(self) -> Location:
        """Wait for the background saves to this place, check it, and give it to write to.

        Call it early, too, for an answer before a long read. A writer that may not overwrite
        checks its own files once more as it commits.
        """
        save_queue.wait_for(self._checkpoint)
        if self.strict and self.path == "-":
            raise InvalidArgumentError("a checkpoint cannot be written to stdout; name a file")
        if self.format.can(Feature.FOLDER):
            if not names_a_folder(self.path) and is_bundle(self.location):
                raise InvalidArgumentError(f"{self.location} is a bundle; for a folder add a slash")
            occupant_of(self.location, self.format, self.options.overwrite)
            return self.location
        if self.wary:
            with suppress(PermissionDeniedError):  # a grant to write need not allow looking
                self._protect_occupants()
        if not self.options.overwrite:
            for file in filter(is_file, self._manifests_at_risk()):
                raise taken(file)
        if self._is_prefix and not self.only_prefix:
            with suppress(PermissionDeniedError):
                overwrite_checks.refuse_hiding(self.location, deliberate=self.deliberate)
        return self.location

    def fit(self, source: Source, skip_unsupported: bool = False) -> tuple[Source, dict[str, str]]:
        """The source less what the format cannot hold, and why each was left out."""
        unreadable = unreadable_in(source)
        rejected = self._writer.rejects(without(source, unreadable))
        # The graph is no tensor of the user's, so a format that cannot hold it just goes without.
        unheld = {key: why for key, why in rejected.items() if key != OBJECT_GRAPH_KEY}
        if not skip_unsupported:
            self.refuse(unreadable, unheld)
        misfits = {**unreadable, **rejected}
        return without(source, misfits), misfits

    def refuse(self, unreadable: Mapping[str, str], unheld: Mapping[str, str]) -> None:
        """Raise one error that names all these tensors, if there are any."""
        groups = {"ckpt cannot read": unreadable, f"{self.format.name} cannot hold": unheld}
        if lists := [_listed(lead, reasons) for lead, reasons in groups.items() if reasons]:
            found, other_way = "\n".join(lists), "" if unreadable else ", or choose another format"
            raise InvalidArgumentError(
                f"{self.location}: {found}\nNothing was written. Leave them out with "
                f"--skip-unsupported or --exclude (in Python, exclude=){other_way}."
            )

    def ignores(self, source: Source) -> Mapping[str, str]:
        """What the format's writer is given but does not store, each with the reason."""
        return self._writer.ignores(source)

    def left_out(self, source: Source) -> Mapping[str, str]:
        """The files of the source's model that the result will lack, each with the reason."""
        return {}

    def review(self, source: Source) -> None:
        """Raise if another tool would not get this source from here."""
        place = self.location
        overwrite_checks.refuse_own_source(place, source)
        overwrite_checks.refuse_lessening(place, source)
        overwrite_checks.refuse_unpacking_archive(place, self.format, source)
        refuse_overlap(place, self.format, source)
        if self._writer.check:
            self._writer.check(source, place)
        if self._writer.check_if_guessed and not self.deliberate:
            self._writer.check_if_guessed(source, place)
        if self.format.can(Feature.OBJECT_GRAPH):
            refuse_short_names(place, source)
        promises = not (self.deliberate or self.in_place)
        if promises and (broken := broken_promise(place, self.format, source)):
            raise InvalidArgumentError(broken)
        self.protect_neighbours(source)

    def protect_neighbours(self, source: Source) -> None:
        """Raise if this source would break a model that lies at the place."""
        with suppress(PermissionDeniedError):
            overwrite_checks.refuse_breaking_saved_model(self.location, source)
            overwrite_checks.refuse_breaking_shard_list(self.location, source)

    def admit(self, source: Source) -> Source:
        """Make every check of a write whose tensors are known beforehand. Gives what to write."""
        self.begin()
        source, _ = self.fit(source)
        self.review(source)
        return source

    def admit_written(self, infos: Mapping[str, TensorInfo], *, partial: bool = False) -> None:
        """Make the checks that `begin` could not, before a streamed write commits these tensors."""
        save_queue.wait_for(self._checkpoint)  # a background save that began meanwhile lands first
        (self.protect_neighbours if partial else self.review)(Outline(infos))

    def write(self, source: Source, progress: Progress = False) -> str:
        """Write all of a source, and return the path."""
        write_at = partial(self._write_at, source=self.admit(source), progress=progress)
        if self.format.can(Feature.FOLDER):
            write_folder(self.location, self.format, write_at, self.options)
        else:
            write_at(self.location)
        return self.path

    def _write_at(self, place: Location, source: Source, progress: Progress) -> None:
        with reporting(progress, "writing", total_bytes(source) if progress else 0) as advance:
            metered = Metered(source, advance) if progress else source
            self._writer.write(metered, place, self.options)
            # An older bundle with this prefix would be opened in place of what was written.
            if self._added_manifest != index_file(self.location) and is_bundle(place):
                delete_bundle(place)

    @property
    def _writer(self) -> FormatWriter:
        assert self.format.writer
        return self.format.writer

    @property
    def _added_manifest(self) -> Location | None:
        ending = self.format.manifest_ending
        return self.location.with_ending(ending) if ending else None

    @property
    def _is_prefix(self) -> bool:
        """Whether the format only adds endings to the name, and writes no file of that name."""
        return bool(self.format.manifest_ending and not self.format.suffixes)

    @property
    def _checkpoint(self) -> Location:
        """The checkpoint's own name, where the path names its manifest."""
        place, ending = self.location, self.format.manifest_ending
        if ending and not self._is_prefix and place.name.lower().endswith(ending):
            return place.parent / place.name[: -len(ending)]
        return place

    def _manifests_at_risk(self) -> list[Location]:
        """The manifests that this name opens, in any format. A write replaces or hides them."""
        place = self.location
        endings = dict.fromkeys(each.manifest_ending for each in registry.drivers())
        files = [place.with_ending(ending) for ending in endings if ending]
        if not self._is_prefix and not is_bundle(place):  # another program's index is left alone
            files.remove(index_file(place))
        # TensorFlow's users often call a prefix "checkpoint", beside the state file of that name.
        if not (self._is_prefix and place.name == STATE_FILE):
            files += dict.fromkeys([place, self._checkpoint])
        return files

    def _protect_occupants(self) -> None:
        overwrite_checks.refuse_part_of_bundle(self.location)
        if self._is_prefix:
            refuse_foreign_index(self.location)
            overwrite_checks.refuse_hiding_shards(self.location)


def place_of(path: Writable, storage_options: StorageOptions) -> Location:
    if is_file_object(path, "write"):
        return to_write(path)
    return resolve(cast(PathLike, path), storage_options)


def refuse_file_object(path: object, cause: str) -> None:
    if is_file_object(path, "write"):
        raise InvalidArgumentError(
            f"{name_of(path)} is a file object, and {cause}; give a path, or use ckpt.save"
        )


def refuse_if_emptied(source: Source, result: Source) -> None:
    """Refuse a result with no tensors, which with `overwrite` would destroy the destination."""
    if source.infos() and not result.infos():
        raise InvalidArgumentError(f"{source.name}: every tensor is left out; loosen the filters")


def unreadable_in(source: Source) -> dict[str, str]:
    """The tensors that ckpt cannot decode, and so cannot write in any format, with the reasons."""
    return {key: info.unreadable for key, info in source.infos().items() if info.unreadable}


def _listed(lead: str, reasons: Mapping[str, str]) -> str:
    count = "1 tensor" if len(reasons) == 1 else f"{len(reasons)} tensors"
    lines = "".join(f"\n  {key!r}: {why}" for key, why in sorted(reasons.items()))
    return f"{lead} {count}:{lines}"
