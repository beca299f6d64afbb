"""Which of an ONNX model's tensors are quantized, and how. Only the nodes that use them say so."""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping

import numpy as np

from ckpt.core.dtypes import BY_NAME, DType
from ckpt.core.geometry import Shape
from ckpt.edits.dequantize import Linear
from ckpt.formats.exported.listing import Listing
from ckpt.formats.exported.onnx_moves import MOVES, Mixed, Moved, after_move
from ckpt.formats.exported.wire import Field

#: A constant's key, or what the nodes have made of constants that may be codes.
Value = str | Moved | Mixed
#: The values that a graph can name, with those of the graphs around it.
Scope = ChainMap[str, Value]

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
_INTEGER = {"MatMulInteger": -1, "ConvInteger": 0}
#: The other ops that take quantized weights, and which of their inputs those are.
_OTHERS = {
    "ConvInteger": [0, 1],
    "DynamicQuantizeLSTM": [1, 2],
    "GatherBlockQuantized": [0],
    "MatMulBnb4": [1],
    "MatMulInteger": [0, 1],
    "MatMulIntegerToFloat": [0, 1],
    "MatMulNBits": [1],
    "QAttention": [1],
    "QGemm": [0, 3, 6],
    "QLinearConv": [8],
    "QMoE": [2, 5, 8],
}
#: No codes pass these ops, nor the quantized ones.
_ENDS = {"Shape", "Size", "QuantizeLinear", "DynamicQuantizeLinear", *_LINEAR, *_OTHERS}
_QUANTIZED = "_quantized"
_OUTPUT_DTYPES = {1: "float32", 10: "float16", 16: "bfloat16"}


