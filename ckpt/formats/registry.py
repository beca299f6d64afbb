"""Which format a name, a suffix or a file's content stands for: ckpt's own, or a plugin.

Finding the installed plugins takes longer than opening a small checkpoint, so they are asked only
where no built-in format is certain.
"""

from __future__ import annotations

import posixpath
import re
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ckpt.errors import (
    AlreadyExistsError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    KeyNotFoundError,
)
from ckpt.formats.builtin import BUILT_IN, BUNDLE
from ckpt.formats.common.probe import FolderProbe, Probe
from ckpt.formats.driver import Driver, Feature, Match
from ckpt.formats.unsupported import unwritable_suffix
from ckpt.fs.resolving.entry_points import EntryPoints

if TYPE_CHECKING:
    from ckpt.formats.plugins.interface import Format

#: How the names of a plugin's files end. A bundle's prefix mostly has no such ending.
_PLUGIN_SUFFIX = re.compile(r"\.(?!ckpt$)[a-z][a-z0-9_]*$")
_ONLY_READ = ", which ckpt only reads; try .safetensors"

_installed = EntryPoints("ckpt.formats", subject="the format {}", register="ckpt.formats.register")
_registered: dict[str, Driver] = {}
#: The installed plugins that were asked for, or why they failed to load.
_loaded: dict[str, Driver | Error] = {}


def register(format: Format, *, replace: bool = False) -> None:
    """Read and write a format in this process, wherever a path is taken."""
    driver = _driver_for(format)
    if driver.name == BUNDLE.name:
        raise InvalidArgumentError("the format bundle cannot be replaced; choose another name")
    taken = {*_built_in_names(), *_registered, *_installed.by_name}
    if driver.name in taken and not replace:
        raise AlreadyExistsError(
            f"the format {driver.name} is taken; choose another name, or pass replace=True"
        )
    _registered[driver.name] = driver


def unregister(name: str) -> None:
    """Undo `register`. Whatever had the name before has it again."""
    if _registered.pop(name.lower(), None) is None:
        raise KeyNotFoundError(f"the format {name} was not registered with ckpt.formats.register")


def names() -> list[str]:
    """The formats that can be read, plugins included."""
    return [driver.name for driver in drivers()]


def provider(driver: Driver) -> str:
    """Where one of `drivers()` comes from, in a word."""
    if driver.name in _registered:
        return "registered"
    return "built-in" if driver in BUILT_IN else "plugin"


def built_in() -> list[Driver]:
    return [driver for driver in BUILT_IN if driver.name not in _registered]


def plugins() -> list[Driver]:
    """The plugins' drivers. One that fails to load is warned of once, and left out."""
    taken = {*_built_in_names(), *_registered}
    installed = [_load(name) for name in _installed.by_name if name not in taken]
    return [*_registered.values(), *(each for each in installed if isinstance(each, Driver))]


def drivers() -> list[Driver]:
    """Every format, by name."""
    return sorted([*built_in(), *plugins()], key=lambda driver: driver.name)


def named(name: str) -> Driver:
    wanted = str(name).lower()
    if wanted in _registered:
        return _registered[wanted]
    for group in built_in, plugins:
        for driver in group():
            if wanted == driver.name or wanted in driver.aliases:
                return driver
    if isinstance(failure := _loaded.get(wanted), Error):
        raise FailedPreconditionError(str(failure))
    raise InvalidArgumentError(f"there is no format {name!r}; choose from {_names(drivers())}")


def for_writing(path: str, format: str | None = None) -> Driver:
    """The format that was asked for, or else the one that the path, as typed, stands for."""
    path = path.replace("\\", "/").lower()
    name = posixpath.basename(path.rstrip("/"))
    driver = writer_by_suffix(name) if format is None else _writable(format)
    is_folder = posixpath.basename(path) in ("", ".", "..")
    if is_folder and not (driver and driver.can(Feature.FOLDER)):
        raise InvalidArgumentError(  # the path is not shown: as typed, it may hold a password
            "the destination names a folder; add a name, such as model.ckpt or model.safetensors"
        )
    if driver:
        return driver
    read = _by_suffix(name, lambda each: (*each.suffixes, *each.export_suffixes))
    if found := unwritable_suffix(name) or (read and (read[1], read[0].name + _ONLY_READ)):
        raise InvalidArgumentError(
            f"a name that ends in {found[0]} stands for {found[1]}. To keep the name, choose a "
            f"format with format= (--format): {_writable_names()}"
        )
    if _PLUGIN_SUFFIX.search(name):
        for plugin, failure in _loaded.items():
            if isinstance(failure, Error) and plugin not in _registered:
                raise FailedPreconditionError(
                    f"{name} may stand for the format {plugin}, whose plugin failed to load: "
                    f"{failure}. Mend it, or for a bundle pass format='bundle' (--format bundle)"
                )
    return BUNDLE


