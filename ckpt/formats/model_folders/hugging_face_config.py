"""Making a config follow an edit of its weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

from ckpt.core.keys import some
from ckpt.core.source import Infos, Source
from ckpt.core.tree.role import Role
from ckpt.edits.names.quantized_keys import quantized_parts
from ckpt.edits.names.roles import roles_of
from ckpt.errors import InvalidArgumentError
from ckpt.formats.model_folders.folder import Edit
from ckpt.fs.location import Location

#: The config's fields for the dtype: that of transformers 5, and that of earlier versions.
DTYPE_FIELDS = ("dtype", "torch_dtype")
#: The only dtypes in which PyTorch can build a model.
MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
SCHEME_FIELDS = ("quantization_config", "compression_config")
#: Where transformers keeps the dtype that a model had before it was quantized.
OLD_DTYPE_FIELD = "_pre_quantization_dtype"


def following(config: dict[str, Any], edit: Edit, file: Location) -> dict[str, Any]:
    """The config for the new weights. Raises if it would describe another model than they are."""
    old, new = edit.old.infos(), edit.new.infos()
    config = {**config, **edit.settings}
    if edit.dequantizes:
        config = without_fields(config, [*SCHEME_FIELDS, OLD_DTYPE_FIELD])
        old = {key: old[key] for key in old.keys() - (quantized_parts(edit.old) - new.keys())}
    ties = edit.old.ties()
    kept = {ties.get(key, key) for key in new}
    misfits = {key for key in old if ties.get(key, key) not in kept} | (new.keys() - old.keys())
    reshaped = {key for key in old.keys() & new.keys() if old[key].shape != new[key].shape}
    if size := _new_vocabulary_size(config.get("vocab_size"), old, new, reshaped):
        config["vocab_size"], reshaped = size, set()
    if misfits := (misfits | reshaped) - edit.meant:
        raise InvalidArgumentError(
            f"{file} would no longer describe the weights, as the edit adds, drops or reshapes "
            f"{some(sorted(misfits), 3)}. Name a folder with the right config in like= (--like), "
            "or pass format='safetensors' (--format safetensors) and then mend the config"
        )
    if (dtype := main_dtype(edit.new)) in (None, main_dtype(edit.old)):
        return config
    if "model_type" in config and config.keys().isdisjoint(DTYPE_FIELDS):
        config |= dict.fromkeys(DTYPE_FIELDS)
    return _with_dtype(config, _lossless_dtype(edit) or dtype)


def _lossless_dtype(edit: Edit) -> str | None:
    """A library loads all weights in one dtype, which must not narrow those that a cast spared."""
    old, new, was = edit.old.infos(), edit.new.infos(), main_dtype(edit.old)
    dtypes = {
        new[key].dtype
        for key in roles_of(edit.new).having(Role.WEIGHT) & old.keys()
        if old[key].dtype.name == was and new[key].dtype.name in MODEL_DTYPES and new[key].size > 1
    }
    ranks = {each.name: (each.itemsize, each.name == was) for each in dtypes}
    return max(sorted(ranks), key=ranks.__getitem__, default=None)


def without_fields(value: Any, fields: Collection[str]) -> Any:
    """JSON less the fields of these names, at any depth."""
    if isinstance(value, dict):
        return {name: without_fields(v, fields) for name, v in value.items() if name not in fields}
    return [without_fields(each, fields) for each in value] if isinstance(value, list) else value


def _new_vocabulary_size(size: object, old: Infos, new: Infos, reshaped: set[str]) -> int | None:
    """The one size that all tensors with a row for each token now have, if only that changes."""
    by_token = {key for key in old.keys() & new.keys() if old[key].shape[:1] == (size,)}
    if reshaped != by_token or any(old[key].shape[1:] != new[key].shape[1:] for key in by_token):
        return None
    sizes = {rows for key in by_token for rows in new[key].shape[:1]}
    return sizes.pop() if len(sizes) == 1 else None


def main_dtype(source: Source) -> str | None:
    """The float dtype that most values have, apart from the scales of quantized weights."""
    sizes, scales = Counter[str](), quantized_parts(source)
    for key, info in source.infos().items():
        if info.dtype.name in MODEL_DTYPES and key not in scales:
            sizes[info.dtype.name] += info.size
    return max(sizes, key=sizes.__getitem__, default=None)


def _with_dtype(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """The config with this dtype, also in those of the model's parts, such as `text_config`."""
    changed = dict(config)
    for name, value in config.items():
        if name in DTYPE_FIELDS and (value is None or value in MODEL_DTYPES):
            changed[name] = dtype
        elif isinstance(value, dict) and "model_type" in value:
            changed[name] = _with_dtype(value, dtype)
    return changed
