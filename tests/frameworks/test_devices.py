"""Generators and pinned memory on stand-ins for accelerators. test_cuda.py has the real ones."""

import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import ckpt
from ckpt.frameworks import cuda

pytestmark = pytest.mark.heavy


class Backend:
    """Like `torch.cuda`, it starts on first use, and only then takes an earlier seed."""

    def __init__(self, torch, count, seed, current=None):
        self._torch, self._count, self._seed, self._current = torch, count, seed, current or 0
        self.generators = None
        if current is not None:
            self.init()

    def init(self):
        seeds = range(self._seed, self._seed + self._count)
        self.generators = self.generators or [self._torch.Generator().manual_seed(s) for s in seeds]

    def is_initialized(self):
        return self.generators is not None

    def is_available(self):
        return self._count > 0

    def device_count(self):
        return self._count

    def current_device(self):
        self.init()
        return self._current

    def get_rng_state(self, device):
        self.init()
        return self.generators[device].get_state()

    def set_rng_state(self, state, device):
        if self.generators:
            self.generators[device].set_state(state)

    def seeds(self):
        self.init()
        return [each.initial_seed() for each in self.generators]


@pytest.fixture
def plug(torch, monkeypatch):
    def install(name, *settings):
        monkeypatch.setattr(torch, name, backend := Backend(torch, *settings), raising=False)
        return backend

    return install


def save(folder):
    return ckpt.save(folder / "m", {"rng": ckpt.RandomState()})


def restore(path):
    assert ckpt.restore(path, {"rng": ckpt.RandomState()}).ok


@pytest.mark.parametrize("name", ["cuda", "xpu", "privateuseone"])
@pytest.mark.parametrize(
    ("was_current", "count", "current", "seeds"),
    [
        (0, 4, 0, [0, 1, 2, 3]),
        (2, 4, 2, [0, 1, 2, 3]),
        (2, 4, 0, [2, 3, 0, 1]),
        (2, 4, None, [2, 1, 2, 3]),
        (3, 1, 0, [3]),
        (3, 2, None, [3, 1]),
        (0, 6, 1, [10, 0, 1, 2, 3, 15]),
        (0, 0, None, []),
    ],
    ids=str,
)
def test_generators_follow_the_current_device(
    torch, plug, tmp_path, name, was_current, count, current, seeds
):
    plug(name, 4, 0, was_current)
    path, backend = save(tmp_path), plug(name, count, 10, current)
    with torch.device("meta"):
        restore(path)
    assert backend.seeds() == seeds


def test_a_backend_that_is_not_in_use_is_not_started(plug, tmp_path):
    backend = plug("cuda", 2, 0)
    restore(save(tmp_path))
    assert not backend.is_initialized()


def test_steps_have_the_current_gpu_where_older_ones_do(torch, plug, tmp_path):
    plug("cuda", 4, 0, 2)
    state = ckpt.RandomState().state_dict()
    del state["cuda_devices"]
    backend = plug("cuda", 2, 10, 1)
    restore(ckpt.save(tmp_path / "m", {"rng": state}))
    assert backend.seeds() == [10, 2]


def test_mps_has_one_generator_and_no_start(torch, tmp_path, monkeypatch):
    monkeypatch.setattr(torch._C, "_has_mps", True)
    monkeypatch.setattr(torch._C, "_mps_is_available", lambda: True, raising=False)
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator := torch.Generator())
    path, expected = save(tmp_path), torch.rand(3, generator=generator)
    restore(path)
    assert torch.rand(3, generator=generator).equal(expected)


@pytest.mark.parametrize("has_started", [True, False])
def test_xla_has_a_number(torch, tmp_path, monkeypatch, has_started):
    seeds = [2**64 - 1]
    runtime = SimpleNamespace(_xla_runtime_is_initialized=lambda: has_started)
    model = SimpleNamespace(get_rng_state=seeds.pop, set_rng_state=seeds.append)
    monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(_XLAC=runtime))
    monkeypatch.setitem(sys.modules, "torch_xla.core.xla_model", model)
    path = save(tmp_path)
    assert len(seeds) == (not has_started)
    seeds[:] = [5]
    restore(path)
    assert seeds[-1] == (2**64 - 1 if has_started else 5)


def test_memory_is_pinned_and_unpinned_with_its_gpu_chosen(torch, monkeypatch):
    chosen, calls = threading.local(), []

    @contextmanager
    def device(number):
        chosen.device = number
        yield
        del chosen.device

    def call(address, *_):
        calls.append((address, getattr(chosen, "device", None)))
        return 0

    runtime = SimpleNamespace(cudaHostRegister=call, cudaHostUnregister=call)
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(cudart=lambda: runtime, device=device))
    held = [np.empty(64, np.uint8)]
    address = held[0].ctypes.data
    cuda.pin(held[0], 3)
    (thread := threading.Thread(target=held.clear)).start()
    thread.join()
    assert calls == [(address, 3)] * 2
