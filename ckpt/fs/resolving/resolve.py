"""From what a user typed to a `Location`, on a filesystem that is built once and reused."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

from ckpt.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from ckpt.fs import redact, urls
from ckpt.fs.backends.lent_files import LentFile, SupportsWrite
from ckpt.fs.backends.local import LOCAL
from ckpt.fs.backends.memory import MEMORY
from ckpt.fs.contract import API_VERSION, FileSystem
from ckpt.fs.location import Location
from ckpt.fs.resolving import plugins
from ckpt.fs.resolving.duck_typed import DuckTyped, lacks
from ckpt.fs.resolving.fork_safe import SharedFileSystem
from ckpt.fs.translate_errors import Translated

PathLike = str | os.PathLike[str]
Writable = PathLike | SupportsWrite
StorageOptions = Mapping[str, Any] | None

# Clients read these environment variables once, so a change to them calls for a new client.
_CLIENT_SETTINGS = ("AWS_", "AZURE_", "GOOGLE_", "HF_ENDPOINT", "STORAGE_EMULATOR_")

_filesystems: dict[Hashable, SharedFileSystem] = {}
# An option that cannot be hashed is known by its id. It is kept alive so that the id is not reused.
_unhashable: dict[int, object] = {}


def resolve(path: PathLike | Location, storage_options: StorageOptions = None) -> Location:
    """The place that a path or a URL names. Does no I/O on it."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidArgumentError(f"expected a path or a URL, not {type(path).__name__}")
    if storage_options is not None and not isinstance(storage_options, Mapping):
        kind = type(storage_options).__name__
        raise InvalidArgumentError(f"storage_options must be a dict, not {kind}")
    text, options = os.fsdecode(path), dict(storage_options or {})
    url = urls.parse(text)
    if plugins.is_fsspec(options.get("fs")) and not (url and url.scheme in urls.ARCHIVES):
        if beside := [str(name) for name in options if name != "fs"]:
            raise InvalidArgumentError(
                f"{redact.redact_url(text)}: the storage option fs is a finished client, which "
                f"would ignore {', '.join(beside)}; give those to its constructor"
            )
        return _on_instance(text, options["fs"])
    if url is None:
        return Location(LOCAL, urls.local_path(text))
    redact.remember(text, options)
    plugin = None if url.wrappers else plugins.plugin_for(url.scheme)
    if plugin is None and not url.wrappers:
        if url.scheme == "file":
            return Location(LOCAL, urls.local_path(text))
        if url.scheme == "memory":
            return Location(MEMORY, MEMORY.path_of(url.link + url.tail), "memory://")
        if url.scheme in urls.ARCHIVES:
            return _in_archive(url, options)
    with Translated(redact.redact_url(text)):
        return _on_plugin(plugin, url, options) if plugin else _on_fsspec(url, options)


def resolve_pair(
    source: PathLike, target: PathLike, options: StorageOptions, dst_options: StorageOptions
) -> tuple[Location, Location]:
    target_options = options_for(target, dst_options, source, options)
    return resolve(source, options), resolve(target, target_options)


def options_for(
    dst: object, dst_options: StorageOptions, src: object, src_options: StorageOptions
) -> StorageOptions:
    """A destination's own options, or else the source's unless that is on another service."""
    if dst_options is not None or _service_of(src) not in (None, _service_of(dst)):
        return dst_options
    return src_options


def _service_of(place: object) -> str | None:
    if isinstance(place, Location):
        return urls.service_of(place.url)
    return urls.service_of(os.fsdecode(place)) if isinstance(place, str | os.PathLike) else None


def canonical(place: Location) -> Location:
    """The place with its folder's links followed. A write replaces a link of the name itself."""
    if isinstance(place.fs, LentFile) and place.fs.real_path and place == place.fs.location:
        return Location(LOCAL, place.fs.real_path)
    if place.fs is not LOCAL:
        return place
    return Location(LOCAL, os.path.realpath(place.parent.path)) / place.name


def inside_archive(location: Location, kind: str) -> Location:
    """The top folder inside the "zip" or "tar" file at `location`."""
    from ckpt.fs.backends.archive import ArchiveFileSystem

    fs = ArchiveFileSystem(location, kind)
    return Location(fs, "", f"{kind}://", f"::{location.url}")


def archives_around(location: Location) -> list[Location]:
    """The zip and tar files that a place lies in, from the innermost."""
    archive = getattr(location.fs, "_archive_file", None)  # its class is slow to import
    return [archive, *archives_around(archive)] if archive else []


def _in_archive(url: urls.Url, options: dict[str, Any]) -> Location:
    outer = url.tail[2:] or options.pop("fo", "")
    if not outer:
        raise InvalidArgumentError(
            f"{url.link} names no archive; write {url.scheme}://path/inside::archive.{url.scheme}"
        )
    options.pop(url.scheme, None)
    inner = (url.authority + url.path).strip("/")
    return inside_archive(resolve(outer, options), url.scheme) / inner


