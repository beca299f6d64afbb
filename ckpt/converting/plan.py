"""What a conversion will do, worked out before anything is written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.selection import Patterns, listed, reusable, select
from ckpt.core.source import Source, TensorInfo
from ckpt.edits.names.real_names import select_in
from ckpt.edits.names.rekey import in_graph, orphans
from ckpt.edits.names.roles import strippable
from ckpt.storage.reading.faults import Fault

ORPHANED = "its variable is excluded"


@dataclass(frozen=True)
class PlannedTensor:
    """One tensor of the result, and the stored one that it comes from."""

    key: str
    info: TensorInfo
    source_key: str
    source_info: TensorInfo
    #: Whether the axes are in a new order, which a square matrix would not show.
    transposed: bool = False
    #: Whether the values come from an overlay.
    overlaid: bool = False
    #: Whether an adapter is merged into them.
    merged: bool = False


@dataclass(frozen=True)
class ConversionPlan:
    """What `convert` is about to write."""

    source: str
    destination: str
    format: str
    tensors: tuple[PlannedTensor, ...]
    #: The keys that are left out, each with the reason.
    dropped: Mapping[str, str]
    #: The keys that a salvage could not read, each with its damage.
    lost: Mapping[str, str]
    #: Damage to the listing itself, which may have cost tensors whose names are unknown.
    unlisted: tuple[str, ...]
    source_bytes: int
    #: The files of a model's folder that the result lacks, each with the reason.
    files_left_out: Mapping[str, str] = field(default_factory=dict)
    #: What `lost` and `unlisted` tell of, with the causes.
    _faults: tuple[Fault, ...] = field(default=(), compare=False, repr=False)

    @property
    def nbytes(self) -> int:
        return sum(tensor.info.nbytes for tensor in self.tensors)

    @property
    def bytes_saved(self) -> int:
        return self.source_bytes - self.nbytes


def left_out(
    source: Source, include: Patterns, exclude: Patterns, strip_optimizer: bool
) -> dict[str, str]:
    """The keys that do not pass, with the reason. The object graph goes along with its tensors.

    Slots and moving averages go with an excluded variable.
    """
    keys, include, exclude = source.infos(), reusable(include), listed(exclude)
    kept = set(select_in(source, include, exclude))
    if OBJECT_GRAPH_KEY in keys and include is not None and any(map(in_graph, kept)):
        kept.update(select([OBJECT_GRAPH_KEY], None, exclude))
    state = strippable(source) if strip_optimizer else ()
    following = orphans(source, include, exclude or None)
    return {
        **dict.fromkeys(sorted(following), ORPHANED),
        **{key: "not selected" for key in keys if key not in kept},
        **{key: "optimizer state" for key in keys if key in state},
    }
