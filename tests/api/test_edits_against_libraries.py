"""Random states, saved and loaded by their own libraries, and edited by ckpt in between.

The expected result comes from doing the same edits on plain dicts.
"""

import random
import re
from collections import OrderedDict
from typing import NamedTuple

import h5py
import ml_dtypes
import numpy as np
import pytest

import ckpt
from tests.support import assert_same

pytestmark = pytest.mark.heavy

DTYPES = ["float32", "float32", "float64", "float16", "int64", "int32", "uint8", "bool"]
SHAPES = [(), (1,), (3,), (2, 3), (3, 3), (0, 2), (2, 1, 2)]
SETTINGS = [1e-8, 0.999, 7, -(2**40), True, None, "2.4.0", "", "é\n", [], ()]
WORDS = ["layer", "größe", "block.0.conv", "a b", "Dense"]
VERSIONS = {"": {"version": 2}}


def random_state(rng, lists, settings, numbers, depth=0):
    """Every name has a number of its own, so that no edit makes two alike."""
    state = OrderedDict()
    for _ in range(rng.randint(2, 4)):
        name, roll = f"{rng.choice(WORDS)}_{next(numbers)}x", rng.random()
        if roll < 0.35 and depth < 2:
            state[name] = random_state(rng, lists, settings, numbers, depth + 1)
        elif roll < 0.5 and lists:
            state[name] = rng.choice([list, tuple])(random_array(rng) for _ in range(2))
        elif roll < 0.65 and settings:
            state[name] = rng.choice(SETTINGS)
        elif roll < 0.75 and (tied := [v for v in state.values() if isinstance(v, np.ndarray)]):
            state[name] = rng.choice(tied)
        else:
            state[name] = random_array(rng)
    state[f"w_{next(numbers)}x"] = random_array(rng, "float32", (2, 3))
    return state


def random_array(rng, dtype=None, shape=None):
    values = np.random.default_rng(rng.getrandbits(32)).uniform(0, 99, shape or rng.choice(SHAPES))
    return np.asarray(values, dtype or rng.choice(DTYPES))


def items(node):
    return node.items() if isinstance(node, dict) else enumerate(node)


def is_container(node):
    return isinstance(node, dict | list | tuple)


def mapped(node, change, key=""):
    """The same containers, with `change(key, leaf)` as the leaves."""
    if not is_container(node):
        return change(key, node)
    new = {name: mapped(child, change, f"{key}/{name}".lstrip("/")) for name, child in items(node)}
    return OrderedDict(new) if isinstance(node, dict) else type(node)(new.values())


def flat(state):
    leaves = {}
    mapped(state, leaves.__setitem__)
    return {key: leaf for key, leaf in leaves.items() if leaf is not None}


def dicts_in(state, path=""):
    yield path, state
    for name, child in state.items():
        if isinstance(child, dict):
            yield from dicts_in(child, f"{path}{name}/")


def replace_entry(rng, state, entries_for):
    """Puts `entries_for(name, value)` in the place of some entry, and gives its path and name."""
    path, parent = rng.choice(list(dicts_in(state)))
    name = rng.choice([name for name, value in parent.items() if flat({name: value})])
    parent.update(entries_for(name, parent.pop(name)))
    return path, name


# Each edit changes a plain state, and gives it with the arguments that do the same.


def subtree(rng, state):
    path, part = rng.choice(list(dicts_in(state)))
    return part, {"subtree": path} if path else {}


def exclude(rng, state):
    keys = list(flat(state))
    path, name = replace_entry(rng, state, lambda name, value: {})
    while empty := [at for at, part in dicts_in(state) if at and not flat(part)]:
        above, _, last = empty[-1][:-1].rpartition("/")
        del dict(dicts_in(state))[f"{above}/".lstrip("/")][last]
    gone = re.compile(f"^{re.escape(path + name)}(/|$)")
    assert any(map(gone.search, keys))
    return state, {"exclude": gone}


def rename(rng, state):
    path, name = replace_entry(rng, state, lambda name, value: {f"new_{name}": value})
    return state, {"rename": [(f"^{re.escape(path + name)}(?=/|$)", f"{path}new_{name}")]}


def wrap(rng, state):
    if not any(map(is_container, state.values())):  # a flat dict stays flat, whatever its keys
        return rename(rng, state)
    path, name = replace_entry(rng, state, lambda name, value: {f"in_{name}": {name: value}})
    return state, {"rename": [(f"^{re.escape(path + name)}(?=/|$)", f"{path}in_{name}/{name}")]}


