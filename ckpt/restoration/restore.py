"""`restore`."""

from __future__ import annotations

import warnings
from collections.abc import Hashable

from ckpt.api.load import Readable, read_afresh
from ckpt.api.progress import Progress, reporting
from ckpt.core.keys import printable
from ckpt.core.selection import Patterns, reusable
from ckpt.core.source import Source
from ckpt.edits.rename import Rename
from ckpt.errors import AbortedError, Error, InvalidArgumentError
from ckpt.fs.resolve import StorageOptions
from ckpt.restoration.fill import Filling
from ckpt.restoration.match import Matching, RestoreReport, problems
from ckpt.restoration.targets import Target, bullets, targets_of


def restore(
    path: Readable,
    into: object,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    rename: Rename | None = None,
    strict: bool = True,
    cast: bool = False,
    verify: bool = True,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> RestoreReport:
    """Read a checkpoint in place into nested variables, NumPy arrays and PyTorch tensors.

    Python scalars and None are replaced in their containers. With `strict`, whatever is missing,
    unexpected or mismatched is raised before anything changes; without, it is passed over and
    reported. If reading fails, variables and Python values stay as they were, and the error's
    `overwritten` names the arrays and tensors that may not have.
    """
    targets = targets_of(into)
    wanted, unwanted = reusable(include), reusable(exclude)
    touched: set[Hashable] = set()

    def touch(target: Target) -> None:
        touched.add(target.identity)

    def attempt(source: Source) -> RestoreReport:
        matching = Matching(source, wanted, unwanted, rename)
        matches, report = matching.pair(targets, cast)
        if strict and not report.ok:
            raise misfit_error(source.name, report)
        if touched and touched - {match.target.identity for match in matches}:
            raise AbortedError(f"{source.name} was replaced by other tensors during the restore")
        warn_if_nothing_fits(source.name, report, stacklevel=4)
        filling = Filling(matching.source, matches)
        with reporting(progress, "restoring", filling.total_bytes if progress else 0) as advance:
            commit = filling.run(touch, advance)
        commit()
        return report

    try:
        return read_afresh(path, attempt, verify=verify, storage_options=storage_options)
    except BaseException as error:
        tell_of_overwritten(
            error, [target.name for target in targets if target.identity in touched]
        )
        raise


def warn_if_nothing_fits(where: str, report: RestoreReport, stacklevel: int) -> None:
    if not report.restored and not report.ok:
        message = f"{where}: nothing was restored; do the names need a rename?"
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)


def misfit_error(where: str, report: RestoreReport) -> InvalidArgumentError:
    error = InvalidArgumentError(
        f"{where} does not fit the tree.{problems(report)}\n"
        "Use include, exclude or rename, or strict=False to restore what fits; "
        "load_tree needs no tree, and so serves a fresh optimizer."
    )
    vars(error)["report"] = report
    return error


def tell_of_overwritten(error: BaseException, overwritten: list[str]) -> None:
    vars(error)["overwritten"] = tuple(overwritten)
    if not overwritten:
        return
    note = (
        "These arrays may be overwritten in whole or in part, so restore them again before use; "
        f"all else is as it was:{bullets(list(map(printable, overwritten)))}"
    )
    if isinstance(error, Error):
        error.args = (f"{error}\n{note}",)
    elif hasattr(error, "add_note"):  # an interrupt, or the caller's own error
        error.add_note(note)
