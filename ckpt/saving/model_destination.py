"""`ModelDestination`: a path with a trailing slash, which means a folder like the source's."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

from ckpt.core.keys import some
from ckpt.core.progress import Progress
from ckpt.core.source import Source
from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.formats import registry
from ckpt.formats.common.probe import is_file
from ckpt.formats.driver import Feature
from ckpt.formats.exported import SAVED_MODEL_FILES
from ckpt.formats.finding.classify import classify
from ckpt.formats.finding.joined import Joined
from ckpt.formats.finding.locate import files_of, names_a_folder
from ckpt.formats.finding.naming import ADAPTER_CONFIG, CONFIG
from ckpt.formats.finding.parts import Kind, Part
from ckpt.formats.finding.search import note
from ckpt.formats.model_folders.around import model_around
from ckpt.formats.model_folders.folder import WritableFolder
from ckpt.formats.origins import origins_of
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.operations.compare import same_content
from ckpt.fs.operations.permissions import OWNER_ONLY, Access, access_to, narrow, set_mode
from ckpt.fs.operations.trees import files_below
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, Writable, resolve
from ckpt.saving import save_queue
from ckpt.saving.destination import Destination
from ckpt.saving.folder_edit import FolderEdit, Intent
from ckpt.saving.folder_write import is_in_the_way, real_folder
from ckpt.saving.overwrite_checks import refuse_lessening
from ckpt.storage.commit.by_rename import inherit_permissions
from ckpt.storage.commit.single_file import taken
from ckpt.storage.commit.swap import Swap, copy_in
from ckpt.storage.commit.whole_folder import finish_killed_write, held_folder, new_draft
from ckpt.storage.options import SaveOptions


@dataclass(frozen=True)
class ModelDestination(Destination):
    """A model's folder to write. `format` is the one asked for, or else the usual one."""

    model: WritableFolder = field(kw_only=True)
    #: The parts of `model` that the source is an edit of.
    stored: Joined = field(kw_only=True)
    intent: Intent = field(kw_only=True, default=Intent())
    #: A conversion asks about one source for its plan, and again to write it.
    _edits: dict[Source, FolderEdit] = field(init=False, default_factory=dict, compare=False)

    @classmethod
    def like(
        cls,
        source: Source,
        path: PathLike,
        storage_options: StorageOptions,
        intent: Intent,
        *,
        format: str | None,
        **settings: Any,
    ) -> Destination:
        """The destination for a folder like the source's. `settings` go to `Destination.of`."""
        has_more = isinstance(source, Joined) and len(source.parts.all) > len(source.sources)
        own = format or next((o.format for o in origins_of(source) if not has_more), None)
        if own and registry.named(own).can(Feature.FOLDER):
            return Destination.of(path, storage_options, format=own, **settings)
        (model, stored), folder = _model_of(source), resolve(path, storage_options)
        asked = None if format is None else registry.named(format)
        if asked and asked not in model.formats:
            able = " or ".join(each.name for each in model.formats)
            raise InvalidArgumentError(
                f"{folder} is to be {model.kind}, whose weights are {able}, not {asked.name}; "
                "drop format= (--format), or name a file in place of the folder"
            )
        usual = (asked or model.formats[0]).name
        plain = Destination.of((folder / "weights").url, storage_options, format=usual, **settings)
        in_place = real_folder(model.folder) == real_folder(folder)
        if plain.in_place and intent.as_template and not in_place:
            raise InvalidArgumentError(
                f"{folder} is the source, and a release with like= (--like) would replace its "
                "files by those of another model; name another folder"
            )
        if plain.in_place and not in_place:
            raise InvalidArgumentError(
                f"{folder} only leads to the model in {model.folder}; to edit that, name it as the "
                "source and as the destination"
            )
        return cls(
            os.fspath(path),
            folder,
            plain.format,
            plain.options,
            deliberate=asked is not None,
            in_place=in_place,
            model=model,
            stored=stored,
            intent=intent,
        )

    def require(self, feature: Feature) -> None:
        if feature is Feature.MANY_WRITERS:
            raise InvalidArgumentError(
                f"{self.location}: one process writes {self.model.kind}; "
                "drop executor= (--scheduler)"
            )
        super().require(feature)

    def begin(self) -> Location:
        self.location.require_no_file()
        for name in (name for part in self.stored.sources for name in self.model.manifests(part)):
            save_queue.wait_for(self.location / name)
            if not self.options.overwrite and is_file(self.location / name):
                raise taken(self.location / name)
        return self.location

    def left_out(self, source: Source) -> Mapping[str, str]:
        fate = ", so it is deleted" * self.in_place
        return {name: why + fate for name, why in self._edit(source).left_out.items()}

    def review(self, source: Source) -> None:
        """An edit that was killed after its commit counts, as a write would finish it first."""
        folder = classify(self.location).folder if self.location.exists() else self.location
        self._exchange(self._edit(source), folder)

    def write(self, source: Source, progress: Progress = False) -> str:
        self.begin()
        edit, folder = self._edit(self.fit(source)[0]), self.location
        stale = edit.stale() if self.in_place else []
        with held_folder(folder, self.options, access_to(self.model.folder)):
            for origin in origins_of(self.stored) if self.in_place else ():
                origin.confirm()  # or this edit would undo one that held the folder before it
            copies, old = self._exchange(edit, folder)
            with new_draft(folder) as draft:
                self._carry(draft, copies, edit.rewritten)
                for part in edit.written:
                    self._write_part(draft, part, edit, progress)
                swap = self._swap(draft, edit, old)
                swap.commit(self.options.durable)
            swap.finish(self.options.durable)
        if stale:
            note(f"{folder}: {some(stale)} are left as they were, with the old weights")
        return self.path

    def _edit(self, source: Source) -> FolderEdit:
        if source not in self._edits:
            asked = self.format if self.deliberate else None
            self._edits[source] = FolderEdit(
                self.model, self.stored, source, self.intent, asked, self.options, self.in_place
            )
        return self._edits[source]

    def _exchange(self, edit: FolderEdit, folder: Location) -> tuple[dict[str, Location], set[str]]:
        """The files to copy to the folder, and those in it that go. Raises if it must not be."""
        model, old = self.model, set(edit.left_out if self.in_place else ())
        copies = dict(edit.carried)
        for part in edit.copied:
            copies |= {name: model.folder / name for name in model.files_of(part)}
            old.update(model.replaced(part, part.manifest, folder))
        for part, change in edit.written.items():
            old.update(going := model.replaced(part, edit.places[part].manifest, folder))
            if self.in_place and (unread := set(going).difference(model.files_of(part))):
                raise _in_the_way(folder, unread)
            if self.in_place or part.weights is None:
                refuse_lessening(origins_of(change.old)[0].location, change.old)
        if (ours := real_folder(self.location)).same_store(theirs := real_folder(model.folder)):
            inside = f"{posixpath.relpath(ours.path, theirs.path)}/"  # it may lie in the source
            copies = {name: file for name, file in copies.items() if not name.startswith(inside)}
        model.refuse_mixture(folder, {} if self.in_place else copies)
        self._refuse_adapter(edit, folder)
        old.update(name for name in [*copies, *edit.rewritten] if is_in_the_way(folder, name))
        same = {name for name in old & copies.keys() if same_content(copies[name], folder / name)}
        for part in edit.copied:  # its manifest must go while any of its other files change
            if not same.issuperset(model.files_of(part)):
                same.discard(part.manifest)
        old, copies = old - same, {name: copies[name] for name in copies.keys() - same}
        for name in old:
            is_in_the_way(self.location, name)  # which raises if it lies in a linked folder
        if old and not self.options.overwrite:
            raise taken(folder / min(old))
        return copies, old

    def _refuse_adapter(self, edit: FolderEdit, folder: Location) -> None:
        """An adapter may stay beside a model that takes the place of its base, unless merged."""
        if not is_file(folder / ADAPTER_CONFIG) or ADAPTER_CONFIG in edit.carried:
            return
        if self.intent.merged or (
            CONFIG in {*edit.carried, *edit.rewritten} and not is_file(folder / CONFIG)
        ):
            raise FailedPreconditionError(
                f"{folder} holds an adapter, which transformers would apply to the new model; "
                "name another folder"
            )

    def _carry(
        self, draft: Location, copies: Mapping[str, Location], rewritten: Mapping[str, bytes]
    ) -> None:
        durable = self.options.durable
        for name in [*copies, *rewritten]:
            (file := draft / name).parent.make_dirs()
            if name in copies and copies[name].stat().size:  # a pipe has no size, and would block
                copy_in(copies[name], file, durable)
            else:
                file.write_bytes(rewritten.get(name, b""), WriteOptions(durable=durable))
            if access := access_to(copies.get(name, self.model.folder / name)):
                set_mode(file, access.mode)
            self._limit(draft, name, access, self.location / name)

    def _write_part(
        self, draft: Location, part: Part, edit: FolderEdit, progress: Progress
    ) -> None:
        model, (name, format, options, manifest) = self.model, edit.places[part]
        origins = _accesses(model.folder, model.files_of(part))
        olds = _accesses(self.location, model.replaced(part, manifest, self.location))
        before = set(files_below(draft))
        writer = replace(self, location=draft / name, format=format, options=options)
        writer._write_at(draft / name, model.as_weights(part, edit.written[part]), progress)
        if not is_file(draft / manifest):  # the list of a variant's shards
            (draft / name).rename(draft / manifest)
        private_origin, private_old = origins.get(_most_private(origins)), _most_private(olds)
        limits = self._access_to_others(edit.written[part].new)
        for new in set(files_below(draft)) - before:
            origin, old = origins.get(new, private_origin), new if new in olds else private_old
            self._limit(draft, new, origin, self.location / old if old else None)
            for limit in limits:
                narrow(draft / new, limit)

    def _access_to_others(self, source: Source) -> set[Access | None]:
        """Who may read the weights that come from outside the folder, as an adapter's do."""
        own = {origin.location for origin in origins_of(self.stored)}
        others = filter(access_to, {origin.location for origin in origins_of(source)} - own)
        return {access_to(file) for manifest in others for file in files_of(manifest)}

    def _limit(
        self, draft: Location, name: str, origin: Access | None, old: Location | None
    ) -> None:
        """No file is more readable than the one that it is made from, or the one it replaces."""
        inherit_permissions(old, draft / name)
        narrow(draft / name, origin)
        while name := posixpath.dirname(name):
            narrow(draft / name, access_to(self.model.folder / name))

    def _swap(self, draft: Location, edit: FolderEdit, old: set[str]) -> Swap:
        folder, new = self.location, files_below(draft)
        manifests, blocked = list[str](), list[str]()
        if others := [name for name in new if name not in old and is_in_the_way(folder, name)]:
            raise _in_the_way(folder, others)
        for part in sorted([*edit.written, *edit.copied], key=lambda part: not part.subfolder):
            manifests += (names := list(self.model.manifests(part)))
            stays = any(is_file(folder / name) for name in names if name not in old)
            if part.weights and (stays or part.kind is Kind.VARIANT):
                blocked += old.intersection(names)
        return Swap(draft, new, sorted(old), manifests, blocked)


