"""Which files belong to an Orbax checkpoint. A write leaves any others in its folder alone."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.parsing import malformed_as, parse_json
from ckpt.errors import DataLossError
from ckpt.formats.orbax import OCDBT_FILE, STEP_FILE, TREE_FILE, folder_files, is_added_item
from ckpt.fs.location import Location
from ckpt.storage.versioned_files import VersionedFile

_BESIDE_ARRAYS = re.compile(r"ocdbt\.(process|replica)_\w+|array_metadatas|descriptor")


def orbax_files(manifest: VersionedFile) -> list[Location]:
    folder, files = manifest.location.parent, folder_files(manifest)
    paths = [file.path[len(folder.path) :].strip("/").split("/") for file in files]

    def damaged(cause: ValueError) -> DataLossError:
        return DataLossError(f"{manifest.location} is damaged or cut short: {cause}")

    with manifest.reading(), malformed_as(damaged):
        is_own = _own_subfolders(manifest, paths)
    return [
        file for file, path in zip(files, paths, strict=True) if not path[1:] or is_own(path[0])
    ]


def _own_subfolders(manifest: VersionedFile, paths: list[list[str]]) -> Callable[[str], bool]:
    """A step's are its items, and a tree's its arrays or their database."""
    name = manifest.location.name
    try:
        if name == STEP_FILE and isinstance(items := _json(manifest).get("item_handlers"), dict):
            added = {path[0] for path in paths if is_added_item(path[0], path[1:2])}
            return {*items, *added, "metrics"}.__contains__
        if name == TREE_FILE and [OCDBT_FILE] not in paths:
            routes = (each["key_metadata"] for each in _json(manifest)["tree_metadata"].values())
            arrays = {".".join(str(key["key"]) for key in route).split("/")[0] for route in routes}
        else:
            signs = (".zarray", "zarr.json", *[TREE_FILE, "metadata"] * (name == STEP_FILE))
            arrays = {"d"} if [OCDBT_FILE] in paths else {p[0] for p in paths if p[-1] in signs}
    except (TypeError, LookupError, AttributeError):
        raise ValueError("it lacks a part") from None
    return lambda top: top in arrays or _BESIDE_ARRAYS.fullmatch(top) is not None


def _json(manifest: VersionedFile) -> Any:
    return parse_json(manifest.file.read(0, min(manifest.size, MAX_HEADER_BYTES)))
