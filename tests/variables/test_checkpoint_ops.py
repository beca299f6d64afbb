from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt import ops
from tests.support import assert_same
from tests.variables.helpers import damage, outcome, raw_op

X = np.arange(12, dtype=np.float32).reshape(4, 3)
heavy = pytest.mark.heavy


def save(call, prefix, *entries):
    keys, specs, values = map(list, zip(*entries, strict=True))
    arguments = {"tensor_names": keys, "shape_and_slices": specs, "tensors": values}
    return call("save_v2", prefix=str(prefix), **arguments)


def restore(call, prefix, key="x", spec="", dtype=np.float32):
    arguments = {"tensor_names": [key], "shape_and_slices": [spec], "dtypes": [dtype]}
    found = call("restore_v2", prefix=str(prefix), **arguments)
    return found if isinstance(found, str) else found[0].tolist()


def merge(call, parts, prefix, **options):
    arguments = {"checkpoint_prefixes": list(map(str, parts)), "destination_prefix": str(prefix)}
    return call("merge_v2_checkpoints", **arguments, **options)


def ours(op, **arguments):
    return outcome(getattr(ops, op), **arguments)


@pytest.fixture(scope="session")
def theirs(tf):
    return lambda op, **arguments: outcome(raw_op(tf, op), **arguments)


def test_shards_are_merged_and_read_by_any_slice(tmp_path):
    parts = [tmp_path / "temp/a", tmp_path / "temp/b"]
    ops.save_v2(parts[0], [b"x", "s"], ["4 3 0,1:-", ""], [X[:1], np.array([b"a\0"], object)])
    ops.save_v2(bytes(parts[1]), np.array(["x"]), ["4 3 1,3:0,3"], [ckpt.Variable(X[1:])])
    ops.merge_v2_checkpoints(parts, tmp_path / "m")
    assert not (tmp_path / "temp").exists()
    found = ops.restore_v2(tmp_path / "m", ["x", "s"], ["4 3 0,2:1,2", ""], ["float32", "string"])
    assert_same(dict(enumerate(found)), {0: X[:2, 1:], 1: np.array([b"a\0"], object)})


def test_a_merge_removes_no_folder_that_holds_anything(tmp_path):
    save(ours, tmp_path / "temp/a", ("x", "", X))
    (tmp_path / "temp/notes").touch()
    merge(ours, [tmp_path / "temp/a"], tmp_path / "m")
    assert [path.name for path in (tmp_path / "temp").iterdir()] == ["notes"]


@pytest.mark.parametrize(
    "entries",
    [
        [("x", "4 3 0,2:-", X[:2]), ("x", "4 3 1,3:-", X[1:])],
        [("x", "4 3 0,2:-", X[:2]), ("x", "4 3 2,2:-", X[2:].astype("f8"))],
        [("x", "4 3 0,2:-", X[:2]), ("x", "5 3 2,2:-", X[2:])],
        [("x", "4 3 3,2:-", X[:2])],
        [("x", "4 3 0,2", X[:2])],
        [("", "", X)],
    ],
)
def test_what_tensorflow_would_botch_leaves_the_old_checkpoint(tmp_path, entries):
    save(ours, tmp_path / "m", ("x", "", X))
    assert save(ours, tmp_path / "m", *entries) == "InvalidArgumentError"
    assert restore(ours, tmp_path / "m") == X.tolist() and len(list(tmp_path.iterdir())) == 2


def test_a_name_is_not_taken_for_a_list_of_letters(tmp_path):
    with pytest.raises(ckpt.InvalidArgumentError, match="tensor_names must be a list"):
        ops.save_v2(tmp_path / "m", "x", [""], [X])


def extents(size):
    spans = [f"{at},{n}" for at in range(size) for n in range(1, size - at + 1)]
    return st.sampled_from(["-", *spans])


@heavy
@given(
    stored=st.lists(st.sampled_from(["0,1:-", "1,3:0,2", "1,3:2,1"]), min_size=1, unique=True)
    | st.sampled_from([["-:-"], ["0,4:0,3"]]),
    wanted=st.tuples(extents(4), extents(3)).map(":".join),
)
def test_slices_give_equal_files_values_and_errors(theirs, tmp_path_factory, stored, wanted):
    def part(spec):
        pairs = (map(int, each.replace("-", "0,9").split(",")) for each in spec.split(":"))
        return "x", f"4 3 {spec}", X[tuple(slice(at, at + n) for at, n in pairs)]

    folder = tmp_path_factory.mktemp("slices")
    for name, call in ("a", ours), ("b", theirs):
        assert save(call, folder / name, *map(part, stored)) is None
    for ending in ".index", ".data-00000-of-00001":
        assert (folder / f"a{ending}").read_bytes() == (folder / f"b{ending}").read_bytes()
    spec = f"4 3 {wanted}"
    assert restore(ours, folder / "b", spec=spec) == restore(theirs, folder / "a", spec=spec)


def flipped(call, path):
    damage(path, X)
    return restore(call, path)


def merged(call, path, *entries, missing=(), **options):
    save(call, f"{path}_temp/b", *entries)
    parts = [path, f"{path}_temp/b", *(f"{path}_{name}" for name in missing)]
    result = merge(call, parts, f"{path}_all", **options)
    return result or (restore(call, f"{path}_all"), Path(f"{path}_temp").exists())


SCENES = {
    "no checkpoint": lambda call, path: restore(call, f"{path}_no"),
    "no key": partial(restore, key="y"),
    "another dtype": partial(restore, dtype=np.int32),
    "another shape": partial(restore, spec="5 3 0,2:-"),
    "bad syntax": partial(restore, spec="4 3 a:-"),
    "no length": partial(restore, spec="4 3 0,0:-"),
    "bad checksum": flipped,
    "a key twice": lambda call, path: save(call, path, ("x", "", X), ("x", "", X)),
    "a slice twice": lambda call, path: save(call, path, *[("x", "8 3 0,4:-", X)] * 2),
    "a slice of another shape": lambda call, path: save(call, path, ("x", "4 3 0,2:-", X)),
    "lists of two lengths": lambda call, path: call(
        "save_v2", prefix=str(path), tensor_names=["x", "y"], shape_and_slices=["", ""], tensors=[X]
    ),
    "merge": lambda call, path: merged(call, path, ("y", "", X)),
    "merge and keep": lambda call, path: merged(call, path, ("y", "", X), delete_old_dirs=False),
    "merge a key twice": lambda call, path: merged(call, path, ("x", "", X)),
    "merge a missing part": lambda call, path: merged(call, path, ("y", "", X), missing="c"),
    "merge past a missing part": lambda call, path: merged(
        call, path, ("y", "", X), missing="c", allow_missing_files=True
    ),
    "merge nothing": lambda call, path: merge(call, [f"{path}_no"], path, allow_missing_files=True),
}


@heavy
@pytest.mark.parametrize("scene", SCENES)
def test_equal_outcomes(theirs, tmp_path, scene):
    outcomes = []
    for name, call in ("a", ours), ("b", theirs):
        save(call, tmp_path / name, ("x", "", X))
        outcomes.append(SCENES[scene](call, tmp_path / name))
    assert outcomes[0] == outcomes[1] is not None
