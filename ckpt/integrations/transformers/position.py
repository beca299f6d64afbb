"""`Position`: where a `Trainer` is in its data, and the way back there.

The trainer's own resume skips batches by their count, with other random numbers than the run had.
That changes what a sampler, a collator or a loader's workers draw. So the generators are noted as
an epoch starts and before the last batches, and a resume fetches those batches again.
"""

from __future__ import annotations

import json
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash

from ckpt.frameworks.groups.torch import TorchGroup
from ckpt.frameworks.random_state import RandomState

#: accelerate fetches one batch ahead, so the last batch was made during the fetch before its own.
_FETCHES = 2
_PARTS = "base_dataloader", "sampler", "batch_sampler", "dataset", "collate_fn", "data_collator"
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


@dataclass
class Position:
    """One rank's. All fields are plain values and arrays."""

    epoch: int = 0
    #: How many batches the epoch has given.
    batches: int = 0
    #: Whether the trainer has done what it does at an epoch's end, such as an evaluation.
    has_ended: bool = False
    #: The generators as the epoch started, and before each of the last fetches.
    at_start: dict[str, Any] | None = None
    at_fetches: list[Any] = field(default_factory=list)
    #: A digest of the last batch.
    last_batch: str = ""


class Generators:
    """The global generators, and each that a loader or a part of it has as an attribute."""

    def __init__(self, loader: Any) -> None:
        self._owners = dict(_parts_of(loader, "loader"))
        #: The generators that their owners make on first use, and that were made for them here.
        self._made = set[str]()

    def states(self) -> dict[str, Any]:
        own = {
            f"{path}.{name}": _state_of(each)
            for path, owner in self._owners.items()
            for name, each in getattr(owner, "__dict__", {}).items()
            if isinstance(each, _GENERATORS) and not isinstance(each, random.SystemRandom)
        }
        return {"global": RandomState().state_dict(), "own": own}

    def set_states(self, states: Any, *, own_only: bool = False) -> None:
        if not own_only:
            RandomState().load_state_dict(states["global"])
        for key in {*states["own"], *self._made}:
            path, _, name = key.rpartition(".")
            if (owner := self._owners.get(path)) is None:
                continue
            if (state := states["own"].get(key)) is None:  # its first use was still to come
                setattr(owner, name, None)
                continue
            if getattr(owner, name, None) is None:
                self._made.add(key)
                if hasattr(owner, "create_rng"):  # transformers' collators replace any other
                    owner.create_rng()
            setattr(owner, name, _with_state(getattr(owner, name, None), state))


def _state_of(generator: Any) -> Any:
    """All but PyTorch's are JSON, which is one value in a step."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate())
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return json.dumps(state, default=np.ndarray.tolist)


def _with_state(generator: Any, state: Any) -> Any:
    """The same generator, or a new one for None."""
    if isinstance(state, torch.Tensor):
        return (generator or torch.Generator()).set_state(state)
    if isinstance(state := json.loads(state), list):
        (generator := generator or random.Random()).setstate((state[0], tuple(state[1]), state[2]))
    elif "has_gauss" in state:
        (generator := generator or np.random.RandomState()).set_state(state)
    else:
        generator = generator or np.random.Generator(getattr(np.random, state["bit_generator"])())
        generator.bit_generator.state = state
    return generator


def _parts_of(owner: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, owner
    for name in _PARTS if path.count(".") < len(_PARTS) else ():
        if (part := getattr(owner, name, None)) is not None:
            yield from _parts_of(part, f"{path}.{name}")


class FollowedLoader:
    """A loader for one epoch, which starts from a `Position` and keeps that up to date."""

    def __init__(self, loader: Any, position: Position) -> None:
        self._loader, self._position = loader, position
        self._last: list[Any] | None = None
        self.generators = Generators(loader)
        #: The trainer's way to skip batches of a loader.
        self.skipping: Callable[[Any, int], Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        position = self._position
        batches = self._replayed() if position.at_start else None
        while True:
            before = self.generators.states()
            position.at_start = position.at_start or before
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
        position, now = self._position, self.generators.states()
        quick = max(position.batches - _FETCHES - 1, 0)
        for skipped in (quick, 0) if quick and getattr(self, "num_workers", 0) else (quick,):
            batches, last = self._fetched_again(skipped)
            if TorchGroup(None).agree(lambda: last == position.last_batch, all):  # noqa: B023
                break
        else:
            logging.getLogger("ckpt").warning(
                "the run goes on after batch %d of its epoch, but that batch is not what it was: "
                "the data has changed, or is drawn with a generator that is not saved",
                position.batches,
            )
        self.generators.set_states(now)
        return batches

    def _fetched_again(self, skipped: int) -> tuple[Iterator[Any], str]:
        position, last = self._position, None
        self.generators.set_states(position.at_start)
        batches = self._after(skipped)
        for left in range(position.batches - skipped, 0, -1):
            if left <= len(position.at_fetches):
                self.generators.set_states(position.at_fetches[-left])
            last = next(batches, None)
        return batches, digest_of_tensors(list(_tensors_in(last)))

    def _after(self, count: int) -> Iterator[Any]:
        loader = self.skipping(self._loader, count) if self.skipping and count else self._loader
        batches: Iterator[Any] = iter(loader)
        return batches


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


def digest_of_tensors(tensors: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        values = tensor.detach().cpu().flatten()
        if values.stride() != (1,):
            values = values.clone(memory_format=torch.contiguous_format)
        digest.update(values.view(torch.uint8).numpy())
    return digest.hexdigest()
