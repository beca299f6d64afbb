"""Every public name, argument, command and flag is a promise, listed in `public_names.txt`.

`python -m tests.test_public_names` adds new ones to the list. No line is ever changed or removed.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import click
import pytest
from ckpt_cli.main import main

pytestmark = pytest.mark.heavy

LIST = Path(__file__).with_name("public_names.txt")
MODULES = [
    *("ckpt", "ckpt.ops", "ckpt.fs", "ckpt.testing", "ckpt.compat.train", "ckpt.compat.gfile"),
    *("ckpt.distributed", "ckpt.distributed.torch", "ckpt.distributed.dask"),
]
#: The other classes are only ever handed out, so their constructors are no promise.
BUILT_BY_USERS = {
    *("CheckpointManager", "PartitionedVariable", "Variable", "Variant", "Writer"),
    *("CheckpointReader", "GFile", "WatchedFileSystem"),
    *("Capabilities", "Reader", "Stat", "WriteOptions"),
}


def arguments(name, function):
    """A line for each, so that adding an optional one changes no other."""
    yield f"{name}()"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        shown = re.sub(r" at 0x\w+", "", str(parameter.replace(annotation=parameter.empty)))
        yield f"{name}({place}: {shown})"


def members(name, kind):
    bases = [base.__name__ for base in kind.__bases__ if not base.__name__.startswith("_")]
    yield f"{name}: {', '.join(bases)}"
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ckpt")]
    for member in {*fields, *(member for base in ours for member in vars(base))}:
        value = getattr(kind, member, None)
        if member.startswith(("_", "test_")) and not (
            member == "__init__" and kind.__name__ in BUILT_BY_USERS
        ):
            continue
        if inspect.isfunction(value):
            yield from arguments(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}"


def flags(name, command):
    yield f"$ {name}"
    for parameter in command.params:
        for spelling in [*parameter.opts, *parameter.secondary_opts]:
            is_flag = isinstance(parameter, click.Option)
            yield f"$ {name} {spelling if is_flag else spelling.upper()}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from flags(f"{name} {child}", command.get_command(context, child))


def public_names():
    lines = set(flags("ckpt", main))
    for module in map(importlib.import_module, MODULES):
        for member in module.__all__:
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            if inspect.isclass(value):
                lines.update(members(name, value))
            else:
                lines.update(arguments(name, value) if inspect.isfunction(value) else [name])
    return lines


def promised():
    return set(LIST.read_text().splitlines())


@pytest.fixture(autouse=True)
def engines():
    pytest.importorskip("torch")
    pytest.importorskip("dask")


def test_every_promise_is_kept():
    assert promised() - public_names() == set()


def test_nothing_is_public_by_accident():
    assert public_names() - promised() == set()


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(promised() | public_names())))
