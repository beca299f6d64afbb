import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt.core.crc32c import combine, crc32c, mask, portable
from tests.support import FIXTURES


@pytest.mark.parametrize("crc", [crc32c, portable()])
def test_known_values(crc):
    assert crc(b"123456789") == 0xE3069283
    assert crc(memoryview(b"6789"), crc(b"12345")) == 0xE3069283
    assert crc(np.array(7, np.int32)) == crc(b"\7\0\0\0")


def test_mask_takes_numbers_and_arrays():
    assert mask(0xE3069283) == 0xC78AB0E5
    assert mask(np.array([0xE3069283, 0], np.int64)).tolist() == [0xC78AB0E5, 0xA282EAD8]


@given(st.binary(), st.binary(), st.integers(0, 70_000))
def test_combining_equals_one_pass(first, second, zeros):
    second += bytes(zeros)
    assert combine(crc32c(first), crc32c(second), len(second)) == portable()(first + second)


def test_everything_works_without_fastcrc(tmp_path):
    program = """
import sys
sys.modules["fastcrc"] = None
import ckpt, numpy as np
ckpt.save(sys.argv[2], ckpt.open(sys.argv[1]))
many = {str(i): np.array(i) for i in range(100)} | {"big": np.ones(1 << 19)}
assert ckpt.load(ckpt.save(sys.argv[2] + "2", many))["99"] == 99
assert "crcmod" in sys.modules
"""
    source, copy = FIXTURES / "tf/dtypes", tmp_path / "copy"
    subprocess.run([sys.executable, "-c", program, source, copy], check=True)
    assert copy.with_suffix(".index").read_bytes() == source.with_suffix(".index").read_bytes()
