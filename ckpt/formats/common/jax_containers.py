"""The containers that Flax and Orbax each forget, and that the other needs in order to restore.

Flax stores a tuple as a map from "0", and Orbax wants a sequence there. Orbax stores an empty named
tuple as None, and Flax wants an empty map there. Their readers give what the libraries do, so each
writer infers what it needs.
"""

from __future__ import annotations

from dataclasses import replace

from ckpt.core.source import Source
from ckpt.core.tree.nodes import NONE, Branch, Leaf, Name, Node, branches_of, leaves_of
from ckpt.core.tree.value import Tree
from ckpt.edits.names.optimizer_keys import containers_above, optimizer_state
from ckpt.edits.view import View


def with_sequences(source: Source) -> Source:
    """A Flax file with a list for each map from "0"."""
    root = source.about.tree.root(source.name) if source.about.format == "flax" else None
    # A file with any sequence has the containers that were saved.
    if root is None or any(branch.kind != "dict" for branch in branches_of(root)):
        return source
    return _with_root(source, _listed(root))


def with_empty_states(source: Source) -> Source:
    """An Orbax checkpoint with an empty map for each None in an Optax state."""
    root = source.about.tree.root(source.name) if source.about.format == "orbax" else None
    # A folder that ckpt wrote from a live state knows its named tuples, the empty ones too.
    if root is None or any(branch.fields is not None for branch in branches_of(root)):
        return source
    state = optimizer_state(["/".join(route) for route, _ in leaves_of(root)])
    holders = {container for path in state for container in containers_above(path)}

    def filled(branch: Branch, start: str, in_chain: bool) -> Branch:
        in_chain = in_chain or (branch.kind != "dict" and start in holders)
        # Optax keeps only arrays, so a None beside a setting is a setting.
        is_optax = not any(map(_is_setting, branch.children.values()))
        children = dict(branch.children)
        for name, child in children.items():
            is_state = in_chain or name == "inner_state" or f"{start}{name}" in state
            if isinstance(child, Branch):
                children[name] = filled(child, f"{start}{name}/", in_chain)
            elif child == NONE and (name == "opt_state" or (is_optax and is_state)):
                children[name] = Branch("dict", {})
        return replace(branch, children=children)

    return _with_root(source, filled(root, "", False))


def _listed(branch: Branch) -> Branch:
    children = {
        name: _listed(child) if isinstance(child, Branch) else child
        for name, child in branch.children.items()
    }
    if not children or any(str(at) not in children for at in range(len(children))):
        return replace(branch, children=children)
    items: dict[Name, Node] = {at: children[str(at)] for at in range(len(children))}
    return Branch("list", items)


def _is_setting(node: Node) -> bool:
    return isinstance(node, Leaf) and node.kind not in ("array", "none")


def _with_root(source: Source, root: Branch) -> Source:
    return View(source, replace(source.about, tree=Tree(root)))
