import re
from pathlib import Path

import pytest

import ckpt
from tests.manager.helpers import listing, python
from tests.support import assert_same

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_classifier.py"

# PyTorch is imported once, and each run is a fork: killed at a training step or inside a save.
RUNS = """
    import itertools, os, random, runpy, signal, sys
    import torch, torch._dynamo
    from torch.optim.optimizer import register_optimizer_step_post_hook

    main, root = runpy.run_path(sys.argv[1])["main"], sys.argv[2]
    torch.set_num_threads(1)

    def run(folder, steps=None, renames=None):
        if os.fork() == 0:
            def kill_at(n):
                calls = itertools.count(1)
                return lambda *_: next(calls) == n and os.kill(os.getpid(), signal.SIGKILL) or None

            register_optimizer_step_post_hook(kill_at(steps))
            renamed = kill_at(renames)
            sys.addaudithook(lambda e, args: e == "os.rename" and root in args[0] and renamed())
            main([f"{root}/{folder}", "--steps", "300", "--save-every", "20"])
            sys.stdout.flush()
            os._exit(0)
        status = os.wait()[1]
        pending = any(name.endswith(".pending") for name in os.listdir(f"{root}/{folder}"))
        print(f"status {status}, mid-save {pending}", flush=True)

    run("whole")
    rng = random.Random(4)
    for _ in range(3):
        run("killed", steps=rng.randrange(41, 60))
        run("killed", renames=rng.randrange(2, 5))
    run("killed")
"""


@pytest.mark.heavy
def test_a_run_that_is_killed_ends_with_the_same_bits(torch, tmp_path):
    result = python(RUNS, EXAMPLE, tmp_path)
    runs = re.findall(r"status (\d+), mid-save (\w+)", result.stdout)
    assert [status for status, _ in runs] == ["0", *["9"] * 6, "0"], result.stderr
    assert [mid_save for _, mid_save in runs[2:7:2]] == ["True"] * 3
    assert len(set(re.findall(r"resuming after step (\d+)", result.stdout))) >= 3

    whole, killed = ckpt.load(tmp_path / "whole/ckpt-300"), ckpt.load(tmp_path / "killed")
    assert {"optimizer/state/0/exp_avg_sq", "dropout"} < whole.keys()
    assert_same(killed, whole)
    assert listing(tmp_path / "killed") == listing(tmp_path / "whole")
    assert ckpt.CheckpointManager(tmp_path / "killed").metrics(300)["accuracy"] > 0.95
