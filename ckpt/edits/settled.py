"""What keeps a long chain of edits as shallow as a short one.

Each edit is a view of the one before, so a read would pass through them all. Instead, an edit
begins with the `Settled` form of its source, in which each key leads straight to the last view that
changed it. That view holds on to only the tensors that it reads.
"""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ckpt.core.composite import Composite, Home
from ckpt.core.dtypes import Array
from ckpt.core.geometry import Box
from ckpt.core.source import Advance, Chunk, Infos, Request, Source, SourceInfo, unobserved
from ckpt.core.tree.value import Tree
from ckpt.edits.view import Edited, Resliced, View

_Result = TypeVar("_Result")


class Settled(Composite):
    """Its `inputs` are the stored sources under all the edits, and the arrays still in use."""

    def __init__(
        self, about: SourceInfo, infos: Infos, homes: Mapping[str, Home], under: Iterable[Source]
    ) -> None:
        self.about, self._infos, self.homes, self.base = about, infos, homes, None
        self.inputs, self.age = _roots(under)
        self.stored: Mapping[str, Home] = homes
        self._order: Iterable[str] = homes
        self._ties: Mapping[str, str] = {}
        self._checked: set[str] = set()

    @classmethod
    def of(cls, view: Source) -> Source:
        if isinstance(view, Settled) or _is_root(view):
            return view
        homes, (first, *others) = _homes(view), _roots([view])[0]
        # Files must be closed in the end, but arrays may go once they have been replaced.
        files = (root for root in others if root.about.format != "memory")
        result = cls(view.about, view.infos(), homes, [first, *files, *_sources(homes)])
        result.stored, result._order, result._ties = _stored(view), view.order(), view.ties()
        return result

    def order(self) -> list[str]:
        return list(self._order)

    def ties(self) -> Mapping[str, str]:
        return self._ties

    def stored_as(self, key: str) -> tuple[Source, str]:
        source, there = self.stored[key]
        return source.stored_as(there)

    def check(self, keys: Sequence[str]) -> None:
        """Each view of a chain checks all that is under it, by as many ways as lead there."""
        if unchecked := [key for key in keys if key not in self._checked]:
            _with_room(super().check, unchecked)
            self._checked.update(unchecked)

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        _with_room(super().fill, requests, advance)

    def load(self, keys: Sequence[str], advance: Advance = unobserved) -> list[Array]:
        return _with_room(super().load, keys, advance)

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        return _with_room(super().borrow, keys)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        return _passed(super().chunks, key, max_elements)

    def chunks_of(self, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
        return _passed(super().chunks_of, key, box, max_elements)


def narrowed(source: Source, keys: Collection[str]) -> Source:
    """For a view that reads only these tensors, and so need not keep a listing of all."""
    if not isinstance(source, Settled):
        return source
    infos, homes = source.infos(), {key: source.homes[key] for key in keys}
    about = replace(source.about, tree=Tree())
    return Settled(about, {key: infos[key] for key in keys}, homes, _sources(homes))


def oldest_first(source: Source) -> list[Settled]:
    """The settled sources under a view. Pickled in this order, none needs a deep stack."""
    seen, found = {source}, [source]
    for each in found:
        below = _sources(each.homes) + _sources(each.stored) if isinstance(each, Settled) else []
        for inner in [*below, *each.inputs] if each.origin is None else ():
            if inner not in seen:
                seen.add(inner)
                found.append(inner)
    return sorted((each for each in found if isinstance(each, Settled)), key=lambda s: s.age)


def _sources(homes: Mapping[str, Home]) -> list[Source]:
    return list(dict.fromkeys(source for source, _ in homes.values()))


def _is_root(source: Source) -> bool:
    """What lies under a stored source is its reader's affair: another process opens it afresh."""
    is_special = isinstance(source, Composite) and type(source) not in (Composite, Settled)
    return source.origin is not None or is_special or not source.inputs


def _roots(views: Iterable[Source]) -> tuple[list[Source], int]:
    """The roots under the views, and an age above that of any settled source there."""
    roots: dict[Source, None] = {}
    age, seen, waiting = 0, set(), [*views][::-1]
    while waiting:
        if isinstance(source := waiting.pop(), Settled):
            roots |= dict.fromkeys(source.inputs)
            age = max(age, source.age + 1)
        elif _is_root(source):
            roots[source] = None
        elif source not in seen:
            seen.add(source)
            waiting += reversed(source.inputs)
    return list(roots), age


def _homes(source: Source) -> Mapping[str, Home]:
    """`Source.home` of each key, though no further down than a root."""
    if isinstance(source, Settled):
        return source.homes
    if not _is_root(source):
        if isinstance(source, Composite):
            return _followed(source, _homes)
        if isinstance(source, Edited):
            alone = _alone(source)
            return {**_homes(source.inner), **{key: (alone, key) for key in source.changed}}
        if type(source) in (View, Resliced):
            return _homes(source.inputs[0])
    return {key: (source, key) for key in source.infos()}


def _stored(source: Source) -> Mapping[str, Home]:
    """`Source.stored_as` of each key, though no further down than a root."""
    if isinstance(source, Settled):
        return source.stored
    if not _is_root(source):
        if isinstance(source, Composite):
            found = _followed(source, _stored)
            under = _stored(source.base) if source.base else {}
            return found | {key: under[key] for key in found.keys() & under.keys()}
        if isinstance(source, View):
            return _stored(source.inner)
    return {key: (source, key) for key in source.infos()}


def _followed(view: Composite, find: Callable[[Source], Mapping[str, Home]]) -> dict[str, Home]:
    below = {source: find(source) for source in view.inputs if not _is_root(source)}
    return {
        key: below[home[0]][home[1]] if home[0] in below else home
        for key, home in view.homes.items()
    }


def _alone(view: Edited) -> Source:
    """A cast or a transposition with only the tensors that it changes."""
    if len(view.inputs) > 1 or not isinstance(view.inner, Settled):
        return view
    alone = copy.copy(view)
    Edited.__init__(alone, narrowed(view.inner, view.changed), view.changed)
    return alone


def _with_room(call: Callable[..., _Result], *arguments: Any) -> _Result:
    """Many edits of one tensor do nest. A deep call goes on in a thread, which has a new stack."""
    try:
        sys._getframe(sys.getrecursionlimit() // 2)
    except ValueError:
        pass
    else:
        return _in_thread(partial(call, *arguments))
    return call(*arguments)


def _in_thread(call: Callable[[], _Result]) -> _Result:
    """An executor would refuse a background save that runs as the interpreter exits."""
    from concurrent.futures import Future

    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], name="ckpt-deep", daemon=True).start()
    return outcome.result()


def _passed(chunks: Callable[..., Iterator[Chunk]], *arguments: Any) -> Iterator[Chunk]:
    remaining = _with_room(chunks, *arguments)
    return iter(lambda: _with_room(next, remaining, None), None)
