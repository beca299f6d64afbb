"""`ModelDestination`: a path with a trailing slash, which means a folder like the source's."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt.core.keys import some
from ckpt.core.progress import Progress
from ckpt.core.source import Source
from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.formats import registry
from ckpt.formats.common.probe import is_file
from ckpt.formats.driver import Driver, Feature
from ckpt.formats.finding.classify import classify
from ckpt.formats.finding.joined import Joined
from ckpt.formats.finding.locate import names_a_folder
from ckpt.formats.finding.parts import ADAPTER_CONFIG, Part
from ckpt.formats.finding.search import note
from ckpt.formats.model_folders.around import model_around
from ckpt.formats.model_folders.folder import Placement, WritableFolder
from ckpt.formats.origins import origins_of
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.operations.compare import same_content
from ckpt.fs.operations.permissions import OWNER_ONLY, mode_of, narrow, set_mode
from ckpt.fs.operations.trees import files_below
from ckpt.fs.overlaid import underlying
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, canonical, resolve
from ckpt.saving import save_queue
from ckpt.saving.destination import Destination
from ckpt.saving.folder_edit import FolderEdit, Intent
from ckpt.saving.folder_write import is_in_the_way
from ckpt.saving.overwrite_checks import refuse_lessening
from ckpt.storage.commit.by_rename import inherit_permissions
from ckpt.storage.commit.single_file import taken
from ckpt.storage.commit.swap import Swap, copy_in
from ckpt.storage.commit.whole_folder import finish_killed_write, held_folder, new_draft
from ckpt.storage.options import SaveOptions


@dataclass(frozen=True)
class ModelDestination(Destination):
    """A model's folder to write. `format` is that of its weights."""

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
        own = format or next((origin.format for origin in origins_of(source)), None)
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
        in_place = _real(model.folder) == _real(folder)
        first = model.place(next(iter(stored.sources)), asked, plain.options, in_place)
        return cls(
            os.fspath(path),
            folder,
            first.format,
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
        for part in self.stored.sources:
            save_queue.wait_for(self.location / (name := self._place(part).name))
            if not self.options.overwrite and (old := self.model.replaced(part, name, self._now())):
                raise taken(self.location / min(old))
        return self.location

    def left_out(self, source: Source) -> Mapping[str, str]:
        return self._edit(source).left_out

    def review(self, source: Source) -> None:
        self._exchange(self._edit(source), self._now())

    def write(self, source: Source, progress: Progress = False) -> str:
        self.begin()
        edit, folder = self._edit(self.fit(source)[0]), self.location
        stale = edit.stale() if self.in_place else []
        with held_folder(folder, self.options, mode_of(self.model.folder)):
            copies, old = self._exchange(edit, folder)
            for origin in origins_of(self.stored) if self.in_place else ():
                origin.confirm()  # or this edit would undo one that held the folder before it
            with new_draft(folder) as draft:
                self._fill(draft, edit, copies, progress)
                parts = sorted([*edit.written, *edit.copied], key=lambda part: not part.subfolder)
                manifests = [name for part in parts for name in self.model.manifests(part)]
                swap = Swap(draft, files_below(draft), sorted(old), manifests)
                self._require_free(set(swap.new) - old)
                swap.commit(self.options.durable)
            swap.finish(self.options.durable)
        if stale:
            note(f"{folder}: {some(stale)} are left as they were, with the old weights")
        return self.path

    def _now(self) -> Location:
        """The folder as ckpt reads it, which counts an edit that was killed after its commit."""
        return classify(self.location).folder if self.location.exists() else self.location

    def _place(self, part: Part) -> Placement:
        asked: Driver | None = self.format if self.deliberate else None
        return self.model.place(part, asked, self.options, self.in_place)

    def _edit(self, source: Source) -> FolderEdit:
        if source not in self._edits:
            options = self.options
            has_form = options.max_shard_size or options.block_checksums is not None
            self._edits[source] = FolderEdit(
                self.model,
                self.stored,
                source,
                self.intent,
                in_place=self.in_place,
                is_meant=self.deliberate,
                reformats=bool(self.deliberate or has_form),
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
            old.update(model.replaced(part, self._place(part).name, folder))
            if self.in_place or part.weights is None:
                refuse_lessening(origins_of(change.old)[0].location, change.old)
        if (ours := _real(self.location)).same_store(theirs := _real(model.folder)):
            inside = f"{posixpath.relpath(ours.path, theirs.path)}/"  # it may lie in the source
            copies = {name: file for name, file in copies.items() if not name.startswith(inside)}
        model.refuse_mixture(folder, {} if self.in_place else copies)
        if self.intent.merged and is_file(folder / ADAPTER_CONFIG):
            raise FailedPreconditionError(
                f"{folder} holds an adapter, which transformers would apply to the merged model; "
                "name another folder"
            )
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

    def _require_free(self, names: set[str]) -> None:
        for name in names:
            if is_in_the_way(self.location, name) and not self.options.overwrite:
                raise taken(self.location / name)

    def _fill(
        self, draft: Location, edit: FolderEdit, copies: Mapping[str, Location], progress: Progress
    ) -> None:
        """No file is more readable than the one that it is made from, or the one it replaces."""
        model, durable = self.model, self.options.durable

        def limit(name: str, mode: int | None, replaced: Location | None) -> None:
            inherit_permissions(replaced, draft / name)
            narrow(draft / name, mode)
            while name := posixpath.dirname(name):
                narrow(draft / name, mode_of(model.folder / name))

        for name, content in {**copies, **edit.rewritten}.items():
            (file := draft / name).parent.make_dirs()
            if isinstance(content, Location) and content.stat().size:  # a pipe has no size
                copy_in(content, file, durable)
            else:
                file.write_bytes(edit.rewritten.get(name, b""), WriteOptions(durable=durable))
            set_mode(file, mode := mode_of(copies.get(name, model.folder / name)))
            limit(name, mode, self.location / name)
        for part, change in edit.written.items():
            name, format, options = self._place(part)
            origin = _most_private(model.folder, model.files_of(part))
            mode, before = mode_of(origin) if origin else None, set(files_below(draft))
            weights = replace(self, location=draft / name, format=format, options=options)
            weights._write_at(draft / name, model.as_weights(part, change), progress)
            model.name_files(part, draft)
            replaced = _most_private(self.location, model.replaced(part, name, self.location))
            for new in set(files_below(draft)) - before:
                limit(new, mode, replaced)


def destination_for(
    path: PathLike, storage_options: StorageOptions, *, dry_run: bool = False, **settings: Any
) -> Callable[[Source, Intent], Destination]:
    """A destination is checked at once, unless it is a folder: its model tells what that holds."""
    if not names_a_folder(path):
        (target := Destination.of(path, storage_options, **settings)).begin()
        return lambda model, intent: target
    if settings["overwrite"] and not dry_run:
        finish_killed_write(
            resolve(path, storage_options), SaveOptions(durable=settings["durable"])
        )

    def folder_like(model: Source, intent: Intent) -> Destination:
        (target := ModelDestination.like(model, path, storage_options, intent, **settings)).begin()
        return target

    return folder_like


def _most_private(folder: Location, names: list[str]) -> Location | None:
    files = (folder / name for name in names)
    return min(files, key=lambda file: (mode_of(file) or 0) & ~OWNER_ONLY, default=None)


def _real(folder: Location) -> Location:
    """The folder itself, where it is named through a link."""
    return canonical(underlying(folder) / "any").parent


def _model_of(source: Source) -> tuple[WritableFolder, Joined]:
    if (found := model_around(source)) and isinstance(found[0], WritableFolder):
        return found[0], found[1]
    raise InvalidArgumentError(
        "the destination names a folder; add a name, such as model.ckpt or model.safetensors, or "
        "name a model's folder in like= (--like). Without that a folder is written only in a "
        "format of folders, from a SavedModel's variables, or from PyTorch weights beside a "
        f"Hugging Face config.json, and {source.name} is neither"
    )
