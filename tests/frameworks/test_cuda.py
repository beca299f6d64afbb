"""Saving from a GPU and restoring to one: `pytest --gpu -m gpu`."""

import copy

import pytest

import ckpt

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
        assert ckpt.distributed.torch.restore_step(manager, state := job()) == 3
    assert_equal(torch, train(state), expected)
