"""`convert(like=...)`: whether a result has the names, shapes and dtypes of a target."""

from __future__ import annotations

from ckpt.core.keys import OBJECT_GRAPH_KEY, natural_order
from ckpt.core.source import Source, TensorInfo
from ckpt.errors import FailedPreconditionError


def check_like(result: Source, target: Source) -> None:
    """One error lists all that differs. No tensor of the target is read."""
    wanted, found = dict(target.infos()), dict(result.infos())
    for infos in wanted, found:
        infos.pop(OBJECT_GRAPH_KEY, None)
    # A file may list only one of two tied weights, where its model takes both.
    ties = result.ties()
    served = {ties.get(key, key) for key in found if key in wanted}
    lines = []
    for key in sorted(wanted.keys() | found.keys(), key=natural_order):
        if key not in found:
            lines.append(f"missing: {key!r}, {_described(wanted[key])}")
        elif key not in wanted and ties.get(key, key) not in served:
            lines.append(f"not in the target: {key!r}, {_described(found[key])}")
        elif key in wanted and _described(found[key]) != _described(wanted[key]):
            lines.append(f"different: {key!r}, {_contrast(found[key], wanted[key])}")
    if lines:
        listing = "".join(f"\n  {line}" for line in sorted(lines, key=lambda line: line[0]))
        raise FailedPreconditionError(f"the result would not be like {target.name}:{listing}")


def _described(info: TensorInfo) -> str:
    return f"{info.dtype} {info.shape}"


def _contrast(found: TensorInfo, wanted: TensorInfo) -> str:
    is_turned = found.shape != wanted.shape and sorted(found.shape) == sorted(wanted.shape)
    return f"{_described(found)} instead of {_described(wanted)}" + "; transpose it" * is_turned
