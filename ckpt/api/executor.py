"""The `executor=` argument: a job cut into tasks for any `concurrent.futures.Executor`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, as_completed, wait
from functools import partial
from typing import TypeVar

from ckpt.api.begin import Block, write_part
from ckpt.api.pickling import Shipped
from ckpt.api.progress import Progress, reporting, total_bytes
from ckpt.api.save import Destination
from ckpt.core.geometry import whole
from ckpt.core.source import CHUNK_BYTES, Advance, Source, batches, read_through
from ckpt.edits.crop import Windows
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.entries import Header
from ckpt.formats.bundle.parts.coordinator import Coordinator
from ckpt.formats.bundle.parts.part_writer import Part, Ticket
from ckpt.formats.bundle.shard_writer import Packer, planned_size
from ckpt.formats.bundle.slice_writer import slice_infos
from ckpt.formats.bundle.writer import stored_form

_Result = TypeVar("_Result")
#: A call for a worker, and how many bytes it gets done.
_Task = tuple[Callable[[], _Result], int]

_TASKS = 64
_MOST_TASK_BYTES = 1 << 30


def map_keys(
    executor: Executor,
    job: Callable[[Source, Sequence[str]], _Result],
    source: Source,
    advance: Advance,
) -> list[_Result]:
    """The job's results for runs of the source's keys, in order."""
    shipped, infos = Shipped.of(source), source.infos()
    tasks = [
        (partial(job, shipped, keys), sum(infos[key].nbytes for key in keys))
        for keys in batches(infos, source.order(), _task_bytes(source))
    ]
    return _run(executor, tasks, advance)


def write_with(executor: Executor, source: Source, target: Destination, progress: Progress) -> str:
    """Each task writes a shard. A tensor is read by one task, in one pass, if it fits a shard."""
    shipped, options = Shipped.of(source), target.options
    groups = _groups(source, options.max_shard_size)
    header = Header(metadata=source.about.metadata, structure=source.about.tree.to_json())
    coordinator = Coordinator(
        target.location, len(groups), header, overwrite=options.overwrite, durable=options.durable
    )
    try:
        tasks: list[_Task[Part | None]] = []
        unverified, unchecked = shipped.unverified(), dict[str, None]()
        for number, (blocks, size) in enumerate(groups):
            reader = shipped
            if source.about.checksummed and any(
                block.box.shape != block.full_shape for block in blocks
            ):
                reader = unverified  # or each slice would cost a pass over its whole tensor
                unchecked |= dict.fromkeys(block.key for block in blocks)
            tasks.append((partial(_write, coordinator.ticket, number, reader, blocks), size))
        tasks[:0] = [(partial(read_through, shipped, [key]), 0) for key in unchecked]
        with reporting(progress, "writing", total_bytes(source)) as advance:
            coordinator.commit(filter(None, _run(executor, tasks, advance)))
    finally:
        coordinator.abort()
    return target.path


def _task_bytes(source: Source) -> int:
    return min(max(total_bytes(source) // _TASKS, CHUNK_BYTES), _MOST_TASK_BYTES)


def _groups(source: Source, max_shard_size: int | None) -> list[tuple[list[Block], int]]:
    """The blocks and the size of each shard."""
    limit = min(_task_bytes(source), max_shard_size or _MOST_TASK_BYTES)
    packer, groups = Packer(limit), list[list[Block]]([[]])
    infos = source.infos()
    for key in source.order():
        info = infos[key]
        pieces = [(whole(info.shape), info)]
        if max_shard_size and info.nbytes > max_shard_size:
            form = stored_form(info, max_shard_size)
            if form.slices:
                pieces = list(zip(form.slices, slice_infos(form), strict=True))
        for box, piece in pieces:
            if packer.place(planned_size(piece)):
                groups.append([])
            groups[-1].append(Block(key, info.shape, box))
    return list(zip(groups, packer.sizes, strict=True))


def _write(ticket: Ticket, number: int, source: Source, blocks: Sequence[Block]) -> Part:
    named = {str(position): block for position, block in enumerate(blocks)}
    windows = Windows(source, {name: (block.key, block.box) for name, block in named.items()})
    return write_part(ticket, number, windows, named)


def _run(executor: Executor, tasks: Sequence[_Task[_Result]], advance: Advance) -> list[_Result]:
    if not isinstance(executor, Executor):
        hint = "; pass client.get_executor()" if hasattr(executor, "get_executor") else ""
        raise InvalidArgumentError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}{hint}"
        )
    sizes = {}
    try:
        for call, size in tasks:
            sizes[executor.submit(call)] = size
        for future in as_completed(sizes):
            future.result()
            advance(sizes[future])
    except BaseException as error:
        running = [future for future in sizes if not future.cancel()]
        if isinstance(error, Exception):  # so that none writes on after the clean-up
            wait(running)
        raise
    return [future.result() for future in sizes]
