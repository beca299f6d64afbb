"""Which format a name, a suffix or a file's content stands for: ckpt's own, or a plugin.

Finding the installed plugins takes longer than opening a small checkpoint, so they are asked only
where no built-in format is certain.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterable

from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.formats.builtin import BUILT_IN, BUNDLE
from ckpt.formats.driver import Driver, Match
from ckpt.formats.probe import Probe
from ckpt.formats.unsupported import UNWRITABLE_SUFFIXES

#: How the names of a plugin's files end. A bundle's prefix mostly has no such ending.
_PLUGIN_SUFFIX = re.compile(r"\.(?!ckpt$)[a-z][a-z0-9_]*$")


def built_in() -> list[Driver]:
    return list(BUILT_IN)


def plugins() -> list[Driver]:
    return []


def drivers() -> list[Driver]:
    """Every format, by name."""
    return sorted([*built_in(), *plugins()], key=lambda driver: driver.name)


def named(name: str) -> Driver:
    wanted = str(name).lower()
    for group in built_in, plugins:
        for driver in group():
            if wanted == driver.name or wanted in driver.aliases:
                return driver
    raise InvalidArgumentError(f"there is no format {name!r}; choose from {_names(drivers())}")


def for_writing(path: str, format: str | None = None) -> Driver:
    """The format that was asked for, or else the one that the path, as typed, promises."""
    name = posixpath.basename(path.replace("\\", "/")).lower()
    if name in ("", ".", ".."):  # the path is not shown: as typed, it may hold a password
        raise InvalidArgumentError(
            "the destination names a folder; add a name, such as model.ckpt or model.safetensors"
        )
    if format is not None:
        return _writable(format)
    if found := _by_suffix(name, lambda driver: driver.writer.suffixes if driver.writer else ()):
        return found[0]
    for suffix, promise in UNWRITABLE_SUFFIXES.items():
        if name.endswith(suffix):
            raise InvalidArgumentError(
                f"a name that ends in {suffix} stands for {promise}. To keep the name, choose a "
                f"format with format= (--format): {_writable_names()}"
            )
    if (found := by_suffix(name)) and found[0].writer is None:
        return _writable(found[0].name)
    return BUNDLE


def by_suffix(name: str) -> tuple[Driver, str] | None:
    """The format that a file's name gives away, and the suffix that does."""
    return _by_suffix(name.lower(), lambda driver: driver.suffixes)


def certain_of(file: Probe) -> Driver | None:
    """The built-in format whose signature the file has, or else the plugin that claims it."""
    found = next((each for each in built_in() if each.detect(file) is Match.CERTAIN), None)
    return found or _only([each for each in plugins() if each.detect(file) is not Match.NO], file)


def likely_of(file: Probe) -> Driver | None:
    return _only([each for each in built_in() if each.detect(file) is Match.LIKELY], file)


def _only(matches: list[Driver], file: Probe) -> Driver | None:
    if len(matches) > 1:
        raise FailedPreconditionError(
            f"{file.file.location} fits the formats {_names(matches)}; "
            "open it with format= to say which is meant"
        )
    return matches[0] if matches else None


def _by_suffix(
    name: str, suffixes_of: Callable[[Driver], Iterable[str]]
) -> tuple[Driver, str] | None:
    for group in (built_in, plugins) if _PLUGIN_SUFFIX.search(name) else (built_in,):
        pairs = [(each, suffix) for each in group() for suffix in suffixes_of(each)]
        if fitting := [pair for pair in pairs if name.endswith(pair[1])]:
            return max(fitting, key=lambda pair: len(pair[1]))
    return None


def _writable(format: str) -> Driver:
    try:
        driver = named(format)
    except InvalidArgumentError:
        driver = None
    if driver is None or driver.writer is None:
        raise InvalidArgumentError(
            f"cannot write the format {format!r}; choose from {_writable_names()}"
        )
    return driver


def _writable_names() -> str:
    return _names(driver for driver in drivers() if driver.writer)


def _names(some_drivers: Iterable[Driver]) -> str:
    return ", ".join(driver.name for driver in some_drivers)
