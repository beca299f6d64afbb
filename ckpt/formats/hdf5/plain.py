"""HDF5: plain files, Keras 2's `.h5` and Keras 3's `.weights.h5`. h5py loads on first use."""

from __future__ import annotations

from ckpt.core.source import Source
from ckpt.formats.hdf5.names import RootNotes, paths_for
from ckpt.formats.hdf5.session import Window
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions, SaveOptions
from ckpt.storage.versioned_files import VersionedFile


def open_hdf5(file: VersionedFile, options: ReadOptions) -> Source:
    """Every dataset of the file, under its path."""
    from ckpt.formats.hdf5.reader import Hdf5Source

    return Hdf5Source(Window(file, str(file.location)), options.verify)


def write_hdf5(source: Source, target: Location, options: SaveOptions) -> None:
    from ckpt.formats.hdf5.writer import write_file

    paths = paths_for(source.order())
    keys = {path: key for key, path in paths.items() if path != key}
    manifest = RootNotes(
        [*paths.values()], keys, source.about.metadata, source.about.tree.to_json()
    )
    write_file(source, paths, manifest.attach, target, options)
