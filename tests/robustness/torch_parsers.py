"""Where the parsers of pickles, PyTorch's files and DCP meet their bytes. See parsers.py."""

import io
import pickle
import shutil
import zipfile

import numpy as np

from fixtures.pickle_values import EXPORTED, LAYER, PADDLE, WIDE
from fixtures.torch_values import MODULE, STATE
from tests.robustness.forging import written, zipped
from tests.support import FIXTURES

TORCH = FIXTURES / "torch"
PICKLES = FIXTURES / "pickles"


def members_of(name, folder=TORCH):
    with zipfile.ZipFile(folder / name) as archive:
        return {f"m/{n.partition('/')[2]}": archive.read(n) for n in archive.namelist()}


def _as_member(members, name="m/data.pkl", kept=0):
    """Under a valid CRC, and beside the sample's storages. The first `kept` bytes stay."""

    def place(folder, data):
        return written(folder / "m.pt", zipped(members | {name: members[name][:kept] + data}))

    return members[name][kept:], place


def _as_file(sound):
    return sound, lambda folder, data: written(folder / "m.pt", data)


def split_by_paddle(array, count, protocol=2):
    """As Paddle saves an array of over 1 GB, but cut after `count` elements."""
    slices = {"w@@.0": array.ravel()[:count], "w@@.1": array.ravel()[count:]}
    table = {"w": {"OriginShape": array.shape, "slices": list(slices)}}
    return pickle.dumps(slices | {"UnpackBigParamInfor@@": table}, protocol)


def _npy(value):
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


def _in_folder(name):
    def place(folder, data):
        if not (home := folder / f"dcp-{name}").exists():
            shutil.copytree(TORCH / "dcp", home)
        return written(home / name, data).parent

    return (TORCH / "dcp" / name).read_bytes(), place


_ARRAYS = {"a": np.arange(4, dtype="u1").reshape(2, 2).T, "s": np.float32(2)}

TORCH_PARSERS = {
    "torch_pickle": _as_member(members_of("zip.pt")),
    "torch_module": _as_member(members_of("module.pt")),
    "torch_numpy": _as_member({"m/data.pkl": pickle.dumps(_ARRAYS, 4)}),
    "torch_zip": _as_file((TORCH / "zip.pt").read_bytes()),
    "torch_legacy": _as_file((TORCH / "legacy.pt").read_bytes()),
    "torch_export": _as_member(
        members_of("export.pt2", PICKLES), "m/data/weights/model_weights_config.json"
    ),
    "torch_package": _as_member(members_of("package.pt", PICKLES), "m/model/model.pkl", 2),
    "paddle": _as_file((PICKLES / "model.pdparams").read_bytes()),
    "paddle_slices": _as_file(split_by_paddle(WIDE, 70)),
    "npy_pickle": _as_file(_npy({"w": WIDE[:13]})),
    "dcp_metadata": _in_folder(".metadata"),
    "dcp_chunks": _in_folder("__0_0.distcp"),
}
#: What each parser's sound input holds.
TORCH_VALUES = dict.fromkeys(TORCH_PARSERS, STATE) | {
    "torch_module": MODULE,
    "torch_numpy": _ARRAYS,
    "torch_export": EXPORTED,
    "torch_package": LAYER,
    "paddle": PADDLE,
    "paddle_slices": {"w": WIDE},
    "npy_pickle": {"w": WIDE[:13]},
}
