"""Whatever a release wrote keeps opening, whole."""

import pytest

import ckpt
from fixtures import values
from fixtures.make_frozen import FOLDER, METADATA, NAMES, tree
from fixtures.make_frozen_exports import EXPORTS
from fixtures.make_frozen_exports import tree as exported_tree
from fixtures.make_frozen_sums import ROLES, SUMMED
from fixtures.make_frozen_sums import tree as summed_tree
from tests.formats.support import weights_in_order
from tests.support import FIXTURES, assert_same, assert_same_tree

RELEASE = FOLDER / "0.1"


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


def test_values_nesting_and_metadata(name):
    assert_same_tree(ckpt.load_tree(RELEASE / name), tree(name))
    assert ckpt.open(RELEASE / name).metadata == METADATA


def test_quantized_types(name):
    with ckpt.open(RELEASE / f"quantized-{name}") as frozen:
        assert_same(dict(frozen), {key: values.dtypes()[key] for key in values.QUANTIZED_TYPES})
        assert [str(frozen.info(key).dtype) for key in frozen] == list(frozen)


def test_the_object_graph(name):
    loaded = ckpt.load(RELEASE / f"graph-{name}")
    assert_same(loaded, ckpt.load(RELEASE / "graph-bundle"))
    assert_same(loaded["net/kernel/.ATTRIBUTES/VARIABLE_VALUE"], values.ramp(2, 3))
    assert b"kernel" in loaded["_CHECKPOINTABLE_OBJECT_GRAPH"].item()


@pytest.mark.parametrize("writer", ["the release", "today's code"])
def test_the_keras_export_has_the_order_of_keras_own_file(writer, tmp_path):
    path, source = RELEASE / "keras.h5", FIXTURES / "keras/keras2_tf"
    if writer == "today's code":
        with pytest.warns(RuntimeWarning, match="trainable"):
            path = ckpt.convert(source, tmp_path / "keras.h5", format="keras")
    expected = weights_in_order(FIXTURES / "keras/keras2_weights.h5")
    assert list(map(len, expected)) == [1, 3, 6, 2]
    assert_same_tree(weights_in_order(path), expected)
    weights = ckpt.load(source, include="layer_with_weights-*")
    names = {key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"): key for key in weights}
    assert_same(ckpt.load(path), {name: weights[key] for name, key in names.items()})


def test_a_managers_folder():
    manager = ckpt.CheckpointManager(RELEASE / "run", keep_best=1)
    assert (manager.steps, manager.best, manager.metrics(1)) == ([1, 2], 1, {"loss": 0.25})
    assert manager.load_tree() == (2, {"step": 2})


def test_text_settings_in_safetensors():
    state = ckpt.load_tree(FOLDER / "0.2/texts.safetensors")
    assert_same_tree(state, {"epoch": 3, "version": "2.4 é", "raw": b"\xff\0"})


@pytest.mark.parametrize("path", SUMMED, ids=lambda path: path.name)
def test_checksums_that_are_bound_to_their_file(path, tmp_path):
    assert_same_tree(ckpt.load_tree(path), summed_tree())
    kernel = summed_tree()["model"]["kernel"].tobytes()
    data = path.read_bytes()
    start = data.index(kernel)
    end = start + len(kernel) + 4 * (path.suffix == ".h5")  # with the chunk's own Fletcher-32
    (tmp_path / path.name).write_bytes(data[:start] + bytes(end - start) + data[end:])
    with pytest.raises(ckpt.DataLossError):
        ckpt.load(tmp_path / path.name)


@pytest.mark.parametrize("format", EXPORTS)
def test_the_notes_in_other_frameworks_formats(format):
    expected = exported_tree()
    expected["state"] = tuple(expected["state"])
    assert_same_tree(ckpt.load_tree(EXPORTS[format]), expected)
    assert ckpt.open(EXPORTS[format]).metadata == METADATA


def test_recorded_roles_come_before_names():
    with ckpt.open(ROLES) as frozen:
        halved = frozen.cast("float16")
        assert {key: str(halved.info(key).dtype) for key in halved} == {
            "net/gain": "float32",
            "net/lr": "float16",
        }
