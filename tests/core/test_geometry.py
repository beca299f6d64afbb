import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt.core.geometry import (
    Box,
    index_of,
    overlap,
    parse_index,
    partition,
    region_of,
    runs,
    whole,
)
from ckpt.core.tiling import BoxIndex, cover_fault
from tests.strategies import block, filled_shapes, indices, shapes, tilings


def numbered(shape):
    return np.arange(int(np.prod(shape))).reshape(shape)


@given(shapes, st.integers(0, 50))
def test_runs_follow_c_order_within_the_limit(shape, most):
    parts = [block(numbered(shape), box).ravel() for box in runs(shape, most)]
    assert np.concatenate(parts).tolist() == numbered(shape).ravel().tolist()
    assert max(map(len, parts)) <= max(1, most)


@given(shapes, st.data())
def test_an_index_means_what_it_does_to_numpy(shape, data):
    array, index = numbered(shape), data.draw(indices(shape))
    region, result_shape, to_region = parse_index(index, shape)
    result = np.empty(result_shape, int)
    result[to_region] = array[index_of(region)]
    assert result.shape == np.shape(array[index])
    assert (result == array[index]).all()


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (3, ckpt.OutOfRangeError),
        ((0, 0), ckpt.OutOfRangeError),
        ([0, 1], ckpt.InvalidArgumentError),
        (True, ckpt.InvalidArgumentError),
        (slice(0, 2, 0), ckpt.InvalidArgumentError),
        ((..., ...), ckpt.InvalidArgumentError),
    ],
)
def test_other_indices_are_refused(index, error):
    with pytest.raises(error):
        parse_index(index, (3,))


def test_partition_makes_the_first_parts_longer():
    assert [box.shape[1] for box in partition((2, 10), 4, -1)] == [3, 3, 2, 2]
    assert [box.start[1] for box in partition((2, 10), 4, -1)] == [0, 3, 6, 8]


@given(filled_shapes, st.data())
def test_cover_faults_agree_with_counting(shape, data):
    boxes = data.draw(tilings(shape))
    assert cover_fault(boxes, whole(shape)) is None
    boxes = boxes[data.draw(st.integers(0, 2)) :]
    boxes += data.draw(tilings(shape))[: data.draw(st.integers(0, 2))]
    counts = np.zeros(shape, int)
    for box in boxes:
        block(counts, box)[...] += 1
    target = data.draw(tilings(shape))[0]
    fault = cover_fault(boxes, target)
    assert (fault is None) == (block(counts, target) == 1).all()
    if fault and fault.startswith("no slice"):
        gap = tuple(slice(int(a), int(b)) for a, b in re.findall(r"(\d+):(\d+)", fault))
        assert counts[gap].size and not counts[gap].any()


def test_a_gap_and_an_overlap_of_equal_size_do_not_cancel():
    boxes = [Box((0,), (2,)), Box((1,), (1,)), Box((3,), (1,))]
    assert cover_fault(boxes, whole((4,))) == "slices [0:2] and [1:2] overlap"


def test_a_gap_is_named_whole():
    boxes = [Box((0, 0), (2, 3)), Box((6, 0), (2, 3))]
    assert cover_fault(boxes, whole((8, 3))) == "no slice covers [2:6, 0:3]"


@given(filled_shapes, st.data())
def test_box_index_finds_what_a_scan_does(shape, data):
    boxes, region = data.draw(tilings(shape)), region_of(data.draw(tilings(shape))[0])
    scanned = [number for number, box in enumerate(boxes) if overlap(region, box)]
    assert BoxIndex(boxes).near(region) == scanned
