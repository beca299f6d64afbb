"""The private names of fsspec that ckpt uses, since no public one does their jobs."""

from __future__ import annotations

import os
from typing import Any


def path_in(client: Any, url: str) -> str:
    """The part of `url` that a client, or its class, takes as the path."""
    return str(client._strip_protocol(url))


def options_in(client: Any, url: str) -> dict[str, Any]:
    """The options that a client, or its class, takes from `url`."""
    return dict(client._get_kwargs_from_urls(url))


def is_inherited(client: Any) -> bool:
    """Whether the client was made before a fork, and so holds the parent's connections."""
    return getattr(client, "_pid", None) not in (None, os.getpid())


def cached_copy(client: Any, path: str) -> str | None:
    """The local file in which a caching client keeps `path`.

    The public `pop_from_cache` finds nothing in a `simplecache`.
    """
    found = hasattr(type(client), "pop_from_cache") and client._check_file(path)
    if not found:
        return None
    return found if isinstance(found, str) else str(found[1])


def webhdfs_replace(client: Any, source: str, target: str) -> None:
    """The rename that replaces its target in one step, which `mv` cannot be told to ask for."""
    client._call("RENAME", "put", source, destination=target, renameoptions="OVERWRITE")


def webhdfs_read(client: Any, path: str, offset: int, count: int) -> bytes:
    answer = client._call("OPEN", path=path, offset=offset, length=count, redirect=False)
    if answer.is_redirect:
        answer = client.session.get(client._apply_proxy(answer.headers["Location"]))
        answer.raise_for_status()
    return bytes(answer.content)
