"""The folders of `torch.distributed.checkpoint`: chunks of tensors, each a `torch.save` file."""

import re
from collections.abc import Iterable

from ckpt.formats.common.probe import Probe
from ckpt.formats.driver import Driver, Lazy, Match

METADATA, SHARD_ENDING = ".metadata", ".distcp"
#: Ranks that save without collectives each write their own.
RANK_METADATA = re.compile(r"__\d+\.metadata")

_METADATA_PICKLE = re.compile(
    rb"\x80.{1,14}torch\.distributed\.(_shard\.)?checkpoint\.metadata.{1,4}Metadata", re.DOTALL
)


def has_dcp_shards(listing: Iterable[str]) -> bool:
    return any(name.endswith(SHARD_ENDING) for name in listing)


def _manifest_in(listing: list[str]) -> str | None:
    if not has_dcp_shards(listing):
        return None
    if METADATA in listing:
        return METADATA
    return min(filter(RANK_METADATA.fullmatch, listing), default=None)


def _detect(file: Probe) -> Match:
    return Match.CERTAIN if _METADATA_PICKLE.match(file.head) else Match.NO


DCP = Driver(
    "dcp",
    "The folders of torch.distributed.checkpoint",
    _detect,
    Lazy(f"{__name__}.reader", "open_dcp"),
    Lazy(f"{__name__}.metadata", "dcp_files"),
    manifest_in=_manifest_in,
)
