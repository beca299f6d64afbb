"""Reading a manager's step with any group: the first rank chooses it, and all ranks read it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from ckpt.core.group import Group
from ckpt.core.source import Source, read_through
from ckpt.errors import Error, InvalidArgumentError
from ckpt.fs.location import Location
from ckpt.manager.step_saver import StepSaver
from ckpt.manager.step_store import step_number

_Result = TypeVar("_Result")
#: All ranks call it together, and an error that it raises on one must reach all.
_Read = Callable[[Location], _Result]


def read_with(
    group: Group, saver: StepSaver, step: int | None, read: _Read[_Result]
) -> tuple[int, _Result] | None:
    """Read the given step, or else the newest that is sound on all ranks. Also gives its number."""
    folder = saver.store.folder.location
    if len(asked := group.agree(lambda: None if step is None else step_number(step), set)) > 1:
        raise InvalidArgumentError(f"{folder}: the ranks ask for different steps, {asked}")
    if group.rank:
        return _follow(group, folder, read)

    def tell_and_read(prefix: Location) -> _Result:
        _tell(group, prefix.name if prefix.parent == folder else prefix.entrusted())
        return read(prefix)

    try:
        found = _choose(saver, asked.pop(), tell_and_read, may_read_staged=group.size == 1)
    except BaseException as error:
        if group.size > 1 and group.connected:
            group.together(partial(_raise, error))
        raise
    _tell(group, found and found[0])
    return found


def _choose(
    saver: StepSaver, step: int | None, read: _Read[_Result], may_read_staged: bool
) -> tuple[int, _Result] | None:
    """A staged step is read with no wait. For other ranks to read one, it is uploaded first."""
    uploader = saver.uploader
    if uploader and may_read_staged and (staged := uploader.read(step, read)):
        uploader.resume()
        return staged
    if uploader and (step is None or not may_read_staged or uploader.has(step)):
        uploader.drain()  # or an older save could pass for the newest
    return saver.store.read(step, read)


def _follow(group: Group, folder: Location, read: _Read[_Result]) -> tuple[int, _Result] | None:
    """Try each step that the first rank names, until it gives a step's number, None or an error."""
    own: BaseException | None = None
    try:
        while isinstance(word := _tell(group, None), str | Location):
            try:
                result = read(folder / word if isinstance(word, str) else word)
            except BaseException as error:  # the first rank still has a word to say, and waits
                if not group.connected:
                    raise
                own = own if isinstance(error, Error) else error
    finally:
        if own:
            raise own
    return None if word is None else (word, result)


def _tell(group: Group, word: object) -> Any:
    """Every rank gets the first rank's word."""
    return group.agree(lambda: None, lambda _: word)


def _raise(error: BaseException) -> NoReturn:
    raise error


def verify_own_share(group: Group, source: Source) -> None:
    read_through(source, source.order()[group.rank :: group.size])
