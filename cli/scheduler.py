"""The `--scheduler` option, which lends a command the workers of a Dask cluster."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ckpt.errors import UnavailableError, UnimplementedError

_Command = TypeVar("_Command", bound=Callable[..., Any])


def scheduler_option(command: _Command) -> _Command:
    """Gives `executor`: one for the cluster, or None."""
    help = "Run on the Dask cluster at this address, whose workers must reach the same paths."
    return click.option("--scheduler", "executor", metavar="ADDRESS", callback=_connect, help=help)(
        command
    )


def _connect(context: click.Context, option: click.Parameter, address: str | None) -> object:
    if address is None or context.resilient_parsing:
        return None
    try:
        from distributed import Client
    except ImportError:
        raise UnimplementedError("--scheduler needs Dask: pip install dask distributed") from None
    if not address.strip():  # as from a variable that is not set
        raise click.BadParameter("it is empty; write it as tcp://HOST:PORT")
    try:
        client = context.with_resource(Client(address, set_as_default=False))
    except ValueError as error:
        raise click.BadParameter(f"{error}; write it as tcp://HOST:PORT") from None
    except OSError as error:
        raise UnavailableError(f"cannot reach the Dask scheduler: {error}") from None
    return client.get_executor(pure=False)
