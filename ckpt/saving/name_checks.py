"""What a destination's name, or a tensor's, leads other tools to expect of the result."""

from __future__ import annotations

from itertools import repeat

from ckpt.core.keys import VALUE_SUFFIX, readable_name, some
from ckpt.core.source import Source, has_object_graph
from ckpt.errors import InvalidArgumentError
from ckpt.formats.builtin import BUNDLE, HDF5, TORCH
from ckpt.formats.driver import Driver
from ckpt.formats.hdf5.keras3_layout import name_fault
from ckpt.fs.location import Location


def broken_promise(place: Location, format: Driver, source: Source) -> str | None:
    """How the result is not what the names say, where the caller did not name the format."""
    if format is HDF5 and (fault := name_fault(place.name, source)):
        return f"{place}: {fault}. For just the tensors, pass format='hdf5' (--format hdf5)"
    is_lightnings = source.about.format == TORCH.name and source.name.endswith(".ckpt")
    if format is BUNDLE and is_lightnings and place.name.lower().endswith(".ckpt"):
        return (
            f"{place} may mean a TensorFlow bundle, or a PyTorch file like its source; "
            "choose with format= (--format), 'bundle' or 'torch'"
        )
    if format is BUNDLE and _lacks_its_graph(source):
        return (
            f"{place} would have TF2's keys but no object graph, so tf.train.Checkpoint would "
            "restore nothing from it; keep the graph, save with object_graph=True, or pass "
            "format='bundle' (--format bundle) if only tf.train.load_checkpoint is to read it"
        )
    return None


def refuse_short_names(place: Location, source: Source) -> None:
    """A short name reads a TF2 variable, so it is easily taken to replace that as well."""
    if not has_object_graph(source):
        return
    keys = source.infos()
    twins = {name: key for key in keys if (name := readable_name(key)) != key and name in keys}
    if twins:
        raise InvalidArgumentError(
            f"{place}: TensorFlow would restore {some(twins.values())}, and ignore {some(twins)}; "
            "to change a variable, replace it under its stored key, or else rename the other tensor"
        )


def _lacks_its_graph(source: Source) -> bool:
    keys = source.infos()
    return not has_object_graph(source) and any(map(str.endswith, keys, repeat(VALUE_SUFFIX)))
