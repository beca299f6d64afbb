"""`ckpt diff`."""

from __future__ import annotations

import sys
from typing import Any

import click

import ckpt
from ckpt import DiffReport
from ckpt.api.diff import Difference, change_of
from ckpt.core.keys import readable_names, some

from .. import options
from ..display.output import FAILURE, count, info_json, say, say_json, say_wrapped
from ..display.ranking import Ranking, Score
from ..display.table import number_text, say_table, type_text
from ..display.tree import tree_rows

_TOLERANCE: dict[str, Any] = {"type": click.FloatRange(0), "default": 0.0, "metavar": "NUMBER"}
#: What `--sort` takes.
_SCORES: dict[str, Score[Difference]] = {
    "change": change_of,
    "abs": lambda differences: max(each.max_abs or 0 for each in differences),
    "rel": lambda differences: max(each.max_rel or 0 for each in differences),
    "count": lambda differences: sum(each.count or 0 for each in differences),
}


@click.command()
@click.argument("a", type=click.Path(readable=False))
@click.argument("b", type=click.Path(readable=False))
@click.option("--rtol", **_TOLERANCE, help="The difference allowed, as a share of the value in B.")
@click.option("--atol", **_TOLERANCE, help="The difference allowed on top of that.")
@click.option("--ignore-dtypes", is_flag=True, help="Go by the values alone, as after a cast.")
@click.option("--subtree", metavar="PATH", help="Only this part of a step, as the top.")
@options.rename_option
@options.filters
@options.model_options
@options.strip_optimizer_option
@click.option("--strip-suffixes", is_flag=True, help="Pair TF2 keys without /.ATTRIBUTES/...")
@click.option("--real-names", is_flag=True, help="Pair TF2 variables by their own names.")
@options.ranking_options(list(_SCORES), "the most changed")
@click.option("--tree", is_flag=True, help="Show the differences as a tree, with totals.")
@click.option("--depth", type=click.IntRange(1), metavar="N", help="A tree of only N levels.")
@options.json_option
@options.storage_options
@options.dst_storage_options
def command(
    a: str,
    b: str,
    sort: str | None,
    top: int | None,
    tree: bool,
    depth: int | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compare the keys, dtypes, shapes and values of A and B.

    They may be of different formats; B counts as the destination for storage options. Two folders
    are compared whole, with every part and file. Exits with 1 if they differ.

    \b
    Examples:
      ckpt diff run/ckpt-400 run/ckpt-500 --strip-optimizer --top 10
      ckpt diff model.ckpt half.safetensors --ignore-dtypes --rtol 1e-3
      ckpt diff run/ base/ --subtree model --rename '^module[.]='
    """
    if as_json:
        options.refuse_beside("--json", "--tree", "--depth")
    report = ckpt.diff(a, b, progress=True, **settings)
    ranking = Ranking(_SCORES.get(sort or ("change" if top else "name")), top)
    if as_json:
        say_json(_as_json(report, ranking))
    else:
        _show(report, ranking, tree or depth is not None, depth)
    if not report.equal:
        sys.exit(FAILURE)


def _as_json(report: DiffReport, ranking: Ranking[Difference]) -> dict[str, Any]:
    differences = [
        vars(each)
        | {"a": info_json(each.a), "b": info_json(each.b), "relative_change": each.relative_change}
        for each in ranking.of(report.differences)
    ]
    fields = {name: value for name, value in vars(report).items() if value or name != "real_names"}
    return {"equal": report.equal, **fields, "differences": differences}


def _show(report: DiffReport, ranking: Ranking[Difference], tree: bool, depth: int | None) -> None:
    differing = [each.key for each in report.differences]
    names = readable_names({*report.only_in_a, *report.only_in_b, *differing})
    if not tree:
        names |= {key: f"{names.get(key, key)} ({real})" for key, real in report.real_names.items()}
    for side, keys in (("A", report.only_in_a), ("B", report.only_in_b)):
        say(*(f"only in {side}: {names.get(key, key)}" for key in keys))
    say(
        *(
            f"the file {name} {how if how == 'differs' else f'is {how}'}"
            for name, how in report.files.items()
        )
    )
    for each in report.differences:
        if type_text(each.a) != type_text(each.b):
            types = f"{type_text(each.a)} in A, {type_text(each.b)} in B"
            say_wrapped(f"{names.get(each.key, each.key)}: {types}")
    changed = {names.get(each.key, each.key): each for each in report.differences if each.count}
    if tree:
        rows = list(tree_rows(changed, depth, ranking))
    else:
        singles = {name: [each] for name, each in changed.items()}
        rows = [(name, singles[name]) for name in ranking.first(singles)]
    header = ["key", ">values that differ", ">max abs", ">max rel", ">change by norm"]
    say_table(header, [[label, *_cells(members)] for label, members in rows])

    if report.equal:
        within = " within the tolerance" if report.max_abs else ""
        say(f"{count(report.compared, 'tensor')}, all equal{within}")
    else:
        found = [f"{len(differing):,} of {count(report.compared, 'shared tensor')} differ"]
        found += [f"{len(report.only_in_a):,} only in A"] * bool(report.only_in_a)
        found += [f"{len(report.only_in_b):,} only in B"] * bool(report.only_in_b)
        found += [f"{count(len(report.files), 'other file')} not alike"] * bool(report.files)
        say("", ", ".join(found))
    if report.not_compared:
        say_wrapped(f"not compared: {some(report.not_compared)}")
    if report.max_abs:
        say(f"largest difference: {report.max_abs:.6g} absolute, {report.max_rel:.6g} relative")
    if _differ_in_suffix(report):
        say("Some keys differ only in their TF2 suffix; pair them with --strip-suffixes")


def _differ_in_suffix(report: DiffReport) -> bool:
    a, b = set(report.only_in_a), set(report.only_in_b)
    return bool(a & set(readable_names(b).values()) or b & set(readable_names(a).values()))


def _cells(differences: list[Difference]) -> list[str]:
    share = f"{_SCORES['count'](differences):,} of {sum(each.a.size for each in differences):,}"
    are_numbers = any(each.max_abs is not None for each in differences)
    scores = (_SCORES[name](differences) for name in ("abs", "rel", "change"))
    return [share, *(number_text(score if are_numbers else None) for score in scores)]