def for_file_object(name: str, format: str | None = None) -> Driver:
    """The format of one file that was asked for, or else the one that the name stands for."""
    driver = writer_by_suffix(name) if format is None else _writable(format)
    if driver and _is_one_file(driver):
        return driver
    cause = (
        f"a file object is one file, and the format {driver.name} has several; give a path, or"
        if driver
        else "the file object has no name that tells a format;"
    )
    able = _names(filter(_is_one_file, drivers()))
    raise InvalidArgumentError(f"{name}: {cause} choose with format= from {able}")


def writer_by_suffix(name: str) -> Driver | None:
    found = _by_suffix(name.lower(), lambda driver: driver.writer.suffixes if driver.writer else ())
    return found[0] if found else None


def by_suffix(name: str) -> tuple[Driver, str] | None:
    """The format that a file's name gives away, and the suffix that does."""
    return _by_suffix(name.lower(), lambda driver: driver.suffixes)


def certain_of(file: Probe) -> Driver | None:
    """The built-in format whose signature the file has, or else the plugin that claims it."""
    found = next((each for each in built_in() if each.detect(file) is Match.CERTAIN), None)
    return found or only([each for each in plugins() if each.detect(file) is not Match.NO], file)


def likely_of(file: Probe) -> Driver | None:
    return only([each for each in built_in() if each.detect(file) is Match.LIKELY], file)


def only(matches: list[Driver], subject: Probe | FolderProbe) -> Driver | None:
    if len(matches) > 1:
        raise FailedPreconditionError(
            f"{subject} fits the formats {_names(matches)}; "
            "open it with format= to say which is meant"
        )
    return matches[0] if matches else None


def _built_in_names() -> list[str]:
    return [name for driver in BUILT_IN for name in (driver.name, *driver.aliases)]


def _load(name: str) -> Driver | Error:
    if name not in _loaded:
        try:
            driver = _driver_for(_installed.load(name))
            if driver.name != name:
                raise InvalidArgumentError(f"it gives the format {driver.name}; name it after that")
            _loaded.setdefault(name, driver)
        except Error as error:
            _loaded.setdefault(name, error)
            warnings.warn(f"the format plugin {name} is left out: {error}", stacklevel=2)
    return _loaded[name]


def _driver_for(format: Format) -> Driver:
    from ckpt.formats.plugins.driver import driver_for
    from ckpt.formats.plugins.interface import Format

    if not isinstance(format, Format):
        raise InvalidArgumentError(f"expected a ckpt.formats.Format, not {type(format).__name__}")
    if not isinstance(format.name, str) or not re.fullmatch(r"[a-z][a-z0-9_.-]*", format.name):
        raise InvalidArgumentError(f"{format.name!r} cannot name a format; use one like 'tfjs'")
    if format.write_folder and (format.write or not format.claim):
        raise InvalidArgumentError(f"{format.name} has write_folder, so needs claim and no write")
    for suffix in format.suffixes:
        if suffix != suffix.lower() or not _PLUGIN_SUFFIX.search(suffix):
            raise InvalidArgumentError(
                f"{format.name} cannot have the suffixes {format.suffixes!r}; give a list of "
                "endings in lower case, such as ['.abc'], and leave .ckpt to the bundle"
            )
    return driver_for(format)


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


def _is_one_file(driver: Driver) -> bool:
    return bool(driver.writer) and driver is not BUNDLE and not driver.can(Feature.FOLDER)


def _writable_names() -> str:
    return _names(driver for driver in drivers() if driver.writer)


def _names(some_drivers: Iterable[Driver]) -> str:
    return ", ".join(driver.name for driver in some_drivers)
