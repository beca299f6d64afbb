"""Copying PyTorch's tensors off a GPU: into pinned memory, on a stream beside the program's own.

PyTorch is imported only once there is such a tensor.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from ckpt.core.dtypes import Array
from ckpt.frameworks.tensor import Value
from ckpt.frameworks.torch import DeviceTensor, array_as_torch

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


def cuda_tensor(value: Value) -> Any:
    """The tensor behind a value that is on a GPU, and else None."""
    return value.tensor if isinstance(value, DeviceTensor) and value.tensor.is_cuda else None


def pin(memory: Array, device: Any) -> None:
    """Pin an array that owns its memory, until it is freed. Where that fails, copies are slower.

    PyTorch's own pinned allocator rounds the size up to a power of two, and never gives it back.
    """
    cuda, address = sys.modules["torch"].cuda, memory.ctypes.data
    with cuda.device(device):
        if int(cuda.cudart().cudaHostRegister(address, memory.nbytes, _PORTABLE)) == 0:
            weakref.finalize(memory, _unpin, cuda, device, address, os.getpid()).atexit = False
        else:
            _forget_failure()


def _unpin(cuda: Any, device: Any, address: int, owner: int) -> None:
    """Any thread may free the memory, and on one that has chosen no GPU, CUDA starts the first."""
    if os.getpid() == owner:  # a forked child may not use CUDA
        with cuda.device(device):
            cuda.cudart().cudaHostUnregister(address)


def _forget_failure() -> None:
    """CUDA reports a failed call once more at the next launch, which must not be the program's."""
    with suppress(RuntimeError):
        sys.modules["torch"].zeros(1, device="cuda")


@cache
def _side_stream(device: Any) -> Any:
    return sys.modules["torch"].cuda.Stream(device)


@contextmanager
def downloading(copies: Sequence[tuple[Array, Any]]) -> Iterator[None]:
    """Fill each array, which is in C order, from its tensor while the block runs."""
    streams: dict[Any, Any] = {}
    try:
        for array, tensor in copies:
            cuda = sys.modules["torch"].cuda
            if tensor.device not in streams:
                streams[tensor.device] = _side_stream(tensor.device)
                # The optimizer's step may still be queued.
                streams[tensor.device].wait_stream(cuda.current_stream(tensor.device))
            with cuda.stream(streams[tensor.device]):
                array_as_torch(array).copy_(tensor, non_blocking=True)
        yield
    finally:
        # After this the program may change or free the tensors, on any stream.
        for stream in streams.values():
            stream.synchronize()
