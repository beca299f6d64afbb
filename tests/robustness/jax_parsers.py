"""Where the parsers of Orbax, T5X and Flax files meet their bytes. See parsers.py."""

import shutil

import numpy as np
import zstandard

from ckpt.core.crc32c import crc32c
from fixtures.jax_values import TINY
from tests.robustness.forging import varint, written
from tests.support import FIXTURES

JAX = FIXTURES / "jax"


def _in_copy(sample, name, wrap=bytes):
    """The sample, with one of its files replaced."""

    def place(folder, data):
        if not (home := folder / f"{sample}-{name}".replace("/", "-")).exists():
            shutil.copytree(JAX / sample, home)
        written(home / name, wrap(data))
        return home

    return (JAX / sample / name).read_bytes(), place


def _framed(magic, body):
    start = bytes.fromhex(magic) + (len(body) + 18).to_bytes(8, "little") + b"\0\0" + body
    return start + crc32c(start).to_bytes(4, "little")


def _body(frame):
    return zstandard.ZstdDecompressor().decompressobj().decompress(frame[14:-4])


def _ocdbt_manifest():
    """The checksum is mended, so that the parser sees the changed bytes."""
    frame, place = _in_copy("ocdbt", "manifest.ocdbt", lambda body: _framed("0cdb3a2a", body))
    return _body(frame), place


def _ocdbt_node():
    (root,) = (JAX / "ocdbt/d").iterdir()
    _, place_manifest = _ocdbt_manifest()

    def place(folder, body):
        node = _framed("0cdb20de", body)
        files, version = b"\1\4\0root", b"\1\1\0\0\0" + varint(len(node))
        home = place_manifest(folder, bytes(21) + files + version)
        return written(home / "root", node).parent

    return _body(root.read_bytes()), place


JAX_PARSERS = {
    "flax": ((JAX / "flax.msgpack").read_bytes(), lambda at, data: written(at / "m.msgpack", data)),
    "t5x": _in_copy("t5x", "checkpoint"),
    "zarr2": _in_copy("t5x", "target.dense.kernel/.zarray"),
    "zarr3": _in_copy("zarr3", "dense.kernel/zarr.json"),
    "zarr3_chunk": _in_copy("zarr3", "dense.bias/c/0"),
    "orbax_tree": _in_copy("zarr3", "_METADATA"),
    "orbax_step": _in_copy("run/10", "_CHECKPOINT_METADATA"),
    "ocdbt_manifest": _ocdbt_manifest(),
    "ocdbt_node": _ocdbt_node(),
}


_SETTINGS = {"name": np.array("café".encode(), object), "rates/0": 0.5, "rates/2": -300}
_TREE = TINY | {key: np.asarray(value) for key, value in _SETTINGS.items()}
_T5X = {"state/step": np.int32(7)} | {f"target/{key}": array for key, array in TINY.items()}
#: What each parser's sound input holds.
JAX_VALUES = dict.fromkeys(JAX_PARSERS, _TREE) | {
    "t5x": _T5X,
    "zarr2": _T5X,
    "orbax_step": {"config/step": np.int64(10)} | {f"state/{k}": v for k, v in TINY.items()},
}
