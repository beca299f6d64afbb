"""Each job resumes from each kind of checkpoint, and takes the next step of an unbroken run."""

import pytest

import ckpt

torch = pytest.importorskip("torch", reason="needs PyTorch: pip install torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict  # noqa: E402

from tests.frameworks.torch_jobs import JOBS  # noqa: E402

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

#: PyTorch's own route rounds these jobs' state, or refuses what it wrote.
PYTORCH_FAILS = {"NAdam in bfloat16", "float32 state in bfloat16", "4-bit weights"}


def by_ckpt(job, folder):
    return ckpt.save_async(folder / "step", job.state).result()


def by_torch_save(job, folder):
    torch.save({name: part.state_dict() for name, part in job.state.items()}, folder / "step.pt")
    return folder / "step.pt"


def by_dcp(job, folder):
    dcp.save(job.state, checkpoint_id=folder, no_dist=True)
    return folder


def by_dcp_with_names(job, folder):
    model, optimizer = get_state_dict(job.model, job.optimizer)
    dcp.save(
        job.state | {"model": model, "optimizer": optimizer}, checkpoint_id=folder, no_dist=True
    )
    return folder


@pytest.fixture(autouse=True)
def _nothing_is_compiled():
    with torch.compiler.set_stance("force_eager"):
        yield


#: DCP cannot write a sparse tensor, and `get_state_dict` no entry that a module makes up.
_SPARSE = {"sparse momentum", "a sparse buffer"}
_CANNOT_WRITE = {
    by_ckpt: (),
    by_torch_save: (),
    by_dcp: _SPARSE,
    by_dcp_with_names: _SPARSE | {"hooks that split and join", "8-bit weights"},
}


@pytest.mark.parametrize(
    ("name", "save"),
    [(name, save) for name in JOBS for save, jobs in _CANNOT_WRITE.items() if name not in jobs],
)
def test_the_next_steps_are_the_same(tmp_path, name, save):
    unbroken, resumed, control = (JOBS[name]() for _ in range(3))
    for step in range(3):
        unbroken.train(step)
    path = save(unbroken, tmp_path)
    assert ckpt.restore(path, resumed.state).ok
    if name not in PYTORCH_FAILS:
        control.load_as_pytorch_does(unbroken)
    for step in range(3, 5):
        outputs = resumed.train(step)
        assert torch.equal(outputs, unbroken.train(step))
        assert name in PYTORCH_FAILS or torch.equal(outputs, control.train(step))
    if name != "8-bit weights":  # which bitsandbytes loads only before their first use
        assert ckpt.restore(path, unbroken.state).ok  # now with state of its own to replace
        assert [unbroken.train(step) for step in range(3, 5)][-1].equal(outputs)
