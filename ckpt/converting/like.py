"""`convert(like=...)`: whether a result has the names, shapes and dtypes of a target."""

from __future__ import annotations

from collections.abc import Iterable

from ckpt.core.keys import OBJECT_GRAPH_KEY, natural_order
from ckpt.core.source import Infos, Source, TensorInfo
from ckpt.errors import FailedPreconditionError


def check_like(result: Source, target: Source) -> None:
    """One error lists all that differs. No tensor of the target is read."""
    wanted, found = dict(target.infos()), dict(result.infos())
    for infos in wanted, found:
        infos.pop(OBJECT_GRAPH_KEY, None)
    # A file may list only one of two tied weights, where its model takes both.
    ties = result.ties()
    served = {ties.get(key, key) for key in found if key in wanted}
    extra = {key: info for key, info in found.items() if ties.get(key, key) not in served}
    refuse_differences(target.name, found, wanted, extra)


def refuse_differences(
    target: str, found: Infos, wanted: Infos, extra: Infos, advice: Iterable[str] = ()
) -> None:
    """`extra` has the tensors that the target has no place for."""
    lines = []
    for key in sorted(wanted, key=natural_order):
        if key not in found:
            lines.append(f"missing: {key!r}, {_described(wanted[key])}")
        elif _described(found[key]) != _described(wanted[key]):
            lines.append(f"different: {key!r}, {_contrast(found[key], wanted[key])}")
    for key in sorted(extra, key=natural_order):
        lines.append(f"not in the target: {key!r}, {_described(extra[key])}")
    if lines:
        listing = "".join(f"\n  {line}" for line in sorted(lines, key=lambda line: line[0]))
        ending = "".join(f"\n{sentence}" for sentence in advice)
        raise FailedPreconditionError(f"the result would not be like {target}:{listing}{ending}")


def _described(info: TensorInfo) -> str:
    return f"{info.dtype} {info.shape}"


def _contrast(found: TensorInfo, wanted: TensorInfo) -> str:
    is_turned = found.shape != wanted.shape and sorted(found.shape) == sorted(wanted.shape)
    return f"{_described(found)} instead of {_described(wanted)}" + "; transpose it" * is_turned
