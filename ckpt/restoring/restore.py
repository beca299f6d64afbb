"""`Restoring`: the steps of a restore, by one process or by a group of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from ckpt.core.collector import collector_paused
from ckpt.core.group import Group
from ckpt.core.keys import printable, some
from ckpt.core.progress import Progress, reporting
from ckpt.core.selection import Patterns, reusable
from ckpt.core.source import Source
from ckpt.edits.names.rename import Rename
from ckpt.edits.names.tracked_names import under_own_names
from ckpt.errors import AbortedError, Error, FailedPreconditionError, InvalidArgumentError
from ckpt.formats.origins import origins_of
from ckpt.restoring.fill import Filling
from ckpt.restoring.fitting import Fitting
from ckpt.restoring.match import Matching, RestoreReport, problems
from ckpt.restoring.shaping import Contents
from ckpt.restoring.targets import BulkTarget, Target, TensorTarget, bullets, hides_ties

#: The files that a rank opened, and how they fit its tree.
_Finding = tuple[list[str], RestoreReport]


@dataclass
class Restoring:
    """One process's share of a restore. It can be run again, with another checkpoint."""

    group: Group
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
        if self.cast not in (None, False, True):
            raise InvalidArgumentError(
                f"the tree decides the dtypes, so cast is True or False, and not {self.cast!r}"
            )
        self.include, self.exclude = reusable(self.include), reusable(self.exclude)
        self.result: Any = None
        self._contents = Contents()
        self._targets: list[Target] = []
        #: The identities of the sinks of those targets that have been written to.
        self._touched: set[Hashable] = set()
        #: The leaves that any run wrote to, each with whether a later run must fill it again.
        self._overwritten: dict[str, bool] = {}

    def run(self, open_source: Callable[[], AbstractContextManager[Source]]) -> RestoreReport:
        with ExitStack() as files:
            report = self.group.step(
                lambda: self._match(files.enter_context(open_source())), self._judge
            )
            if self.strict and not report.ok:
                raise self._misfit_error(report)
            self.group.together(self._check)
            self.group.together(self._read)
        self.group.together(self._commit)
        return report

    @contextmanager
    def naming_overwritten(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._note_overwritten()
            _tell_of_overwritten(error, list(self._overwritten))
            raise

    def _note_overwritten(self) -> None:
        """Any checkpoint replaces all of an object's state, so its leaves need no refilling."""
        for target in self._targets if self._touched else ():
            if not self._touched.isdisjoint(_identities(target)):
                is_free = isinstance(target, TensorTarget) and target.is_free
                self._overwritten |= dict.fromkeys(target.names(), not is_free)
        self._touched.clear()

    @collector_paused()
    def _match(self, source: Source) -> _Finding:
        source = under_own_names(source, self.into)
        matching = Matching(source, self.include, self.exclude, self.rename, self.cast)
        fitting = Fitting(self.into, matching, self._contents, self.group, self.like)
        if hides_ties(fitting.targets):
            matching.unedited = None  # so that each array gets a target of its own
            fitting = Fitting(self.into, matching, self._contents, self.group, self.like)
        matches, report = fitting.pair()
        self._note_overwritten()
        if self._overwritten and not (self.strict and (report.missing or report.mismatched)):
            refilled = set(report.restored)
            if stale := [
                n for n, needed in self._overwritten.items() if needed and n not in refilled
            ]:
                raise self._stale_error(source.name, stale)
        self._source, self._fitting, self._targets = source, fitting, fitting.targets
        self._filling = Filling(source, matches, self._touched, self.like)
        values = [
            each.target.place
            for each in matches
            if not isinstance(each.target, TensorTarget | BulkTarget)
        ]
        if copies := fitting.copies_among(values):
            raise _copy_error(source.name, copies)
        return [origin.location.name for origin in origins_of(source)], report

    def _stale_error(self, where: str, stale: list[str]) -> Error:
        if self.group.size == 1:
            return AbortedError(f"{where} was replaced by other tensors during the restore")
        return FailedPreconditionError(
            f"{where} lacks {some(stale)}, which a damaged step has overwritten; "
            "initialize the state again, and restore with step="
        )

    def _judge(self, findings: list[_Finding]) -> list[RestoreReport]:
        """A misfit on one rank counts for all. A tensor that any rank takes is expected."""
        if other := next((names for names, _ in findings if names != findings[0][0]), None):
            raise AbortedError(
                f"one rank opened {self._source.name} and another {', '.join(other)}; "
                "give all ranks the same checkpoint, and try again"
            )
        reports = [report for _, report in findings]
        missing = tuple(dict.fromkeys(name for report in reports for name in report.missing))
        mismatched = {name: how for report in reports for name, how in report.mismatched.items()}
        unexpected = set.intersection(*(set(report.unexpected) for report in reports))
        reports = [
            replace(each, missing=missing, mismatched=mismatched, unexpected=(*sorted(unexpected),))
            for each in reports
        ]
        if not (self.strict or reports[0].ok or any(report.restored for report in reports)):
            raise _with_report(
                f"{self._source.name} has nothing that fits the tree.{problems(reports[0])}\n"
                "Use rename if the names differ, or exclude what is to stay as it is.",
                reports[0],
            )
        return reports

    def _misfit_error(self, report: RestoreReport) -> InvalidArgumentError:
        advice = (
            "Use include or exclude to load a part of it."
            if self.like
            else "Use include, exclude or rename, or strict=False to restore what fits."
        )
        if resized := self._fitting.own_rank.resized:
            advice += (
                f" Other ranks than these saved {some(resized)}. A rank keeps its own value where "
                "none is restored, and a pattern such as '*/rank_3*' stands for one rank's."
            )
        return _with_report(
            f"{self._source.name} does not fit the tree.{problems(report)}\n{advice}", report
        )

    def _check(self) -> None:
        """If each rank finds its files in place after all have opened them, all read one save."""
        for origin in origins_of(self._source) if self.group.size > 1 else ():
            origin.confirm()
        self._filling.check()

    def _read(self) -> None:
        total = self._filling.total_bytes if self.progress else 0
        with reporting(self.progress, "restoring", total) as advance:
            self._filling.read(advance)

    @collector_paused()
    def _commit(self) -> None:
        self.result = self._fitting.assemble(self._filling.commit())


def _identities(target: Target) -> list[Hashable]:
    if isinstance(target, BulkTarget):
        return [target.identity]
    return [sink.identity for sink in target.sinks] if isinstance(target, TensorTarget) else []


def _copy_error(where: str, names: list[str]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"cannot restore {where} into {some(names)}: an object's state_dict() holds only copies of "
        "its values, so the object would stay as it is. Pass the object itself, or one of your own "
        "with state_dict() and load_state_dict(). To get the state as a dict, use load_tree(like=)"
    )


def _with_report(message: str, report: RestoreReport) -> InvalidArgumentError:
    error = InvalidArgumentError(message)
    error.report = report
    return error


def _tell_of_overwritten(error: BaseException, overwritten: list[str]) -> None:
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
