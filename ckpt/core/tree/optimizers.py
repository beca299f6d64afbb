"""The optimizers in a tree, which are laid out as PyTorch's `Optimizer.state_dict` gives them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ckpt.core.tree.nodes import Branch, Name, Node

STATE, GROUPS = "state", "param_groups"


def is_optimizer(branch: Branch) -> bool:
    groups = branch.children.get(GROUPS)
    return isinstance(groups, Branch) and groups.kind == "list"


def map_optimizers(
    branch: Branch, change: Callable[[Branch, str], Branch], start: str = ""
) -> Branch:
    """`change` gets each optimizer, and how the keys at its place begin."""
    own = (STATE, GROUPS) if is_optimizer(branch) else ()
    children = {
        name: map_optimizers(child, change, f"{start}{name}/")
        if isinstance(child, Branch) and name not in own
        else child
        for name, child in branch.children.items()
    }
    branch = replace(branch, children=children)
    return change(branch, start) if own else branch


def states_of(optimizer: Branch) -> dict[str, tuple[Name, Node]]:
    """The entries of `state` with their names, by what `params` calls them."""
    state = optimizer.children.get(STATE)
    return {
        (isinstance(node, Branch) and node.listed_as) or str(name): (name, node)
        for name, node in (state.children.items() if isinstance(state, Branch) else ())
    }
