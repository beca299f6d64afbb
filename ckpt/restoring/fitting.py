"""A program's state laid out for one checkpoint, and put together again with what was read.

    the program has            laid out as               the checkpoint has
    {"w": array,               w             in place    w
     "step": 0,                step          replaced    step
     "opt": optimizer}         opt/moment    in place    opt/moment
       whose state_dict() is   opt/history   made anew   opt/history/0, opt/history/1
       {"moment": array}

Plain containers, as around `w` and `step`, must fit the checkpoint. An object's state takes the
saved shape instead, so `opt` gains a `history`. The places in such a state are called free: a
tensor there is filled in place if it fits, and all else is made anew.

`lay_out` finds the targets in the middle column, and keeps a `Record` of each place. `assemble`
then works from the leaves up: it puts `history` in the optimizer's state, calls `load_state_dict`,
and sets `step` in the top dict.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckpt.core.group import Group
from ckpt.core.tree.containers import Place, is_mutable, with_children
from ckpt.core.tree.nodes import NONE
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.objects.form import OBJECT, Form
from ckpt.frameworks.objects.torch import is_copied_state
from ckpt.restoring.laying_out import lay_out
from ckpt.restoring.match import Match, Matching, RestoreReport
from ckpt.restoring.ranks import OwnRank
from ckpt.restoring.records import Records
from ckpt.restoring.shaping import Contents, Shaping


class Fitting:
    """With `like`, the state is only the pattern for a new one, and is never changed."""

    def __init__(
        self, state: object, matching: Matching, contents: Contents, group: Group, like: bool
    ) -> None:
        self.own_rank = OwnRank(group)
        self._state, self._records, self._like = state, Records(matching), like
        shaping = Shaping(self._records, contents, self.own_rank, like)
        self.targets = lay_out(Place(state), shaping, alone=group.alone)

    def pair(self) -> tuple[list[Match], RestoreReport]:
        """The matches, and a report that also has what the objects said of themselves."""
        records, matching = self._records, self._records.matching
        unwanted = self.own_rank.others | records.passed_over
        matches, report = matching.pair(self.targets, self._can_replace, unwanted)
        left_out = matching.filtered_out([*records.misfits])
        misfits = {"/".join(at): how for at, how in records.misfits.items() if at not in left_out}
        return matches, replace(
            report,
            mismatched={**report.mismatched, **misfits},
            skipped=(*report.skipped, *records.skipped, *map("/".join, left_out)),
        )

    def _can_replace(self, place: Place) -> bool:
        """Whether a new value at a place would reach the program, through anything mutable."""
        if self._like or any(form.is_mutable(each) for form, each in self._records[place].objects):
            return True
        if (parent := place.parent) is None:
            return False
        is_own = not (self._records[parent].objects or self._records[parent].is_repeat)
        return (is_own and is_mutable(parent.value)) or self._can_replace(parent)

    def copies_among(self, places: list[Place]) -> list[str]:
        """The dicts above these places that came from `state_dict()`, and so reach no object."""
        records, above = self._records, {each: None for place in places for each in _parents(place)}
        return [
            "/".join(place.route) or "the tree"
            for place in ([] if self._like else above)
            if isinstance(place.value, dict)
            and not any(records[each].objects for each in (place, *_parents(place)))
            and (is_copied_state(place.value) or OBJECT in (records.saved(place) or NONE).types)
        ]

    def assemble(self, values: Mapping[Place, Any]) -> Any:
        """Put the leaves' new values in, from the bottom up, and return the top."""
        records = self._records
        #: The new children of each container. The top is the child of None.
        changes: dict[Place | None, dict[Any, Any]] = defaultdict(dict)

        def put(place: Place, value: Any) -> None:
            record = records.get(place)
            for form, old in reversed(record.objects) if record else ():
                value = self._with_content(place, form, old, value)
            siblings = changes[place.parent]  # an object above is told even of a change in place
            if value is not (record.original if record else place.value):
                siblings[place.name] = value

        for place, value in values.items():
            put(place, value)
        altered = {id(place.value) for place, changed in changes.items() if place and changed}
        for place in reversed(records.containers()):  # a repeat is copied before its first changes
            changed, record = changes.get(place, {}), records[place]
            if changed or (record.is_repeat and id(place.value) in altered):
                in_place = not (self._like or record.is_repeat)
                put(place, with_children(place.value, changed, in_place=in_place))
            elif place in changes or record.is_reshaped:
                put(place, place.value)
        return changes[None].get(None, self._state)

    def _with_content(self, place: Place, form: Form, value: Any, content: Any) -> Any:
        try:
            if self._like or not form.is_mutable(value):
                return form.rebuilt(value, content)
            form.update(value, content)
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise InvalidArgumentError(
                f"{self._records.matching.where}: the {type(value).__name__} at "
                f"{'/'.join(place.route) or 'the top'} refused what was saved: {error!r}. "
                "Other parts of the state may be restored already"
            ) from error
        return value


def _parents(place: Place) -> Iterator[Place]:
    while place.parent:
        yield (place := place.parent)
