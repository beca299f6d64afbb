"""The folders of `torch.distributed.checkpoint`: chunks of tensors, each a `torch.save` file."""

import re

from ckpt.formats.common.probe import FolderProbe, Probe, is_file
from ckpt.formats.driver import Driver, Feature, FolderClaim, FormatWriter, Lazy, Match, lacking

METADATA, SHARD_ENDING = ".metadata", ".distcp"
#: Ranks that save without collectives each write their own.
RANK_METADATA = re.compile(r"__\d+\.metadata")

#: Where Megatron keeps the values that it does not shard, such as the iteration.
_COMMON = "common.pt"
_METADATA_PICKLE = re.compile(
    rb"\x80.{1,14}torch\.distributed\.(_shard\.)?checkpoint\.metadata.{1,4}Metadata", re.DOTALL
)


def _claim(folder: FolderProbe) -> FolderClaim | None:
    if not any(name.endswith(SHARD_ENDING) for name in folder.names):
        is_listed = METADATA in folder.names and is_file(folder.location / METADATA)
        is_ours = is_listed and _METADATA_PICKLE.match(folder.read(METADATA))
        return FolderClaim(METADATA) if is_ours else None
    listed = (name for name in folder.names if name == METADATA or RANK_METADATA.fullmatch(name))
    # A shard that is named directly comes with no listing.
    unlisted = (name for name in (METADATA, "__0.metadata") if is_file(folder.location / name))
    if manifest := min(listed, default=None) or next(unlisted, None):
        return FolderClaim(manifest, parts={"common": _COMMON} if _COMMON in folder.names else {})
    return lacking(folder, "torch.distributed.checkpoint", f"hidden file {METADATA}")


def _detect(file: Probe) -> Match:
    return Match.CERTAIN if _METADATA_PICKLE.match(file.head) else Match.NO


DCP = Driver(
    "dcp",
    "The folders of torch.distributed.checkpoint",
    _detect,
    Lazy(f"{__name__}.noted", "open_noted"),
    Lazy(f"{__name__}.metadata", "dcp_files"),
    claim=_claim,
    member_suffixes=(SHARD_ENDING,),
    writer=FormatWriter(
        Lazy(f"{__name__}.writer", "write_dcp"),
        rejects=Lazy(f"{__name__}.writer", "unsupported"),
        features=Feature.FOLDER,
        check=Lazy(f"{__name__}.writer", "check"),
    ),
)
