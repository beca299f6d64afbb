import pytest

import ckpt
from tests.distributed.launching import torch_job

pytestmark = pytest.mark.heavy


def test_slow_storage_outlasts_the_jobs_timeout_and_a_missing_rank_does_not(torch, tmp_path):
    for run in torch_job(3)("-m", "tests.distributed.slow_job", tmp_path):
        assert run.returncode == 0, run.stderr
    assert ckpt.diff(tmp_path / "blocking", tmp_path / "behind").equal
    assert not list(tmp_path.glob("partial*"))
