"""The text of a file that a person saved."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """From UTF-8, UTF-16 or UTF-32. No code page is tried, since a wrong guess misreads names."""
    text = data.decode(json.detect_encoding(data), errors)
    # Windows tools may leave a second byte order mark, or a Ctrl-Z at the end.
    return text.lstrip("\ufeff").rstrip("\x1a")
