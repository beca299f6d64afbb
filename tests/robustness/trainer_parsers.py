"""Where the parsers of the large trainers' files meet their bytes. See parsers.py."""

import shutil
import zipfile

import numpy as np

import ckpt
from fixtures.trainer_values import MEGATRON, TRAINERS, weights
from tests.robustness.forging import written, zipped


def _in_folder(case, name, wrap=lambda data: data, sound=None):
    def place(folder, data):
        if not (home := folder / f"{case}-{name}".replace("/", "-")).exists():
            shutil.copytree(
                TRAINERS / case, home, ignore=shutil.ignore_patterns("optim_*", "extra*")
            )
        written(home / name, wrap(data))
        return home

    return sound or (TRAINERS / case / name).read_bytes(), place


def _as_pickle(case, name):
    """Under a valid CRC, and beside the sample's storages."""
    with zipfile.ZipFile(TRAINERS / case / name) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    own = next(member for member in members if member.endswith("data.pkl"))
    return _in_folder(case, name, lambda data: zipped(members | {own: data}), members[own])


_RANK, _STEP = "model_world_size_2_rank_1.pt", "global_step2/zero_pp_rank_0_mp_rank_00"
TRAINER_PARSERS = {
    "zero_model": _as_pickle("mixed3", f"{_STEP}_model_states.pt"),
    "zero_optimizer": _as_pickle("zero2", f"{_STEP}_optim_states.pt"),
    "dtensor": _as_pickle("fsdp2", _RANK),
    "sharded_tensor": _as_pickle("fsdp1", _RANK),
    "rank_shard": _in_folder("shards", "shard-00002-model-00001-of-00001.safetensors"),
    "dcp_safetensors": _in_folder("distcp", "__1_0.distcp"),
    "megatron": _in_folder("megatron", "iter_0000002/.metadata"),
}
#: What each parser's sound input holds.
TRAINER_VALUES = {
    "zero_model": weights("mixed3"),
    "zero_optimizer": weights("zero2"),
    "dtensor": weights("fsdp2"),
    "sharded_tensor": weights("fsdp1"),
    "rank_shard": weights("shards"),
    "dcp_safetensors": ckpt.load(TRAINERS / "shards.pt", include="model/*")
    | {"epoch": np.array(3), "name": np.array("café".encode(), object)},
    "megatron": MEGATRON,
}
