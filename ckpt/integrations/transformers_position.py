"""`Position`: where a `Trainer` is in its data, and the way back there.

The trainer's own resume skips batches by their count, with other random numbers than the run had.
That changes what a sampler, a collator or a loader's workers draw. So the generators are noted as
an epoch starts and before the last batches, and a resume fetches those batches again.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from ckpt.frameworks.groups.torch import TorchGroup
from ckpt.frameworks.random_state import RandomState

#: accelerate fetches one batch ahead, so the last batch was made during the fetch before its own.
_FETCHES = 2


@dataclass
class Position:
    """One rank's. All fields are plain values and arrays."""

    epoch: int = 0
    #: How many batches the epoch has given.
    batches: int = 0
    #: Whether the trainer has done what it does at an epoch's end, such as an evaluation.
    has_ended: bool = False
    #: The global generators and the loader's own, as the epoch started.
    at_start: list[Any] = field(default_factory=list)
    #: The global generators before each of the last fetches.
    at_fetches: list[Any] = field(default_factory=list)
    #: A digest of the last batch.
    last_batch: str = ""


class FollowedLoader:
    """A loader for one epoch, which starts from a `Position` and keeps that up to date."""

    def __init__(self, loader: Any, position: Position) -> None:
        self._loader, self._position = loader, position
        self._last: list[Any] | None = None
        #: The trainer's way to skip batches of a loader.
        self.skipping: Callable[[Any, int], Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        position = self._position
        if position.at_start:
            batches = self._replayed()
        else:
            own = [each.get_state() for each in self._generators()]
            position.at_start = [RandomState().state_dict(), *own]
            batches = None
        while True:
            before = RandomState().state_dict()
            batches = batches or self._after(position.batches)
            if (batch := next(batches, self)) is self:
                return
            position.batches, self._last = position.batches + 1, list(_tensors_in(batch))
            position.at_fetches = [*position.at_fetches, before][-_FETCHES:]
            yield batch

    def note_last_batch(self) -> None:
        if self._last is not None:
            self._position.last_batch = digest_of_tensors(self._last)

    def _replayed(self) -> Iterator[Any]:
        """Skipping is quick, but a worker's generators go on from all its earlier batches."""
        position, now = self._position, RandomState().state_dict()
        quick = max(position.batches - _FETCHES - 1, 0)
        for skipped in (quick, 0) if quick and getattr(self, "num_workers", 0) else (quick,):
            batches, last = self._fetched_again(skipped)
            if TorchGroup(None).agree(lambda: last == position.last_batch, all):  # noqa: B023
                break
        else:
            logging.getLogger("ckpt").warning(
                "the run goes on after batch %d of its epoch, but that batch is not what it was: "
                "the data has changed, or is drawn with other generators than the global ones",
                position.batches,
            )
        RandomState().load_state_dict(now)
        return batches

    def _fetched_again(self, skipped: int) -> tuple[Iterator[Any], str]:
        position, last = self._position, None
        RandomState().load_state_dict(position.at_start[0])
        for generator, state in zip(self._generators(), position.at_start[1:], strict=False):
            generator.set_state(state)
        batches = self._after(skipped)
        for left in range(position.batches - skipped, 0, -1):
            if left <= len(position.at_fetches):
                RandomState().load_state_dict(position.at_fetches[-left])
            last = next(batches, None)
        return batches, digest_of_tensors(list(_tensors_in(last)))

    def _after(self, count: int) -> Iterator[Any]:
        loader = self.skipping(self._loader, count) if self.skipping and count else self._loader
        batches: Iterator[Any] = iter(loader)
        return batches

    def _generators(self) -> list[Any]:
        found = (getattr(self, name, None) for name in ("generator", "synchronized_generator"))
        return [each for each in found if isinstance(each, torch.Generator)]


def start_persistent_workers(loader: Any) -> None:
    """Such a loader draws a seed only on its first pass, which an unbroken run has behind it."""
    if getattr(loader, "persistent_workers", False):
        now = RandomState().state_dict()
        iter(getattr(loader, "base_dataloader", loader))
        RandomState().load_state_dict(now)


def _tensors_in(batch: object) -> Iterator[Any]:
    if isinstance(batch, torch.Tensor) and batch.layout == torch.strided:
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for each in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors_in(each)


def digest_of_tensors(tensors: list[Any]) -> str:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy())
    return digest.hexdigest()
