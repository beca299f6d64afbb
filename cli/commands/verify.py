"""`ckpt verify`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import click

from ckpt import VerifyReport
from ckpt.api.verify import by_cause, verify_each
from ckpt.core.keys import some
from ckpt.core.sizes import format_size

from .. import options
from ..display.output import FAILURE, count, say, say_faults, say_json, say_wrapped
from ..display.table import steps_text


@click.command()
@click.argument("path", nargs=-1, required=True, type=click.Path(readable=False), metavar="PATH...")
@click.option("--all-steps", is_flag=True, help="Check every step of a training folder.")
@click.option("--finite", is_flag=True, help="NaN and infinity in a tensor are faults too.")
@options.format_option(written=False)
@options.filters
@options.scheduler_option
@options.json_option
@options.storage_options
def command(path: tuple[str, ...], all_steps: bool, as_json: bool, **settings: Any) -> None:
    """Read all of a checkpoint and report every fault.

    Checks each checksum and size, and that slices cover their tensor. Exits with 1 on any fault.
    A model's folder means all its parts, and a training folder its latest step. With several paths
    or --all-steps, the JSON is a list.

    \b
    Examples:
      ckpt verify run/ --all-steps
      ckpt verify s3://bucket/run/ckpt-500 --finite
    """
    several = all_steps or len(path) > 1
    reports = []
    for report in verify_each(path, all_steps, progress=True, **settings):
        reports.append(report)
        if not as_json:
            _show(report)
    failed = sum(not report.ok for report in reports)
    if as_json:
        found = [{"ok": each.ok, **asdict(each, dict_factory=_public)} for each in reports]
        say_json(found if several else found[0])
    elif len(reports) > 1:
        checked = count(len(reports), "checkpoint")
        say("", f"{failed:,} of {checked} FAILED" if failed else f"{checked}, all OK")
    if failed:
        sys.exit(FAILURE)


def _public(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if not name.startswith("_")}


def _show(report: VerifyReport) -> None:
    say_faults(by_cause([*report.unchecked, *report.faults]))
    content = f"{count(report.tensors, 'tensor')}, {format_size(report.nbytes)}"
    if report.format is None:
        say_wrapped(f"FAILED: {report.path} cannot be opened")
        return
    if report.ok:
        whose = "their" if report.left_out else "all"
        matched = f", {whose} checksums match" if report.checksummed else ""
        say_wrapped(f"OK: {report.path} ({report.format}): {content}{matched}")
    else:
        say("")
        faults = count(len(report.faults), "fault")
        say_wrapped(f"FAILED: {report.path} ({report.format}): {faults} in {content}")
        damaged = [fault for fault in report.faults if fault.kind == "damage"]
        if damaged and sum(fault.key is not None for fault in damaged) < report.tensors:
            say("Keep the intact tensors with: ckpt convert --salvage SRC DST")
    if report.parts:
        say_wrapped(f"Its parts: {', '.join(report.parts)}")
    if report.unread:
        say_wrapped(f"Nothing could show damage in {some(report.unread)}.")
    if report.left_out:
        say_wrapped(f"The filters left {count(report.left_out, 'tensor')} unchecked.")
    if undecoded := sum(fault.key is not None for fault in report.unchecked):
        unread = count(undecoded, "tensor")
        say_wrapped(f"{unread} went unchecked, as ckpt cannot decode them. They show no damage.")
    elif not report.checksummed:
        say_wrapped(
            f"This {report.format} checkpoint has no checksums over its data. Its structure and "
            "sizes were checked, but a flipped bit would go unseen."
        )
    if len(report.steps) > 1:
        say_wrapped(
            f"Only this checkpoint was checked. The folder has {len(report.steps):,} steps "
            f"({steps_text(report.steps)}); --all-steps checks them all."
        )
