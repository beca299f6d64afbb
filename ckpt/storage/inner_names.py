"""A name that a file gives for another. It never leads outside that file's folder."""

from ckpt.fs.location import Location


def require_inside(name: object) -> str:
    """Raises ValueError for a name that is no file in a folder or below it, on any system."""
    steps = name.encode().replace(b"\\", b"/").split(b"/") if isinstance(name, str) else [b""]
    is_rooted = not steps[0] or steps[0][1:2] == b":"
    if is_rooted or b".." in steps or steps[-1] in (b"", b".") or "\0" in str(name):
        raise ValueError(f"{str(name)[:200]!r} is not a file in its folder")
    return str(name)


def file_inside(folder: Location, name: object) -> Location:
    return folder / require_inside(name)
