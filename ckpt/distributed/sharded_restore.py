"""One rank's part in a restore: `ckpt.restore`, judged over all ranks and read through windows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from ckpt.api.load import Readable, opened
from ckpt.api.progress import Progress, reporting
from ckpt.core.dtypes import as_dtype
from ckpt.core.geometry import Box, whole
from ckpt.core.keys import some
from ckpt.core.selection import Patterns, reusable
from ckpt.distributed.dtensor import is_dtensor, local_part
from ckpt.distributed.process_group import Team
from ckpt.edits.crop import Windows
from ckpt.edits.rename import Rename
from ckpt.errors import AbortedError, FailedPreconditionError
from ckpt.formats.origins import origins_of
from ckpt.fs.location import Location
from ckpt.fs.resolve import StorageOptions
from ckpt.restoration.fill import Filling
from ckpt.restoration.match import Match, Matching, RestoreReport
from ckpt.restoration.restore import misfit_error, tell_of_overwritten, warn_if_nothing_fits
from ckpt.restoration.targets import Place, Target, target_at, targets_of


@dataclass
class RankRestoring:
    team: Team
    state: object
    include: Patterns
    exclude: Patterns
    rename: Rename | None
    strict: bool
    cast: bool
    verify: bool
    progress: Progress

    def __post_init__(self) -> None:
        self.include, self.exclude = reusable(self.include), reusable(self.exclude)
        #: For each DTensor as a whole: this rank's tensor and its box, if it has one.
        self._locals: dict[Target, tuple[Target, Box] | None] = {}
        #: What has been written to, in this run or an earlier one.
        self._touched: dict[str, None] = {}

    def run(
        self, locate: Callable[[], Readable | Location], storage_options: StorageOptions = None
    ) -> RestoreReport:
        with ExitStack() as files:

            def match() -> tuple[list[str], RestoreReport]:
                source = opened(locate(), verify=self.verify, storage_options=storage_options)
                self._source = files.enter_context(source)
                return self._match()

            try:
                report = self.team.step(match, self._judge)
                if self.strict and not report.ok:
                    raise misfit_error(self._source.name, report)
                self.team.agree(self._confirm, len)
                self.team.agree(self._read, len)
            except BaseException as error:
                tell_of_overwritten(error, list(self._touched))
                raise
        self._commit()
        warn_if_nothing_fits(self._source.name, report, stacklevel=3)
        return report

    def _target(self, route: tuple[str, ...], place: Place) -> Target:
        if not is_dtensor(tensor := place.value):
            return target_at(route, place)
        target = Target(route, place, as_dtype(tensor.dtype), tuple(tensor.shape), identity=place)
        self._locals[target] = None
        if (part := local_part(tensor)) is not None and part[0].numel():
            local = target_at(route, Place(part[0]))
            self._locals[target], target.identity = (local, part[1]), local.identity
        else:
            target.identity = id(tensor)
        return target

    def _match(self) -> tuple[list[str], RestoreReport]:
        self._matching = Matching(self._source, self.include, self.exclude, self.rename)
        self._matches, report = self._matching.pair(targets_of(self.state, self._target), self.cast)
        if stale := self._touched.keys() - set(report.restored):
            raise FailedPreconditionError(
                f"{self._source.name} lacks {some(sorted(stale))}, which a damaged step has "
                "overwritten; initialize the state again, and restore with step="
            )
        return [origin.location.name for origin in origins_of(self._source)], report

    def _judge(self, found: list[tuple[list[str], RestoreReport]]) -> list[RestoreReport]:
        """What misfits on one rank does so for all. A tensor that any rank takes is expected."""
        if other := next((names for names, _ in found if names != found[0][0]), None):
            raise AbortedError(
                f"one rank opened {self._source.name} and another {', '.join(other)}; "
                "give all ranks the same checkpoint, and try again"
            )
        reports = [report for _, report in found]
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
        windows, matches = {}, []
        for target, key, kind in self._matches:
            if key is None:
                matches.append(Match(target, None))
                continue
            stored = self._matching.origins[key]
            own = self._locals.get(target, (target, whole(self._source.infos()[stored].shape)))
            if own is not None:
                windows[target.name] = stored, own[1]
                matches.append(Match(own[0], target.name, kind))
        filling = Filling(Windows(self._source, windows), matches)
        with reporting(self.progress, "restoring", filling.total_bytes) as advance:
            self._commit = filling.run(self._touch, advance)

    def _touch(self, target: Target) -> None:
        self._touched[target.name] = None
