import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import numpy as np
import pytest
from ckpt_cli.main import main

import ckpt


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def rows(self):
        return [" ".join(line.split()) for line in self.out.splitlines()]


class _Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `ckpt` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*words, terminal=False):
        out, err = _Terminal() if terminal else io.StringIO(), io.StringIO()
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ending:
            main(list(map(str, words)), prog_name="ckpt")
        return Result(ending.value.code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def model(tmp_path):
    """The bundle `m`, in the folder where `run` runs."""
    kernel = np.arange(12, dtype=np.float32).reshape(3, 4)
    tensors = {
        "layer_10/kernel": kernel,
        "layer_2/kernel": kernel + 100,
        "layer_2/kernel/Adam": kernel * 0,
        "global_step": np.array(7),
    }
    ckpt.save(tmp_path / "m", tensors)
    return tensors
