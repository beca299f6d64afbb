"""A folder of transformers, diffusers or PEFT: a config, weights, and a tokenizer's files."""

from __future__ import annotations

import json
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from ckpt.core.keys import some
from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.parsing import parse_json
from ckpt.core.source import Source, TensorInfo
from ckpt.core.text import decode_text
from ckpt.edits.view import View
from ckpt.errors import DataLossError, InvalidArgumentError
from ckpt.formats import registry
from ckpt.formats.builtin import SAFETENSORS, TORCH
from ckpt.formats.common.probe import LIST_ENDING, is_file
from ckpt.formats.driver import Driver, Feature
from ckpt.formats.finding import naming
from ckpt.formats.model_folders.folder import ModelFolder
from ckpt.formats.origins import Origin
from ckpt.fs.location import Location
from ckpt.fs.operations.trees import files_below
from ckpt.storage.options import SaveOptions
from ckpt.storage.versioned_files import VersionedFile

_CONFIG, _MODULES = "config.json", "modules.json"
_ADAPTER = "adapter_model"
#: The model's weights in any framework: one file, a shard or their list, maybe of a variant.
_WEIGHTS = re.compile(
    r"(?:(?P<stem>adapter_model|diffusion_pytorch_model)|(?:pytorch_|tf_|flax_)?model)"
    r"(\.\w+)?(-\d+-of-\d+(-[0-9a-f]+)?)?(\.\w+)?\.(safetensors|bin|h5|msgpack)"
    r"(\.index(\.\w+)?\.json)?"
)
_ANY_TENSORS = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|h5|keras|msgpack|npz|ot|onnx(_data)?|gguf|tflite|pb|distcp"
    r"|index|data-\d+-of-\d+|index\.json)$"
)
_PARTS = re.compile(
    r"((adapter|generation|tokenizer|(video_)?(pre)?processor)_)?config\.json|merges\.txt"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|modules|chat_template)\.(json|txt|jinja)"
    r"|(tokenizer|spiece|sentencepiece(\.bpe)?)\.model|additional_chat_templates/.*"
)
#: The config's fields for the dtype: that of transformers 5, and that of earlier versions.
_DTYPE_FIELDS = ("dtype", "torch_dtype")
#: The only dtypes in which PyTorch can build a model.
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")


