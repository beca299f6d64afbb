"""The user's notes on a checkpoint."""

from collections.abc import Mapping
from typing import Any

from ckpt.core.keys import missing_key
from ckpt.errors import InvalidArgumentError


def checked_metadata(
    metadata: Mapping[str, Any] | None, *, removals: bool = False
) -> dict[str, Any]:
    """A copy of the metadata, refused unless every format could store it. None is a removal."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise InvalidArgumentError(f"metadata must be a dict, not {type(metadata).__name__}")
    for name, text in metadata.items():
        try:
            str.encode(name), str.encode("" if removals and text is None else text)
        except (TypeError, UnicodeEncodeError):
            raise InvalidArgumentError(
                f"metadata maps text to text, which {name!r}: {text!r} is not; use str()"
            ) from None
    return dict(metadata)


def edited_metadata(
    old: Mapping[str, str], changes: Mapping[str, str | None], name: str
) -> dict[str, str]:
    """None removes an entry, which must exist: a slip would leave in what was to go.

    The entries of a folder's parts begin with their names, as in `unet/format`.
    """
    new = dict(old)
    for entry in (entry for entry, text in changes.items() if text is None):
        if not (found := [each for each in old if entry in (each, each.partition("/")[2])]):
            raise missing_key(f"{name} has no metadata {entry!r} to remove", entry, old)
        for each in [entry] if entry in old else found:
            new.pop(each, None)
    return new | {entry: text for entry, text in changes.items() if text is not None}
