"""Making sure that what several ranks hold under one name is the same on all of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ckpt.core.geometry import Box
from ckpt.core.keys import some
from ckpt.core.tree.containers import Route
from ckpt.core.tree.nodes import Branch, Leaf, Node, leaves_of
from ckpt.errors import InvalidArgumentError
from ckpt.saving.ranks.assign_writers import Holding
from ckpt.saving.ranks.sharing import Boxes

Fingerprints = Mapping[tuple[str, Box], bytes]


def replicated(holdings: Sequence[Holding]) -> list[Boxes]:
    """Each rank's slices that another rank holds too."""
    held = [
        [(key, box) for key, (_, boxes) in holding.tensors.items() for box in boxes]
        for holding in holdings
    ]
    holders = Counter(each for slices in held for each in slices)
    return [{each for each in slices if holders[each] > 1} for slices in held]


def unequal_replicas(ranks: Sequence[Fingerprints]) -> list[str]:
    firsts: dict[tuple[str, Box], bytes] = {}
    return [
        key
        for rank in ranks
        for (key, box), own in rank.items()
        if firsts.setdefault((key, box), own) != own
    ]


def unequal_nesting(holdings: Sequence[Holding], where: str) -> list[str]:
    """The plain values that differ in more than their leaves, such as a list's length."""
    trees = dict.fromkeys(holding.tree for holding in holdings)
    roots = [tree.root(where) for tree in trees] if len(trees) > 1 else []
    firsts: dict[Route, Node] = {}
    return [
        "/".join(route)
        for root in filter(None, roots)
        for route, node in _nodes_below(root)
        if _differ(firsts.setdefault(route, node), node)
    ]


def refuse_unequal(keys: list[str], where: str) -> None:
    if keys:
        raise InvalidArgumentError(
            f"{where} was not saved: the ranks differ in {some(dict.fromkeys(keys))}, and only "
            "one rank's would be kept. Wrap what each rank has to itself in "
            "ckpt.distributed.PerRank, or give all the same values first"
        )


def _nodes_below(branch: Branch, route: Route = ()) -> Iterator[tuple[Route, Node]]:
    for name, child in branch.children.items():
        yield (below := (*route, str(name))), child
        if isinstance(child, Branch):
            yield from _nodes_below(child, below)


def _differ(one: Node, other: Node) -> bool:
    """The stages of a pipeline hold other tensors each, and other entries of a plain dict."""
    return _outline(one) != _outline(other) and not (_has_tensor(one) or _has_tensor(other))


def _outline(node: Node) -> object:
    if isinstance(node, Leaf):
        return node.kind, node.types
    return node.kind, node.types, (node.kind != "dict" or node.types) and set(node.children)


def _has_tensor(node: Node) -> bool:
    leaves = [node] if isinstance(node, Leaf) else (leaf for _, leaf in leaves_of(node))
    return any(leaf.kind == "array" for leaf in leaves)
