"""A Keras 2 TensorFlow-format checkpoint as the `.h5` that Keras 3's `load_weights` accepts.

That is Keras 2's own layout. Keras 3's would need each layer's class, which no checkpoint records.

    /                 attribute layer_names, in the model's order
    /<layer>          attribute weight_names: paths from here, in the layer's order
    /top_level_model_weights     the same, for the model's own variables

Layers' names are not recorded either, so `by_name=True` finds none. bfloat16 is written as float32.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.keys import ATTRIBUTES, OBJECT_GRAPH_KEY, VARIABLE_VALUE, some
from ckpt.core.source import Source, has_object_graph
from ckpt.edits.cast import cast
from ckpt.errors import InvalidArgumentError
from ckpt.formats.hdf5.attributes import Skeleton
from ckpt.formats.hdf5.dtype_codes import stored_as
from ckpt.formats.hdf5.inherited import inherited, keras3_faults
from ckpt.formats.hdf5.keras2_layout import listed_weights
from ckpt.formats.hdf5.keras3_layout import WEIGHTS_SUFFIX, has_keras3_layout
from ckpt.formats.hdf5.names import RootNotes, paths_for
from ckpt.formats.hdf5.plain import write_hdf5
from ckpt.formats.hdf5.writer import write_file
from ckpt.formats.keras.archive import ARCHIVE_SUFFIX, check_archive, write_archive
from ckpt.formats.keras.layers import Graph, key_of
from ckpt.formats.keras.weight_order import Order
from ckpt.fs.location import Location
from ckpt.storage.options import SaveOptions
from ckpt.tensorflow.object_graph import Node, read_graph

_TOP_LEVEL = "top_level_model_weights"
_KERAS3_EDGES = {"_operations", "_functional", "_inbound_nodes"}
_VARIABLE_OR_CONFIG = VARIABLE_VALUE, "OBJECT_CONFIG_JSON"


def unsupported(source: Source) -> dict[str, str]:
    """What belongs to the model but has no place among its weights.

    Optimizers, metrics and step counters are not part of it, and are left out unasked.
    """
    if not has_object_graph(source):
        return {}
    graph, infos = _graph(source), source.infos()
    model = graph.model()
    inside = graph.below(model)
    layers = [member.node for member in graph.layers_of_model(model)]
    placed = {variable for layer in layers for variable in graph.variables_below(layer)}
    placed |= {member.node for member in graph.members(model)[0]}

    known, tables = _objects(graph.root.reachable()), _objects(inside, but=_VARIABLE_OR_CONFIG)
    misfits = {}
    for key in infos:
        holder = key.rpartition(ATTRIBUTES)[0]
        if key != OBJECT_GRAPH_KEY and (ATTRIBUTES not in key or holder not in known):
            misfits[key] = "the object graph does not say whose it is"
        elif holder in tables:
            misfits[key] = "it is not a variable; give Keras 3 a lookup layer's vocabulary in code"
    for node in inside:
        if (weight := key_of(node)) and weight in infos:
            if node not in placed:
                misfits[weight] = "it is in none of the model's layers"
            elif not infos[weight].dtype.is_numeric:
                misfits[weight] = f"a Keras 3 weight cannot be a {infos[weight].dtype}"
    return misfits


def _objects(nodes: Iterable[Node], but: Collection[str] = ()) -> set[str]:
    """The paths of the objects that have a stored attribute, other than those named."""
    return {
        attribute.checkpoint_key.rpartition(ATTRIBUTES)[0]
        for node in nodes
        for attribute in node.attributes
        if attribute.name not in but
    }


def unused(source: Source) -> dict[str, str]:
    """What `write_keras` leaves out unasked, for a plan. Raises if the order cannot be known."""
    if not has_object_graph(source):
        return {}
    layers = _datasets(Order(_graph(source), source.infos(), source.name))
    written = {key for weights in layers.values() for key in weights.values()}
    return {key: "not a weight of the model" for key in source.infos() if key not in written}


def check(source: Source, target: Location) -> None:
    """Raise unless Keras would load what is written. It picks its reader by the file's name."""
    name = target.name
    if name.endswith(ARCHIVE_SUFFIX):
        check_archive(source, target)
        return
    if has_keras3_layout(source):
        if not name.endswith(WEIGHTS_SUFFIX):
            raise InvalidArgumentError(
                f"{target}: Keras 3 loads these weights only from a name that ends in "
                f"{WEIGHTS_SUFFIX} or {ARCHIVE_SUFFIX}, as in model{WEIGHTS_SUFFIX}"
            )
    elif name.endswith(WEIGHTS_SUFFIX):
        raise InvalidArgumentError(
            f"{target}: under that name Keras 3 expects its own layout, which needs the layers' "
            "classes, and a checkpoint has none; end the name in a plain .h5, as in model.h5"
        )
    elif not name.endswith((".h5", ".hdf5")):
        raise InvalidArgumentError(f"{target}: Keras loads it only if the name ends in .h5")
    if not _is_keras_file(source):
        _graph(source)
    elif faults := _inherited(source)[1] + keras3_faults(source):
        raise InvalidArgumentError(
            f"Keras would not load {target}: {'; '.join(faults)}. To write it anyway, use the "
            "hdf5 format"
        )