class HuggingFaceFolder(ModelFolder):
    kind = "a Hugging Face folder"
    formats = (SAFETENSORS, TORCH)
    # The weights come last, as transformers takes a default in place of a missing config.
    manifests = tuple(name + ending for name in naming.MODEL_FILES for ending in ("", LIST_ENDING))
    subfolders = ("additional_chat_templates",)

    def __init__(self, weights: Origin, stem: str | None) -> None:
        super().__init__(weights.location.parent, weights)
        self._stem = stem

    @classmethod
    def around(cls, weights: Origin) -> HuggingFaceFolder | None:
        match = _WEIGHTS.fullmatch(weights.location.name)
        if not match or weights.format not in (each.name for each in cls.formats):
            return None
        configs = (weights.location.parent / name for name in naming.MODEL_CONFIGS)
        is_whole = naming.shard_count(weights.location.name) < 2
        return cls(weights, match["stem"]) if is_whole and any(map(is_file, configs)) else None

    def weights_name(self, format: Driver) -> str:
        if format is TORCH:
            return f"{self._stem or 'pytorch_model'}.bin"
        return f"{self._stem or 'model'}.safetensors"

    def companions(self) -> list[str]:
        return self._sorted_out()[0]

    def is_weights(self, name: str) -> bool:
        return _WEIGHTS.fullmatch(name) is not None

    def is_part(self, name: str) -> bool:
        return _PARTS.fullmatch(name) is not None

    def review(self, source: Source) -> None:
        old, new = self._stored_infos(), source.infos()
        differing = old.keys() ^ new.keys()
        differing |= {key for key in old.keys() & new.keys() if old[key].shape != new[key].shape}
        if differing:
            _warn(
                f"the config of {self.folder} is kept although the edit adds, drops or reshapes "
                f"{some(sorted(differing), 3)}; change it to match"
            )
        if left_out := self._sorted_out()[1]:
            _warn(
                f"{some(left_out)} in {self.folder} are left out, as they hold tensors that the "
                "edit does not reach; copy any that the model needs"
            )

    def as_weights(self, source: Source) -> Source:
        """transformers 4 refuses metadata that does not name the framework."""
        metadata = {"format": "pt", **source.about.metadata}
        return View(source, replace(source.about, metadata=metadata))

    def rewritten(self, source: Source) -> dict[str, bytes]:
        dtype, file = _main_dtype(source.infos()), self.folder / _CONFIG
        if dtype in (None, _main_dtype(self._stored_infos())) or not is_file(file):
            return {}
        config = _read_json(file, dict)
        if "model_type" in config and config.keys().isdisjoint(_DTYPE_FIELDS):
            config |= dict.fromkeys(_DTYPE_FIELDS, dtype)
        _set_dtype(config, dtype)
        return {_CONFIG: (json.dumps(config, indent=2) + "\n").encode()}

    def save_options(self, format: Driver, asked: SaveOptions) -> SaveOptions:
        """Shards stay as large as they were, unless another size is asked for."""
        if asked.max_shard_size and self._stem == _ADAPTER:
            raise InvalidArgumentError(
                f"{self.folder} holds an adapter, which PEFT loads only from one file; "
                "drop max_shard_size (--max-shard-size)"
            )
        if asked.max_shard_size or not format.can(Feature.SHARDS):
            return asked
        with closing(VersionedFile(self.weights.location)) as manifest:
            shards = registry.named(self.weights.format).files(manifest)
        sizes = [stat.size for stat in map(Location.find, shards) if stat]
        return replace(asked, max_shard_size=max(sizes, default=None))

    def _stored_infos(self) -> Mapping[str, TensorInfo]:
        with closing(self.weights.reopen()) as stored:
            return stored.infos()

    def _sorted_out(self) -> tuple[list[str], list[str]]:
        """The files to take along, and those left out because they hold other tensors."""
        entries = self.folder.scan()
        # sentence-transformers keeps its last layers in subfolders, which this file lists.
        modules = _read_json(self.folder / _MODULES, list) if _MODULES in entries else []
        needed = [each.get("path") for each in modules if isinstance(each, dict)]
        kept, left_out = [], []
        for name, stat in sorted(entries.items()):
            is_state = naming.is_training_state(name) or name == "trainer_state.json"
            is_step = stat.is_dir and re.fullmatch(r"(checkpoint-|global_step)\d+", name)
            if name.startswith(".") or self.is_weights(name) or is_state or is_step:
                continue
            files = files_below(self.folder, name) if stat.is_dir else [name]
            if name in needed or not any(map(_ANY_TENSORS.search, files)):
                kept += files
            else:
                left_out.append(name)
        return kept, left_out


def _main_dtype(infos: Mapping[str, TensorInfo]) -> str | None:
    """The float dtype that most values have."""
    sizes = Counter[str]()
    for info in infos.values():
        if info.dtype.name in _MODEL_DTYPES:
            sizes[info.dtype.name] += info.size
    return max(sizes, key=sizes.__getitem__, default=None)


def _set_dtype(config: dict[str, Any], dtype: str | None) -> None:
    """Set the dtype in a config, and in those of the model's parts, such as `text_config`."""
    for name, value in config.items():
        if name in _DTYPE_FIELDS and (value is None or value in _MODEL_DTYPES):
            config[name] = dtype
        elif isinstance(value, dict) and "model_type" in value:
            _set_dtype(value, dtype)


def _read_json(file: Location, kind: type) -> Any:
    try:
        value = parse_json(decode_text(file.read_bytes(MAX_HEADER_BYTES)))
    except ValueError as error:
        raise DataLossError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise DataLossError(f"{file} does not hold a JSON {'list' if kind is list else 'object'}")
    return value


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)
