import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt.core.dtypes import as_dtype
from ckpt.core.source import TensorInfo, cut
from ckpt.formats.bundle.reader import Bundle
from ckpt.formats.bundle.writer import BundleWriter
from ckpt.fs.resolving.resolve import resolve
from ckpt.tensorflow.dtype_codes import CODES
from fixtures import values
from tests.strategies import arrays, filled_shapes, tilings
from tests.support import FIXTURES, assert_same

OLD = {"a": values.ramp(3), "b": values.ramp(2, 2)}


@pytest.fixture(params=["rename", "claim"])
def prefix(request, tmp_path, tune):
    """A prefix under each of the two commit protocols."""
    tune(atomic_rename=request.param == "rename")
    return tmp_path / "m"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_tidy(prefix):
    """The folder has the index and its shards and no more, and each shard holds something."""
    bundle = Bundle(resolve(prefix))
    count = bundle.index.header.num_shards
    shards = [f"{prefix.name}.data-{number:05}-of-{count:05}" for number in range(count)]
    assert sorted(os.listdir(prefix.parent)) == [*shards, f"{prefix.name}.index"]
    pieces = [piece for key in bundle.infos() for piece in bundle.pieces(key)]
    assert len({piece.file for piece in pieces}) == min(count, len(pieces))


def test_a_first_save_has_tensorflows_bytes(prefix):
    assert ckpt.save(prefix, values.model()) == str(prefix)
    for name, content in files(prefix.parent).items():
        assert content == (FIXTURES / "tf" / f"model.ckpt{name[1:]}").read_bytes()


def test_overwrites_leave_only_the_new_checkpoint(prefix):
    for number, limit in enumerate([None, None, None, 4000, 4000, 4000, 500, None]):
        tensors = {key: array + number for key, array in values.model().items()}
        ckpt.save(prefix, tensors, max_shard_size=limit)
        assert_same(ckpt.load(prefix), tensors)
        assert_tidy(prefix)


def test_no_tensors_and_a_single_one(prefix):
    for tensors in {}, {}, {"a": OLD["a"]}, {"b": OLD["b"]}:
        assert_same(ckpt.load(ckpt.save(prefix, tensors)), tensors)
        assert_tidy(prefix)


def test_overwrite_false(prefix):
    with pytest.raises(ckpt.AlreadyExistsError), ckpt.Writer(prefix, overwrite=False) as late:
        late.add("late", 1)
        ckpt.save(prefix, OLD, overwrite=False)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        ckpt.save(prefix, {}, overwrite=False)
    assert_same(ckpt.load(prefix), OLD)
    assert_tidy(prefix)


def test_a_checkpoint_can_be_saved_over_itself(prefix):
    ckpt.save(prefix, values.model())
    ckpt.save(prefix, ckpt.open(prefix, include="layer_2/*"))
    assert_same(ckpt.load(prefix), {key: values.model()[key] for key in ckpt.open(prefix)})
    assert len(ckpt.open(prefix)) == 2


def test_max_shard_size_cuts_only_what_tensorflow_can_join(prefix):
    tensors = {"single": values.ramp(10, 30), "half": values.ramp(10, 30, dtype="float16")}
    checkpoint = ckpt.open(ckpt.save(prefix, tensors, max_shard_size="100B"))
    assert_same(dict(checkpoint), tensors)
    assert checkpoint.info("single").slices and not checkpoint.info("half").slices
    sizes = sorted(path.stat().st_size for path in prefix.parent.glob("*.data-*"))
    assert sizes[-1] == 600 and sizes[-2] <= 100


@pytest.mark.parametrize("num_shards", [1, 3, 40])
def test_a_writer_with_max_shard_size(prefix, num_shards):
    for _ in range(2):
        with ckpt.Writer(prefix, max_shard_size=1000, num_shards=num_shards) as writer:
            for key, array in values.model().items():
                writer.add(key, array)
        assert_same(ckpt.load(prefix), values.model())
        assert_tidy(prefix)


