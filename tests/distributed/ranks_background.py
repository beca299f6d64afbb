"""The checks of background saves, which four ranks run as a part of ranks.py."""

import signal
import threading
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import ckpt
from ckpt.distributed.torch import restore, restore_step, save_async, save_step, save_step_async


def _state(mesh, value):
    table = distribute_tensor(torch.full((40, 8), float(value)), mesh, [Shard(0)])
    return {"table": table, "tied": table, "plain": torch.full((20_000,), value), "step": value}


def _assert_holds(path, value):
    saved = ckpt.load(path)
    assert len(saved) == 4 and all((array == value).all() for array in saved.values())


@contextmanager
def _stalled(rank):
    """Gives a `progress` that holds up one rank's write until the block ends."""
    go = threading.Event()
    try:
        yield lambda done, total: dist.get_rank() != rank or go.wait(60)
    finally:
        go.set()


class BackgroundChecks:
    def background_saves_beside_collectives(self):
        state, futures = _state(self.line, 0), []
        for step in range(1, 7):
            state["table"].to_local().fill_(step)
            state["plain"].fill_(step)
            state["step"] = step
            futures.append(save_async(self.folder / f"behind-{step % 3}", state))
            assert not futures[-1].cancel()
            for _ in range(5):
                dist.all_reduce(total := torch.ones(100))
                assert (total == 4).all()
        state["table"].to_local().zero_()
        for step, future in list(enumerate(futures, 1))[3:]:
            _assert_holds(future.result(), step)
        assert ckpt.inspect(futures[-1].result()).tensors[-1].tied_to == "table"
        save_async(url := f"{self.url}/behind", state, storage_options=self.options).result()
        restore(url, restored := _state(self.line, 9), storage_options=self.options)
        assert restored["step"] == 6

    def a_background_save_of_a_subgroup(self):
        group = dist.new_group([1, 3])
        if self.rank in (1, 3):
            state = {"own": ckpt.distributed.PerRank(self.rank)}
            path = save_async(self.folder / "pair-behind", state, group).result()
            assert ckpt.load_tree(path) == {"own": {"rank_0": 1, "rank_1": 3}}

    def skipping_and_replacing(self):
        with ckpt.CheckpointManager(self.folder / "busy", None) as manager:
            with _stalled(2) as stall:
                first = save_step_async(manager, 1, _state(self.line, 1), progress=stall)
                assert save_step_async(manager, 2, _state(self.line, 2), if_busy="skip") is None
                assert manager.peek().saving == 1
                queued = save_step_async(manager, 3, _state(self.line, 3), if_busy="replace")
                save_step_async(manager, 4, _state(self.line, 4), if_busy="replace")
            for future in first, queued:
                with pytest.raises(ckpt.AbortedError, match="gave way"):
                    future.result()
            manager.wait()
            assert save_step_async(manager, 5, _state(self.line, 5), if_busy="skip")
            for step in range(6, 16):  # each is caught at whatever point it has reached
                save_step_async(manager, step, _state(self.line, step), if_busy="replace")
        assert manager.steps[0] == 4 and manager.latest == 15
        for step in manager.steps:
            _assert_holds(manager.path(step), step)

    def background_errors_reach_every_rank(self):
        manager, state = ckpt.CheckpointManager(self.folder / "failing"), _state(self.line, 1)
        with pytest.raises(ckpt.InvalidArgumentError, match="not an array"):
            save_step_async(manager, 1, state | ({"odd": object()} if self.rank == 2 else {}))
        save_step_async(manager, 1, state, progress=lambda done, total: 1 / (self.rank != 3))
        with pytest.raises(ZeroDivisionError if self.rank == 3 else ckpt.AbortedError):
            save_step_async(manager, 2, state)
        _assert_holds(save_step_async(manager, 3, state).result(), 1)
        assert manager.steps == [3]
        stage = self.folder / f"stage-{self.rank}"
        with pytest.raises(ckpt.UnimplementedError, match="without staging_dir"):
            save_step_async(ckpt.CheckpointManager(self.folder / "far", staging_dir=stage), 1, {})

    def a_bad_call_costs_no_save_in_flight(self):
        odd = {"odd": object()} if self.rank == 2 else {}
        with ckpt.CheckpointManager(self.folder / "bad-call") as manager, _stalled(1) as stall:
            save_step_async(manager, 1, _state(self.line, 1), progress=stall)
            for save in save_step, save_step_async:
                with pytest.raises(ckpt.InvalidArgumentError, match="not an array"):
                    save(manager, 2, _state(self.line, 2) | odd, if_busy="replace")
        assert manager.steps == [1]

    def bad_and_incremental_steps_in_the_background(self):
        frozen = distribute_tensor(torch.rand(4000, 1000), self.line, [Shard(0)])
        manager = ckpt.CheckpointManager(self.folder / "nan", 1, keep_finite=1, incremental=True)
        for step, save in enumerate([save_step_async, save_step_async, save_step], 1):
            state = _state(self.line, step) | {"frozen": frozen, "best": float("inf")}
            if step > 1 and self.rank == 3:
                state["table"].to_local()[0, 0] = torch.nan
            save(manager, step, state)
        assert (manager.steps, manager.bad_steps) == ([1, 3], [3])
        assert ckpt.inspect(manager.path(3)).shared_bytes >= 16e6
        assert restore_step(manager, state, 1) == 1 and (state["table"].to_local() == 1).all()

    def a_signal_replaces_the_save_in_flight(self):
        manager = ckpt.CheckpointManager(self.folder / "signalled")
        with ckpt.Preemption([signal.SIGUSR1]) as preemption, _stalled(1) as stall:
            stale = save_step_async(manager, 1, _state(self.line, 1), progress=stall)
            if self.rank == 2:
                signal.raise_signal(signal.SIGUSR1)
            assert preemption.requested(2)
            save_step_async(manager, 2, _state(self.line, 2), if_busy="skip")
        assert isinstance(stale.exception(), ckpt.AbortedError) and manager.steps == [2]