class Quantizations:
    """Shown each node in turn, it notes in the listing how the tensors are quantized."""

    def __init__(self, listing: Listing, dtypes: Mapping[int, DType]) -> None:
        self._listing, self._infos, self._dtypes = listing, listing.infos, dtypes
        #: What its graph calls each constant.
        self.names: dict[str, str] = {}
        #: The values of the constants that may be shapes or axes.
        self.integers: dict[str, Shape] = {}
        #: How often each tensor is an input of a node, other than as a scale or a zero point.
        self._other_uses: Counter[str] = Counter()
        #: For the tables of `Gather`: what their names say, which counts if no later node does.
        self._tables: dict[str, Linear | str] = {}

    def note(self, node: Field, scope: Scope) -> None:
        op, names = node.text_of(4), [field.text() for field in node.fields(1)]
        inputs = {at: scope[name] for at, name in enumerate(names) if name and name in scope}
        if not inputs:
            return
        settings = {
            each.text_of(1): each.shape_of(3) or each.shape_of(8) for each in node.fields(5)
        }
        for at, axis in _LINEAR.get(op, {}).items():
            if at in inputs:
                parameters = [inputs.get(n) for n in (at + 1, at + 2) if any(names[n : n + 1])]
                self._note_linear(op, inputs[at], parameters, {"axis": (axis,)} | settings)
        for value in filter(None, map(inputs.get, _OTHERS.get(op, ()))):
            if op in _INTEGER and (parameters := self._named_parameters(value, scope)):
                self._note_linear(op, value, parameters, {"axis": (_INTEGER[op],)})
            else:
                self._refuse(op, value, f"ckpt cannot dequantize this input of {op}")
        table = inputs.get(0) if op == "Gather" else None
        if isinstance(table, str) and (parameters := self._named_parameters(table, scope)):
            self._tables[table] = self._linear(self._moved(table), parameters, {"axis": (0,)})
        if op not in _ENDS:
            if node.text_of(7) not in ("", "ai.onnx") or op in ("Loop", "Scan"):
                self.lose(inputs.values(), op)
            if (result := self._result(op, inputs, len(names), settings)) is not None:
                scope.update((field.text(), result) for field in node.fields(2))
        scaled = {at + n for at in _LINEAR.get(op, ()) for n in (1, 2)}
        used = (value for at, value in inputs.items() if at not in scaled and op != "Identity")
        self._other_uses.update(value for value in used if isinstance(value, str))

    def lose(self, values: Iterable[Value | None], where: str) -> None:
        """For values that go where ckpt cannot see what is done with them."""
        for value in values:
            if isinstance(value, str | Moved):
                info = self._infos[key := self._moved(value).key]
                if info.dtype.itemsize == 1 and info.dtype.kind != "bool" and len(info.shape) > 1:
                    self._settle(key, f"ckpt cannot follow its codes into {where}")

    def finish(self) -> None:
        for key in self._tables.keys() - self._listing.quantized.keys():
            self._settle(key, self._tables[key])
        self._listing.parameters -= self._other_uses.keys()

    def _result(
        self, op: str, inputs: Mapping[int, Value], count: int, settings: Mapping[str, Shape]
    ) -> Value | None:
        first, second = inputs.get(0), inputs.get(1)
        if op == "Identity":
            return first
        codes = {at: value for at, value in inputs.items() if self._may_be_codes(value, at)}
        if 0 in codes and isinstance(first, str | Moved):
            moved = self._moved(first)
            if op in MOVES:
                argument: Shape | None = () if count == 1 else None
                if isinstance(second, str):
                    is_indices = op == "Gather"
                    argument = (
                        self._infos[second].shape if is_indices else self.integers.get(second)
                    )
                return after_move(moved, op, settings, argument)
            wider = self._dtypes.get(sum(settings.get("to", ()))) if op == "Cast" else None
            if wider and np.can_cast(self._infos[moved.key].dtype.dtype, wider.dtype):
                return moved
        # The other inputs of a move are only indices.
        kept = [value for at, value in codes.items() if not (at and op in MOVES)]
        mixed = [value if isinstance(value, Mixed) else self._moved(value) for value in kept]
        return Mixed(op, mixed) if mixed else None

    def _may_be_codes(self, value: Value, at: int) -> bool:
        """A bias may be int32, but past an op's first input such a tensor has indices."""
        if not isinstance(value, str):
            return True
        dtype = (info := self._infos[value]).dtype
        most = 1 if dtype.kind == "float" else 2 if at else 4
        return dtype.kind in ("int", "float") and dtype.itemsize <= most and info.size > 1

    def _moved(self, value: str | Moved) -> Moved:
        if isinstance(value, Moved):
            return value
        return Moved(value, shape := self._infos[value].shape, tuple(range(len(shape))))

    def _named_parameters(self, value: Value | None, scope: Scope) -> list[Value | None]:
        if isinstance(value, str | Moved):
            name = self.names[self._moved(value).key]
            stem = name.removesuffix(_QUANTIZED)
            if name != stem and f"{stem}_scale" in scope:
                return [*filter(None, (scope[f"{stem}_scale"], scope.get(f"{stem}_zero_point")))]
        return []

    def _note_linear(
        self, op: str, value: Value, parameters: list[Value | None], settings: Mapping[str, Shape]
    ) -> None:
        if isinstance(value, Mixed):
            self._refuse(op, value, "")
        else:
            moved = self._moved(value)
            self._settle(moved.key, self._linear(moved, parameters, settings))

    def _refuse(self, op: str, value: Value, why: str) -> None:
        if isinstance(value, Mixed):
            for key, passed in value.take_keys():
                self._settle(key, f"ckpt cannot follow it through {passed} to {op}")
        else:
            self._settle(self._moved(value).key, why)

    def _settle(self, key: str, how: Linear | str) -> None:
        earlier = self._listing.quantized.setdefault(key, how)
        if earlier != how and not isinstance(earlier, str):
            why = how if isinstance(how, str) else "nodes dequantize it in different ways"
            self._listing.quantized[key] = why
        elif isinstance(how, Linear):
            self._listing.parameters.update(how.inputs)

    def _linear(
        self, codes: Moved, parameters: list[Value | None], settings: Mapping[str, Shape]
    ) -> Linear | str:
        keys = [each for each in parameters if isinstance(each, str)]
        if not keys or keys != parameters:
            return "its scale or its zero point is not a constant"
        info, scales = self._infos[codes.key], self._infos[keys[0]]
        block = [max(1, size) for size in info.shape]
        length = sum(settings.get("block_size", ()))
        if scales.size != 1:
            axis = codes.stored_axis(sum(settings["axis"]))
            if axis is None or (length > 0 and codes != self._moved(codes.key)):
                return "ckpt cannot map its scales back to the layout that it is stored in"
            block = [1] * len(block) if length > 0 else block
            block[axis] = max(1, length)
        dtype = _OUTPUT_DTYPES.get(sum(settings.get("output_dtype", ())), scales.dtype.name)
        dtype = dtype if dtype in _OUTPUT_DTYPES.values() else "float32"
        how = Linear(keys[0], keys[1] if keys[1:] else None, tuple(block), BY_NAME[dtype])
        count = math.prod(how.grid(info.shape))
        inputs = [self._infos[each] for each in how.inputs]
        are_real = all(each.dtype.kind in ("int", "float") for each in [info, *inputs])
        if not are_real or (count and any(each.size != count for each in inputs)):
            return "its scale or its zero point does not fit it"
        return how
