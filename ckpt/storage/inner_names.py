"""A name that a file gives for another. It never leads outside that file's folder."""

from ckpt.fs.location import Location


def file_inside(folder: Location, name: object) -> Location:
    """Raises ValueError for a name that is no file in the folder or below it, on any system."""
    steps = name.replace("\\", "/").split("/") if isinstance(name, str) else [""]
    is_rooted = not steps[0] or steps[0][1:2] == ":"
    if is_rooted or ".." in steps or steps[-1] in ("", ".") or "\0" in str(name):
        raise ValueError(f"{str(name)[:200]!r} is not a file in its folder")
    str(name).encode()  # a lone surrogate could not be opened
    return folder / str(name)
