"""The text of a file that a person saved."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, or else Windows-1252, which the manual also promises.

    `errors` is for the five bytes that Windows-1252 leaves undefined.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors)
    # Windows tools may leave a second byte order mark, or a Ctrl-Z at the end.
    return text.lstrip("\ufeff").rstrip("\x1a")
