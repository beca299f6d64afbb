import runpy
import sys

import pytest

from tests.distributed.launching import torch_job
from tests.resuming import assert_resumes_to_the_same_bits
from tests.support import ROOT

pytestmark = pytest.mark.heavy


def test_the_fsdp_example_resumes(torch, tmp_path):
    last = assert_resumes_to_the_same_bits("torch_distributed.py", tmp_path, torch_job(2))
    assert last["optimizer/state/0/step"] == 12
    assert (last["rng/rank_0/torch"] != last["rng/rank_1/torch"]).any()


def test_the_dask_example(client, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dask_arrays.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "dask_arrays.py"))["main"]()
    assert capsys.readouterr().out.endswith("((8000,), (64, 64, 64, 64))\nequal: True\n")
