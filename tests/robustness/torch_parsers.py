"""Where the parsers of PyTorch's files and DCP folders meet their bytes. See parsers.py."""

import pickle
import shutil
import zipfile

import numpy as np

from fixtures.torch_values import MODULE, STATE
from tests.robustness.forging import written, zipped
from tests.support import FIXTURES

TORCH = FIXTURES / "torch"


def members_of(name):
    with zipfile.ZipFile(TORCH / name) as archive:
        return {f"m/{n.partition('/')[2]}": archive.read(n) for n in archive.namelist()}


def _as_pickle(name, sound=None):
    """Under a valid CRC, and beside the sample's storages."""
    members = members_of(name)

    def place(folder, data):
        return written(folder / "m.pt", zipped(members | {"m/data.pkl": data}))

    return sound or members["m/data.pkl"], place


def _as_file(name):
    return (TORCH / name).read_bytes(), lambda folder, data: written(folder / "m.pt", data)


def _in_folder(name):
    def place(folder, data):
        if not (home := folder / f"dcp-{name}").exists():
            shutil.copytree(TORCH / "dcp", home)
        return written(home / name, data).parent

    return (TORCH / "dcp" / name).read_bytes(), place


_ARRAYS = {"a": np.arange(4, dtype="u1").reshape(2, 2).T, "s": np.float32(2)}

TORCH_PARSERS = {
    "torch_pickle": _as_pickle("zip.pt"),
    "torch_module": _as_pickle("module.pt"),
    "torch_numpy": _as_pickle("zip.pt", pickle.dumps(_ARRAYS, 4)),
    "torch_zip": _as_file("zip.pt"),
    "torch_legacy": _as_file("legacy.pt"),
    "dcp_metadata": _in_folder(".metadata"),
    "dcp_chunks": _in_folder("__0_0.distcp"),
}
#: What each parser's sound input holds.
TORCH_VALUES = dict.fromkeys(TORCH_PARSERS, STATE) | {
    "torch_module": MODULE,
    "torch_numpy": _ARRAYS,
}
