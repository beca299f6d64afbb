"""A save by all the ranks of a group, behind their training loops.

The ranks agree on whether to save, and copy their values, within the call. All the rest runs in the
background over a second group, so that its messages never mix with the loop's own collectives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ckpt.core.group import Group
from ckpt.core.source import Source
from ckpt.fs.abandoning import is_abandoned
from ckpt.fs.location import Location
from ckpt.saving.background import BackgroundSave, IfBusy, SaveSlot
from ckpt.saving.ranks.local_state import LocalState
from ckpt.saving.ranks.rank_saving import RankSaving

_Job = Callable[[], None]


class QueuedSave(NamedTuple):
    """What is to be done in the background."""

    location: Location
    #: For the future to give.
    path: str
    saving: RankSaving
    submit: Callable[[_Job], None]


def save_behind(
    ranks: Group,
    behind: Group,
    state: object,
    prepare: Callable[[], QueuedSave],
    slot: SaveSlot,
    if_busy: IfBusy,
) -> BackgroundSave | None:
    """`behind` has the members of `ranks`, and serves only the errand's `saving`."""
    if ranks.agree(lambda: slot.skips(if_busy), any):
        return None
    ready: list[tuple[QueuedSave, _Job]] = []

    def capture() -> None:
        errand, local = prepare(), LocalState(state, ranks)
        slot.make_way(if_busy)

        def write(_: Source) -> str:
            try:
                errand.saving.write(lambda: local)
            except BaseException:
                # One rank may have given it up before this one got to the call that replaces it.
                if behind.connected and behind.agree(is_abandoned, any):
                    future.abandon()
                raise
            return errand.path

        future = slot.start(
            errand.location,
            local.source,
            write,
            lambda job: ready.append((errand, job)),
            is_joint=True,
        )

    try:
        ranks.together(capture)  # none may begin unless all do
        errand, job = ready[0]
        errand.submit(job)
    except BaseException:
        if ready:
            slot.last = None
            slot.release()
        raise
    finally:
        ready.clear()
    return slot.last
