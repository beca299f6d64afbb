"""JAX needs its devices set before it starts, so the checks run in processes of their own."""

import pytest

from tests.frameworks.launching import jax_job

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(("processes", "devices"), [(1, 4), (2, 2)])
def test_jax(tmp_path, processes, devices):
    pytest.importorskip("jax")
    runs = jax_job(processes, devices)("-m", "tests.frameworks.jax_checks", tmp_path)
    assert all(run.returncode == 0 for run in runs), "\n".join(run.stderr for run in runs)
    assert all(run.stdout.endswith("all passed\n") for run in runs)
