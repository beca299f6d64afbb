"""One part of a nested state, as the whole."""

from __future__ import annotations

from dataclasses import replace

from ckpt.core.keys import (
    OBJECT_GRAPH_KEY,
    OPTIMIZER_SLOT,
    VALUE_SUFFIX,
    missing_key,
)
from ckpt.core.source import Source
from ckpt.core.tree.value import Tree
from ckpt.edits.rekey import in_graph, rekeyed
from ckpt.edits.view import View
from ckpt.errors import InvalidArgumentError


def subtree_of(source: Source, path: str) -> tuple[Source, dict[str, str]]:
    """What lies below `path`, and the new key of each old one that does.

    The path may end inside a state dict, whose names are joined by dots: `state_dict/encoder`.
    """
    if not isinstance(path, str) or not (path := path.strip("/").removesuffix(".")):
        raise InvalidArgumentError("subtree= (--subtree) takes a path such as 'state_dict'")
    container, new_keys = path, _below(source, f"{path}/")
    if not new_keys:
        container, new_keys = path.rpartition("/")[0], _below(source, f"{path}.")
    tree = source.about.tree.below(container, source.name)
    if tree and container == path:
        new_keys |= _tied_elsewhere(source, tree, new_keys)
    if not new_keys:
        raise missing_key(f"{source.name} has nothing below {path!r}", path, _containers(source))
    if OBJECT_GRAPH_KEY in source.infos() and any(map(in_graph, new_keys)):
        new_keys[OBJECT_GRAPH_KEY] = OBJECT_GRAPH_KEY
    view = rekeyed(source, new_keys)
    if tree is None:
        return view, new_keys
    inner = new_keys if container == path else {k: k[len(container) + 1 :] for k in new_keys}
    tree = tree.relabel(inner, source.name).rename({inner[k]: new for k, new in new_keys.items()})
    return View(view, replace(view.about, tree=tree)), new_keys


def _below(source: Source, start: str) -> dict[str, str]:
    new_keys, escaped = {}, start.replace(".", "..")
    for key in source.infos():
        prefix = escaped if in_graph(key) and key.startswith(escaped) else start
        variable, marker, slot = key.partition(OPTIMIZER_SLOT)
        rest = variable.removeprefix(prefix)
        # A slot belongs to its optimizer too, and `.ATTRIBUTES/...` is the variable itself.
        if rest != variable and rest[:1] not in ("", ".") and (not slot or slot.startswith(prefix)):
            new_keys[key] = rest + marker + slot.removeprefix(prefix)
    return new_keys


def _tied_elsewhere(source: Source, tree: Tree, known: dict[str, str]) -> dict[str, str]:
    """The leaves whose tensor is stored under the key of another place."""
    return {
        leaf.key: "/".join(route) + VALUE_SUFFIX * leaf.key.endswith(VALUE_SUFFIX)
        for route, leaf in reversed(tree.leaves(source.name))
        if leaf.key
        and source.info(leaf.key)
        and leaf.key not in known
        and OPTIMIZER_SLOT not in leaf.key
    }


def _containers(source: Source) -> list[str]:
    tops = (key.partition("/" if "/" in key else ".") for key in source.infos())
    return list(dict.fromkeys(top for top, separator, _ in tops if separator))