def _is_keras_file(source: Source) -> bool:
    """Whether the tensors are laid out for Keras already, and so are written as they are."""
    if has_object_graph(source):
        return False
    return has_keras3_layout(source) or bool(listed_weights(_inherited(source)[0]))


def _inherited(source: Source) -> tuple[Skeleton, list[str]]:
    return inherited(source, paths_for(source.order()))


def write_keras(source: Source, target: Location, options: SaveOptions) -> None:
    if target.name.endswith(ARCHIVE_SUFFIX):
        write_archive(source, target, options)
    elif _is_keras_file(source):
        write_hdf5(source, target, options)
    else:
        _export(source, target, options)


def _export(source: Source, target: Location, options: SaveOptions) -> None:
    order = Order(_graph(source), source.infos(), source.name)
    layers = _datasets(order)
    if not any(layers.values()):
        raise InvalidArgumentError(f"{source.name} holds no weights of a Keras model")
    _warn(order, source.name)

    first: dict[str, str] = {}
    for weights in layers.values():
        for path, key in weights.items():
            first.setdefault(key, path)

    def annotate(file: Any) -> None:
        file.attrs["layer_names"] = _texts(name for name in layers if name != _TOP_LEVEL)
        file.attrs["backend"] = np.bytes_("tensorflow")
        # Without it Keras 2 takes the file for Keras 1's, and rearranges some kernels.
        file.attrs["keras_version"] = np.bytes_("2")
        for name, weights in layers.items():
            names = (path.partition("/")[2] for path in weights)
            file.require_group(name).attrs["weight_names"] = _texts(names)
            for path, key in weights.items():
                if path != first[key]:  # a weight that layers share
                    file[path] = file[first[key]]
        paths = [path for weights in layers.values() for path in weights]
        RootNotes(paths, {}, source.about.metadata).attach(file)

    write_file(_widened(source, first), first, annotate, target, options)


def _graph(source: Source) -> Graph:
    root = read_graph(source)
    if root is None:
        raise InvalidArgumentError(
            f"{source.name} has no object graph, so the order of its layers and weights cannot be "
            "known. The keras format needs a TensorFlow checkpoint or SavedModel of a Keras 2 "
            f"model, with its {OBJECT_GRAPH_KEY} and its keys' suffixes. To keep the tensors by "
            "name, use the hdf5 format"
        )
    if any(_KERAS3_EDGES & node.children.keys() for node in root.reachable()):
        raise InvalidArgumentError(
            f"{source.name} holds a Keras 3 model, whose object graph does not record the order "
            "of its weights; restore it with tf.train.Checkpoint, and call save_weights"
        )
    return Graph(root, source.name)


def _datasets(order: Order) -> dict[str, dict[str, str]]:
    """For each layer's group, the path and the key of each of its weights."""
    names = {_TOP_LEVEL: order.top_level}
    depths = {_TOP_LEVEL: 0}
    for layer in order.layers:
        name = _plain("-".join(layer.route))
        while name in names:
            name += "_"
        names[name], depths[name] = layer.weights, len(layer.route)
    groups = {}
    for name, weights in names.items():
        wanted: dict[str, str] = {}
        for weight in weights:
            path = "/".join([name, *map(_plain, weight.route[depths[name] :])])
            while path in wanted:
                path += "_"
            wanted[path] = weight.key
        groups[name] = {path: wanted[stem] for stem, path in paths_for(wanted).items()}
    groups[_TOP_LEVEL] = groups.pop(_TOP_LEVEL)
    return groups


def _plain(name: str) -> str:
    return "".join(char if char.isalnum() or char == "-" else "_" for char in name[:200]) or "_"


def _texts(names: Iterable[str]) -> Array:
    return np.array([name.encode() for name in names], "S")


def _widened(source: Source, keys: Iterable[str]) -> Source:
    """Floats that HDF5 lacks as float32, which is exact: Keras 3 reads only HDF5's own here."""
    dtypes = {key: source.infos()[key].dtype for key in keys}
    narrow = [key for key, dtype in dtypes.items() if dtype.kind == "float" and stored_as(dtype)[1]]
    return cast(source, dict.fromkeys(narrow, "float32")) if narrow else source


def _warn(order: Order, where: str) -> None:
    if order.nested:
        warnings.warn(
            f"{where}: Keras 3 orders the weights in {some(order.nested)} by which are trainable. "
            "They are written for a model with nothing frozen: call load_weights first, and set "
            "trainable = False after",
            RuntimeWarning,
            stacklevel=2,
        )
    if order.doubts:
        more = f", and {len(order.doubts) - 3} more" if len(order.doubts) > 3 else ""
        warnings.warn(
            f"{where} does not record {', or '.join(order.doubts[:3])}{more}. The weights are in "
            "the file's order; if the model's differs, load_weights reports a mismatch of shapes",
            RuntimeWarning,
            stacklevel=2,
        )
