"""`LocalState`: what one rank holds of the state that a group saves."""

from __future__ import annotations

from collections.abc import Mapping

from ckpt.core.geometry import Box
from ckpt.core.source import TensorInfo
from ckpt.core.tree.value import Tree
from ckpt.frameworks.ddp import replaced_by_ddp
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.values import local_values
from ckpt.saving.finite import Flaw, not_finite
from ckpt.saving.parts import Slice
from ckpt.saving.ranks.assign_writers import Holding
from ckpt.saving.ranks.replicas import Fingerprints
from ckpt.saving.ranks.sharing import Boxes, local_ties
from ckpt.storage.digests import digest_of


class LocalState:
    """The methods read only `source`, so after its capture they can run in the background."""

    def __init__(
        self, leaves: Mapping[str, object], tree: Tree, metadata: Mapping[str, str]
    ) -> None:
        self._tree, self.metadata = tree, metadata
        self._tensors: dict[str, tuple[TensorInfo, list[Box]]] = {}
        self._slices: dict[str, Slice] = {}
        values, replaced = {}, replaced_by_ddp(leaves)
        for key, leaf in leaves.items():
            info, held = local_values(key, leaf)
            if key in replaced:  # training goes on with another rank's, so that one is saved
                held = {}
            self._tensors[key] = info, list(held)
            for box, value in held.items():
                name = f"{key} {box}"
                self._slices[name], values[name] = Slice(key, info.shape, box), value
        #: Each slice as a tensor of its own.
        self.source = InMemory(values)

    def holding(self) -> Holding:
        local = [(each, self.source.values[name]) for name, each in self._slices.items()]
        # The tree travels as JSON, which the first rank compares far sooner than it unpickles.
        tree = Tree.from_json(self._tree.to_json())
        return Holding(self._tensors, tree, local_ties(local))

    def fingerprints(self, wanted: Boxes) -> Fingerprints:
        """A hash of all of each of these slices. Tied ones are read once."""
        source, slices = self.share(wanted)
        ties = source.ties()
        digests = {name: digest_of(source, name) for name in slices if name not in ties}
        return {
            (each.key, each.box): digests[ties.get(name, name)] for name, each in slices.items()
        }

    def not_finite(self) -> list[Flaw]:
        """The tensors with a NaN or an infinity on this rank."""
        settings = self._tree.settings(self.source.name)
        names = [name for name, each in self._slices.items() if each.key not in settings]
        flaws = not_finite(self.source, names)
        return [flaw._replace(key=self._slices[flaw.key].key) for flaw in flaws]

    def share(self, wanted: Boxes) -> tuple[InMemory, dict[str, Slice]]:
        slices = {name: e for name, e in self._slices.items() if (e.key, e.box) in wanted}
        return InMemory({name: self.source.values[name] for name in slices}), slices
