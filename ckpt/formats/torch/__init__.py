"""PyTorch's files and other pickles, read and written without a framework: how each is told."""

import re
import zlib
from collections.abc import Collection
from contextlib import suppress

from ckpt.formats.common.probe import FolderProbe, Probe
from ckpt.formats.driver import Driver, FolderClaim, Lazy, Match

#: Where `torch.export` kept its weights before PyTorch 2.8.
OLD_EXPORT = "serialized_state_dict.pt"

#: From protocol 2 on a pickle has a version; before, it usually starts with a container or a class.
_PICKLE = re.compile(
    rb"\x80[\x02-\x05]|\(*(\([dl]p\d+\n|[}\]]q[\x00\x01]|c[\w.]+\n\w+\n(p\d+\n|q[\x00\x01]|\())"
)
_POLICY, _AGENT_VERSION = "policy.pth", "_stable_baselines3_version"


def is_export(members: Collection[str]) -> bool:
    return OLD_EXPORT in members or _has(members, "archive_format")


def is_agent(members: Collection[str]) -> bool:
    return _POLICY in members and _AGENT_VERSION in members


def is_package(members: Collection[str]) -> bool:
    return _has(members, ".data/extern_modules")


def _has(members: Collection[str], name: str) -> bool:
    is_anywhere = name in "".join(members)  # far quicker, and seldom so
    return is_anywhere and any(member.partition("/")[2] == name for member in members)


def claim_agent(folder: FolderProbe) -> FolderClaim | None:
    """What stable-baselines3 puts in its zip: the policy, its optimizers and other variables."""
    names = set(folder.names)
    if not is_agent(names):
        return None
    others = sorted(name for name in names - {_POLICY} if name.endswith(".pth") and name[0] != ".")
    return FolderClaim(_POLICY, parts={name.removesuffix(".pth"): name for name in others})


def is_joblibs_zlib(head: bytes) -> bool:
    with suppress(zlib.error):
        return head[:1] == b"x" and bool(_PICKLE.match(zlib.decompressobj().decompress(head, 2)))
    return False


def _detect_pickle(file: Probe) -> Match:
    """It is never certain, so that a plugin for some tool's pickles comes first."""
    return Match.LIKELY if _PICKLE.match(file.head) or is_joblibs_zlib(file.head) else Match.NO


PT2 = Driver(
    "pt2",
    "The archives of torch.export",
    lambda file: Match.CERTAIN if is_export(file.zip_names) else Match.NO,
    Lazy(f"{__name__}.reader", "open_pt2"),
    export_suffixes=(".pt2",),
)
PICKLE = Driver(
    "pickle",
    "Pickles of NumPy's, JAX's and PyTorch's arrays, with Paddle's",
    _detect_pickle,
    Lazy(f"{__name__}.plain_pickle", "open_pickle"),
    # A .pkl may hold anything, such as a tokenizer, so a folder never means one.
    suffixes=(".pdparams",),
    aliases=("pkl", "paddle"),
)
