"""A tensor that lies flattened in the vectors of several ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckpt.core.geometry import Shape, boxes_between, position
from ckpt.core.source import TensorInfo
from ckpt.formats.torch.storages import Piece, StoredTensor
from ckpt.storage.reading.plan import c_strides


class Run(NamedTuple):
    """Elements that follow one another both in a vector and in the flattened tensor."""

    vector: StoredTensor
    first: int
    length: int


def unflattened(shape: Shape, runs: Sequence[Run], like: StoredTensor) -> StoredTensor:
    """The tensor that the runs make up in turn, with the dtype of the vector `like`."""
    return StoredTensor(TensorInfo(like.info.dtype, shape), pieces=_Pieces(shape, runs))


class _Pieces:
    """Worked out when the tensor is read, since a large job has millions."""

    def __init__(self, shape: Shape, runs: Sequence[Run]) -> None:
        self._shape, self._runs = shape, runs

    def __iter__(self) -> Iterator[Piece]:
        shape, done = self._shape, 0
        for vector, first, length in self._runs:
            for box in boxes_between(done, done + length, shape):
                at = vector.first + first + position(box.start, shape) - done
                info = TensorInfo(vector.info.dtype, box.shape)
                yield box, StoredTensor(info, vector.storage, at, c_strides(shape), vector.signs)
            done += length
