"""`Destination`: the one door for every write.

It resolves the path and the options, picks the format, puts the write after the background saves
to the same place, checks what it would replace or hide, and refuses what the format cannot hold.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ckpt.api import save_queue
from ckpt.api.progress import Metered, Progress, reporting, total_bytes
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.sizes import parse_size
from ckpt.core.source import Source
from ckpt.edits.rekey import without
from ckpt.errors import FailedPreconditionError, InvalidArgumentError, PermissionDeniedError
from ckpt.formats import registry
from ckpt.formats.builtin import BUNDLE
from ckpt.formats.bundle.file_names import delete_bundle, index_file
from ckpt.formats.driver import Driver, Feature, FormatWriter
from ckpt.formats.folders import is_file, is_prefix
from ckpt.fs import urls
from ckpt.fs.location import Location
from ckpt.fs.resolve import PathLike, StorageOptions, resolve
from ckpt.storage.commit.single_file import taken
from ckpt.storage.options import SaveOptions
from ckpt.tensorflow.state_file import STATE_FILE

#: What to say when a format lacks a feature. `able` stands for the formats that have it.
_LACKS = {
    Feature.SHARDS: "{format} keeps all tensors in one file; "
    "drop max_shard_size (--max-shard-size), or write {able}",
    Feature.SLICES: "only {able} can store partitions, and not {format}",
    Feature.OBJECT_GRAPH: "TensorFlow reads an object graph only from {able}, not {format}; "
    "drop object_graph=True, or save to a prefix",
    Feature.MANY_WRITERS: "many workers can write only {able}, and not {format}; "
    "drop executor= (--scheduler)",
    Feature.BLOCK_CHECKSUMS: "ckpt adds block checksums only to {able}, not {format}; "
    "drop block_checksums (--block-checksums)",
}


@dataclass(frozen=True)
class Destination:
    """Where and how to write. Making one touches no storage."""

    #: As the caller gave it, to be given back. It may hold a password, so messages show `location`.
    path: str
    location: Location
    format: Driver
    options: SaveOptions
    #: Refuse the names that `save` accepts but that are slips in a command: "-" and a folder's.
    strict: bool = False

    @classmethod
    def of(
        cls,
        path: PathLike,
        storage_options: StorageOptions = None,
        *,
        format: str | None = None,
        overwrite: bool = True,
        durable: bool = True,
        max_shard_size: int | str | None = None,
        object_graph: bool = False,
        block_checksums: bool | None = None,
        strict: bool = False,
    ) -> Destination:
        """What a user's arguments mean. Without `format`, the path's suffix chooses it."""
        location, typed = resolve(path, storage_options), os.fspath(path)
        shard_size = None if max_shard_size is None else parse_size(max_shard_size)
        options = SaveOptions(overwrite, durable, shard_size, block_checksums)
        target = cls(typed, location, registry.for_writing(typed, format), options, strict)
        if object_graph:
            target.require(Feature.OBJECT_GRAPH)
        if shard_size is not None:
            target.require(Feature.SHARDS)
        if block_checksums:
            target.require(Feature.BLOCK_CHECKSUMS)
        return target

    @classmethod
    def of_bundle(
        cls,
        path: PathLike,
        storage_options: StorageOptions = None,
        *,
        overwrite: bool = True,
        durable: bool = True,
    ) -> Destination:
        """For the calls that can write only a bundle: the path must not promise another format."""
        target = cls.of(path, storage_options, overwrite=overwrite, durable=durable)
        if target.format is not BUNDLE:
            raise InvalidArgumentError(
                f"{target.location} names a {target.format.name} file; only save() writes those"
            )
        return target

    @classmethod
    def at_prefix(cls, prefix: Location, options: SaveOptions | None = None) -> Destination:
        """A bundle, whatever its name promises: a manager's step, or an op's output."""
        return cls(prefix.url, prefix, BUNDLE, options or SaveOptions())

    def require(self, feature: Feature) -> None:
        if not self.format.can(feature):
            able = " or ".join(each.name for each in registry.drivers() if each.can(feature))
            lack = _LACKS[feature].format(able=f"a {able} checkpoint", format=self.format.name)
            raise InvalidArgumentError(f"{self.location}: {lack}")

    def submit(self, job: Callable[[], None]) -> None:
        """Run a write in the background, after the earlier ones to this place."""
        save_queue.submit(self._checkpoint, job)

    def begin(self) -> Location:
        """Wait for the background saves to this place, check it, and give it to write to.

        Call it early, too, for an answer before a long read. A writer that may not overwrite
        checks its own files once more as it commits.
        """
        save_queue.wait_for(self._checkpoint)
        if self.strict:
            self._refuse_slips()
        if not self.options.overwrite:
            for file in filter(is_file, self._manifests_at_risk()):
                raise taken(file)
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

    def write(self, source: Source, progress: Progress = False) -> str:
        """Write all of a source, and return the path."""
        place = self.begin()
        source, _ = self.fit(source)
        with reporting(progress, "writing", total_bytes(source) if progress else 0) as advance:
            metered = Metered(source, advance) if progress else source
            self._writer.write(metered, place, self.options)
            # An older bundle with this prefix would be opened in place of what was written.
            if self._added_manifest != index_file(place) and is_prefix(place):
                delete_bundle(place)
        return self.path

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
        """Whatever this name opens, in any format, would be replaced or hidden."""
        place = self.location
        endings = dict.fromkeys(each.manifest_ending for each in registry.drivers())
        files = [place.with_ending(ending) for ending in endings if ending]
        # TensorFlow's users often call a prefix "checkpoint", beside the state file of that name.
        if not (self._is_prefix and place.name == STATE_FILE):
            files += dict.fromkeys([place, self._checkpoint])
        return files

    def _refuse_slips(self) -> None:
        place = self.location
        if self.path == "-":
            raise InvalidArgumentError("a checkpoint cannot be written to stdout; name a file")
        if self._is_prefix and _is_only_a_folder(place):
            raise FailedPreconditionError(
                f"{place} is a folder, which a {self.format.name} with that prefix would hide; "
                f"add a name, such as {place / 'model.ckpt'}"
            )


def options_for(
    dst: object, dst_options: StorageOptions, src: object, src_options: StorageOptions
) -> StorageOptions:
    """A destination's own options, or else the source's unless that is on another service."""
    if dst_options is not None or _service_of(src) not in (None, _service_of(dst)):
        return dst_options
    return src_options


def refuse_if_emptied(source: Source, result: Source) -> None:
    """With `overwrite`, writing nothing would destroy the destination."""
    if source.infos() and not result.infos():
        raise InvalidArgumentError(f"{source.name}: every tensor is left out; loosen the filters")


def unreadable_in(source: Source) -> dict[str, str]:
    """The tensors that ckpt cannot decode, and so cannot write in any format, with the reasons."""
    return {key: info.unreadable for key, info in source.infos().items() if info.unreadable}


def _listed(lead: str, reasons: Mapping[str, str]) -> str:
    count = "1 tensor" if len(reasons) == 1 else f"{len(reasons)} tensors"
    lines = "".join(f"\n  {key!r}: {why}" for key, why in sorted(reasons.items()))
    return f"{lead} {count}:{lines}"


def _service_of(place: object) -> str | None:
    if isinstance(place, Location):
        return urls.service_of(place.url)
    return urls.service_of(os.fsdecode(place)) if isinstance(place, str | os.PathLike) else None


def _is_only_a_folder(place: Location) -> bool:
    with suppress(PermissionDeniedError):  # a grant to write need not allow looking
        found = place.find()
        return found is not None and found.is_dir and not is_prefix(place)
    return False
