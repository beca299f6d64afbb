"""T5X's folders: a Flax file that names zarr arrays beside it."""

import re

from ckpt.formats.common.probe import FolderProbe, Probe
from ckpt.formats.driver import Driver, FolderClaim, Lazy, Match
from ckpt.formats.orbax import folder_files

#: A msgpack map of these two names, in either order.
_VERSION_FIRST = re.compile(rb"\x82\xa7version[\x01-\x03]\xa9optimizer")
_OPTIMIZER_FIRST = b"\x82\xa9optimizer"
_ARRAY_FOLDER = re.compile(r"state\.param_states\.|target\.\w+\.")


def _detect(file: Probe) -> Match:
    is_ours = _VERSION_FIRST.match(file.head) or (
        file.head.startswith(_OPTIMIZER_FIRST)
        and any(file.ends_with(b"\xa7version%c" % version) for version in (1, 2, 3))
    )
    return Match.CERTAIN if is_ours else Match.NO


def _claim(folder: FolderProbe) -> FolderClaim | None:
    """TensorFlow's state file has the same name, but lies beside bundles."""
    names = folder.names
    if "checkpoint" not in names or any(name.endswith((".index", ".meta")) for name in names):
        return None
    return FolderClaim("checkpoint") if any(map(_ARRAY_FOLDER.match, names)) else None


T5X = Driver(
    "t5x",
    "T5X's folders",
    _detect,
    Lazy(f"{__name__}.reader", "open_t5x"),
    folder_files,
    claim=_claim,
)
