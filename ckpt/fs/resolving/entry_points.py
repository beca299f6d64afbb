"""The plugins that installed packages declare, each imported only when it is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ckpt.caching import cached_property
from ckpt.errors import AlreadyExistsError, FailedPreconditionError
from ckpt.fs.redact import redact

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


class EntryPoints:
    """One group of entry points. In messages, `subject` spells a name and `register` the cure."""

    def __init__(self, group: str, *, subject: str, register: str) -> None:
        self._group, self._subject, self._register = group, subject, register

    @cached_property
    def by_name(self) -> dict[str, dict[str, EntryPoint]]:
        """For each name, what the packages declare under it. Imports none of them."""
        from importlib.metadata import entry_points

        found: dict[str, dict[str, EntryPoint]] = {}
        for point in entry_points(group=self._group):
            found.setdefault(point.name.lower(), {})[point.value] = point
        return found

    def load(self, name: str) -> Any:
        points, subject = self.by_name[name], self._subject.format(name)
        if len(points) > 1:
            raise AlreadyExistsError(
                f"several installed plugins serve {subject} ({', '.join(sorted(points))}); "
                f"uninstall all but one, or choose with {self._register}(..., replace=True)"
            )
        [(target, point)] = points.items()
        try:
            return point.load()
        except (Exception, SystemExit) as error:
            raise FailedPreconditionError(
                f"the plugin {target} for {subject} failed to load "
                f"({type(error).__name__}: {redact(str(error))}); repair or uninstall it"
            ) from error