def destination_for(
    path: Writable, storage_options: StorageOptions, *, dry_run: bool = False, **settings: Any
) -> Callable[[Source, Intent], Destination]:
    """A destination is checked at once, unless it is a folder: its model tells what that holds."""
    if not names_a_folder(path):
        (target := Destination.of(path, storage_options, **settings)).begin()
        return lambda model, intent: target
    folder = cast(PathLike, path)
    if settings["overwrite"] and not dry_run:
        finish_killed_write(
            resolve(folder, storage_options), SaveOptions(durable=settings["durable"])
        )

    def folder_like(model: Source, intent: Intent) -> Destination:
        target = ModelDestination.like(model, folder, storage_options, intent, **settings)
        target.begin()
        return target

    return folder_like


def _in_the_way(folder: Location, names: Iterable[str]) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{folder} has {some(sorted(names))}, which its library does not load, and which the new "
        "weights would replace; move those away, or name another folder"
    )


def _accesses(folder: Location, names: list[str]) -> dict[str, Access | None]:
    return {name: access_to(folder / name) for name in names}


def _most_private(files: Mapping[str, Access | None]) -> str:
    """The file whose permissions count for a new file with no namesake."""
    modes = {each: access.mode & ~OWNER_ONLY if access else 0 for each, access in files.items()}
    return min(modes, key=modes.__getitem__, default="")


def _model_of(source: Source) -> tuple[WritableFolder, Joined]:
    if (found := model_around(source)) and isinstance(found[0], WritableFolder):
        return found[0], found[1]
    if any(origin.location.name in SAVED_MODEL_FILES for origin in origins_of(source)):
        raise InvalidArgumentError(
            f"{source.name}: a SavedModel's constants cannot be edited, and go into a folder with "
            "its graph; drop constants= (--constants) and parts= (--parts)"
        )
    raise InvalidArgumentError(
        "the destination names a folder; add a name, such as model.ckpt or model.safetensors, or "
        "name a model's folder in like= (--like). Without that a folder is written only in a "
        "format of folders, from a SavedModel's variables, or from PyTorch weights beside a "
        f"Hugging Face config.json, and {source.name} is neither"
    )
