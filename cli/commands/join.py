"""`ckpt join`."""

from __future__ import annotations

import re
from typing import Any

import click

import ckpt
from ckpt.fs.redact import redact_url
from ckpt.fs.resolving.resolve import options_for

from .. import options
from ..display.output import count, say_wrapped


def _axis(text: str) -> tuple[object, object]:
    if not (match := re.fullmatch(r"(.+)=\s*(?:first|(-?\d+)\s*(?::\s*(\d+))?)\s*", text, re.S)):
        raise ValueError(f"write {text!r} as GLOB=AXIS, GLOB=AXIS:PARTS or GLOB=first")
    return options.pattern(match[1]), match[2] and (int(match[2]), int(match[3] or 1))


@click.command()
@click.argument("srcs", nargs=-1, required=True, type=click.Path(readable=False), metavar="RANK...")
@options.output_path
@options.repeatable(
    "--axis",
    "GLOB=AXIS[:PARTS]",
    _axis,
    "The axis that these are cut along, and how many tensors are fused in each. "
    "GLOB=first keeps the first rank's value.",
)
@options.filters
@options.output_options
@options.storage_options
@options.dst_storage_options
def command(
    srcs: tuple[str, ...],
    dst: str,
    axis: Any,
    include: Any,
    exclude: Any,
    storage_options: Any,
    dst_storage_options: Any,
    **settings: Any,
) -> None:
    """Join the checkpoints of tensor-parallel ranks, given in rank order.

    A tensor without an axis must be the same on all ranks, or nothing is written. Files that
    state their own cut, as those with DTensors do, need no axes.

    \b
    Example:
      ckpt join consolidated.0*.pth -o model.safetensors \\
          --axis '*.w[qkv13].weight=0' --axis '*.w[o2].weight=1' \\
          --axis tok_embeddings.weight=1 --axis output.weight=0
    """
    dst_options = options_for(dst, dst_storage_options, srcs[0], storage_options)
    with ckpt.join(
        srcs, axis or (), include=include, exclude=exclude, storage_options=storage_options
    ) as whole:
        written = ckpt.convert(
            whole, dst, dst_storage_options=dst_options, progress=True, **settings
        )
    say_wrapped(f"joined {count(len(srcs), 'rank')} in {redact_url(written)}")
