"""What DeepSpeed and PyTorch's ranks really write, on several world sizes."""

import os
from functools import cache

import pytest

import ckpt
from fixtures.trainer_values import gathered, weights
from tests.distributed.launching import torch_job
from tests.forking import forking
from tests.formats.support import refuses
from tests.support import ROOT, assert_same

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def launch(torch):
    if not (deepspeed := ROOT / ".tools/deepspeed").exists():
        pytest.skip("needs DeepSpeed, which .ci/install-servers installs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(deepspeed), prepend=os.pathsep)
        patch.setenv("DS_ACCELERATOR", "cpu")
        server = forking("deepspeed", "torch.distributed.fsdp", "torch.distributed.checkpoint")
        run = server.__enter__()

    def launch(tool, size, folder):
        for rank in torch_job(size, run)("-m", "fixtures.trainer_jobs", tool, folder):
            assert rank.returncode == 0, rank.stderr
        return folder

    yield launch
    server.__exit__(None, None, None)


@pytest.fixture(scope="module")
def saved(launch, tmp_path_factory):
    return cache(lambda tool, size: launch(tool, size, tmp_path_factory.mktemp(tool)))


def assert_is_whole(folder, case):
    assert_same(ckpt.load(folder / case), weights(case, folder))
    expected, found = gathered(case, folder), ckpt.load(folder / case, parts=True)
    assert_same({key: found[key] for key in expected}, expected)
    assert ckpt.verify(folder / case).ok


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("case", ["zero1", "zero2", "zero3", "mixed3"])
def test_zero_gives_what_deepspeed_gathers(saved, case, size):
    assert_is_whole(saved("zero", size), case)


@pytest.mark.parametrize("size", [3, 4])
def test_rank_files_give_what_pytorch_gathers(saved, size):
    folder = saved("ranks", size)
    for case in "fsdp2", "fsdp1":
        assert_is_whole(folder, case)
    assert_same(ckpt.load(folder / "shards"), weights("shards", folder))
    assert_same(ckpt.load_tree(folder / "distcp")["model"], weights("shards", folder))


@pytest.mark.parametrize("case", ["hsdp", "placed"])
def test_a_mesh_of_two_axes(saved, case):
    assert_is_whole(saved("ranks", 4), case)


def test_cuts_that_cannot_be_joined_are_refused(saved):
    refuses(saved("ranks", 4) / "summed", ckpt.UnimplementedError, "'w'.*placement Partial")
    refuses(saved("ranks", 4) / "unstated", ckpt.DataLossError, "other values for .* of 'w'")


def test_zero_3_resumes_under_fsdp2_on_another_world_size(saved, launch, torch):
    folder = launch("resume", 2, saved("zero", 3))
    assert_same(gathered("restored", folder), gathered("zero3", folder))
    resumed, expected = (torch.load(folder / f"{name}.pt") for name in ("resumed", "zero3-next"))
    torch.testing.assert_close(resumed, expected)  # a mean over two ranks rounds differently
