"""Both ways with the real TensorFlow."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt.core.dtypes import as_dtype
from ckpt.core.geometry import whole
from ckpt.tensorflow.dtype_codes import TENSORFLOW_JOINS
from fixtures import values
from tests.strategies import arrays, block, filled_shapes, indices, keys, tilings
from tests.support import assert_same

pytestmark = pytest.mark.heavy


def tf_save(tf, prefix, items):
    """`items` holds (name, slice spec, array)."""
    names, specs, tensors = zip(*items, strict=True)
    names = tf.constant([name.encode("utf-8", "surrogateescape") for name in names])
    tensors = [tf.constant(t, tf.string if t.dtype == object else None) for t in tensors]
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=specs, tensors=tensors
    )


def tf_read(tf, prefix, name, like, spec=""):
    dtype = tf.string if like.dtype == object else tf.as_dtype(like.dtype)
    (tensor,) = tf.raw_ops.RestoreV2(
        prefix=str(prefix), tensor_names=[name], shape_and_slices=[spec], dtypes=[dtype]
    )
    return np.asarray(tensor.numpy(), like.dtype)


def spec_of(box, shape, dashes=False):
    extents = [
        "-" if dashes and size == full else f"{at},{size}"
        for at, size, full in zip(*box, shape, strict=True)
    ]
    return " ".join([*map(str, shape), ":".join(extents)])


def assert_identical(folder):
    for ending in ".index", ".data-00000-of-00001":
        assert (folder / f"ours{ending}").read_bytes() == (folder / f"tf{ending}").read_bytes()


def check_both_ways(tf, folder, tensors):
    tf_save(tf, folder / "tf", [(name, "", array) for name, array in tensors.items()])
    ckpt.save(folder / "ours", tensors, durable=False)
    assert_identical(folder)
    assert_same(ckpt.load(folder / "tf"), tensors)


@given(st.dictionaries(keys, arrays(), min_size=1, max_size=20))
def test_saves_are_identical(tf, tmp_path_factory, tensors):
    folder = tmp_path_factory.mktemp("both")
    check_both_ways(tf, folder, tensors)
    for name, array in tensors.items():
        assert_same(tf_read(tf, folder / "ours", name, array), array)


@pytest.mark.parametrize("seed", range(3))
def test_an_index_of_many_blocks_is_identical(tf, tmp_path, seed):
    random = np.random.default_rng(seed)
    stems = ["model/layer_", "é/" * 70, "\udcff\udcff", "\0"]
    names = [f"{stems[n % 4]}{n}/{'x' * (n % 200)}" for n in random.permutation(9000).tolist()]
    names += ["m" * 600_000, "n" * 300_000]
    check_both_ways(tf, tmp_path, {name: values.ramp(len(name) % 4) for name in names})
    assert (tmp_path / "ours.index").stat().st_size > 6 * 262_144


@given(keys, arrays(shapes=filled_shapes), st.data())
def test_slices_are_identical(tf, tmp_path_factory, key, array, data):
    folder, boxes = tmp_path_factory.mktemp("slices"), data.draw(tilings(array.shape))
    tf_save(tf, folder / "tf", [(key, spec_of(b, array.shape), block(array, b)) for b in boxes])
    with ckpt.Writer(folder / "ours", durable=False) as writer:
        for box in boxes:
            writer.add_slice(key, block(array, box), full_shape=array.shape, start=box.start)
    assert_identical(folder)
    joins = as_dtype(array.dtype) in TENSORFLOW_JOINS
    for box in [whole(array.shape), *data.draw(tilings(array.shape))] if joins else boxes:
        read = tf_read(tf, folder / "ours", key, array, spec_of(box, array.shape))
        assert_same(read, block(array, box))


@given(keys, arrays(shapes=filled_shapes), st.data())
def test_regions_of_tensorflows_slices(tf, tmp_path, key, array, data):
    items = [
        (key, spec_of(box, array.shape, data.draw(st.booleans())), block(array, box))
        for box in data.draw(tilings(array.shape))
    ]
    tf_save(tf, tmp_path / "tf", items)
    checkpoint, index = ckpt.open(tmp_path / "tf"), data.draw(indices(array.shape))
    assert list(checkpoint) == [key]
    assert_same(checkpoint.read(key, index), np.asarray(array[index], array.dtype))


def test_tensorflow_reads_and_merges_shards_with_metadata(tf, tmp_path):
    ckpt.save(tmp_path / "m", values.model(), max_shard_size=700, metadata={"run": "7"})
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[str(tmp_path / "m")], destination_prefix=str(tmp_path / "merged")
    )
    reader = tf.train.load_checkpoint(str(tmp_path / "merged"))
    read = {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
    assert_same(read, values.model())


def test_a_merge_is_identical(tf, tmp_path):
    for name in "tf", "ours":
        for number in range(3):
            part = (f"x{2 - number}", "", values.ramp(number + 1))
            tf_save(tf, tmp_path / f"{name}{number}", [part, ("y", f"3 {number},1", np.ones(1))])
    parts = [str(tmp_path / f"tf{number}") for number in range(3)]
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts, destination_prefix=str(tmp_path / "tf"), delete_old_dirs=False
    )
    ckpt.merge([tmp_path / f"ours{number}" for number in range(3)], tmp_path / "ours")
    ours, theirs = (sorted(tmp_path.glob(f"{name}*")) for name in ("ours", "tf"))
    assert [path.read_bytes() for path in ours] == [path.read_bytes() for path in theirs]
