"""The `ckpt` command: finds the subcommand, and turns every ending into an exit code."""

from __future__ import annotations

import gc
import io
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

import click

import ckpt
from ckpt.core.collector import collector_paused

from .display.output import FAILURE, complain, note, warn

#: The subcommands. Each is `command` in its file of commands/, which is imported only when it runs.
_COMMANDS = {
    "inspect": "List the tensors, or show their values or statistics.",
    "convert": "Change the format, names, dtypes or layout.",
    "verify": "Check every checksum, size and slice.",
    "diff": "Compare two checkpoints, of any formats.",
    "history": "Show a run's steps, and which layers went wrong since when.",
    "average": "Average the weights of several checkpoints.",
    "join": "Join the checkpoints of tensor-parallel ranks.",
    "formats": "List the formats, with those of installed plugins.",
    "fs": "List, copy and delete files on any storage.",
}
# What a shell reports for a process that these signals ended.
_INTERRUPTED, _PIPE_CLOSED, _TERMINATED = 130, 141, 143


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        with nullcontext() if "numpy" in sys.modules else _starting_up():
            command: click.Command = import_module(f".commands.{cmd_name}", __package__).command
        command.name, command.short_help = cmd_name, _COMMANDS[cmd_name]
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not ctx.resilient_parsing:
            import difflib

            near = difflib.get_close_matches(args[0], _COMMANDS, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"Choose from {', '.join(_COMMANDS)}."
            ctx.fail(f"No such command {args[0]!r}. {hint}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        for name in "stdout", "stderr":
            if getattr(sys, name) is None:  # closed, as by `>&-`
                setattr(sys, name, io.StringIO())
        with _plain_endings(), _plain_warnings(), _plain_notes(), _unwinding_on_sigterm():
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()  # while a closed pipe can still be handled


@contextmanager
def _starting_up() -> Iterator[None]:
    """For a command's imports, in a process that runs nothing else."""
    # No command multiplies matrices, and idle threads cost time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with collector_paused():
        yield
        gc.freeze()  # modules are never garbage, and looking through them slows even the exit


@contextmanager
def _plain_endings() -> Iterator[None]:
    try:
        yield
    except (click.ClickException, click.exceptions.Exit, click.Abort):
        raise
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        _drop_output()
        sys.exit(_PIPE_CLOSED)
    except Exception as error:
        if os.environ.get("CKPT_TRACEBACK"):
            raise
        if isinstance(error, ckpt.Error):
            complain(str(error))
        elif isinstance(error, OSError):  # storage errors are ckpt's own, so this is stdout's
            _drop_output()
            complain(str(error))
        elif isinstance(error, MemoryError):
            complain("out of memory")
        else:
            complain(f"unexpected {error!r}; set CKPT_TRACEBACK=1 to see where")
        sys.exit(FAILURE)


def _drop_output() -> None:
    """Python flushes stdout once more as it exits, and would report the failure again."""
    if sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: warn(str(message))
        yield


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextmanager
def _plain_notes() -> Iterator[None]:
    """The library logs each choice that it makes, such as of a run's step."""
    logger, handler = logging.getLogger("ckpt"), _Notes()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM becomes an exception, so that a stopped job removes its temporary files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *received: sys.exit(_TERMINATED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@click.group("ckpt", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ckpt-toolkit", message="ckpt %(version)s")
def main() -> None:
    """Inspect, convert, verify and compare checkpoints, on any storage.

    \b
    Examples:
      ckpt inspect run/
      ckpt convert run/ model.safetensors --strip-optimizer
      ckpt verify s3://bucket/run/ckpt-500
      ckpt diff run/ckpt-400 run/ckpt-500
      ckpt history run/ --html run.html

    \b
    Shell completion (or zsh_source, fish_source):
      eval "$(_CKPT_COMPLETE=bash_source ckpt)"

    The exit code is 0 for success, 1 for a failure or a difference, and 2 for misuse.
    """
