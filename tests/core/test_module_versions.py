"""PyTorch's `_metadata` travels with the tree."""

from collections import OrderedDict

import numpy as np
import pytest

import ckpt


def state_dict(prefix="", **outer):
    state = OrderedDict({f"{prefix}{name}": np.ones(2) for name in ("bn.weight", "fc.0.weight")})
    inner = {"": 1, "bn": 2, "fc": 3, "fc.0": 4, "fc.1": 5}
    versions = {**outer, **{(prefix + name).rstrip("."): n for name, n in inner.items()}}
    state._metadata = {name: {"version": n} for name, n in versions.items()}
    return state


def versions(state):
    return {name: facts["version"] for name, facts in state._metadata.items()}


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz", "m.h5"])
def test_versions_survive_every_format(tmp_path, name):
    top = ckpt.load_tree(ckpt.save(tmp_path / name, state_dict()))
    assert list(top) == list(state_dict())
    assert versions(top) == versions(state_dict())
    nested = ckpt.load_tree(ckpt.save(tmp_path / name, {"model": state_dict()}))
    assert versions(nested["model"]) == versions(state_dict())


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"rename": [(r"_orig_mod\.", "")]}, {"": 1, "bn": 2, "fc": 3, "fc.0": 4, "fc.1": 5}),
        (
            {"rename": [(r"_orig_mod\.", ""), ("fc", "head")]},
            {"": 1, "bn": 2, "head": 3, "head.0": 4, "head.1": 5},
        ),
        ({"exclude": "*fc*"}, {"": 9, "_orig_mod": 1, "_orig_mod.bn": 2}),
    ],
)
def test_versions_follow_an_edit(tmp_path, edit, expected):
    ckpt.save(tmp_path / "a", {"model": state_dict("_orig_mod.", **{"": 9})})
    edited = ckpt.load_tree(ckpt.convert(tmp_path / "a", tmp_path / "b", **edit))
    assert versions(edited["model"]) == expected
