"""The folders of `torch.distributed.checkpoint`: chunks of tensors, each a `torch.save` file."""

import re

from ckpt.core.source import Source
from ckpt.formats.driver import Driver, Match
from ckpt.formats.probe import Probe
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile

METADATA, SHARD_ENDING = ".metadata", ".distcp"
#: Ranks that save without collectives each write their own.
RANK_METADATA = re.compile(r"__\d+\.metadata")

_METADATA_PICKLE = re.compile(
    rb"\x80.{1,14}torch\.distributed\.(_shard\.)?checkpoint\.metadata.{1,4}Metadata", re.DOTALL
)


def _manifest_in(listing: list[str]) -> str | None:
    if not any(name.endswith(SHARD_ENDING) for name in listing):
        return None
    if METADATA in listing:
        return METADATA
    return min(filter(RANK_METADATA.fullmatch, listing), default=None)


def _detect(file: Probe) -> Match:
    return Match.CERTAIN if _METADATA_PICKLE.match(file.head) else Match.NO


def _open(manifest: VersionedFile, options: ReadOptions) -> Source:
    from ckpt.formats.dcp.reader import open_dcp

    return open_dcp(manifest, options)


def _files(manifest: VersionedFile) -> list[Location]:
    from ckpt.formats.dcp.metadata import read_metadata

    metadata = read_metadata(manifest)
    return [*metadata.files, *metadata.other_manifests]


DCP = Driver(
    "dcp",
    "The folders of torch.distributed.checkpoint",
    _detect,
    _open,
    _files,
    manifest_in=_manifest_in,
)
