"""What a SavedModel's graph asks of its variables, read from the op that restores them.

    MetaGraphDef { 2: GraphDef, 3: SaverDef { 3: the name of the restore op } }

    Const keys, Const slices -> RestoreV2 (dtypes) -> Identity -> Assign <- variable (shape)

TensorFlow 1 has these nodes in the graph itself. TensorFlow 2 has them in a function, whose
arguments are the variables. `tf_graph.py` draws the other messages.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ckpt.core.dtypes import DType
from ckpt.core.geometry import Shape
from ckpt.core.limits import MAX_RANK
from ckpt.formats.exported.graph_outline import meta_graphs
from ckpt.formats.exported.listing import dtype_numbered
from ckpt.formats.exported.tf_graph import attribute_of, value_of
from ckpt.formats.exported.wire import Field
from ckpt.fs.location import Location
from ckpt.tensorflow.dtype_codes import BY_CODE

_NAME, _OP, _INPUT = 1, 2, 3


class Expected(NamedTuple):
    dtype: DType
    #: -1 stands for any size, and None for any shape.
    shape: Shape | None = None
    #: Whether the graph states the shape. It does not for the keys and values of a table.
    is_declared: bool = False

    def takes(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(self.shape) == len(shape) and all(ours in (-1, theirs) for ours, theirs in pairs)


def expected_by(graph_file: Location) -> dict[str, Expected]:
    """By key. Only the first graph counts, since the variables were saved with that."""
    with meta_graphs(graph_file) as found:
        graph, saver = (found[0].first(2), found[0].first(3)) if found else (None, None)
        return dict(_in_graph(graph, saver.text_of(3))) if graph and saver else {}


def _in_graph(graph: Field, restore_op: str) -> Iterator[tuple[str, Expected]]:
    nodes = _needed_for(restore_op, _by_name(graph.fields(1)))
    yield from _restored(nodes, nodes)
    functions = {
        signature.text_of(_NAME): (signature, function)
        for library in graph.fields(2)
        for function in library.fields(1)
        if (signature := function.first(1))
    }
    for call in nodes.values():
        called = _part(attribute_of(call, "f"), 10)
        if called and called.text_of(_NAME) in functions:
            signature, function = functions[called.text_of(_NAME)]
            names = (argument.text_of(_NAME) for argument in signature.fields(2))
            passed = zip(names, map(_node_name, _inputs(call)), strict=False)
            arguments = {name: nodes[node] for name, node in passed if node in nodes}
            yield from _restored(_by_name(function.fields(3)), arguments)


def _needed_for(name: str, nodes: Mapping[str, Field]) -> dict[str, Field]:
    """A graph may have other savers, and initializers that read other checkpoints."""
    found, pending = {}, [name]
    while pending:
        if (name := _node_name(pending.pop())) in nodes and name not in found:
            found[name] = nodes[name]
            pending += _inputs(nodes[name])
    return found


def _restored(
    nodes: Mapping[str, Field], variables: Mapping[str, Field]
) -> Iterator[tuple[str, Expected]]:
    ops = {name: node.text_of(_OP) for name, node in nodes.items()}
    # For each output of a node, the nodes that pass it on or assign it.
    targets: dict[tuple[str, int], str] = {}
    for name, node in nodes.items():
        if ops[name] in ("Identity", "Assign", "AssignVariableOp"):
            values = [each for each in _inputs(node) if not each.startswith("^")]
            targets |= {_output(value): name for value in values[-1:]}

    def variable_for(output: tuple[str, int]) -> Field | None:
        while (name := targets.pop(output, None)) and ops[name] == "Identity":
            output = name, 0
        if name is None:
            return None
        checks = attribute_of(nodes[name], "validate_shape")
        if ops[name] == "Assign" and checks and not checks.integer_of(5):
            return None
        return variables.get(_node_name(_inputs(nodes[name])[0]))

    for name in (name for name, op in ops.items() if op == "RestoreV2"):
        keys, slices = (_strings(nodes, each) for each in [*_inputs(nodes[name]), "", ""][1:3])
        dtypes = _part(attribute_of(nodes[name], "dtypes"), 1)
        lists = dtypes.fields(6) if dtypes else ()
        codes = (code for each in lists for code in each.integers(each.size))
        rows = zip(keys, itertools.chain(slices, itertools.repeat("")), codes, strict=False)
        for number, (key, shape_and_slice, code) in enumerate(rows):
            dtype = BY_CODE.get(code) or dtype_numbered(code)
            if shape_and_slice:  # as in "4 2 0,2:-"
                yield key, Expected(dtype, tuple(map(int, shape_and_slice.split()[:-1])), True)
            else:
                yield key, _declared(dtype, variable_for((name, number)))


def _declared(dtype: DType, variable: Field | None) -> Expected:
    # The oldest op, "Variable", does not tell a scalar from an unknown shape.
    is_known = variable and variable.text_of(_OP) in ("VarHandleOp", "VariableV2")
    shape = _part(attribute_of(variable, "shape"), 7) if variable and is_known else None
    if shape is None:
        return Expected(dtype)
    sizes = tuple(axis.integer_of(1) for axis in itertools.islice(shape.fields(2), MAX_RANK + 1))
    return Expected(dtype, None if shape.integer_of(3) else sizes, True)


def _strings(nodes: Mapping[str, Field], reference: str) -> list[str]:
    node = nodes.get(_node_name(reference))
    is_constant = node and node.text_of(_OP) == "Const"
    return [each.text() for each in value_of(node).fields(8)] if node and is_constant else []


def _by_name(nodes: Iterable[Field]) -> dict[str, Field]:
    return {node.text_of(_NAME): node for node in nodes}


def _inputs(node: Field) -> list[str]:
    return [each.text() for each in node.fields(_INPUT)]


def _part(message: Field | None, number: int) -> Field | None:
    return message.first(number) if message else None


def _node_name(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def _output(reference: str) -> tuple[str, int]:
    """An input reads `node`, `node:1`, or in a function `node:tensors:1`."""
    return _node_name(reference), int(reference.rpartition(":")[2]) if ":" in reference else 0