def rows(writer, start, count, dtype="float32", shape=(4, 2)):
    writer.add_slice("x", np.ones((count, 2), dtype), full_shape=shape, start=(start, 0))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: (w.add("x", 1), w.add("x", 2)), "'x' is given twice"),
        (lambda w: w.add("", 1), "not empty"),
        (lambda w: w.add("\ud800", 1), "not valid Unicode"),
        (lambda w: w.add("x", {1}), "cannot save 'x'.*set"),
        (lambda w: w.add("x", np.array([1], "M8[s]")), "datetime64"),
        (lambda w: rows(w, 0, 3), r"no slice covers \[3:4, 0:2\]"),
        (lambda w: rows(w, 0, 0), "only empty slices"),
        (lambda w: (rows(w, 0, 3), rows(w, 2, 2)), "overlap"),
        (lambda w: (rows(w, 0, 2), rows(w, 0, 2)), "given twice"),
        (lambda w: (rows(w, 0, 2), rows(w, 2, 2, "int32")), "not int32"),
        (lambda w: (rows(w, 0, 2), rows(w, 2, 3, shape=(5, 2))), r"\(5, 2\)"),
        (lambda w: (rows(w, 0, 2), w.add("x", 1)), "given twice"),
        (lambda w: (w.add("x", 1), rows(w, 0, 2)), "already there whole"),
        (lambda w: rows(w, 3, 2), "does not fit"),
        (lambda w: rows(w, -1, 2), "does not fit"),
    ],
)
def test_a_refusal_leaves_the_previous_checkpoint_and_no_litter(prefix, mistake, message):
    ckpt.save(prefix, OLD)
    before = files(prefix.parent)
    with pytest.raises(ckpt.InvalidArgumentError, match=message), ckpt.Writer(prefix) as writer:
        writer.add("fine", np.zeros(5))
        mistake(writer)
    assert files(prefix.parent) == before


def test_a_dtype_without_a_code_is_refused(tmp_path, monkeypatch):
    monkeypatch.delitem(CODES, "int16")
    with pytest.raises(ckpt.InvalidArgumentError, match=r"'x'.*no dtype int16"):
        ckpt.save(tmp_path / "m", {"x": np.ones(2, "int16"), "y": 1})
    with ckpt.Writer(tmp_path / "m") as writer:
        with pytest.raises(ckpt.InvalidArgumentError, match=r"'x'.*no dtype int16"):
            writer.add("x", np.ones(2, "int16"))
        with pytest.raises(ckpt.InvalidArgumentError, match=r"'x'.*no dtype int16"):
            rows(writer, 0, 2, "int16")
        writer.add("y", 1)
    assert_same(ckpt.load(tmp_path / "m"), {"y": 1})


def test_a_dropped_writer_leaves_nothing(prefix):
    ckpt.Writer(prefix).add("x", np.zeros(1 << 18))
    assert files(prefix.parent) == {}


def test_values_are_taken_during_the_call(prefix):
    buffer = np.zeros(3)
    with ckpt.Writer(prefix) as writer:
        for number in range(2):
            buffer[:] = number
            writer.add(str(number), buffer)
    assert_same(ckpt.load(prefix), {"0": np.zeros(3), "1": np.ones(3)})
    with pytest.raises(ckpt.FailedPreconditionError):
        writer.add("late", 1)


def test_half_a_tensor_is_never_committed(prefix):
    def chunks():
        yield (0,), np.zeros(2)
        raise ckpt.DataLossError("the source is damaged")

    writer = BundleWriter(resolve(prefix))
    with pytest.raises(ckpt.DataLossError):
        writer.add("x", TensorInfo(as_dtype("f8"), (4,)), chunks())
    with pytest.raises(ckpt.FailedPreconditionError):
        writer.commit()
    assert files(prefix.parent) == {}