def cast(rng, state):
    dtype = np.dtype(rng.choice(["float16", "float32", "float64", ml_dtypes.bfloat16]))

    def change(key, leaf):
        is_float = isinstance(leaf, np.ndarray) and "float" in leaf.dtype.name
        return leaf.astype(dtype) if is_float else leaf

    # A small shard size cuts slices, and TensorFlow cannot join those of float16.
    return mapped(state, change), {"cast": dtype.name, "unpartition": dtype == "float16"}


def transpose(rng, state):
    matrices = [key for key, leaf in flat(state).items() if np.ndim(leaf) == 2]
    keys = rng.sample(matrices, min(2, len(matrices)))
    turned = mapped(state, lambda key, leaf: leaf.T if key in keys else leaf)
    return turned, {"transpose": dict.fromkeys(keys, (1, 0))}


#: In the order in which `convert` applies them.
EDITS = [[subtree], [exclude], [rename, wrap], [cast], [transpose]]


def randomly_edited(rng, state, edits):
    arguments = {}
    for choices in edits:
        if rng.random() < 0.45 and len(flat(state)) > 1:
            edited, more = rng.choice(choices)(rng, mapped(state, lambda key, leaf: leaf))
            if flat(edited):
                state, arguments = edited, arguments | more
    return state, arguments


class Library(NamedTuple):
    suffix: str
    save: object
    #: Gives the tensors by key.
    load: object = None
    nested: bool = False
    lists: bool = False
    settings: bool = False


def to_torch(state):
    """An array that is in two places becomes one tensor."""
    import torch

    arrays = [leaf for leaf in flat(state).values() if isinstance(leaf, np.ndarray)]
    tensors = {id(array): torch.from_numpy(array) for array in arrays}
    return mapped(state, lambda key, leaf: tensors.get(id(leaf), leaf))


def from_torch(key, leaf):
    import torch

    if isinstance(leaf, torch.Tensor) and leaf.dtype == torch.bfloat16:
        return leaf.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return leaf.numpy() if isinstance(leaf, torch.Tensor) else leaf


def save_torch(path, state):
    import torch

    state = to_torch(state)
    state._metadata = VERSIONS
    torch.save(state, path)


def save_dcp(path, state):
    from torch.distributed import checkpoint

    checkpoint.save(to_torch(state), checkpoint_id=path, no_dist=True)


def load_torch(path):
    import torch

    return mapped(torch.load(path, weights_only=True), from_torch)


def save_safetensors(path, state):
    import safetensors.numpy

    safetensors.numpy.save_file(flat(state), path)


def load_safetensors(path):
    import safetensors.torch

    return mapped(safetensors.torch.load_file(path), from_torch)


def viewed(array):
    """NumPy and HDF5 have no bfloat16, and give its bytes."""
    array = np.asarray(array)
    return array.view(ml_dtypes.bfloat16) if array.dtype.kind == "V" else array


def load_npz(path):
    with np.load(path) as file:
        return {key: viewed(file[key]) for key in file}


def save_hdf5(path, state):
    with h5py.File(path, "w") as file:
        file.update(flat(state))


def load_hdf5(path):
    with h5py.File(path) as file:
        file.visit((names := []).append)
        return {name: viewed(file[name][()]) for name in names if hasattr(file[name], "shape")}


def save_tf1(path, state):
    import tensorflow as tf

    names, tensors = zip(*flat(state).items(), strict=True)
    tensors = list(map(tf.constant, tensors))
    tf.raw_ops.SaveV2(
        prefix=path, tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors
    )


def load_tf1(path):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(path)
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def tf_objects(state):
    import tensorflow as tf

    if not is_container(state):
        return tf.Variable(state)
    return tf.train.Checkpoint(**{name: tf_objects(child) for name, child in state.items()})


def save_flax(path, state):
    from flax import serialization

    with open(path, "wb") as file:
        file.write(serialization.to_bytes(plain_dicts(state)))


def save_orbax(path, state):
    from orbax import checkpoint

    checkpoint.PyTreeCheckpointer().save(path, plain_dicts(state))


def plain_dicts(node):
    if not isinstance(node, dict):
        return node
    return {name: plain_dicts(child) for name, child in node.items()}


LIBRARIES = {
    "torch": Library(".pt", save_torch, lambda path: flat(load_torch(path)), True, True, True),
    "safetensors": Library(".safetensors", save_safetensors, load_safetensors),
    "npz": Library(".npz", lambda path, state: np.savez(path, **flat(state)), load_npz),
    "hdf5": Library(".h5", save_hdf5, load_hdf5),
    "bundle": Library("", save_tf1, load_tf1),
    "flax": Library(".msgpack", save_flax, nested=True),
    "orbax": Library("", save_orbax, nested=True),
    "dcp": Library("", save_dcp, nested=True),
}
WRITTEN = [name for name, library in LIBRARIES.items() if library.load]


