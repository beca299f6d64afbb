"""How checkpoints name the parts of a quantized weight, for `roles_of` and for dequantizing."""

from __future__ import annotations

import re
from collections import defaultdict

from ckpt.core.dtypes import BY_NAME
from ckpt.core.keys import readable_name
from ckpt.core.source import Source

#: The name of a scale or another parameter, after that of its codes, their weight or their layer.
_PARAMETER = re.compile(
    r"(?:^|[/._]+)((?:(?:input|output|activation|global|nested|pre_quant|per_tensor)_)*"
    r"(?:[qw]?scales?(?:_inv|_2|_weight|_input|_act|_ub|_and_zero)?|zero_points?|[qw]?zeros?"
    r"|q?biases|shift|g_idx|codebooks|s[uv]h|absmax|quant_map|quant_state\.\w+|SCB|comfy_quant))$"
)
_CODE_DTYPES = {name for name, dtype in BY_NAME.items() if dtype.itemsize == 1} - {"bool"}
_CODE_DTYPES |= {"int16", "int32", "uint32"}  # with several codes packed in each
_GGUF_BLOCKS = "gguf", "uint8"
PACKING = re.compile(r"(?:_quantized|[._]blocks|_packed|_q|_qdata|(?:\._data)+)$")
_CODES = re.compile(
    r"(?:^|[/._])(?:q?weight|W|kernel|q?values?|codes|trellis|(?:_packed_params[./]){2}0)$"
)
_ATTENTION_SCALE = re.compile(r"(?:^|[/.])([qkv]|kv|prob)_(?:scale|zero_point)$")
#: ComfyUI tells a scaled model by this tensor, whose dtype is that of the codes.
COMFY_MARKER = "scaled_fp8"


def quantized_parts(source: Source) -> set[str]:
    """The codes that have scales named after them, and all that serves those."""
    weights = quantized_weights(source)
    # GGUF's blocks hold their own scales.
    parts = {
        key
        for key, info in source.infos().items()
        if info.dtype.kind == "quantized" or (source.about.format, info.dtype.name) == _GGUF_BLOCKS
    }
    return parts.union(weights, *weights.values(), shared_parts(source, bool(weights)))


def quantized_weights(source: Source) -> dict[str, dict[str, str]]:
    """For each tensor of codes, the keys of its parameters, with their names, as "scale_inv"."""
    infos, codes = source.infos(), defaultdict(list)
    for key, info in infos.items():
        # bitsandbytes may pack its codes into floats.
        if info.shape and (info.dtype.name in _CODE_DTYPES or f"{key}.absmax" in infos):
            stem = PACKING.sub("", readable_name(key))
            for _ in range(3):
                codes[stem].append(key)
                stem = _CODES.sub("", stem)
    weights: dict[str, dict[str, str]] = defaultdict(dict)
    for key in infos if codes else ():
        if named := _PARAMETER.search(readable_name(key)):
            for owner in codes.get(named.string[: named.start()], ()):
                weights[owner][key] = named[1]
    return dict(weights)


def shared_parts(source: Source, has_codes: bool) -> set[str]:
    """The parts that belong to no one weight: markers, and the scales of an attention cache."""
    infos = source.infos()
    keys = [key for key in infos if key.endswith(("_scale", "_zero_point", COMFY_MARKER))]
    scales = {key: named[1] for key in keys if (named := _ATTENTION_SCALE.search(key))}
    # Some models learn a `q_scale` and a `k_scale`, but a quantized cache has values too.
    is_cache = not {"v", "kv"}.isdisjoint(scales.values())
    parts = {key for key in scales if is_cache and (has_codes or infos[key].size == 1)}
    return parts | {key for key in keys if key.endswith(COMFY_MARKER)}