@given(arrays(st.sampled_from(["float32", "uint16"]), filled_shapes), st.data())
def test_any_tiling_is_written_from_one_pass(tmp_path, array, data):
    info = TensorInfo(as_dtype(array.dtype), array.shape, tuple(data.draw(tilings(array.shape))))
    limit = data.draw(st.sampled_from([None, 200]))
    with BundleWriter(resolve(tmp_path / "m"), durable=False, max_shard_size=limit) as writer:
        writer.add("before", TensorInfo(info.dtype, (1,)), [((0,), array.ravel()[:1])])
        writer.add("x", info, cut(array, data.draw(st.integers(1, 2 * array.size))))
        writer.add("after", TensorInfo(info.dtype, (1,)), [((0,), array.ravel()[:1])])
    first = array.ravel()[:1]
    assert_same(ckpt.load(tmp_path / "m"), {"before": first, "x": array, "after": first})
    if limit is None and len(info.slices) > 1:
        assert ckpt.open(tmp_path / "m").info("x") == info


def write_parts(folder, starts=(0, 2)):
    parts = [folder / f"parts/{number}" for number in range(len(starts) + 1)]
    for number, start in enumerate(starts):
        with ckpt.Writer(parts[number], partial=True, metadata={str(number): "yes"}) as writer:
            writer.add_slice("x", np.full(2, start), full_shape=(4,), start=(start,))
            writer.add(f"own{number}", number)
    ckpt.save(parts[-1], {})
    return parts


def test_merge(prefix):
    for _ in range(2):
        ckpt.merge(write_parts(prefix.parent), prefix)
        (prefix.parent / "parts").rmdir()
        assert_same(ckpt.load(prefix), {"x": np.array([0, 0, 2, 2]), "own0": 0, "own1": 1})
        assert ckpt.open(prefix).metadata == {"0": "yes", "1": "yes"}
        assert_tidy(prefix)


def test_an_empty_tensor_survives_being_cut_between_parts(tmp_path):
    for part in range(2):
        with ckpt.Writer(tmp_path / str(part), partial=True) as writer:
            writer.add_slice("x", np.ones((2, 0)), full_shape=(4, 0), start=(2 * part, 0))
    merged = ckpt.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "m")
    assert_same(ckpt.load(merged), {"x": np.ones((4, 0))})


def test_merge_moves_no_data_on_a_local_disk(tmp_path):
    parts = write_parts(tmp_path)
    inode = (tmp_path / "parts/1.data-00000-of-00001").stat().st_ino
    ckpt.merge(parts, tmp_path / "m")
    assert (tmp_path / "m.data-00001-of-00002").stat().st_ino == inode


def test_merge_into_one_of_its_parts(prefix):
    ckpt.save(prefix, OLD)
    ckpt.merge([prefix, ckpt.save(prefix.with_name("more"), {"c": 1})], prefix)
    assert_same(ckpt.load(prefix), OLD | {"c": 1})
    assert_tidy(prefix)


@pytest.mark.parametrize(("starts", "message"), [((0,), "no slice"), ((0, 1), "overlap")])
def test_a_refused_merge_keeps_its_parts(prefix, starts, message):
    parts = write_parts(prefix.parent, starts)
    before = files(parts[0].parent)
    with pytest.raises(ckpt.InvalidArgumentError, match=message):
        ckpt.merge(parts, prefix)
    assert files(parts[0].parent) == before and os.listdir(prefix.parent) == ["parts"]


@given(st.lists(arrays(), min_size=2, max_size=9), st.sampled_from([None, 300]))
def test_saving_in_bulk_equals_adding_one_by_one(tmp_path_factory, samples, limit):
    bulk, single = tmp_path_factory.mktemp("bulk"), tmp_path_factory.mktemp("single")
    tensors = {str(number): sample.T for number, sample in enumerate(samples)}
    ckpt.save(bulk / "m", tensors, max_shard_size=limit, durable=False)
    with ckpt.Writer(single / "m", max_shard_size=limit, durable=False) as writer:
        for key, array in tensors.items():
            writer.add(key, array)
    assert files(bulk) == files(single)


@pytest.mark.parametrize("key", ["", "\ud800", "k" * (2**20 + 1)], ids=["empty", "broken", "long"])
def test_a_bad_key_among_many_is_refused(tmp_path, key):
    with pytest.raises(ckpt.InvalidArgumentError):
        ckpt.save(tmp_path / "m", {"fine": np.ones(1), key: np.ones(1)})
    assert files(tmp_path) == {}
