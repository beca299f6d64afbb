"""Recognising the files that people get in place of the one they meant to download."""

HEAD_BYTES = 512


def what_is(head: bytes) -> str | None:
    """Finish "the file is ..." from its first `HEAD_BYTES`, if it is a known impostor."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "empty; copy or download it again"
    if text.startswith(b"version https://git-lfs."):
        return "a Git LFS pointer, not the data; run `git lfs pull`"
    if text.startswith((b"<!doctype html", b"<html", b"<head")):
        return "an HTML page, not the data; download the raw file, signed in if need be"
    if text.startswith(b"<?xml"):
        return "an XML document, probably a server's error message; download it again"
    if not any(head):
        return "filled with zeros, as a crash or an unfinished download leaves it; fetch it again"
    return None
