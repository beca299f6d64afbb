import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from ckpt.saving import exit_status

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Or JAX would look for a cloud's metadata address.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
os.environ["HF_HUB_OFFLINE"] = "1"  # or bitsandbytes would ask the Hub for a kernel
# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.servers"]

_SEEDED = {
    "derandomize": True,
    "database": None,
    "deadline": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=50, **_SEEDED)
settings.register_profile("long", max_examples=2000, **_SEEDED)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="more examples, and the tests marked long")
    parser.addoption("--gpu", action="store_true", help="the gpu tests, even if none is found")
    parser.addoption(
        "--fail-skips",
        choices=["plain", "all"],
        help="a skip fails: in any test, or in those not marked heavy",
    )


def pytest_configure(config):
    settings.load_profile("long" if config.getoption("--long") else "quick")


def _has_gpu():
    """Another process asks, so that this one neither imports PyTorch nor starts CUDA for it."""
    if not any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dxg", "/dev/kfd"])):
        return False
    asking = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    return not subprocess.run(asking, capture_output=True, check=False).returncode


def pytest_collection_modifyitems(config, items):
    for mark in "long", "gpu":
        if not (config.getoption(f"--{mark}") or (mark == "gpu" and _has_gpu())):
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(mark)])
            items[:] = [item for item in items if not item.get_closest_marker(mark)]


def _fail_if_skipped(report, config, heavy):
    strictness = config.getoption("--fail-skips")
    if report.skipped and (strictness == "all" or (strictness and not heavy)):
        report.outcome = "failed"
        report.longrepr = f"skipped under --fail-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config, item.get_closest_marker("heavy"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config, heavy=True)


def _seed_frameworks():
    """Layers draw their first weights from these generators, and Keras's from Python's."""
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


def pytest_runtest_setup():
    """A hook runs before the fixtures of any scope, which build models too."""
    _seed_frameworks()


@pytest.fixture(autouse=True)
def _no_failure_outlives_its_test():
    """Tests leave background saves to fail unheard, which would set pytest's own exit status."""
    yield
    exit_status._failures.clear()


@pytest.fixture(scope="session")
def long_mode(request):
    return request.config.getoption("--long")


@pytest.fixture(scope="session")
def tf():
    module = pytest.importorskip(
        "tensorflow", reason="needs TensorFlow: pip install tensorflow-cpu"
    )
    _seed_frameworks()  # importing TensorFlow draws from Python's generator
    return module


@pytest.fixture(scope="session")
def torch():
    module = pytest.importorskip("torch", reason="needs PyTorch: pip install torch")
    _seed_frameworks()
    return module
