import runpy
import sys

import pytest

import ckpt
from tests.distributed.launching import torchrun
from tests.support import ROOT

pytestmark = pytest.mark.heavy


def test_the_torch_example_resumes_on_fewer_ranks(torch, tmp_path):
    for ranks, steps in (2, 10), (1, 15):
        run = torchrun(ranks, "examples/torch_distributed.py", tmp_path, "--steps", steps)
        assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("step 15") and "kept [10, 15]" in run.stdout
    assert ckpt.open(tmp_path)["optimizer/state/0.weight/step"] >= 15  # it counted on


def test_the_dask_example(client, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dask_arrays.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "dask_arrays.py"))["main"]()
    assert capsys.readouterr().out.endswith("((8000,), (64, 64, 64, 64))\nequal: True\n")
