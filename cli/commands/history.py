"""`ckpt history`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import click

import ckpt
from ckpt import AlreadyExistsError, History
from ckpt.core.sizes import format_size
from ckpt.fs.resolving.resolve import options_for, resolve
from ckpt.run_history.digest import Finding, findings, metric_names, remarks

from .. import options
from ..display.output import count, info_json, note, say, say_json, say_wrapped
from ..display.table import say_table

# A report within these limits fills a screen of 24 lines.
_MOST_STEPS = 10
_MOST_SUSPECTS = 8
_MOST_METRICS = 4

_MEASURES = ("norms", "update_ratios", "nans", "infs")


@click.command()
@click.argument("run", nargs=-1, required=True, type=click.Path(readable=False), metavar="RUN")
@click.option("--html", type=click.Path(readable=False), help="Also write a page with charts.")
@click.option("--all", "everything", is_flag=True, help="List every step, metric and suspect.")
@options.filters
@options.json_option
@options.storage_options
def command(
    run: tuple[str, ...], html: str | None, everything: bool, as_json: bool, **settings: Any
) -> None:
    """Show a run's steps, and which tensors went wrong since when.

    RUN is a training folder of any tool, or several checkpoints. Each step is read once. The
    suspects are the first NaN or infinity, norms that explode or collapse, weights that do not
    change, and damaged steps. They do not change the exit code.

    \b
    Examples:
      ckpt history run/
      ckpt history s3://bucket/run --exclude 'optimizer/*' --html run.html
    """
    if html is not None:  # checked now, before the whole run has been read
        from ckpt.run_history import page  # noqa: F401  # raises without the `report` extra

        file = resolve(html, options_for(html, None, run[0], settings["storage_options"]))
        if file.exists() and not file.name.lower().endswith((".html", ".htm")):
            raise AlreadyExistsError(f"{file} exists, and is not named like a page; choose another")
    found = ckpt.history(run if len(run) > 1 else run[0], progress=True, **settings)
    if as_json:
        say_json(_as_json(found))
    else:
        _show_steps(found, everything)
        _show_suspects(found, everything)
    if html is not None:
        file.parent.make_dirs()
        file.write_bytes(found.to_html().encode())
        note(f"wrote {file}")


def _as_json(found: History) -> dict[str, Any]:
    tensors = [
        {"key": tensor.key, "name": tensor.name, "role": tensor.role, **info_json(tensor.info)}
        | {name: _without_nans(getattr(tensor, name).tolist()) for name in _MEASURES}
        for tensor in found.tensors
    ]
    steps, suspects = list(map(vars, found.steps)), list(map(vars, found.suspects))
    return vars(found) | {"steps": steps, "suspects": suspects, "tensors": tensors}


def _without_nans(values: list[float]) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values]


def _show_steps(found: History, everything: bool) -> None:
    shown = {step.step for step in found.steps} if everything else _notable_steps(found)
    metrics = metric_names(found.steps, found.best_by)[: None if everything else _MOST_METRICS]
    some = f" ({len(shown)} shown)" * (len(shown) < len(found.steps))
    counts = f"{count(len(found.steps), 'step')}{some}, {count(len(found.tensors), 'tensor')}"
    say_wrapped(f"{found.path}: {counts}")
    rows = [
        [
            str(step.step),
            "" if step.nbytes is None else format_size(step.nbytes),
            *(f"{step.metrics[name]:.4g}" if name in step.metrics else "" for name in metrics),
            remarks(step, found.best, found.best_by),
        ]
        for step in found.steps
        if step.step in shown
    ]
    say_table(["step", ">size", *(f">{name}" for name in metrics), ""], rows)


def _notable_steps(found: History) -> set[int]:
    steps = [step.step for step in found.steps]
    wanted = [steps[0], steps[-1], *([] if found.best is None else [found.best])]
    wanted += [finding.step for finding in findings(found.suspects, _MOST_SUSPECTS)]
    wanted += [steps[len(steps) * at // _MOST_STEPS] for at in range(_MOST_STEPS)]
    return set(list(dict.fromkeys(wanted))[:_MOST_STEPS])


def _show_suspects(found: History, everything: bool) -> None:
    say("")
    if found.frozen:
        say_wrapped(f"Most of the model is frozen: {count(len(found.frozen), 'weight')}.")
    if not found.suspects:
        say("No suspects.")
        return
    shown = findings(found.suspects, len(found.suspects) if everything else _MOST_SUSPECTS)
    spare = math.inf if everything else _MOST_SUSPECTS - len(shown)
    lines: list[str] = []
    for finding in shown:
        one_by_one = len(finding.suspects) - 1 <= spare
        spare -= (len(finding.suspects) - 1) * one_by_one
        lines += _lines(finding, one_by_one)
    is_cut = len(lines) < len(found.suspects)
    say(f"{count(len(found.suspects), 'suspect')}{' (--all lists each)' * is_cut}:")
    for line in lines:
        say_wrapped(line)


def _lines(finding: Finding, one_by_one: bool) -> Iterator[str]:
    start = f"step {finding.step}: {finding.kind}: "
    if one_by_one:
        for suspect in finding.suspects:
            yield start + (f"{suspect.name} ({suspect.detail})" if suspect.name else suspect.detail)
    else:
        yield f"{start}{finding.label} ({len(finding.suspects):,} in all)"
