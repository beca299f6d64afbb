"""What every format's reader and writer is told."""

from dataclasses import dataclass

from ckpt.fs.location import Location


@dataclass(frozen=True)
class ReadOptions:
    verify: bool = True
    #: Leave out what is damaged and list it in the source's `faults`, in place of raising.
    salvage: bool = False
    #: Give a quantized tensor as the floats that it stands for.
    dequantize: bool = False


@dataclass(frozen=True)
class Incremental:
    """A save that shares data with an earlier one, and is laid out for later ones to do so."""

    base: Location | None = None
    #: Whether the base's data is believed to match its hashes. If not, it is read and compared.
    trusted: bool = True
    #: A save is written in full where this many in a row would otherwise have shared data.
    full_every: int | None = None
    #: Whether large tensors are cut into slices.
    slicing: bool = True


@dataclass(frozen=True)
class SaveOptions:
    overwrite: bool = True
    durable: bool = True
    max_shard_size: int | None = None
    #: None leaves it to the format.
    block_checksums: bool | None = None
    #: Whether to list the folder for what dead writers left, which is slow if it has many files.
    tidy: bool = True
    incremental: Incremental | None = None