def text_or_array(leaf):
    array = np.asarray(leaf)
    if array.dtype.kind not in "USO":
        return array
    text = leaf if isinstance(leaf, str) else array.item()
    return np.array(text.encode() if isinstance(text, str) else text, object)


def assert_same_nesting(actual, expected, where="the top"):
    if not is_container(expected):
        assert type(actual) is type(expected), where
        assert_same(actual, expected, where)
        return
    assert isinstance(actual, dict if isinstance(expected, dict) else type(expected)), where
    assert sorted(dict(items(actual))) == sorted(dict(items(expected))), where
    for name, child in items(expected):
        assert_same_nesting(actual[name], child, f"{where}/{name}")


def converted_at_random(rng, path, state, folder, suffix, on_the_way=EDITS):
    """Maybe by way of another format, and maybe in place at the end, with edits at each step."""
    stops = [f"way{LIBRARIES[rng.choice(WRITTEN)].suffix}" for _ in range(rng.randint(0, 1))]
    for name in stops + [f"out{suffix}"] * rng.randint(1, 2):
        state, arguments = randomly_edited(rng, state, on_the_way if name in stops else EDITS)
        if name in ("way", "out", "way.safetensors") and rng.random() < 0.3:
            arguments["max_shard_size"] = 40
        print(f"to {name}: {arguments}")
        path = ckpt.convert(path, f"{folder}/{name}", overwrite=True, durable=False, **arguments)
    return path, state


@pytest.fixture
def seeds(long_mode, tf, torch):
    return range(120 if long_mode else 12)


@pytest.mark.parametrize("target", WRITTEN)
@pytest.mark.parametrize("origin", LIBRARIES)
def test_every_pair_of_formats(tmp_path, monkeypatch, seeds, origin, target):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    pytest.importorskip(origin if origin in ("flax", "orbax") else "safetensors")
    saver, loader = LIBRARIES[origin], LIBRARIES[target]
    for seed in seeds[:: 6 if origin == "orbax" else 1]:  # which takes long to save
        print("seed", seed)
        rng, folder = random.Random(f"{origin} {target} {seed}"), tmp_path / str(seed)
        folder.mkdir()
        state = random_state(rng, saver.lists, saver.settings, iter(range(999)))
        if origin == "orbax":  # which refuses an array without elements
            state = mapped(state, lambda key, leaf: leaf if leaf.size else np.ones(1, leaf.dtype))
        saver.save(path := f"{folder}/in{saver.suffix}", state)
        path, state = converted_at_random(rng, path, state, folder, loader.suffix)

        expected = flat(state)
        if target == "safetensors":  # which keeps text in its metadata
            expected = {key: leaf for key, leaf in expected.items() if not isinstance(leaf, str)}
        loaded = loader.load(path)
        assert_same(
            *({k: text_or_array(v) for k, v in each.items()} for each in (loaded, expected))
        )
        if saver.nested:
            assert_same_nesting(ckpt.load_tree(path), state)
        if saver.nested and target == "torch":
            assert_same_nesting(load_torch(path), state)


def test_tensorflow_restores_objects_through_the_edits(tmp_path, seeds, tf):
    for seed in seeds:
        print("seed", seed)
        rng, folder = random.Random(seed), tmp_path / str(seed)
        state = random_state(rng, False, False, iter(range(999)))
        path = tf_objects(state).write(f"{folder}/in")
        # Into another format a rename gives exactly the new name, without TF2's suffix.
        no_renames = [choices for choices in EDITS if rename not in choices]
        path, state = converted_at_random(rng, path, state, folder, "", no_renames)

        fresh = tf_objects(mapped(state, lambda key, leaf: np.zeros_like(leaf)))
        fresh.read(path).assert_consumed()
        for key, expected in flat(state).items():
            variable = fresh
            for name in key.split("/"):
                variable = getattr(variable, name)
            assert_same(variable.numpy(), expected, key)


@pytest.mark.parametrize("stop", WRITTEN)
def test_module_versions_pass_through_every_format(tmp_path, torch, stop):
    save_torch(tmp_path / "in.pt", {"w": np.ones(2, "f4")})
    path = ckpt.convert(tmp_path / "in.pt", tmp_path / f"m{LIBRARIES[stop].suffix}", cast="half")
    assert torch.load(ckpt.convert(path, tmp_path / "out.pt"))._metadata == VERSIONS
