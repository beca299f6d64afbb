"""The user's notes on a checkpoint."""

from collections.abc import Mapping
from typing import Any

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
