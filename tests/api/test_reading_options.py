"""The reading verbs take the same options, and each holds or is refused."""

import numpy as np
import pytest

import ckpt
from tests.support import assert_same

W = np.arange(6, dtype=np.float32)


def restored(path, *, dtype=np.float32, name="w", **options):
    ckpt.restore(path, state := {name: np.zeros(6, dtype)}, **options)
    return state


def like(path, *, dtype=np.float32, name="w", **options):
    return ckpt.load_tree(path, like={name: np.zeros(6, dtype)}, **options)


def by_dask(path, **options):
    pytest.importorskip("dask")
    return {key: x.compute() for key, x in ckpt.distributed.dask.open(path, **options).items()}


def by_manager(path, **options):
    (manager := ckpt.CheckpointManager(path.parent / "run")).save(1, ckpt.load(path))
    return manager.load_tree(**options)[1]


AS_SAVED = [
    pytest.param(lambda path, **options: dict(ckpt.open(path, **options)), id="open"),
    ckpt.load,
    ckpt.load_tree,
    pytest.param(by_dask, marks=pytest.mark.heavy),
]
INTO_A_TREE = [restored, like]


@pytest.fixture
def path(tmp_path):
    ckpt.save(tmp_path / "m", {"w": W})
    return tmp_path / "m"


@pytest.mark.parametrize("read", [*AS_SAVED, *INTO_A_TREE])
def test_format_chooses_among_a_folders_checkpoints(read, path):
    ckpt.save(path.parent / "m.npz", {"w": W + 1})
    assert_same(read(path.parent, format="npz"), {"w": W + 1})
    assert_same(read(path.parent, format="bundle"), {"w": W})


@pytest.mark.parametrize("read", [*AS_SAVED, by_manager])
def test_without_a_tree_cast_is_a_type_and_follows_the_rename(read, path):
    loaded = read(path, rename={"w": "v"}, cast={"v": "float16"})
    assert_same(loaded, {"v": W.astype(np.float16)})
    with pytest.raises(ckpt.InvalidArgumentError, match="True"):
        read(path, cast=True)


@pytest.mark.parametrize("read", INTO_A_TREE)
def test_with_a_tree_cast_is_a_switch(read, path):
    loaded = read(path, rename={"w": "v"}, name="v", cast=True, dtype=np.float16)
    assert_same(loaded, {"v": W.astype(np.float16)})
    with pytest.raises(ckpt.InvalidArgumentError, match="True or False"):
        read(path, cast="float16")


def test_a_rename_moves_a_value_in_the_tree(tmp_path):
    path = ckpt.save(tmp_path / "m", {"old": {"lr": 0.5}, "step": 3})
    assert ckpt.load_tree(path, rename=[("^old/", "new/")]) == {"new": {"lr": 0.5}, "step": 3}


def test_native_cannot_overrule_like(path):
    with pytest.raises(ckpt.InvalidArgumentError, match="drop native"):
        like(path, native=True)


@pytest.mark.parametrize("read", [*AS_SAVED, *INTO_A_TREE])
def test_an_open_checkpoint_cannot_be_opened_in_another_way(read, path):
    with ckpt.open(path) as checkpoint:
        for options in {"format": "npz"}, {"verify": False}:
            with pytest.raises(ckpt.InvalidArgumentError, match="open already"):
                read(checkpoint, **options)
        assert_same(read(checkpoint, format="bundle"), {"w": W})


def test_like_sets_the_generators_and_keeps_their_object(tmp_path):
    path = ckpt.save(tmp_path / "m", state := {"rng": ckpt.RandomState()})
    expected = np.random.rand()
    assert ckpt.load_tree(path, like=state)["rng"] is state["rng"]
    assert np.random.rand() == expected
