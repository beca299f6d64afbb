"""One model in the files of many ranks, as DeepSpeed, verl and accelerate write it.

Each of those files has a format of its own, so these two are never told from a file's content.
"""

from ckpt.formats.driver import Driver, Lazy, Match
from ckpt.formats.trainers.claims import claim_latest, claim_zero
from ckpt.formats.trainers.rank_names import rank_files, zero_files

ZERO = Driver(
    "zero",
    "The folders of DeepSpeed's ZeRO 1, 2 and 3",
    lambda file: Match.NO,
    Lazy(f"{__name__}.zero", "open_zero"),
    zero_files,
    claim=claim_zero,
    aliases=("deepspeed",),
)
RANKS = Driver(
    "ranks",
    "A file from each rank that states its cut: DTensors, ShardedTensors or DCP's safetensors",
    lambda file: Match.NO,
    Lazy(f"{__name__}.ranks", "open_ranks"),
    rank_files,
    claim=claim_latest,
)
TRAINERS = (ZERO, RANKS)
