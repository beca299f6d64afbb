"""The `progress=` argument."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ckpt.core.dtypes import Array
from ckpt.core.source import Advance, Chunk, Source, unobserved
from ckpt.edits.view import View

#: True draws a bar if stderr is a terminal. A callable gets the bytes done and their total.
Progress = bool | Callable[[int, int], object]


@contextmanager
def reporting(progress: Progress, label: str, total: int) -> Iterator[Advance]:
    """Give the job's `Advance`. Reports never overlap or go back, and end at the total."""
    if callable(progress):
        lock, done = threading.Lock(), 0

        def advance(count: int) -> None:
            nonlocal done
            with lock:
                done = min(total, done + count)
                progress(done, total)

        advance(0)
        yield advance
        if done < total:
            advance(total)
    elif progress and sys.stderr.isatty():
        with _bar(label, total) as draw:
            yield draw
    else:
        yield unobserved


@contextmanager
def _bar(label: str, total: int) -> Iterator[Advance]:
    from rich import progress as bars
    from rich.console import Console

    columns = (
        label,
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)


def total_bytes(source: Source) -> int:
    return sum(info.nbytes for info in source.infos().values())


class Metered(View):
    """Counts what is streamed from a source, so that writers need know nothing of progress."""

    def __init__(self, inner: Source, advance: Advance) -> None:
        super().__init__(inner)
        self._advance = advance

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        arrays, infos = self.inner.borrow(keys), self.infos()
        self._advance(sum(infos[key].nbytes for key in keys))
        return arrays

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        for start, array in self.inner.chunks(key, max_elements):
            yield start, array
            self._advance(array.nbytes)
