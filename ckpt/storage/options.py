"""What every format's writer is told."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SaveOptions:
    overwrite: bool = True
    durable: bool = True
    max_shard_size: int | None = None
