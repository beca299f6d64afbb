"""`ckpt convert`."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import click

import ckpt
from ckpt import ConversionPlan
from ckpt.api.verify import by_cause
from ckpt.core.keys import natural_order, readable_name, some
from ckpt.core.sizes import format_size
from ckpt.edits.cast import float_dtype
from ckpt.edits.transpose import permutation

from .. import completion, options
from ..display.output import (
    count,
    info_json,
    say,
    say_faults,
    say_json,
    say_wrapped,
    terminal_width,
)
from ..display.table import shape_text
from ..options import pattern


def _cast(text: str) -> tuple[object, object]:
    glob, _, dtype = text.rpartition("=")
    return pattern(glob or "*"), float_dtype(dtype.strip())


def _transpose(text: str) -> tuple[object, object]:
    glob, _, axes = text.rpartition("=")
    if not glob or not re.fullmatch(r"[\s(\[]*-?\d+([\s,]+-?\d+)*[\s,)\]]*", axes):
        raise ValueError(f"write {text!r} as GLOB=AXES, such as '*/kernel=1,0'")
    return pattern(glob), permutation([int(axis) for axis in re.findall(r"-?\d+", axes)])


def _partition(text: str) -> tuple[object, object]:
    if not (match := re.fullmatch(r"(.+)=\s*(0*[1-9]\d*)\s*(?::\s*(-?\d+)\s*)?", text, re.S)):
        raise ValueError(f"write {text!r} as GLOB=N or GLOB=N:AXIS, such as 'embedding=4'")
    return pattern(match[1]), (int(match[2]), int(match[3] or 0))


def _metadata(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name.strip() or not equals:
        raise ValueError(f"write {text!r} as KEY=VALUE, such as 'format=pt'")
    return name.strip(), value


@click.command()
@click.argument("src", type=click.Path(readable=False))
@click.argument("dst", type=click.Path(readable=False))
@click.option("--subtree", metavar="PATH", help="Only this part of the nesting, as the top.")
@click.option(
    "--overlay",
    multiple=True,
    type=click.Path(readable=False),
    help="A checkpoint whose tensors replace or join those of SRC. Repeatable.",
)
@click.option(
    "--lora",
    multiple=True,
    type=click.Path(readable=False),
    metavar="ADAPTER",
    help="Merge in a PEFT adapter. Repeatable.",
)
@click.option("--allow-new", is_flag=True, help="Add an overlay's tensors that seem misnamed.")
@click.option(
    "--ties",
    type=click.Choice(["keep", "break"]),
    help="If an overlay has one of two tied tensors: change both, or only that one.",
)
@options.filters
@options.model_options
@options.strip_optimizer_option
@click.option("--use-ema", is_flag=True, help="Replace each weight by its moving average.")
@options.rename_option
@click.option(
    "--rename-map",
    type=click.Path(readable=False),
    metavar="FILE",
    help="Rename by a JSON object, or a CSV file of old and new names.",
)
@click.option("--strip-suffixes", is_flag=True, help="Drop /.ATTRIBUTES/... from TF2 keys.")
@click.option("--real-names", is_flag=True, help="Store TF2 variables under their own names.")
@options.repeatable(
    "--cast",
    "[GLOB=]DTYPE",
    _cast,
    "Store floats as this type, such as bfloat16.",
    completion.float_dtypes,
)
@click.option("--allow-overflow", is_flag=True, help="Only warn if --cast is out of range.")
@options.repeatable(
    "--transpose", "GLOB=AXES", _transpose, "Put the axes in a new order, such as 1,0."
)
@options.repeatable(
    "--partition", "GLOB=N[:AXIS]", _partition, "Store as N slices, on axis 0 by default."
)
@click.option("--unpartition", is_flag=True, help="Store partitioned tensors whole.")
@options.repeatable("--metadata", "KEY=VALUE", _metadata, "Add an entry to the metadata.")
@click.option(
    "--remove-metadata",
    multiple=True,
    metavar="KEY",
    help="Drop an entry of the metadata. Repeatable.",
)
@click.option(
    "--block-checksums/--no-block-checksums",
    default=None,
    help="Checksum each block of a tensor; the default in a bundle and in safetensors.",
)
@click.option(
    "--incremental",
    is_flag=True,
    help="Share the data files of a bundle, and write only what changes.",
)
@click.option("--salvage", is_flag=True, help="Keep what is intact, and list what is lost.")
@options.output_options
@click.option(
    "--like",
    type=click.Path(readable=False),
    metavar="TARGET",
    help="Require the names, shapes and dtypes of this checkpoint. A model's folder or a Keras "
    "file also gives DST its other files.",
)
@click.option("-n", "--dry-run", is_flag=True, help="Show the plan, and write nothing.")
@options.scheduler_option
@options.json_option
@options.storage_options
@options.dst_storage_options
def command(src: str, dst: str, dry_run: bool, as_json: bool, **settings: Any) -> None:
    """Write the checkpoint SRC to DST, in any format and with any edits.

    The suffix of DST chooses the format: .safetensors, .npz, .h5, .keras or .pt. Any other name is
    the prefix of a TensorFlow bundle. DST appears whole or not at all, and with --force it may be
    SRC, which keeps its format. With a trailing slash, DST is a folder like that of SRC or --like:
    a SavedModel, or a Hugging Face model, pipeline or adapter, with all its files.

    \b
    Examples:
      ckpt convert run/ model.safetensors --strip-optimizer --strip-suffixes
      ckpt convert last.ckpt model.safetensors --subtree state_dict
      ckpt convert model.ckpt small.ckpt --cast bfloat16 --dry-run
      ckpt convert model.ckpt model.ckpt --rename '^encoder/=enc/' --force
      ckpt convert model.ckpt model.pt --transpose '*/kernel=1,0'
      ckpt convert bert/ bert-half/ --cast bfloat16 --max-shard-size 2GB
      ckpt convert run/ release/ --subtree model --like base/
      ckpt convert base/ merged/ --lora adapter/
      ckpt convert keras2.ckpt model.h5 --format keras
    """
    plans: list[ConversionPlan] = []
    settings["metadata"] = dict.fromkeys(settings.pop("remove_metadata")) | dict(
        settings["metadata"] or ()
    )
    ckpt.convert(src, dst, dry_run=dry_run, on_plan=plans.append, progress=True, **settings)
    if as_json:
        say_json(_as_json(plans[0]) | {"written": not dry_run})
        return
    if dry_run:
        _show_plan(plans[0])
    _show_result(plans[0], dry_run)


def _as_json(plan: ConversionPlan) -> dict[str, Any]:
    changes = _changes(plan)
    tensors = [
        {"key": tensor.key, **info_json(tensor.info), "source_key": tensor.source_key}
        | {"changes": changes[tensor.key]}
        for tensor in plan.tensors
    ]
    return {
        "source": plan.source,
        "destination": plan.destination,
        "format": plan.format,
        "source_bytes": plan.source_bytes,
        "nbytes": plan.nbytes,
        "bytes_saved": plan.bytes_saved,
        "tensors": tensors,
        "dropped": plan.dropped,
        "files_left_out": plan.files_left_out,
        "lost": plan.lost,
        "unlisted": plan.unlisted,
    }


def _changes(plan: ConversionPlan) -> dict[str, list[str]]:
    """For each key of the result, what is done to its tensor."""
    changed = {}
    for tensor in plan.tensors:
        old, new, transposed = tensor.source_info, tensor.info, tensor.transposed
        changed[tensor.key] = changes = ["from the overlay"] * tensor.overlaid
        changes += ["with the adapter"] * tensor.merged
        if old.dtype != new.dtype:
            changes.append(f"{old.dtype} -> {new.dtype}")
        if transposed:
            changes.append(f"transposed {shape_text(old.shape)} -> {shape_text(new.shape)}")
        if len(old.slices) != len(new.slices) or (old.slices != new.slices and not transposed):
            changes.append(count(len(new.slices), "slice") if new.slices else "unpartitioned")
    return changed


def _show_plan(plan: ConversionPlan) -> None:
    changed = _changes(plan)
    for tensor in sorted(plan.tensors, key=lambda tensor: natural_order(tensor.source_key)):
        old, new = tensor.source_key, tensor.key
        if (readable_name(old) == old) == (readable_name(new) == new):
            old, new = readable_name(old), readable_name(new)
        changes = changed[tensor.key]
        action = "rename" if old != new else "change" if changes else "keep"
        _show_step(action, old, f"-> {new}" * (old != new), ", ".join(changes))
    for key in sorted(plan.dropped, key=natural_order):
        _show_step("drop", readable_name(key), "", plan.dropped[key])
    say("")


def _show_step(action: str, name: str, new_name: str, note: str) -> None:
    parts = [f"{action:<7}{name}", *filter(None, [new_name, note and f"({note})"])]
    line, room = " ".join(parts), terminal_width()
    if room is None or len(line) <= room:
        say(line)
    else:
        say(parts[0], *(" " * (4 if part is new_name else 7) + part for part in parts[1:]))


def _show_result(plan: ConversionPlan, dry_run: bool) -> None:
    say(*(f"lost {key}" for key in plan.lost))
    say_faults(by_cause(plan._faults))
    if not dry_run:
        for reason, number in Counter(plan.dropped.values()).items():
            say_wrapped(f"left out {count(number, 'tensor')}: {reason}")
    for reason in dict.fromkeys(plan.files_left_out.values()):
        names = [name for name, why in plan.files_left_out.items() if why == reason]
        say_wrapped(f"left out {some(names)}: {reason}")
    content = f"{count(len(plan.tensors), 'tensor')}, {format_size(plan.nbytes)}"
    verb = "would write" if dry_run else "wrote"
    say_wrapped(f"{verb} {content}, to {plan.destination} ({plan.format})")
    if (dry_run or plan.bytes_saved) and not plan.lost:
        outcome = "saved" if plan.bytes_saved >= 0 else "more"
        share = abs(plan.bytes_saved) / max(1, plan.source_bytes)
        before = format_size(plan.source_bytes)
        say(f"{format_size(abs(plan.bytes_saved))} {outcome} ({share:.0%} of {before})")
