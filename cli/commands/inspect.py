"""`ckpt inspect`."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import click

import ckpt

from .. import completion, options
from ..display import listing, values
from ..display.output import say_json, warn
from ..display.ranking import Ranking

_TENSORFLOW_SWITCH = re.compile(r"(--all_tensors|--all_tensor_names)(?:=(.*))?")
_LISTING_FLAGS = ("--tree", "--depth", "--stats", "--sort", "--top", "--slices")
_NAMING_FLAGS = ("--raw", "--all_tensor_names", "--real-names")


class _Inspect(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """TensorFlow's switches may also be given a value, as in `--all_tensors=True`."""
        plain, rest = [], list(args)
        while rest:
            word = rest.pop(0)
            if match := _TENSORFLOW_SWITCH.fullmatch(word):
                follows = match[2] is None and rest and rest[0].lower() in ("true", "false")
                value = rest.pop(0) if follows else match[2]
                if value is not None and not click.BOOL.convert(value, None, ctx):
                    continue
                word = match[1]
            plain.append(word)
        return super().parse_args(ctx, plain)


@click.command(cls=_Inspect)
@click.argument("path", required=False, type=click.Path(readable=False), metavar="PATH")
@click.argument("keys", nargs=-1, metavar="[KEY]...", shell_complete=completion.keys)
@options.format_option(written=False)
@options.filters
@options.model_options
@click.option("--tree", is_flag=True, help="Show the keys as a tree, with sizes rolled up.")
@click.option("--depth", type=click.IntRange(1), metavar="N", help="A tree of only N levels.")
@click.option("--stats", is_flag=True, help="Read the data: range, mean, std, NaNs and norm.")
@options.ranking_options(list(listing.SCORES), "the largest")
@click.option("--slices", is_flag=True, help="List the slices of partitioned tensors.")
@click.option("--raw", is_flag=True, help="Show TF2 keys as stored, with /.ATTRIBUTES/...")
@click.option("--real-names", is_flag=True, help="List TF2 variables under their own names.")
@click.option("--full", is_flag=True, help="Print every value of a large tensor.")
@options.json_option
@options.storage_options
@click.option("--file_name", metavar="PATH", help="TensorFlow's spelling of PATH.")
@click.option("--tensor_name", metavar="KEY", help="TensorFlow's spelling of KEY.")
@click.option("--all_tensors", is_flag=True, help="Print the values of every tensor.")
@click.option("--all_tensor_names", is_flag=True, help="The same as --raw.")
def command(
    path: str | None,
    keys: tuple[str, ...],
    include: Any,
    exclude: Any,
    tree: bool,
    depth: int | None,
    stats: bool,
    sort: str | None,
    top: int | None,
    slices: bool,
    raw: bool,
    real_names: bool,
    full: bool,
    as_json: bool,
    file_name: str | None,
    tensor_name: str | None,
    all_tensors: bool,
    all_tensor_names: bool,
    **how: Any,
) -> None:
    """List a checkpoint's tensors, or print the values of some.

    PATH is a checkpoint of any format, one of its files, or a training folder.

    \b
    Examples:
      ckpt inspect run/
      ckpt inspect run/ --tree --exclude 'optimizer/*'
      ckpt inspect model.safetensors --stats --include '*/kernel'
      ckpt inspect run/ --sort norm --top 10
      ckpt inspect run/ckpt-500 global_step 'embedding[0:4, :]'
    """
    words = [word for word in (file_name, path, *keys, tensor_name or None) if word is not None]
    if file_name is None and path is None:
        raise click.UsageError("Missing argument 'PATH'.")
    path, *wanted = words
    tree = tree or depth is not None
    if tree:
        options.refuse_beside("--tree", "--slices")
    if as_json:
        options.refuse_beside("--json", "--tree", "--depth")
    if all_tensors and wanted:
        raise click.UsageError("--all_tensors cannot be combined with a KEY.")
    ranking = Ranking(listing.SCORES.get(sort or ("size" if top else "name")), top)
    stats = stats or sort not in (None, "name", "size")

    if all_tensors or (wanted and not (tree or stats or slices or sort or top)):
        if all_tensors:
            options.refuse_beside("--all_tensors", *_LISTING_FLAGS, "--real-names")
        else:
            options.refuse_beside("Printing a KEY", "--include", "--exclude", *_NAMING_FLAGS)
        with ckpt.open(path, **how) as checkpoint:
            if all_tensors:
                found = ckpt.inspect(checkpoint, include=include, exclude=exclude)
                wanted = [tensor.key for tensor in found.tensors]
            values.show(checkpoint, wanted, full, as_json)
        return
    options.refuse_beside("A listing, which prints no values,", "--full")
    chosen = [*wanted, *(include or ())] or None
    summary = ckpt.inspect(path, include=chosen, exclude=exclude, stats=stats, progress=True, **how)
    if raw or all_tensor_names:
        summary = replace(summary, tensors=tuple(replace(t, name=t.key) for t in summary.tensors))
    if real_names:
        summary = listing.by_real_names(summary)
    if as_json:
        say_json(listing.as_json(summary, ranking.of(summary.tensors)))
        return
    listing.show_heading(summary)
    if tree:
        listing.show_tree(summary.tensors, depth, ranking)
    elif stats:
        listing.show_stats(ranking.of(summary.tensors))
    if slices or not (tree or stats):
        listing.show_tensors(ranking.of(summary.tensors), slices)
    listing.show_totals(summary)
    for fault in summary.faults:
        warn(fault)
