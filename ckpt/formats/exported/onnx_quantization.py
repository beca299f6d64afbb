"""Which of an ONNX model's tensors are quantized, and how. Only the nodes that use them say so."""

from __future__ import annotations

import math
from collections import ChainMap

from ckpt.core.dtypes import BY_NAME
from ckpt.edits.dequantize import Linear
from ckpt.formats.exported.listing import Listing
from ckpt.formats.exported.wire import Field

#: The key of each constant that a graph can name, with those of the graphs around it.
Scope = ChainMap[str, str]

#: For each op, the inputs that a scale and a zero point follow, and the axis that those run along.
_LINEAR = {
    "DequantizeLinear": {0: 1},
    "QLinearConv": {0: 0, 3: 0},
    "QLinearMatMul": {0: -2, 3: -1},
    "QLinearAdd": {0: 0, 3: 0},
    "QLinearMul": {0: 0, 3: 0},
    "DynamicQuantizeMatMul": {1: -1},
}
#: The ops that take no scale. ONNX Runtime's quantizer names it after the weight.
_INTEGER = {"MatMulInteger": -1, "ConvInteger": 0, "Gather": 0}
#: The other ops that take quantized weights, and which of their inputs those are.
_OTHERS = {
    "ConvInteger": [1],
    "DynamicQuantizeLSTM": [1, 2],
    "GatherBlockQuantized": [0],
    "MatMulBnb4": [1],
    "MatMulInteger": [1],
    "MatMulIntegerToFloat": [1],
    "MatMulNBits": [1],
    "QAttention": [1],
    "QGemm": [3, 6],
    "QLinearConv": [8],
    "QMoE": [2, 5, 8],
}
_QUANTIZED = "_quantized"
_OUTPUT_DTYPES = {1: "float32", 10: "float16", 16: "bfloat16"}


def note_quantization(listing: Listing, node: Field, scope: Scope) -> list[str]:
    """Returns the constants that the node takes for anything but a scale or a zero point."""
    op, names = node.text_of(4), [field.text() for field in node.fields(1)]
    keys = {at: scope[name] for at, name in enumerate(names) if name and name in scope}
    settings = {each.text_of(1): each.integer_of(3) for each in node.fields(5)}
    found: dict[str, Linear | str] = {
        keys[at]: f"ckpt cannot dequantize this input of {op}"
        for at in _OTHERS.get(op, ())
        if at in keys
    }
    for at, axis in _LINEAR.get(op, {}).items():
        if at not in keys:
            continue
        has_zero_point = any(names[at + 2 : at + 3])
        if at + 1 not in keys or (has_zero_point and at + 2 not in keys):
            found[keys[at]] = "its scale or its zero point is not a constant"
            continue
        scale, zero_point = keys.pop(at + 1), keys.pop(at + 2, None)
        found[keys[at]] = _linear(listing, keys[at], scale, zero_point, {"axis": axis} | settings)
    for name in names[:2] if op in _INTEGER else ():
        stem = name.removesuffix(_QUANTIZED)
        if name != stem and name in scope and f"{stem}_scale" in scope:
            parameters = scope[f"{stem}_scale"], scope.get(f"{stem}_zero_point")
            found[scope[name]] = _linear(listing, scope[name], *parameters, {"axis": _INTEGER[op]})
    for key, how in found.items():
        if listing.quantized.setdefault(key, how) != how:
            listing.quantized[key] = "nodes dequantize it in different ways"
        elif isinstance(how, Linear):
            listing.parameters.update(how.inputs)
    return list(keys.values())


def _linear(
    listing: Listing, key: str, scale: str, zero_point: str | None, settings: dict[str, int]
) -> Linear | str:
    info, scales = listing.infos[key], listing.infos[scale]
    axis, rank = settings["axis"], len(info.shape)
    block = [max(1, size) for size in info.shape]
    length = settings.get("block_size", 0)
    if scales.size != 1 and -rank <= axis < rank:
        block = [1] * rank if length > 0 else block
        block[axis] = max(1, length)
    dtype = _OUTPUT_DTYPES.get(settings.get("output_dtype", 0), scales.dtype.name)
    dtype = dtype if dtype in _OUTPUT_DTYPES.values() else "float32"
    how = Linear(scale, zero_point, tuple(block), BY_NAME[dtype])
    count = math.prod(how.grid(info.shape))
    inputs = [listing.infos[each] for each in how.inputs]
    are_real = all(each.dtype.kind in ("int", "float") for each in [info, *inputs])
    if not are_real or (count and any(each.size != count for each in inputs)):
        return "its scale or its zero point does not fit it"
    return how
