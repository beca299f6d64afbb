"""`ckpt verify`."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import click

from ckpt.api.verify import Fault, VerifyReport, verify
from ckpt.core.sizes import format_size

from . import options
from .output import FAILURE, count, say, say_json, say_wrapped
from .scheduler import scheduler_option


@click.command()
@click.argument("path", type=click.Path(readable=False))
@click.option("--finite", is_flag=True, help="NaN and infinity are faults too.")
@options.filters
@scheduler_option
@options.json_option
@options.storage_options
def command(path: str, as_json: bool, **settings: Any) -> None:
    """Read all of a checkpoint and report every fault.

    Checks each checksum and size, and that slices cover their tensor. Exits with 1 on any fault.

    \b
    Examples:
      ckpt verify run/
      ckpt verify s3://bucket/run/ckpt-500 --finite
    """
    report = verify(path, progress=True, **settings)
    if as_json:
        say_json({"ok": report.ok, **asdict(report, dict_factory=_public)})
    else:
        _show(report)
    if not report.ok:
        sys.exit(FAILURE)


def show_faults(faults: Iterable[Fault]) -> None:
    """One cause, such as a missing shard, is told once however many tensors it costs."""
    by_cause: dict[str | Fault, list[Fault]] = defaultdict(list)
    for fault in faults:
        by_cause[fault._shared_cause or fault].append(fault)
    for first, *others in by_cause.values():
        say_wrapped(first.message)
        say(*(f"  likewise {fault.key!r}" for fault in others if fault.key is not None))


def _public(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if not name.startswith("_")}


def _show(report: VerifyReport) -> None:
    show_faults(report.faults)
    content = f"{count(report.tensors, 'tensor')}, {format_size(report.nbytes)}"
    if report.format is None:
        say_wrapped(f"FAILED: {report.path} cannot be opened")
        return
    if report.ok:
        matched = ", all checksums match" if report.checksummed else ""
        say_wrapped(f"OK: {report.path} ({report.format}): {content}{matched}")
    else:
        say("")
        faults = count(len(report.faults), "fault")
        say_wrapped(f"FAILED: {report.path} ({report.format}): {faults} in {content}")
        damaged = [fault for fault in report.faults if fault.kind == "damage"]
        if damaged and sum(fault.key is not None for fault in damaged) < report.tensors:
            say("Keep the intact tensors with: ckpt convert --salvage SRC DST")
    if not report.checksummed:
        say_wrapped(
            f"This {report.format} checkpoint has no checksums over its data. Its structure and "
            "sizes were checked, but a flipped bit would go unseen."
        )
