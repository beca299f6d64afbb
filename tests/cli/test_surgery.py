"""`join`, `convert --overlay`, `convert --like` and `average --weights`."""

from pathlib import Path

import numpy as np
import pytest

import ckpt
from tests.support import assert_same

WHOLE = {
    "up": np.arange(48.0).reshape(24, 2),
    "down": np.arange(24.0).reshape(2, 12),
    "down/Adam": np.arange(24.0).reshape(2, 12) + 100,
    "norm": np.ones(2),
}


@pytest.fixture
def ranks(tmp_path):
    """As a shell lists them. `up` is two matrices fused."""
    for rank in range(12):
        part = {key: WHOLE[key][:, rank : rank + 1] for key in ("down", "down/Adam")}
        part |= {"up": WHOLE["up"][[rank, 12 + rank]], "norm": WHOLE["norm"], "seed": rank}
        ckpt.save(tmp_path / f"rank_{rank}.pt", part, durable=False)
    return sorted(file.name for file in tmp_path.iterdir())


def test_join(run, ranks):
    axes = ["--axis=up=0:2", "--axis=down=1", "--axis=seed=first"]
    assert run("join", *ranks, "-o", "whole.npz", *axes).code == 0
    assert_same(ckpt.load("whole.npz"), WHOLE | {"seed": np.array(0)})


def test_join_never_takes_a_part_for_the_whole(run, ranks):
    done = run("join", *ranks, "-o", "whole.npz", "--axis=up=0:2", "--exclude=seed")
    assert (done.code, Path("whole.npz").exists()) == (1, False)
    assert "'down' differs between" in done.err
    ckpt.convert(ranks[3], ranks[3], exclude="norm", overwrite=True)
    done = run("join", *ranks, "-o", "whole.npz", "--axis=up=0:3", "--axis=down=5")
    for cause in "does not have it", "does not hold 3 equal parts", "no axis 5":
        assert cause in done.err


def test_like_lists_all_that_differs_at_once(run, model):
    turned = model["layer_2/kernel"].T
    ckpt.save("target.npz", {"a": turned, "layer_2/kernel": turned, "global_step": np.int32(0)})
    for flags in [], ["--dry-run"]:
        done = run("convert", "m", "out.npz", "--strip-optimizer", "--like=target.npz", *flags)
        assert (done.code, Path("out.npz").exists()) == (1, False)
        assert done.err.splitlines()[1:] == [
            "  different: 'global_step', int64 () instead of int32 ()",
            "  different: 'layer_2/kernel', float32 (3, 4) instead of float32 (4, 3); transpose it",
            "  missing: 'a', float32 (4, 3)",
            "  not in the target: 'layer_10/kernel', float32 (3, 4)",
        ]
    ckpt.save("step.npz", {"global_step": np.int32(8)})
    edits = ["--rename=layer_10/kernel=a", "--transpose=*/kernel=1,0", "--overlay=step.npz"]
    assert (
        run("convert", "m", "out.npz", "--strip-optimizer", "--like=target.npz", *edits).code == 0
    )
    assert ckpt.load("out.npz")["global_step"] == 8


def test_weights_go_with_their_checkpoints(run):
    ckpt.save("m-10", {"w": np.array([4, 4j]), "global_step": 10})
    ckpt.save("m-9", {"w": np.array([8, np.inf + 0j]), "global_step": 9})
    assert run("average", "m-10", "m-9", "-o", "mean.npz", "--weights", "3, 1").code == 0
    assert_same(
        ckpt.load("mean.npz"), {"global_step": np.array(10), "w": np.array([5, np.inf + 3j])}
    )
    assert run("average", ".", "--last=2", "-o", "last.npz", "--weights=0,2").code == 0
    assert_same(ckpt.load("last.npz"), ckpt.load("m-10"))
    assert "must be 2 numbers" in run("average", "m-10", "m-9", "-o", "x", "--weights=1").err
