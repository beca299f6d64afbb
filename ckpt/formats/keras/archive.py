"""Writing a `.keras` file: new weights among the other members of the archive that they edit."""

from __future__ import annotations

from contextlib import closing

from ckpt.core.composite import Composite
from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.errors import InvalidArgumentError, UnimplementedError
from ckpt.formats.hdf5.inherited import file_under, keras3_faults
from ckpt.formats.hdf5.plain import layout_of
from ckpt.formats.hdf5.reader import Hdf5Source
from ckpt.formats.hdf5.writer import encode
from ckpt.formats.keras.reader import Archived
from ckpt.fs.location import Location
from ckpt.storage.block_sums import SummedCopier
from ckpt.storage.commit.single_file import new_file, prepare
from ckpt.storage.options import SaveOptions
from ckpt.storage.zip import OTHER_METHOD
from ckpt.storage.zip_writer import ZipWriter

ARCHIVE_SUFFIX = ".keras"


def placed_like(source: Source, like: Source, target: Location) -> Source:
    """The tensors in the places of those of a Keras file, from which the target takes all else.

    A source that is an HDF5 file keeps its own attributes, unless the target is an archive.
    """
    is_archive = target.name.endswith(ARCHIVE_SUFFIX)
    if not file_under(like, Archived if is_archive else Hdf5Source):
        return source
    if file_under(source, Hdf5Source) and not is_archive:
        return source
    homes = {key: (source, key) for key in source.infos()}
    return Composite(source.about, [source, like], homes, base=like)


def check_archive(source: Source, target: Location) -> None:
    """Raise unless Keras would load these tensors with the rest of their archive."""
    if (archive := file_under(source, Archived)) is None:
        raise InvalidArgumentError(
            f"{target} would be a whole Keras model, and {source.name} has no architecture for it; "
            "convert with like= (--like) naming a .keras file of that model, or for just the "
            "weights end the name in .h5 and pass format='keras' (--format keras)"
        )
    if sealed := [
        each.name for each in archive.members if not (each.is_stored or each.is_deflated)
    ]:
        raise UnimplementedError(
            f"{archive.name}: cannot carry {some(sealed)}: {OTHER_METHOD}; zip it again"
        )
    faults = keras3_faults(source, archive)
    narrow = [key for key, info in source.infos().items() if info.dtype.name == "bfloat16"]
    if narrow and str(archive.settings("metadata.json").get("keras_version")).startswith("2."):
        faults.append(f"Keras 2 has no dtype for {some(narrow, 3)}; use float16")
    if faults:
        raise InvalidArgumentError(
            f"Keras would not load {target} as the model of {archive.name}: {'; '.join(faults)}. "
            "For just the tensors, choose another name, such as one that ends in .safetensors"
        )


def write_archive(source: Source, target: Location, options: SaveOptions) -> None:
    """The weights need no trailer, since the zip has a CRC of them."""
    archive = file_under(source, Archived)
    assert archive is not None
    prepare(target, options)
    size, weights = encode(source, *layout_of(source, for_keras3=True), with_trailer=False)
    others = sum(member.size for member in archive.members) - archive.weights.size
    with new_file(target, options, size + others) as file, closing(weights):
        output = ZipWriter(file, SummedCopier(private=True))
        for member in archive.members:
            mode = member.attributes >> 16
            if member is archive.weights:
                output.add(member.name, size, weights, mode)
            else:
                output.add(member.name, member.size, archive.content(member), mode)
        output.finish(archive.comment)
