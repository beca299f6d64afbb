"""Hypothesis strategies for tensors, keys and tilings."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from ckpt.core.dtypes import BY_NAME
from ckpt.core.geometry import Box, whole
from fixtures.values import ML_TYPES, NUMPY_TYPES

dtype_names = st.sampled_from([*NUMPY_TYPES, *ML_TYPES, "string"])
shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
filled_shapes = hnp.array_shapes(min_dims=1, max_dims=4, min_side=1, max_side=7)
keys = st.text(st.characters(codec="utf-8"), min_size=1, max_size=12) | st.text(
    "ab/", min_size=1, max_size=6
)

_BITS = {"bool": 1, "int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}


@st.composite
def arrays(draw, dtypes=dtype_names, shapes=shapes):
    """Any bit pattern of the dtype, so NaN payloads and subnormals too."""
    name, shape = draw(dtypes), draw(shapes)
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    if name == "string":
        array = np.empty(shape, object)
        array.reshape(-1)[:] = [random.bytes(n) for n in random.choice([0, 2, 200], array.size)]
        return array
    dtype = BY_NAME[name].dtype
    count = int(np.prod(shape)) * dtype.itemsize
    return random.integers(0, 1 << _BITS.get(name, 8), count, np.uint8).view(dtype).reshape(shape)


@st.composite
def tilings(draw, shape):
    """Boxes that tile the shape, in any order and seldom as a grid."""
    boxes = [whole(shape)]
    for _ in range(draw(st.integers(1, 6))):
        start, sizes = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        axis = draw(st.integers(0, len(shape) - 1))
        cut = draw(st.integers(1, sizes[axis]))
        for at, size in (0, cut), (cut, sizes[axis] - cut):
            if size:
                boxes.append(Box(_with(start, axis, start[axis] + at), _with(sizes, axis, size)))
    return draw(st.permutations(boxes))


def _with(items, position, item):
    return (*items[:position], item, *items[position + 1 :])


def indices(shape):
    return hnp.basic_indices(shape, allow_newaxis=True, min_dims=0)


def block(array, box):
    return array[(*(slice(at, at + size) for at, size in zip(*box, strict=True)), ...)]
