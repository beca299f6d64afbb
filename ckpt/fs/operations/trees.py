"""Walk, match and delete whole trees. Clients' own versions would take names for patterns."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from ckpt import errors
from ckpt.fs import urls
from ckpt.fs.contract import Stat
from ckpt.fs.location import Location
from ckpt.fs.operations import checks
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.fs.temp_names import marker_of

_WILDCARD = re.compile(r"[*?\[\\]")
_TOKEN = re.compile(r"\\(.)|\[(\^?)((?:\\.|[^\]\\])+)\]|(.)", re.S)
_CLASS_ITEM = re.compile(r"\\?(.)(?:-\\?(.))?", re.S)


def _split_tail(text: str) -> tuple[str, str]:
    url = urls.parse(text)
    tail = url.tail if url and url.scheme != "file" else ""
    head = text.removesuffix(tail)
    return head + "://" if url and "://" not in head else head, tail


def join(path: str, *names: str) -> str:
    """`path`, spelled as it was given, with names added before any query or `::`."""
    head, tail = _split_tail(path)
    for name in names:
        head += name if head.endswith("/") or not head else "/" + name
    return head + tail


def _entries(folder: Location) -> dict[str, Stat]:
    try:
        return folder.scan()
    except errors.PathNotFoundError:  # deleted meanwhile, or implied by files that have gone
        return {}


def walk(
    path: PathLike, *, storage_options: StorageOptions = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    """`(folder, folder names, file names)` from the top down, as `os.walk` gives them, sorted."""
    top = resolve(path, storage_options)
    checks.existing_folder(top)
    return _walk(top, top.url if isinstance(path, Location) else os.fsdecode(path))


def _walk(top: Location, shown: str) -> Iterator[tuple[str, list[str], list[str]]]:
    pending = [(top, shown)]
    while pending:
        folder, shown = pending.pop()
        entries = _entries(folder)
        folders = sorted(name for name in entries if entries[name].is_dir)
        yield shown, folders, sorted(entries.keys() - folders)
        below = [(folder / name, join(shown, name)) for name in reversed(folders)]
        pending += [pair for pair in below if not pair[0].is_link()]


def entries_below(
    top: Location, enters: Callable[[Location], bool] = lambda folder: not folder.is_link()
) -> dict[str, Stat]:
    """Files and folders by their paths from `top`, sorted, with each folder before its content."""
    entries = {}
    for name, stat in sorted(_entries(top).items()):
        entries[name] = stat
        if stat.is_dir and enters(top / name):
            inside = entries_below(top / name, enters)
            entries |= {f"{name}/{path}": found for path, found in inside.items()}
    return entries


def files_below(top: Location, subfolder: str = "") -> list[str]:
    """The files' paths from `top`, without temporary files. Links to folders are followed."""
    entries = entries_below(top / subfolder if subfolder else top, lambda f: not marker_of(f.name))
    files = (posixpath.join(subfolder, path) for path, stat in entries.items() if not stat.is_dir)
    return [path for path in files if not marker_of(posixpath.basename(path))]


def glob(pattern: PathLike, *, storage_options: StorageOptions = None) -> list[str]:
    r"""The paths that match, sorted. `*`, `?`, `[a-z]` and `[^a]` stop at `/`, and `\` escapes."""
    text = os.fsdecode(pattern)
    url = urls.parse(text)
    head, tail = _split_tail(text if url else text.replace(os.sep, "/"))
    # A password or an IPv6 address may hold `*` or `[`, so the search starts after them.
    start = head.index("://") + 3 + len(url.authority) * (":" in url.authority) if url else 0
    if not (wildcard := _WILDCARD.search(head, start)):
        return [text] if text and resolve(text, storage_options).exists() else []
    cut = head.rfind("/", 0, wildcard.start()) + 1
    base = head[:cut] + tail
    found = [(resolve(base or ".", storage_options), base)]
    for part in filter(None, head[cut:].split("/")):
        matcher = _compile(part)
        found = [
            (folder / name, join(shown, name))
            for folder, shown in found
            for name in _matching(folder, part, matcher)
        ]
    if head.endswith("/"):
        found = [(place, shown) for place, shown in found if (place.find() or Stat()).is_dir]
    return sorted(shown for _, shown in found)


def _matching(folder: Location, part: str, matcher: re.Pattern[str]) -> list[str]:
    if not _WILDCARD.search(part):
        return [part] if (folder / part).exists() else []
    if not (folder.find() or Stat()).is_dir:
        return []
    with suppress(errors.PathNotFoundError):
        return list(filter(matcher.fullmatch, folder.children()))
    return []


def _compile(part: str) -> re.Pattern[str]:
    regexes = []
    for escaped, negated, items, plain in _TOKEN.findall(part):
        if items:
            spans = [(low, high or low) for low, high in _CLASS_ITEM.findall(items)]
            body = "".join(f"{re.escape(a)}-{re.escape(b)}" for a, b in spans if a <= b)
            regexes.append(f"[{negated}{body}]" if body else "." if negated else "(?!)")
        else:
            regexes.append({"*": ".*", "?": "."}.get(plain) or re.escape(escaped or plain))
    return re.compile(re.sub(r"(?<!\\)(\.\*)+", ".*", "".join(regexes)), re.S)


def delete_tree(path: PathLike | Location, *, storage_options: StorageOptions = None) -> None:
    """Delete a file, or a folder and all that it holds. Links are deleted and not followed.

    It carries on after a failure and then raises the first, whose `left` is the numbers of files
    and folders that remain.
    """
    top = resolve(path, storage_options)
    failures: list[tuple[errors.Error, bool]] = []
    try:
        is_dir = not top.is_link() and checks.existing(top).is_dir
    except errors.Error as error:
        failures.append((error, True))
    else:
        _delete(top, is_dir, failures)
    if failures:
        folders = sum(is_dir for _, is_dir in failures)
        first = failures[0][0]
        first.left = (len(failures) - folders, folders)
        raise first


def _delete(place: Location, is_dir: bool, failures: list[tuple[errors.Error, bool]]) -> None:
    before = len(failures)
    try:
        if not is_dir or place.is_link():
            place.delete(missing_ok=True)
            return
        # List again afterwards: on an object store, a file can hide a folder of the same name.
        previous = None
        while len(failures) == before and (entries := _entries(place)):
            if entries == previous:
                raise errors.FailedPreconditionError(f"{place}: the store keeps what was deleted")
            for name, found in (previous := entries).items():
                _delete(place / name, found.is_dir, failures)
        if len(failures) > before:
            raise errors.FailedPreconditionError(f"{place} is not empty")
        with suppress(errors.PathNotFoundError):
            place.delete_dir()
    except errors.Error as error:
        failures.append((error, is_dir))
