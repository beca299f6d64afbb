"""The user's notes on a checkpoint."""

from collections.abc import Mapping

from ckpt.errors import InvalidArgumentError


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    """A copy of the metadata, refused unless every format could store it."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise InvalidArgumentError(f"metadata must be a dict, not {type(metadata).__name__}")
    for name, text in metadata.items():
        try:
            str.encode(name), str.encode(text)
        except (TypeError, UnicodeEncodeError):
            raise InvalidArgumentError(
                f"metadata maps text to text, which {name!r}: {text!r} is not; use str()"
            ) from None
    return dict(metadata)
