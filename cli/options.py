"""Options that several commands share."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

import ckpt
from ckpt.core.keys import printable
from ckpt.core.sizes import parse_size

from . import completion

_Command = TypeVar("_Command", bound=Callable[..., Any])

#: Settings whose values are text even when they are all digits.
_TEXTUAL = re.compile(
    r"secret|pass|token|key|credential|signature|user|account|project|name$|(^|_)(id|pin)$", re.I
)
# The first `=` that is not escaped, and not part of a lookahead or a lookbehind.
_RENAME = re.compile(r"((?:\\.|\(\?<?=|\(\?P=|[^=\\])+)=(.*)", re.S)


def _storage_value(name: str, text: str) -> object:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, int | float) and not isinstance(value, bool):
        return text if _TEXTUAL.search(name) else value
    return value


def _storage_settings(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any] | None:
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not name.strip().isidentifier() or not equals:
            raise click.BadParameter("write it as KEY=VALUE")  # not echoed: it may be a secret
        # Accept Python's spellings too, since the text "False" would count as true.
        text = {"True": "true", "False": "false", "None": "null"}.get(text, text)
        settings[name.strip()] = _storage_value(name.strip(), text)
    return settings or None


def _storage_option(flag: str, name: str, help: str) -> Callable[[_Command], _Command]:
    return click.option(
        flag, name, multiple=True, metavar="KEY=VALUE", callback=_storage_settings, help=help
    )


def storage_options(command: _Command) -> _Command:
    """Gives `storage_options`: a dict, or None."""
    help = "A setting for the filesystem, such as anon=true. VALUE may be JSON. Repeatable."
    return _storage_option("--storage-option", "storage_options", help)(command)


def dst_storage_options(command: _Command) -> _Command:
    """Gives `dst_storage_options`: a dict, or None."""
    help = "Likewise, for a destination on another store."
    return _storage_option("--dst-storage-option", "dst_storage_options", help)(command)


def json_option(command: _Command) -> _Command:
    """Gives `as_json`."""
    return click.option("--json", "as_json", is_flag=True, help="Report as JSON.")(command)


def filters(command: _Command) -> _Command:
    """Gives `include` and `exclude`, as the library takes them."""
    include = "Only the keys that match a glob, or a regex written re:REGEX."
    exclude = "Leave out the keys that match."
    command = repeatable("--exclude", "GLOB", pattern, exclude, completion.keys)(command)
    return repeatable("--include", "GLOB", pattern, include, completion.keys)(command)


def repeatable(
    flag: str,
    metavar: str,
    parse: Callable[[str], object],
    help: str,
    complete: Callable[..., list[str]] | None = None,
) -> Callable[[_Command], _Command]:
    """Gives a list of parsed values, or None."""
    return click.option(
        flag,
        multiple=True,
        metavar=metavar,
        callback=parsed(parse),
        help=f"{help} Repeatable.",
        shell_complete=complete,
    )


def format_option(*, written: bool) -> Callable[[_Command], _Command]:
    """Gives `format`: that of the destination, or for a command that only reads, of the source."""

    def checked(name: str) -> str:
        from ckpt.formats import registry

        return (registry.for_writing("any", name) if written else registry.named(name)).name

    listed, default = (" as written", "suffix") if written else ("", "content")
    return click.option(
        "--format",
        callback=parsed(checked),
        metavar="FORMAT",
        shell_complete=completion.formats,
        help=f"One that `ckpt formats` lists{listed}. The default goes by the {default}.",
    )


def output_path(command: _Command) -> _Command:
    """Gives `dst`, for a command with several sources."""
    path = click.Path(readable=False)
    return click.option(
        "-o", "--output", "dst", required=True, type=path, metavar="DST", help="Where to write."
    )(command)


def output_options(command: _Command) -> _Command:
    """Gives the library's arguments for how to write: `format`, `overwrite` and the like."""
    options = [
        format_option(written=True),
        click.option(
            "--max-shard-size",
            callback=parsed(parse_size),
            metavar="SIZE",
            help="Split a bundle or safetensors into files of this size, such as 2GB.",
        ),
        click.option(
            "--skip-unsupported", is_flag=True, help="Leave out what the format cannot hold."
        ),
        click.option("-f", "--force", "overwrite", is_flag=True, help="Replace the destination."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def model_options(command: _Command) -> _Command:
    """Gives `dequantize`, `constants` and `parts`."""
    help = "Take every part of a folder, such as an adapter or an optimizer, under its name."
    command = click.option("--parts", is_flag=True, help=help)(command)
    help = "Take a SavedModel's constants and tables too."
    command = click.option("--constants", is_flag=True, help=help)(command)
    help = "Take the quantized tensors of FP8 models, GGUF, ONNX and TFLite as floats."
    return click.option("--dequantize", is_flag=True, help=help)(command)


def _rename(text: str) -> tuple[re.Pattern[str], str]:
    from ckpt.edits.names.rename import substitution

    if not (match := _RENAME.fullmatch(text)):
        raise ValueError(f"write {text!r} as OLD=NEW, such as '^encoder/=enc/'")
    return substitution(match[1], match[2]), match[2]


def rename_option(command: _Command) -> _Command:
    help = r"Replace a regex in the keys; NEW may use \1."
    return repeatable("--rename", "OLD=NEW", _rename, help)(command)


def strip_optimizer_option(command: _Command) -> _Command:
    help = "Leave out the optimizer's state."
    return click.option("--strip-optimizer", is_flag=True, help=help)(command)


def ranking_options(scores: Sequence[str], default: str) -> Callable[[_Command], _Command]:
    """Gives `sort` and `top`."""
    sort = click.option("--sort", type=click.Choice(["name", *scores]), help="Largest first.")
    help = f"Only the first N; {default} unless --sort is given."
    top = click.option("--top", type=click.IntRange(1), metavar="N", help=help)
    return lambda command: sort(top(command))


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
        raise ckpt.UnimplementedError(
            "--scheduler needs Dask: pip install dask distributed"
        ) from None
    if not address.strip():  # as from a variable that is not set
        raise click.BadParameter("it is empty; write it as tcp://HOST:PORT")
    try:
        client = context.with_resource(Client(address, set_as_default=False))
    except ValueError as error:
        raise click.BadParameter(f"{error}; write it as tcp://HOST:PORT") from None
    except OSError as error:
        raise ckpt.UnavailableError(f"cannot reach the Dask scheduler: {error}") from None
    return client.get_executor(pure=False)


def refuse_beside(what: str, *flags: str) -> None:
    """Refuse as misuse any of `flags` that was given: it would do nothing beside `what`."""
    context = click.get_current_context()
    for option in context.command.params:
        if option.opts[-1] in flags and context.params[str(option.name)]:
            context.fail(f"{what} cannot be combined with {option.opts[-1]}.")


def parsed(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A callback under which a value that `parse` refuses is misuse. No value gives None."""

    def callback(context: click.Context, option: click.Parameter, given: Any) -> Any:
        try:
            if isinstance(given, tuple):
                return list(map(parse, given)) or None
            return None if given is None else parse(given)
        except ValueError as error:
            raise click.BadParameter(printable(str(error))) from None

    return callback


def pattern(text: str) -> str | re.Pattern[str]:
    if not text.startswith("re:"):
        return text
    try:
        return re.compile(text.removeprefix("re:"))
    except re.error as error:
        raise ValueError(f"{text!r} is not a valid regex: {error}") from None
