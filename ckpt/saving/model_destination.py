"""`ModelDestination`: a path with a trailing slash, which means a folder like the source's."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ckpt.core.progress import Progress
from ckpt.core.source import Source
from ckpt.errors import FailedPreconditionError, InvalidArgumentError, PathNotFoundError
from ckpt.formats import registry
from ckpt.formats.driver import Feature
from ckpt.formats.model_folders.folder import ModelFolder
from ckpt.formats.model_folders.hugging_face import HuggingFaceFolder
from ckpt.formats.model_folders.saved_model import SavedModel
from ckpt.formats.origins import origins_of
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.operations.trees import files_below
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.fs.temp_names import is_draft_folder
from ckpt.saving import save_queue
from ckpt.saving.destination import Destination
from ckpt.storage.commit.single_file import taken
from ckpt.storage.commit.whole_folder import copy_in, new_folder


@dataclass(frozen=True)
class ModelDestination(Destination):
    """A model folder to write. `location` is that of its weights."""

    folder: Location = field(kw_only=True)
    model: ModelFolder = field(kw_only=True)

    @classmethod
    def like(
        cls,
        source: Source,
        path: PathLike,
        storage_options: StorageOptions,
        *,
        format: str | None,
        **settings: Any,
    ) -> Destination:
        """The destination for a folder like the source's. `settings` go to `Destination.of`."""
        own = format or next((origin.format for origin in origins_of(source)), None)
        if own and registry.named(own).can(Feature.FOLDER):
            return Destination.of(path, storage_options, format=own, **settings)
        model, folder = _model_of(source), resolve(path, storage_options)
        driver = model.formats[0] if format is None else registry.named(format)
        if driver not in model.formats:
            able = " or ".join(each.name for each in model.formats)
            raise InvalidArgumentError(
                f"{folder} is to be {model.kind}, whose weights are {able}, not {driver.name}; "
                "drop format= (--format), or name a file in place of the folder"
            )
        location = folder / model.weights_name(driver)
        plain = Destination.of(location.url, storage_options, format=driver.name, **settings)
        options = model.save_options(driver, plain.options)
        return cls(os.fspath(path), location, driver, options, folder=folder, model=model)

    def require(self, feature: Feature) -> None:
        if feature is Feature.MANY_WRITERS:
            raise InvalidArgumentError(
                f"{self.folder}: one process writes {self.model.kind}; drop executor= (--scheduler)"
            )
        super().require(feature)

    def begin(self) -> Location:
        save_queue.wait_for(self.location)
        self.folder.require_no_file()
        if (old := self._replaced(self._companions())) and not self.options.overwrite:
            raise taken(self.folder / min(old))
        return self.location

    def review(self, source: Source) -> None:
        self.model.review(source)
        self.model.rewritten(source)

    def write(self, source: Source, progress: Progress = False) -> str:
        source = self.admit(source)
        model, names = self.model, self._companions()
        rewritten, durable = model.rewritten(source), self.options.durable

        def put(name: str) -> None:
            target = folder / name
            target.parent.make_dirs(durable=durable)
            if name in rewritten:
                target.write_bytes(rewritten[name], WriteOptions(durable=durable))
            else:
                copy_in(model.folder / name, target, durable)
            if durable:
                target.parent.sync()

        with new_folder(
            self.folder, lambda: self._replaced(names), model.manifests, self.options
        ) as folder:
            for name in sorted(set(names).difference(model.manifests)):
                put(name)
            place = folder / model.weights_name(self.format)
            self._write_at(place, model.as_weights(source), progress)
            for name in filter(names.__contains__, model.manifests):
                put(name)
        return self.path

    def _companions(self) -> list[str]:
        """The files to take along, less the destination, which may lie in the source's folder."""
        names = self.model.companions()
        if self.folder.parent == self.model.folder:
            return [name for name in names if not name.startswith(f"{self.folder.name}/")]
        return names

    def _replaced(self, companions: list[str]) -> set[str]:
        """The files in the way, and those of an older model that would be loaded with the new."""
        model, entries = self.model, {}
        with suppress(PathNotFoundError):
            entries = self.folder.scan()
        wanted = {*model.subfolders, *(name.partition("/")[0] for name in companions)}
        found = {name for name, stat in entries.items() if not stat.is_dir}
        for name in wanted.intersection(entries) - found:
            if name in companions or name in model.manifests:
                raise FailedPreconditionError(f"{self.folder / name} is a folder; move it")
            found.update(files_below(self.folder, name))
        # Elsewhere, a file such as `assets/logo.png` has nothing to do with a model.
        has_model = not found.isdisjoint(model.manifests) or any(map(is_draft_folder, entries))
        return found.intersection(companions) | {
            name for name in found if model.is_weights(name) or (has_model and model.is_part(name))
        }


def _model_of(source: Source) -> ModelFolder:
    """The model folder of the first checkpoint under a view, which any others were laid over."""
    for origin in origins_of(source)[:1]:
        if model := SavedModel.around(origin) or HuggingFaceFolder.around(origin):
            return model
    raise InvalidArgumentError(
        "the destination names a folder; add a name, such as model.ckpt or model.safetensors. "
        "A folder is written only in a format of folders, from a SavedModel's variables, or from "
        f"PyTorch weights beside a Hugging Face config.json, and {source.name} is neither"
    )
