"""What Hugging Face's libraries call their weights. Nothing here does I/O.

model.safetensors                  pytorch_model.bin               one file
model.safetensors.index.json       pytorch_model.bin.index.json    the list of shards
model.fp16.safetensors             model.safetensors.index.fp16.json     the same, of a variant
model_1.safetensors                                                accelerate's second model
adapter_model.*, diffusion_pytorch_model.*                         PEFT's, and diffusers'
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from itertools import product
from typing import NamedTuple

from ckpt.formats.finding.naming import SHARD_NUMBER

SAFE, BIN = "safetensors", "bin"
ADAPTER, DIFFUSION = "adapter_model", "diffusion_pytorch_model"

_MANIFEST = re.compile(
    rf"(?:pytorch_)?(model(?:_\d+)?|{ADAPTER}|{DIFFUSION})(?:\.([\w-]+))?\.(?:safetensors|bin)"
    r"(?:\.index(?:\.([\w-]+))?\.json)?"
)
#: What names a step, as in `model.1000.safetensors`, and no variant.
_STEP = re.compile(r"^\d+$|step|epoch|iter|ckpt|checkpoint")


class Weights(NamedTuple):
    """One set of weights, in whatever format and however many files."""

    stem: str
    variant: str = ""

    def file(self, suffix: str) -> str:
        return ".".join(filter(None, [self._stem_for(suffix), self.variant, suffix]))

    def shard_list(self, suffix: str) -> str:
        return ".".join(
            filter(None, [self._stem_for(suffix), suffix, "index", self.variant, "json"])
        )

    def manifests(self, suffixes: Iterable[str] = (SAFE, BIN)) -> list[str]:
        """The names that the library looks for, in its order. Only diffusers prefers shards."""
        order = -1 if self.stem == DIFFUSION else 1
        return [
            name for each in suffixes for name in (self.file(each), self.shard_list(each))[::order]
        ]

    def files_among(self, listing: Iterable[str], suffix: str) -> list[str]:
        """The one file, the list and the shards of a format, as a library may leave all three."""
        stem, variant = self._stem_for(suffix), re.escape(f".{self.variant}" * bool(self.variant))
        shard = rf"{stem}(?:{variant}{SHARD_NUMBER}|{SHARD_NUMBER}{variant})\.{suffix}"
        manifests = self.manifests([suffix])
        return [name for name in listing if name in manifests or re.fullmatch(shard, name)]

    def _stem_for(self, suffix: str) -> str:
        return "pytorch_" * (suffix == BIN and self.stem.startswith("model")) + self.stem


def weights_named(name: str) -> Weights | None:
    """The weights whose manifest has this name."""
    if (match := _MANIFEST.fullmatch(name)) and not re.search(SHARD_NUMBER, name):
        weights = Weights(match[1], match[2] or match[3] or "")
        return (
            weights if name in weights.manifests() and not _STEP.search(weights.variant) else None
        )
    return None


def weights_among(listing: Collection[str]) -> dict[Weights, str]:
    """Each set of weights, with the manifest that its library would load.

    Shards that have lost their list count too, where a variant would otherwise pass for them.
    """
    found = sorted(set(filter(None, map(weights_named, listing))))
    manifests = {each: next(name for name in each.manifests() if name in listing) for each in found}
    for plain, suffix in product({Weights(each.stem) for each in found} - {*found}, (SAFE, BIN)):
        if plain.files_among(listing, suffix):
            manifests.setdefault(plain, plain.shard_list(suffix))
    return dict(sorted(manifests.items()))


def suffix_of(manifest: str) -> str:
    return SAFE if f".{SAFE}" in manifest else BIN