def _on_plugin(plugin: plugins.Plugin, url: urls.Url, options: dict[str, Any]) -> Location:
    options = _own_options(url.scheme, options)
    build = partial(_build_plugin, plugin.factory, url, options)
    key = (plugin, url.authority, url.tail, _hashable(options))
    endpoint = partial(redact.digest, options)
    first = _get_or_build(key, build, url.text, options, endpoint)
    # A plugin may take its store from the path, as in `db://host/database/file`. Then URLs that
    # differ before the part that `path_of` returns each need a filesystem of their own.
    location = _locate(first, url)
    if location.root == _locate(first, urls.parse(first.url) or url).root:
        return location
    return _locate(_get_or_build((key, location.root), build, url.text, options, endpoint), url)


def _build_plugin(
    factory: Callable[..., Any], url: urls.Url, options: dict[str, Any]
) -> FileSystem:
    try:
        made = factory(url.text, **options)
    except FileNotFoundError as error:  # of a key file, say: it must not pass for a missing path
        raise FailedPreconditionError(f"the plugin could not start: {error}") from error
    if plugins.is_fsspec(made):
        from ckpt.fs.backends import remote

        return remote.adapt(made, url)
    if missing := lacks(made):
        raise FailedPreconditionError(
            f"the plugin returned a {type(made).__name__}, not a ckpt.fs.FileSystem: "
            f"it lacks {', '.join(missing)}"
        )
    fs = made if isinstance(made, FileSystem) else DuckTyped(made)
    if fs.api_version != API_VERSION:
        raise FailedPreconditionError(
            f"the plugin is written for version {fs.api_version} of the filesystem interface, "
            f"and this ckpt has version {API_VERSION}; upgrade the older of the two"
        )
    return fs


def _on_fsspec(url: urls.Url, options: dict[str, Any]) -> Location:
    from ckpt.fs.backends import remote

    if not remote.is_known(url.scheme):
        known = ", ".join(plugins.schemes())
        raise UnimplementedError(f"no filesystem serves {url.scheme}://. The schemes are {known}")
    if not url.wrappers and not url.tail.startswith("::"):
        options = _own_options(url.scheme, options)
    site, build = remote.prepare(url, options)
    settings = {name: os.environ[name] for name in os.environ if name.startswith(_CLIENT_SETTINGS)}
    key, endpoint = _hashable([site, settings]), partial(remote.endpoint_at, url, options)
    return _locate(_get_or_build(key, build, url.text, options, endpoint), url)


def _on_instance(text: str, instance: Any) -> Location:
    from ckpt.fs.backends import fsspec_private, remote

    redact.remember(text, instance.storage_options)
    with Translated(redact.redact_url(text)):
        url = urls.parse(text)
        build = partial(remote.adapt, instance, url)
        endpoint = partial(remote.endpoint_of, instance)
        fs = _get_or_build(id(build()), build, text, {"fs": instance}, endpoint)
        return _locate(fs, url) if url else Location(fs, fsspec_private.path_in(instance, text))


def _own_options(scheme: str, options: dict[str, Any]) -> dict[str, Any]:
    """As in fsspec, options may stand under the name of their scheme."""
    nested = options.get(scheme)
    if not isinstance(nested, Mapping):
        return options
    others = plugins.schemes() if len(options) > 1 else [scheme]
    return {name: options[name] for name in options if name not in others} | dict(nested)


def _get_or_build(
    key: Hashable,
    build: Callable[[], FileSystem],
    url: str,
    options: dict[str, Any],
    endpoint: Callable[[], str],
) -> SharedFileSystem:
    if key not in _filesystems:
        _entrust_to_multiprocessing()
        new = SharedFileSystem(build, url, options, _filesystem_of, endpoint())
        # A factory may hand out one backend for all hosts, which must then have one mutex.
        same = filter(new.has_same_backend, list(_filesystems.values()))
        _filesystems.setdefault(key, next(same, new))
    return _filesystems[key]


def _entrust_to_multiprocessing() -> None:
    """Its pickles go only to the program's own processes, such as a data loader's or a pool's."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(Location, lambda location: location.entrusted().__reduce__())


def _filesystem_of(url: str, options: dict[str, Any]) -> FileSystem:
    return resolve(url, options).fs


def _locate(fs: FileSystem, url: urls.Url) -> Location:
    path = fs.path_of(url.link)
    path = path.rstrip("/") or path[:1]
    link = url.link if url.link.endswith(path or "/") else url.link + "/"
    root = link.removesuffix(path) if link.endswith(path) else f"{url.scheme}://"
    return Location(fs, path, url.wrappers + root, url.tail)


def _hashable(value: object) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((name, _hashable(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    try:
        hash(value)
    except TypeError:
        return id(_unhashable.setdefault(id(value), value))
    return value
