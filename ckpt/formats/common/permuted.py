"""A source whose tensors may be stored with their axes in another order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckpt.core.geometry import Box
from ckpt.core.source import Chunk
from ckpt.edits.transpose import transposed
from ckpt.storage.reading.extent_reader import ExtentSource
from ckpt.storage.reading.plan import in_c_order


class PermutedSource(ExtentSource):
    def chunks_of(self, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
        """Each chunk of a transposed tensor needs a little of every part of its piece. So the
        piece is passed over once, as it is stored, and transposed."""
        info, extents = self.infos()[key], self.extents(key)
        strides = extents[0].strides if len(extents) == 1 and not info.slices else None
        steps = [step for step, size in zip(strides or (), info.shape, strict=False) if size > 1]
        if strides is None or 0 in steps or steps == sorted(steps, reverse=True):
            return super().chunks_of(key, box, max_elements)
        axes = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
        shape, strides = (tuple(each[axis] for axis in axes) for each in (info.shape, strides))
        extent = extents[0]._replace(strides=strides)
        is_all = extent.codec is not None or extent.size == info.nbytes
        if is_all and not extent.first and in_c_order(shape, strides):
            extent = extent._replace(strides=None)
        infos = {key: replace(info, shape=shape)}
        as_stored = ExtentSource(self.about, self.files, infos, {key: [extent]}, verify=self.verify)
        as_stored._matched = self._matched
        view = transposed(as_stored, [(key.__eq__, list(map(axes.index, range(len(axes)))))])
        return view.chunks_of(key, box, max_elements)
