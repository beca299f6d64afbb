"""A new file that gathers small writes."""

from types import SimpleNamespace

import pytest

import ckpt
from ckpt.fs.location import NewFile
from ckpt.fs.resolving.resolve import resolve


def test_small_writes_reach_the_backend_together_and_in_order(tmp_path):
    writes, large = [], bytes(1 << 20)
    backend = SimpleNamespace(write=lambda data: writes.append(bytes(data)), commit=lambda: None)
    with NewFile(resolve(tmp_path / "f"), backend, gather=True) as file:
        for data in b"a", b"b", large, b"c", b"d":
            file.write(data)
    assert writes == [b"ab", large, b"cd"]


def test_the_caller_may_reuse_its_buffer_and_write_over_what_is_held_back(tmp_path):
    buffer = bytearray(b"aaa")
    with resolve(tmp_path / "f").create(gather=True) as file:
        file.write(memoryview(buffer))
        buffer[:] = b"bbb"
        file.write_at(1, b"X")
        file.write(memoryview(buffer))
    assert (tmp_path / "f").read_bytes() == b"aXabbb"
    with pytest.raises(ckpt.FailedPreconditionError, match="closed"):
        file.write(b"late")


def test_a_write_that_fails_late_stops_the_commit(tmp_path):
    def refuse(data):
        raise PermissionError

    calls = []
    backend = SimpleNamespace(
        write=refuse, commit=lambda: calls.append("commit"), abort=lambda: calls.append("abort")
    )
    file = NewFile(resolve(tmp_path / "f"), backend, gather=True)
    file.write(b"a")
    with pytest.raises(ckpt.PermissionDeniedError):
        file.commit()
    assert calls == ["abort"]
