"""Dequantizing a model whose scales are tensors beside its weights, as FP8 models have them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckpt.core.dtypes import BY_NAME, DType
from ckpt.core.geometry import Shape
from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.edits.dequantize import Linear, dequantized
from ckpt.edits.names.quantized_keys import COMFY_MARKER, PACKING, quantized_weights, shared_parts
from ckpt.edits.view import View
from ckpt.errors import UnimplementedError
from ckpt.formats.builtin import HDF5, KERAS
from ckpt.formats.exported import GGUF, ONNX, TFLITE
from ckpt.formats.model_folders.hugging_face import config_beside
from ckpt.formats.model_folders.hugging_face_config import (
    DTYPE_FIELDS,
    MODEL_DTYPES,
    OLD_DTYPE_FIELD,
    SCHEME_FIELDS,
    main_dtype,
)

#: The formats whose readers apply the scales.
_SELF_DESCRIBING = ONNX.name, TFLITE.name, GGUF.name
_COMFY_ENTRY = "_quantization_metadata"
#: The values of `quant_method` that ckpt knows. With none, the tensors alone tell.
_METHODS = None, "fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt"
_MX_BLOCK = 1, 32

#: The names of a weight's scale. DeepSeek's "inverse" multiplies the codes like the others.
_SCALES = "scale", "scale_inv", "scale_weight", "qscale_weight"
#: The parameters that say nothing of a weight's values.
_INCIDENTAL = re.compile(r"(?:input|output|activation)_.*|scale_input|qscale_act|comfy_quant")
_SCALE_ENDINGS = "weight_scale", "_scale_inv", "scale_weight"
#: How keys end in other schemes, only for naming those.
_OTHER_SCHEMES = {
    "qweight": "GPTQ, AWQ or the like",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_packed": "packed compressed-tensors",
    "blocks": "MXFP4",
    "scale_2": "NVFP4",
    ".biases": "MLX",
}


def with_scales_applied(source: Source) -> Source:
    """Floats for the quantized weights, without the tensors that served them.

    Raises `UnimplementedError` if any codes would be left.
    """
    infos = source.infos()
    if typed := [key for key, info in infos.items() if info.dtype.kind == "quantized"]:
        why = "ckpt applies no scales to TensorFlow's and PyTorch's quantized tensors"
        raise _refusal(source, some(typed), why)
    if source.about.format in _SELF_DESCRIBING:
        return source
    if source.about.format in (KERAS.name, HDF5.name):
        narrow = (key for key, info in infos.items() if info.dtype.name in ("int8", "uint8"))
        if codes := [key for key in narrow if len(infos[key].shape) > 1 and "/vars/" in key]:
            raise _refusal(source, some(codes), "ckpt does not know the schemes of Keras")
    model = _Model(source, config_beside(source))
    if not model.weights and not model.scheme:
        return source
    metadata = {name: text for name, text in source.about.metadata.items() if name != _COMFY_ENTRY}
    plain = View(source, replace(source.about, metadata=metadata))
    return dequantized(plain, {key: model.linear(key) for key in model.weights}, model.parameters)


class _Model:
    def __init__(self, source: Source, config: Mapping[str, Any]) -> None:
        self._source, self._infos = source, source.infos()
        schemes = (each for each in _values(config, *SCHEME_FIELDS) if isinstance(each, dict))
        self.scheme: dict[str, Any] = next(schemes, {})
        self._method = self.scheme.get("quant_method")
        if self._method not in _METHODS:
            why = f"ckpt does not know the quant_method {self._method!r} of its config.json"
            raise _refusal(source, "it", why)
        if self.scheme.get("transform_config"):
            raise _refusal(source, "it", "ckpt cannot undo the transform_config of its config.json")
        self.weights = quantized_weights(source)
        self.parameters = shared_parts(source, bool(self.weights)).union(*self.weights.values())
        self._is_comfy = _COMFY_ENTRY in source.about.metadata or any(
            key.endswith((COMFY_MARKER, "comfy_quant")) for key in self.parameters
        )
        self._dtype = self._float_dtype(config)
        self._blocks = _stated_blocks(self.scheme) or self._shown_blocks()
        self._refuse_halves()

    def linear(self, key: str) -> Linear:
        info, named = self._infos[key], self.weights[key]
        needed = {each: name for each, name in named.items() if not _INCIDENTAL.fullmatch(name)}
        scale = next((each for each in needed if needed[each] in _SCALES), "")
        zero_point = next((each for each in needed if needed[each] == "zero_point"), None)
        # Other schemes pack two codes into an int8.
        is_int8 = info.dtype == "int8" and self._method == "compressed-tensors"
        is_plain = (is_int8 or info.dtype.name.startswith("float8")) and not PACKING.search(key)
        if not is_plain or not scale or needed.keys() - {scale, zero_point}:
            raise self._unknown(key)
        scales = self._infos[scale]
        exponents = scales.dtype == "uint8" and bool(self.scheme)
        if not exponents and scales.dtype.name not in (*MODEL_DTYPES, "float8_e8m0fnu"):
            raise self._unknown(key)
        if zero_point and self._infos[zero_point].shape != scales.shape:
            raise self._unknown(key)
        return Linear(scale, zero_point, self._block(key, scale), self._dtype, exponents)

    def _block(self, key: str, scale: str) -> Shape:
        shape, grid = self._infos[key].shape, self._infos[scale].shape
        padded = (*grid, *[1] * (len(shape) - len(grid)))
        if self._infos[scale].size == 1:
            return tuple(max(1, size) for size in shape)
        # Only a `weight` is known to have its outputs first.
        is_ambiguous = grid != padded and grid[-1] == shape[-1] and not key.endswith("weight")
        if len(padded) == len(shape) and not is_ambiguous:
            is_exponent = self._infos[scale].dtype.itemsize == 1 and bool(self.scheme)
            blocks = self._blocks if grid == padded else ()
            lengths = [
                _lengths(shape[axis], padded[axis], axis, [*blocks, *[_MX_BLOCK] * is_exponent])
                for axis in range(-len(shape), 0)
            ]
            if all(len(each) == 1 for each in lengths):
                return tuple(min(each) for each in lengths)
        raise _refusal(
            self._source,
            f"{key!r} of shape {shape}",
            f"nothing says how {scale!r} of shape {grid} covers it (a config.json beside it "
            "may give the weight_block_size in its quantization_config)",
        )

    def _shown_blocks(self) -> set[Shape]:
        """Square blocks whose side is a power of two that some weight is evenly cut into.

        No other power of two gives an axis as many blocks. ComfyUI shuffles the scales of blocks.
        """
        sides = set()
        for key, named in self.weights.items() if not self._is_comfy else ():
            for scale in (each for each in named if named[each] in _SCALES):
                pairs = zip(self._infos[key].shape, self._infos[scale].shape, strict=False)
                sides |= {size // n for size, n in pairs if 1 < n < size and not size % n}
        return {(side, side) for side in sides if side.bit_count() == 1}

    def _float_dtype(self, config: Mapping[str, Any]) -> DType:
        stated = _values(config, *DTYPE_FIELDS, OLD_DTYPE_FIELD)
        name = next((each for each in stated if each in MODEL_DTYPES), None)
        return BY_NAME[name or main_dtype(self._source) or "float32"]

    def _refuse_halves(self) -> None:
        """Codes without a scale, and scales without codes, as one shard alone may have."""
        paired = self.parameters.union(self.weights)
        left = {key: info for key, info in self._infos.items() if key not in paired}
        scales = [key for key in left if "scale" in key and left[key].dtype.itemsize > 1]
        layers = {key.rpartition(".")[0] for key in scales} - {""}
        for key, info in left.items():
            # FP8 may be meant as it is. ComfyUI takes a missing scale for 1.
            is_scaled = self.scheme or self.weights or key.rpartition(".")[0] in layers
            is_fp8 = info.dtype.name.startswith("float8") and is_scaled and not self._is_comfy
            is_integer = info.dtype.name in ("int8", "uint8") and self.scheme
            if (is_fp8 or is_integer) and len(info.shape) > 1:
                raise _refusal(self._source, repr(key), "no scale is named after it")
            if key.endswith(_SCALE_ENDINGS if self.scheme or self.weights else "weight_scale_inv"):
                raise _refusal(self._source, "it", f"ckpt finds no codes for the scale {key!r}")

    def _unknown(self, key: str) -> UnimplementedError:
        keys = [key, *self.weights[key]]
        names = (name for end, name in _OTHER_SCHEMES.items() for k in keys if k.endswith(end))
        name = next(names, self._method)
        parts = f"{self._infos[key].dtype} codes with {some(keys[1:])}"
        why = f"ckpt does not know its scheme ({f'{name}: ' if name else ''}{parts})"
        return _refusal(self._source, repr(key), why)


def _lengths(size: int, count: int, axis: int, blocks: Collection[Shape]) -> set[int]:
    """The lengths of a block that cut an axis, counted from the last, into so many."""
    if count in (1, size):
        return {max(1, size) if count == 1 else 1}
    return {block[axis] for block in blocks if axis >= -2 and -(-size // block[axis]) == count}


def _stated_blocks(scheme: Mapping[str, Any]) -> set[Shape]:
    blocks = [*_values(scheme, "weight_block_size", "block_structure")]
    blocks += ([1, size] for size in _values(scheme, "group_size"))
    pairs = (block for block in blocks if isinstance(block, list) and len(block) == 2)
    return {tuple(pair) for pair in pairs if all(type(n) is int and n > 0 for n in pair)}


def _values(config: Mapping[str, Any], *names: str) -> Iterator[Any]:
    """The fields of these names: first the config's own, then those of its parts."""
    yield from (config[name] for name in names if name in config)
    for name, part in config.items():
        if isinstance(part, dict) and name != "input_activations":
            yield from _values(part, *names)


def _refusal(source: Source, what: str, why: str) -> UnimplementedError:
    return UnimplementedError(
        f"{source.name}: cannot dequantize {what}, as {why}; "
        "to get the stored codes, drop dequantize= (--dequantize)"
    )
