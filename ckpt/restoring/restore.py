"""`Restoring`: the steps of a restore, by one process or by a group of them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from ckpt.core.group import Group
from ckpt.core.keys import printable, some
from ckpt.core.progress import Progress, reporting
from ckpt.core.selection import Patterns, reusable
from ckpt.core.source import Source
from ckpt.edits.names.rename import Rename
from ckpt.errors import AbortedError, Error, FailedPreconditionError, InvalidArgumentError
from ckpt.formats.origins import origins_of
from ckpt.restoring.fill import Filling
from ckpt.restoring.fitting import Fitting
from ckpt.restoring.match import Matching, RestoreReport, problems
from ckpt.restoring.shaping import Contents
from ckpt.restoring.targets import BulkTarget, Target, TensorTarget, bullets

#: The files that a rank opened, and how they fit its tree.
_Finding = tuple[list[str], RestoreReport]


@dataclass
class Restoring:
    """One process's share of a restore. It can be run again, with another checkpoint."""

    #: None for a process that must hold all of its tensors itself.
    group: Group | None
    into: object
    include: Patterns
    exclude: Patterns
    rename: Rename | None
    strict: bool
    cast: bool
    progress: Progress
    #: Whether `into` is only the pattern for a new tree, which is then the `result`.
    like: bool = False

    def __post_init__(self) -> None:
        self._group = self.group or Group()
        self.include, self.exclude = reusable(self.include), reusable(self.exclude)
        self.result: Any = None
        self._contents = Contents()
        self._targets: list[Target] = []
        #: The identities of the sinks that have been written to, in this run or an earlier one.
        self._touched: set[Hashable] = set()
        #: Those in objects' states, which whatever checkpoint is restored in the end replaces.
        self._dispensable: set[Hashable] = set()

    def run(
        self, open_source: Callable[[], AbstractContextManager[Source]], stacklevel: int = 3
    ) -> RestoreReport:
        with ExitStack() as files:
            report = self._group.step(
                lambda: self._match(files.enter_context(open_source())), self._judge
            )
            if self.strict and not report.ok:
                raise _misfit_error(self._source.name, report, self.like)
            if self._copies:
                warnings.warn(_copy_warning(self._copies), RuntimeWarning, stacklevel=stacklevel)
            if self._group.size > 1:
                self._group.together(self._confirm)
            self._group.together(self._read)
        self._group.together(self._commit)
        for message in *self._fitting.own_rank.warnings(self._source.name), *self._filling.warnings:
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
        if not report.restored and not report.ok:
            message = f"{self._source.name}: nothing was restored; do the names need a rename?"
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
        return report

    @contextmanager
    def naming_overwritten(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            tell_of_overwritten(error, self._names(self._touched))
            raise

    def _names(self, identities: set[Hashable]) -> list[str]:
        targets = [each for each in self._targets if not identities.isdisjoint(_identities(each))]
        return [name for target in targets for name in target.names()]

    def _match(self, source: Source) -> _Finding:
        matching = Matching(source, self.include, self.exclude, self.rename, self.cast)
        fitting = Fitting(self.into, matching, self._contents, self.group, like=self.like)
        matches, report = matching.pair(
            fitting.targets, fitting.can_replace, fitting.own_rank.others
        )
        if self._touched:
            refilled = [match.target for match in matches]
            free = [
                each for each in self._targets if isinstance(each, TensorTarget) and each.is_free
            ]
            self._dispensable.update(*map(_identities, free))
            if stale := self._touched.difference(self._dispensable, *map(_identities, refilled)):
                raise self._stale_error(source.name, stale)
        self._source, self._fitting, self._targets = source, fitting, fitting.targets
        self._filling = Filling(source, matches, self._touched, self.like)
        values = [
            each.target
            for each in matches
            if not isinstance(each.target, TensorTarget | BulkTarget)
        ]
        self._copies = fitting.copies_among([target.place for target in values])
        return [origin.location.name for origin in origins_of(source)], report

    def _stale_error(self, where: str, stale: set[Hashable]) -> Error:
        if self.group is None:
            return AbortedError(f"{where} was replaced by other tensors during the restore")
        return FailedPreconditionError(
            f"{where} lacks {some(self._names(stale))}, which a damaged step has overwritten; "
            "initialize the state again, and restore with step="
        )

    def _judge(self, findings: list[_Finding]) -> list[RestoreReport]:
        """What misfits on one rank does so for all. A tensor that any rank takes is expected."""
        if other := next((names for names, _ in findings if names != findings[0][0]), None):
            raise AbortedError(
                f"one rank opened {self._source.name} and another {', '.join(other)}; "
                "give all ranks the same checkpoint, and try again"
            )
        reports = [report for _, report in findings]
        missing = tuple(dict.fromkeys(name for report in reports for name in report.missing))
        mismatched = {name: how for report in reports for name, how in report.mismatched.items()}
        unexpected = set.intersection(*(set(report.unexpected) for report in reports))
        return [
            replace(each, missing=missing, mismatched=mismatched, unexpected=(*sorted(unexpected),))
            for each in reports
        ]

    def _confirm(self) -> None:
        """All have opened it by now. If each finds its file still in place, all have one save."""
        for origin in origins_of(self._source):
            origin.confirm()

    def _read(self) -> None:
        total = self._filling.total_bytes if self.progress else 0
        with reporting(self.progress, "restoring", total) as advance:
            self._filling.read(advance)

    def _commit(self) -> None:
        self.result = self._fitting.assemble(self._filling.commit())


def _identities(target: Target) -> list[Hashable]:
    if isinstance(target, BulkTarget):
        return [target.identity]
    return [sink.identity for sink in target.sinks] if isinstance(target, TensorTarget) else []


def _misfit_error(where: str, report: RestoreReport, like: bool) -> InvalidArgumentError:
    advice = (
        "Use include or exclude to load a part of it."
        if like
        else "Use include, exclude or rename, or strict=False to restore what fits. "
        "For a fresh optimizer, pass the optimizer itself and not its state_dict()."
    )
    error = InvalidArgumentError(f"{where} does not fit the tree.{problems(report)}\n{advice}")
    error.report = report
    return error


def _copy_warning(names: list[str]) -> str:
    return (
        f"{some(names)} is an object's state_dict(), which holds only copies of its values, so the "
        "object stays as it is until load_state_dict() is called; pass the object itself instead"
    )


def tell_of_overwritten(error: BaseException, overwritten: list[str]) -> None:
    """Any exception gets the attribute, such as an interrupt."""
    with suppress(AttributeError):  # the caller's own error may be frozen
        error.overwritten = tuple(overwritten)  # type: ignore[attr-defined]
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
