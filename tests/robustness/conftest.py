import multiprocessing
import os
from collections import Counter

import pytest

import ckpt
from tests.robustness.places import Bucket, Disk, Model

_counts = Counter()


@pytest.fixture(scope="session")
def tally():
    """Counts of the cases tried, by name. They are printed after a run with --long or -v."""
    return _counts


def pytest_terminal_summary(terminalreporter, config):
    if _counts and (config.getoption("--long") or config.getoption("verbose") > 0):
        terminalreporter.section("cases tried")
        for name, count in sorted(_counts.items()):
            terminalreporter.line(f"{count:>9,}  {name}")


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A local folder. Power cuts are modelled, so a real fsync would only cost time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Disk(tmp_path / "disk")


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def bucket(minio):
    return Bucket(minio)


@pytest.fixture(params=["disk", "model"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def processes():
    """Forks of a process that has loaded ckpt, but not TensorFlow or any thread."""
    context = multiprocessing.get_context("forkserver")
    modules = {each.__module__ for each in (ckpt.convert, ckpt.Writer, ckpt.CheckpointManager)}
    context.set_forkserver_preload([__name__, "h5py", *modules])
    return context
