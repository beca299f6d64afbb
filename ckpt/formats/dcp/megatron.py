"""The true shapes of the optimizer state that Megatron flattens.

A tensor is cut into a grid of equal blocks. It is stored with the grid's shape and one more axis,
along which a block's elements lie flattened, and a chunk is a stretch of one block.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from ckpt.core.geometry import Box, Shape, boxes_between, moved, position
from ckpt.storage.reading.plan import c_strides

#: The field of `.metadata`'s `mcore_data` that has a tensor's true shape.
TRUE_SHAPE = "nd_reformulated_orig_global_shape"


class Stretch(NamedTuple):
    """Where a box's elements lie in a chunk of the shape `stored`."""

    stored: Shape
    first: int
    strides: Shape


def stretches(chunk: Box, stored: Shape, true: Shape) -> Iterator[tuple[Box, Stretch]]:
    """The boxes of the true shape that a chunk holds. Raises ValueError."""
    block = tuple(size // count for size, count in zip(true, stored[:-1], strict=True))
    is_grid = tuple(map(operator.mul, block, stored)) == true and math.prod(block) == stored[-1]
    if not is_grid or math.prod(chunk.shape[:-1]) != 1:
        raise ValueError(f"the chunk {chunk} of {stored} is no part of the shape {true}")
    corner, first = tuple(map(operator.mul, chunk.start, block)), chunk.start[-1]
    for box in boxes_between(first, first + chunk.shape[-1], block):
        at = position(box.start, block) - first
        yield moved(box, corner), Stretch(chunk.shape, at, c_strides(block))
