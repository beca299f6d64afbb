"""Saving from a GPU and restoring to one. These run wherever there is one, and use them all."""

import copy
import threading

import numpy as np
import pytest

import ckpt
from ckpt.frameworks import cuda
from tests.distributed.launching import torch_job

pytestmark = pytest.mark.gpu


@pytest.fixture
def nccl(torch, tmp_path, monkeypatch):
    """A job of one rank, since NCCL takes a device for each."""
    import torch.distributed as dist

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", f"file://{tmp_path}/meet", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def assert_equal(torch, actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("save", [ckpt.save, lambda *given: ckpt.save_async(*given).result()])
def test_dtypes_views_and_ties(torch, tmp_path, save):
    table = torch.randn(3000, 2000, device="cuda")
    state = {
        "table": table,
        "tied": table,
        "turned": table.T,
        "rows": table[::7],
        "none": table[:0],
    }
    state |= {"bf16": table.bfloat16(), "mask": table > 0, "scalar": table.sum()}
    path = save(tmp_path / "m", state)
    assert_equal(torch, loaded := ckpt.load_tree(path, native=True), state)
    assert loaded["tied"].data_ptr() == loaded["table"].data_ptr()
    into = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    ckpt.restore(path, into)
    assert_equal(torch, into, state)


def test_every_shard_has_the_work_queued_on_the_callers_stream(torch, tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        state = {name: torch.zeros(1 << 25, device="cuda") for name in "abcd"}
        busy = torch.randn(8192, 8192, device="cuda")
        for tensor in state.values():
            busy @ busy
            tensor.fill_(1)
        path = ckpt.save(tmp_path / "m", state, durable=False)
    assert all(array.all() for array in ckpt.load(path).values())


def test_a_snapshot_has_the_queued_work_and_nothing_later(torch, tmp_path):
    w, busy = torch.zeros(1 << 26, device="cuda"), torch.randn(8192, 8192, device="cuda")
    with ckpt.CheckpointManager(tmp_path, None, durable=False) as manager:
        for step in range(1, 5):
            for _ in range(10):
                busy @ busy
            w.fill_(step)
            manager.save_async(step, {"w": w})
            w.fill_(-1)
    for step in range(1, 5):
        assert (ckpt.load(manager.path(step))["w"] == step).all()


@pytest.mark.parametrize("sharded", [False, True])
def test_training_resumes_to_the_same_bits(torch, tmp_path, nccl, sharded):
    from torch.distributed.fsdp import fully_shard

    def job():
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Dropout()).cuda()
        model = fully_shard(model) if sharded else model
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return {"model": model, "optimizer": optimizer, "rng": ckpt.RandomState()}

    def train(state):
        for _ in range(3):
            state["optimizer"].zero_grad()
            state["model"](torch.randn(8, 256, device="cuda")).square().sum().backward()
            state["optimizer"].step()
        weights = copy.deepcopy(state["model"].state_dict())
        return {key: w.full_tensor() if sharded else w for key, w in weights.items()}

    with ckpt.CheckpointManager(tmp_path / "run") as manager:
        train(state := job())
        ckpt.distributed.torch.save_step_async(manager, 3, state)
        expected = train(state)
        state = job()
        assert ckpt.distributed.torch.restore_step(manager, state) == 3
    assert_equal(torch, train(state), expected)


def test_the_generator_of_every_gpu_resumes(torch, tmp_path):
    def draw():
        return [torch.rand(5, device=gpu).cpu() for gpu in range(torch.cuda.device_count())]

    draw()
    with torch.device("cuda"):
        path, expected = ckpt.save(tmp_path / "m", {"rng": ckpt.RandomState()}), draw()
        ckpt.restore(path, {"rng": ckpt.RandomState()})
    assert_equal(torch, draw(), expected)


def test_memory_is_pinned_until_any_thread_frees_it(torch):
    block = np.empty(1 << 22, np.uint8)
    held, whole = [block[:]], torch.from_numpy(block)
    cuda.pin(held[0], torch.cuda.device_count() - 1)
    assert whole.is_pinned()
    (thread := threading.Thread(target=held.clear)).start()
    thread.join()
    assert not whole.is_pinned()


@pytest.mark.parametrize(
    ("checks", "size"),
    [
        (["saving_starts_no_other_gpu", "the_generator_moves_to_the_first_gpu"], 1),
        (["a_slow_rank_outlasts_the_timeout_of_nccl"], 2),
    ],
    ids=["fresh-processes", "nccl"],
)
def test_jobs(torch, tmp_path, checks, size):
    for check in checks:
        for run in torch_job(size)("-m", "tests.frameworks.cuda_job", check, tmp_path):
            assert run.returncode == 0, run.stderr
