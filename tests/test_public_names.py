"""Every public name, argument, command, flag, report field and JSON key is a promise.

`public_names.txt` lists them, and `python -m tests.test_public_names` adds new ones to it. A line
is changed or removed only with a step in `CHANGELOG.md`.
"""

import dataclasses
import importlib
import inspect
import json
import re
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
import numpy as np
import pytest
from ckpt_cli.main import main
from click.testing import CliRunner

import ckpt

LIST = Path(__file__).with_name("public_names.txt")
MODULES = [
    *("ckpt", "ckpt.ops", "ckpt.fs", "ckpt.testing", "ckpt.compat.train", "ckpt.compat.gfile"),
    *("ckpt.formats", "ckpt.distributed", "ckpt.distributed.torch", "ckpt.distributed.dask"),
    *("ckpt.distributed.jax", "ckpt.integrations.lightning"),
    *("ckpt.integrations.keras", "ckpt.integrations.transformers"),
]
#: The modules that need a framework, each with its framework.
HEAVY = {
    "ckpt.distributed.torch": "torch",
    "ckpt.distributed.dask": "dask",
    "ckpt.distributed.jax": "jax",
    "ckpt.integrations.lightning": "lightning",
    "ckpt.integrations.keras": "keras",
    "ckpt.integrations.transformers": "transformers",
}
#: The other classes are only ever handed out, so their constructors are no promise.
BUILT_BY_USERS = {
    *("CheckpointManager", "PartitionedVariable", "Variable", "Variant", "Writer"),
    *("ManagerCheckpoint", "PerRank", "Preemption"),
    *("CheckpointReader", "GFile", "WatchedFileSystem"),
    "Module",
    *("Capabilities", "Reader", "Stat", "WriteOptions"),
    *("Contents", "Format", "FolderClaim", "Sharded", "StoredTensor"),
}
#: For each form of `--json` output, words that give it. `{}` is the folder of `samples`.
JSON_RUNS = {
    "average": "{}/a {}/b -o {}/mean",
    "convert": "{}/a {}/copy.npz",
    "diff": "{}/a {}/b",
    "formats": "",
    "fs ls": "{}",
    "fs schemes": "",
    "history": "{0}/a {0}/b {0}/damaged",
    "inspect": "{}/a --stats",
    "inspect KEY": "{}/a w",
    "verify": "{}/damaged",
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
    # Only Lightning calls the hooks of its callbacks.
    callbacks = [base for base in kind.__mro__ if base.__module__.startswith("lightning")]
    hooks = {member for base in callbacks for member in vars(base)}
    for member in {*fields, *(member for base in ours for member in vars(base))} - hooks:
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


def names_in(module):
    module = importlib.import_module(module)
    for member in module.__all__:
        name, value = f"{module.__name__}.{member}", getattr(module, member)
        if inspect.isclass(value):
            yield from members(name, value)
        else:
            yield from arguments(name, value) if inspect.isfunction(value) else [name]


@contextmanager
def samples():
    """A folder of checkpoints that leave no list of any report empty."""
    with tempfile.TemporaryDirectory() as folder:
        for name, value in {"a": 1.0, "b": 2.0, "damaged": 3.0}.items():
            whole = ckpt.save(f"{folder}/whole", {"w": np.full((4, 2), value)}, durable=False)
            ckpt.convert(whole, f"{folder}/{name}", partition={"w": 2}, durable=False)
        (shard,) = Path(folder).glob("damaged.data-*")
        shard.write_bytes(bytes(shard.stat().st_size))
        yield folder


def fields(path, value):
    """The fields of whatever `value` leads to, by their route: not every type has a public name."""
    kind = type(value)
    if kind in (tuple, list):
        for item in value:
            yield from fields(f"{path}[]", item)
    elif kind.__module__.startswith("ckpt"):
        listed_by_name = kind.__name__ in ckpt.__all__
        if isinstance(value, tuple):
            yield f"{path} = ({', '.join(kind._fields)})"
        for name in set(dir(value)) - set(dir(tuple) if isinstance(value, tuple) else ()):
            if not name.startswith("_"):
                if not listed_by_name:
                    yield f"{path}.{name}"
                yield from fields(f"{path}.{name}", getattr(value, name))


def report_fields():
    with samples() as folder:
        plans = []
        ckpt.convert(f"{folder}/a", f"{folder}/copy", dry_run=True, on_plan=plans.append)
        reports = {
            "convert": plans[0],
            "diff": ckpt.diff(f"{folder}/a", f"{folder}/b"),
            "history": ckpt.history([f"{folder}/a", f"{folder}/damaged"]),
            "inspect": ckpt.inspect(f"{folder}/a", stats=True),
            "restore": ckpt.restore(f"{folder}/a", {"w": np.zeros((4, 2))}),
            "verify": ckpt.verify(f"{folder}/damaged"),
        }
    for name, report in reports.items():
        yield from fields(f"report of {name}: ", report)


def keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(f"{path}.{key}", item)


def json_keys():
    with samples() as folder:
        for name, words in JSON_RUNS.items():
            words = [*name.removesuffix(" KEY").split(), *words.split(), "--json"]
            words = [word.format(folder) for word in words]
            result = CliRunner().invoke(main, words, catch_exceptions=False)
            yield from keys(f"json of {name}: ", json.loads(result.stdout))


#: The list's sections, by how their lines start, each with what finds its lines today.
SECTIONS = {
    "$ ": partial(flags, "ckpt", main),
    "json of ": json_keys,
    "report of ": report_fields,
    **{f"{module}.": partial(names_in, module) for module in MODULES},
}


def section_of(line):
    return max(filter(line.startswith, SECTIONS), key=len)


def promised():
    return set(LIST.read_text().splitlines())


@pytest.fixture(
    scope="module",
    params=[pytest.param(s, marks=[pytest.mark.heavy] * (s[:-1] in HEAVY)) for s in SECTIONS],
)
def section(request):
    """The lines of one section that are promised, and those that hold today."""
    if framework := HEAVY.get(request.param[:-1]):
        pytest.importorskip(framework)
    listed = {line for line in promised() if section_of(line) == request.param}
    return listed, set(SECTIONS[request.param]())


def test_every_promise_is_kept(section):
    listed, found = section
    assert listed
    assert listed - found == set()


def test_nothing_is_public_by_accident(section):
    listed, found = section
    assert found - listed == set()


def test_every_command_with_json_output_is_run():
    with_json = {line for line in flags("ckpt", main) if line.endswith(" --json")}
    assert with_json == {f"$ ckpt {name.removesuffix(' KEY')} --json" for name in JSON_RUNS}


if __name__ == "__main__":
    lines = promised().union(*(find() for find in SECTIONS.values()))
    LIST.write_text("".join(f"{line}\n" for line in sorted(lines)))
