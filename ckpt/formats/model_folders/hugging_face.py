"""A folder of transformers, diffusers, sentence-transformers, PEFT, the Trainer or accelerate."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.edits.view import View
from ckpt.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    PathNotFoundError,
)
from ckpt.formats.builtin import SAFETENSORS, TORCH
from ckpt.formats.common.json_files import read_json
from ckpt.formats.common.probe import LIST_ENDING, FolderProbe, is_file
from ckpt.formats.common.shard_sets import read_weight_map
from ckpt.formats.driver import Driver
from ckpt.formats.finding.naming import ADAPTER_CONFIG, CONFIG
from ckpt.formats.finding.parts import ACCELERATE, MODULES, PIPELINE, TRAINER_STATE, Kind, Part
from ckpt.formats.finding.rank_parts import check_latest
from ckpt.formats.finding.weight_names import ADAPTER, BIN, SAFE, suffix_of
from ckpt.formats.model_folders.folder import Edit, ModelFolder, Placement, WritableFolder
from ckpt.formats.model_folders.hugging_face_config import following, without_fields
from ckpt.formats.model_folders.tokenizer_files import MORE_TEMPLATES, is_of_tokenizer, outranking
from ckpt.formats.origins import folder_of
from ckpt.formats.trainers import LATEST
from ckpt.fs.location import Location
from ckpt.fs.operations.compare import same_content
from ckpt.storage.options import SaveOptions
from ckpt.storage.versioned_files import VersionedFile

_STATE = re.compile(
    rf"{TRAINER_STATE}|training_args\.bin|custom_checkpoint_\d+\.pkl|latest|zero_to_fp32\.py"
    r"|(global_step\d+|optimizer_\d+)/.*"
)
#: The names of a component's weights for any framework, from that component's folder.
_COPY = re.compile(
    r"(onnx|openvino|coreml|original)/.*|[^/]*\.(gguf|tflite)"
    r"|((diffusion_)?(pytorch_|tf_|flax_|rust_|openvino_|encoder_|decoder_\w*?)?model|consolidated)"
    r"(\b|_quant)[^/]*\.(safetensors|bin|pth|h5|msgpack|ot|xml|onnx(.data)?)(\.index[^/]*)?"
)
#: The JSON files that the libraries cannot load without.
_PARSED = re.compile(
    rf"(.*/)?(\w*config\.json|(tokenizer|vocab|modules|special_tokens_map)\.json|{PIPELINE}"
    rf"|{TRAINER_STATE})"
)
#: Where modelopt describes its quantization, in place of the config.
_SCHEME_FILE = "hf_quant_config.json"


class HuggingFaceFolder(WritableFolder):
    kind = "a Hugging Face folder"
    formats = (SAFETENSORS, TORCH)

    def files_of(self, part: Part) -> list[str]:
        if part.is_joined:
            return super().files_of(part)
        return [part.manifest, *_listed(self.folder, part.manifest)]

    def subfolders(self) -> set[str]:
        names = super().subfolders() | {MORE_TEMPLATES}
        for listing in PIPELINE, MODULES:
            with suppress(DataLossError, PathNotFoundError):
                names.update(needed_by(listing, read_json(self.folder / listing, object)))
        return names

    def is_state(self, name: str) -> bool:
        return _STATE.fullmatch(name) is not None

    def is_copy(self, name: str) -> bool:
        is_one_file = "/" not in name and name.endswith((".safetensors", ".ckpt"))
        inside = {name, *(name.removeprefix(f"{part.subfolder}/") for part in self.parts.all)}
        return any(map(_COPY.fullmatch, inside)) or (is_one_file and PIPELINE in self.carried)

    def is_same(self, name: str, other: ModelFolder, ignored: Collection[str]) -> bool:
        if super().is_same(name, other, ignored):
            return True
        with suppress(DataLossError):
            files = [each.folder / name for each in (self, other) if _PARSED.fullmatch(name)]
            values = [without_fields(read_json(file, object), ignored) for file in files]
            return bool(values) and values[0] == values[1]
        return False

    def check(self, name: str) -> bool:
        if name == LATEST:
            check_latest(FolderProbe(self.folder))
        if not _PARSED.fullmatch(name):
            return False
        for subfolder in needed_by(name, read_json(self.folder / name, object)):
            if not any(each.startswith(f"{subfolder}/") for each in self.carried):
                raise DataLossError(
                    f"{self.folder / name} needs {subfolder!r}, which is missing or has no config"
                )
        if name == ADAPTER_CONFIG and not any(map(is_adapter, self.parts.all)):
            raise DataLossError(f"{self.folder / name} has no adapter's weights beside it")
        return True

    def config_name(self, part: Part) -> str:
        name = ADAPTER_CONFIG if is_adapter(part) else CONFIG
        return posixpath.join(part.subfolder, name) if part.weights else ""

    def config_of(self, part: Part) -> dict[str, Any]:
        name = self.config_name(part)
        return read_json(self.folder / name) if name and is_file(self.folder / name) else {}

    def place(
        self, part: Part, size: int, format: Driver | None, options: SaveOptions, in_place: bool
    ) -> Placement:
        """Shards stay shards, as large as they were, unless another size is asked for."""
        if part.is_joined and not part.weights:
            raise InvalidArgumentError(
                f"{self.folder / part.manifest} is the files of ranks, which ckpt cannot write; "
                f"leave the part {part.name!r} as it is, or convert it by itself"
            )
        shards, asked = _listed(self.folder, part.manifest), options.max_shard_size
        if asked and part != self.parts.model and not self._takes_shards(part):
            asked = None  # the size is meant for the others
        sizes = [stat.size for name in shards if (stat := (self.folder / name).find())]
        options = replace(options, max_shard_size=asked or max(sizes, default=None))
        if part.weights is None:
            return Placement(part.manifest, TORCH, options, part.manifest)
        is_usual = posixpath.basename(part.manifest) in part.weights.manifests()
        has_own_name = not (is_usual or part.is_joined)
        if asked and (not self._takes_shards(part) or (has_own_name and not shards)):
            raise InvalidArgumentError(
                f"{self.folder / part.manifest} is loaded only as one file; "
                "drop max_shard_size (--max-shard-size)"
            )
        if has_own_name:
            if format is TORCH:
                raise InvalidArgumentError(
                    f"{self.folder / CONFIG} names safetensors; drop format="
                )
            return Placement(part.manifest, SAFETENSORS, options, part.manifest)
        is_sharded = size > asked if asked else bool(shards)
        stays = in_place and not is_sharded and suffix_of(part.manifest) == BIN
        format = format or (TORCH if stays else SAFETENSORS)
        name = manifest = part.weights.file(BIN if format is TORCH else SAFE)
        if is_sharded and format is SAFETENSORS:
            name, manifest = name + LIST_ENDING, part.weights.shard_list(SAFE)
        name, manifest = (posixpath.join(part.subfolder, each) for each in (name, manifest))
        return Placement(name, format, options, manifest)

    def _takes_shards(self, part: Part) -> bool:
        """PEFT, accelerate and the modules of sentence-transformers load only single files."""
        if part.weights is None or is_adapter(part):
            return False
        if part.subfolder or is_file(self.folder / MODULES):
            return not {"model_type", "_class_name"}.isdisjoint(self.config_of(part))
        return not is_file(self.folder / ACCELERATE)

    def manifests(self, part: Part) -> list[str]:
        usual = part.weights.manifests() if part.weights else []
        names = [posixpath.join(part.subfolder, name) for name in usual]
        return names if names and (part.manifest in names or part.is_joined) else [part.manifest]

    def replaced(self, part: Part, manifest: str, folder: Location) -> list[str]:
        """What the library now loads there, and whatever it would take before the new files."""
        if part.is_joined and not part.weights:  # another job may have had more ranks
            with suppress(Error):
                return ModelFolder(self.parts._replace(folder=folder)).files_of(part)
            return []
        names = self.manifests(part)
        there = [name for name in names if is_file(folder / name)]
        going = {*there[:1], *set(there).intersection(names[: names.index(manifest) + 1])}
        return sorted(file for name in going for file in (name, *_listed(folder, name)))

    def rivals(self, part: Part, manifest: str) -> list[str]:
        """A library may leave a single file and shards side by side, and load only one of them."""
        if part.weights is None or len(self.manifests(part)) == 1:
            return []
        listing = (self.folder / part.subfolder).children()
        names = (
            n for end in {SAFE, suffix_of(manifest)} for n in part.weights.files_among(listing, end)
        )
        return sorted(
            {posixpath.join(part.subfolder, name) for name in names} - {*self.files_of(part)}
        )

    def rewritten(self, part: Part, edit: Edit) -> dict[str, bytes | None]:
        name, old = self.config_name(part), self.config_of(part)
        new = following(old, edit, self.folder / name) if old else old
        files: dict[str, bytes | None] = {}
        if new != old and part.kind is not Kind.VARIANT and not is_adapter(part):
            files[name] = (json.dumps(new, indent=2) + "\n").encode()
        scheme = posixpath.join(part.subfolder, _SCHEME_FILE)
        return files | (
            {scheme: None} if edit.dequantizes and is_file(self.folder / scheme) else {}
        )

    def as_weights(self, part: Part, edit: Edit) -> Source:
        """transformers 4 refuses metadata that does not name the framework."""
        metadata = {"format": "pt"} if part.weights else {}
        about = replace(edit.new.about, metadata={**metadata, **edit.new.about.metadata})
        return View(edit.new, about)

    def refuse_mixture(self, folder: Location, copied: Mapping[str, Location]) -> None:
        changed = {
            posixpath.dirname(name)
            for name in filter(is_of_tokenizer, copied)
            if not (is_file(folder / name) and same_content(copied[name], folder / name))
        }
        for home in sorted(changed):
            own = {posixpath.relpath(name, home or ".") for name in copied}
            rivals = outranking(own, folder / home, templates=True)
            if stale := [name for name in rivals if is_file(folder / home / name)]:
                raise FailedPreconditionError(
                    f"{folder / home} has {some(stale)}, which would override this model's "
                    "tokenizer; move those away, or name another folder"
                )


def _listed(folder: Location, manifest: str) -> list[str]:
    """The shards that exist of those that a list names. Only weights can be among them."""
    if not (manifest.endswith(".json") and is_file(folder / manifest)):
        return []
    with suppress(DataLossError), closing(VersionedFile(folder / manifest)) as listing:
        home = posixpath.dirname(manifest)
        names = (posixpath.normpath(posixpath.join(home, n)) for n in read_weight_map(listing))
        return [n for n in names if n.endswith(suffix_of(manifest)) and is_file(folder / n)]
    return []


def needed_by(name: str, listing: object) -> list[str]:
    """The subfolders that a list of components names. A module may have no file to save."""
    if name == PIPELINE and isinstance(listing, dict):
        lists = {each: v for each, v in listing.items() if isinstance(v, list) and each[:1] != "_"}
        return [each for each, v in lists.items() if list(map(type, v)) == [str, str]]
    modules = listing if name == MODULES and isinstance(listing, list) else []
    saved = (each for each in modules if isinstance(each, dict) and each.get("path"))
    paths = (str(each["path"]) for each in saved if "Normalize" not in str(each.get("type")))
    return [path for path in paths if re.fullmatch(r"\w[\w.-]*", path)]


def is_adapter(part: Part) -> bool:
    return part.weights is not None and part.weights.stem == ADAPTER


def config_beside(source: Source) -> dict[str, Any]:
    """The config of the first checkpoint under a view, or an empty one."""
    folder = folder_of(source)
    return read_json(folder / CONFIG) if folder and is_file(folder / CONFIG) else {}
