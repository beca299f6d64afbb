"""The microscaling types in safetensors: F8_E8M0, F6 and F4."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors

import ckpt
from tests.support import FIXTURES, assert_same

CODES = {
    "F4": (ml_dtypes.float4_e2m1fn, 4),
    "F6_E2M3": (ml_dtypes.float6_e2m3fn, 6),
    "F6_E3M2": (ml_dtypes.float6_e3m2fn, 6),
    "F8_E8M0": (ml_dtypes.float8_e8m0fnu, 8),
}


def packed(values, bits):
    each = np.unpackbits(values.view("u1").reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return np.packbits(each, bitorder="little").tobytes()


@pytest.mark.parametrize("code", CODES)
def test_listed_read_and_copied(tmp_path, code, monkeypatch):
    dtype, bits = CODES[code]
    values = np.random.default_rng(0).integers(0, 1 << bits, (12, 7), "u1").view(dtype)
    data = packed(values, bits)
    entry = {"dtype": code, "shape": [12, 7], "data_offsets": [0, len(data)]}
    text = json.dumps({"w": entry}).encode()
    (file := tmp_path / "m.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    with ckpt.open(file) as opened:
        assert_same(dict(opened), {"w": values})
        assert_same(opened.read("w", np.s_[1::3, 2:5]), values[1::3, 2:5])
        rows = [chunk for _, chunk in opened.chunks("w", 7)]
        assert_same(np.concatenate(rows), values)
    assert_same(ckpt.load(file, mmap=True), {"w": values})
    # Rows of seven end inside a byte, which the next one has to complete.
    info = ckpt.open(file).info("w")
    in_rows = [("w", info, [((at, 0), row) for at, row in enumerate(rows)])]
    copies = [ckpt.convert(file, tmp_path / "whole.safetensors")]
    monkeypatch.setattr("ckpt.formats.safetensors.writer.stream", lambda *_: in_rows)
    copies.append(ckpt.convert(file, tmp_path / "rows.safetensors"))
    for copy in copies:
        with open(copy, "rb") as written:
            ((_, found),) = safetensors.deserialize(written.read())
        assert found == {"dtype": code, "shape": [12, 7], "data": data}
    for other in "m.npz", "m.h5":
        assert_same(ckpt.load(ckpt.convert(file, tmp_path / other)), {"w": values})


@pytest.mark.parametrize("checksums", [False, True])
def test_many_small_ones(tmp_path, checksums):
    tensors = {f"w{n}": np.full(4, n % 5, ml_dtypes.float4_e2m1fn) for n in range(5)}
    tensors |= {f"x{n}": np.float32([n]) for n in range(100)}
    path = ckpt.save(tmp_path / "m.safetensors", tensors, block_checksums=checksums)
    assert_same(ckpt.load(path), tensors)


def test_what_cannot_be_stored_is_refused(tmp_path):
    with pytest.raises(ckpt.InvalidArgumentError, match="3 values end inside a byte"):
        ckpt.save(tmp_path / "m.safetensors", {"w": np.zeros(3, ml_dtypes.float4_e2m1fn)})
    with pytest.raises(ckpt.InvalidArgumentError, match="float8_e8m0fnu"):
        ckpt.save(tmp_path / "m", {"w": np.ones(3, ml_dtypes.float8_e8m0fnu)})
    scales = ckpt.open(ckpt.save(tmp_path / "m", {"w": np.float32([-2])}))
    with pytest.raises(ckpt.OutOfRangeError, match="-2 becomes nan"):
        scales.cast("float8_e8m0fnu")["w"]


def test_the_frozen_file():
    expected = {code: np.array([0.5, 1, 2, 4], dtype) for code, (dtype, _) in CODES.items()}
    assert_same(ckpt.load(FIXTURES / "frozen/0.2/narrow.safetensors"), expected)


@pytest.mark.heavy
def test_pytorch_writes_and_reads_them(tmp_path, torch):
    from safetensors.torch import load_file, save_file

    pairs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    scale = torch.tensor([0.25, 8]).to(torch.float8_e8m0fnu)
    save_file({"pairs": pairs, "scale": scale}, file := tmp_path / "m.safetensors")
    loaded = ckpt.load(file)
    assert loaded["pairs"].astype(float).tolist() == [[0.5, 1, 6, -6]]
    assert loaded["scale"].astype(float).tolist() == [0.25, 8]
    back = load_file(ckpt.convert(file, tmp_path / "copy.safetensors"))
    for key, tensor in {"pairs": pairs, "scale": scale}.items():
        assert back[key].dtype == tensor.dtype
        assert torch.equal(back[key].view(torch.uint8), tensor.view(torch.uint8))
