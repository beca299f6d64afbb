"""HDF5: plain files, Keras 2's `.h5` and Keras 3's `.weights.h5`. h5py loads on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ckpt.core.source import Source
from ckpt.errors import InvalidArgumentError
from ckpt.formats.hdf5.keras3_layout import WEIGHTS_SUFFIX, has_keras3_layout
from ckpt.formats.hdf5.names import RootNotes, paths_for
from ckpt.formats.hdf5.session import Window
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions, SaveOptions
from ckpt.storage.versioned_files import VersionedFile


def open_hdf5(file: VersionedFile, options: ReadOptions) -> Source:
    """Every dataset of the file, under its path."""
    from ckpt.formats.hdf5.reader import Hdf5Source

    return Hdf5Source(Window(file, str(file.location)), options)


def refuse_breaking_keras(source: Source, target: Location) -> None:
    """Raise if the tensors are those of a Keras file, and Keras would not load them from here."""
    from ckpt.formats.hdf5.inherited import inherited, keras3_faults

    _, faults = inherited(source, paths_for(source.order()))
    if target.name.endswith(WEIGHTS_SUFFIX):
        faults += keras3_faults(source)
    elif has_keras3_layout(source):
        faults.append(f"it reads this layout only under a name that ends in {WEIGHTS_SUFFIX}")
    if faults:
        raise InvalidArgumentError(
            f"Keras would not load {target} into the same model: {'; '.join(faults)}. To write it "
            "anyway, pass format='hdf5' (--format hdf5)"
        )


def write_hdf5(source: Source, target: Location, options: SaveOptions) -> None:
    from ckpt.formats.hdf5.writer import write_file

    write_file(source, *layout_of(source, target.name.endswith(WEIGHTS_SUFFIX)), target, options)


def layout_of(source: Source, for_keras3: bool) -> tuple[dict[str, str], Callable[[Any], None]]:
    """Each key's path, and the function that adds the groups and attributes to an h5py file."""
    from ckpt.formats.hdf5.inherited import inherited

    paths = paths_for(source.order())
    keys = {path: key for key, path in paths.items() if path != key}
    metadata, structure = source.about.metadata, source.about.tree.to_json()
    manifest = RootNotes([*paths.values()], keys, metadata, structure, dict(source.ties()))
    skeleton, _ = inherited(source, paths)
    if for_keras3:
        # Keras 3 compares this label with a `str`, and h5py gives one of fixed width as bytes.
        for key in (key for key in paths if source.infos()[key].dtype.name == "bfloat16"):
            skeleton.datasets.setdefault(paths[key], {})["dtype"] = "bfloat16"

    def annotate(file: Any) -> None:
        skeleton.attach(file)
        manifest.attach(file)

    return paths, annotate
