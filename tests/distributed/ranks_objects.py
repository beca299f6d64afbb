"""The checks of objects and of values per rank, which the ranks run as a part of ranks.py."""

import random
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt
from ckpt.distributed import PerRank
from ckpt.distributed.torch import restore, save, save_async, save_step_async
from ckpt.frameworks import ddp


class Job:
    """Under FSDP2 if there is a mesh, and else under DDP."""

    def __init__(self, seed, mesh=None):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 2))
        if mesh:  # FSDP2 leaves each rank its own statistics, so here they stand still
            model[1].eval()
        self.model = fully_shard(model, mesh=mesh) if mesh else DistributedDataParallel(model)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        data = torch.arange(200.0).reshape(40, 5).sin() + dist.get_rank()
        torch.manual_seed(seed + dist.get_rank())
        self.loader = StatefulDataLoader(data, 4, shuffle=True, generator=torch.Generator())
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.state |= {"scheduler": self.scheduler, "loader": PerRank(self.loader)}
        self.state |= {"rng": ckpt.RandomState()}
        self._batches = None

    def train(self, steps):
        """Gives the losses."""
        self._batches, losses = self._batches or iter(self.loader), []
        for _ in range(steps):
            (loss := self.model(next(self._batches)).square().mean()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            losses.append(loss.item())
        return losses


class _Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("average", torch.zeros(2))

    def forward(self, inputs):
        self.average = (self.average + inputs.mean(0)) / 2
        return self.norm(inputs)


def _own(seed):
    rank = dist.get_rank()
    values = {"seen": seed + rank, "buffer": torch.full((rank + 1,), seed), "log": [seed] * seed}
    nested = PerRank({"rng": ckpt.RandomState(), "name": f"{seed} {rank}"})
    return {name: PerRank(value) for name, value in values.items()} | {"nested": [nested]}


def _assert_own(state, seed):
    rank = dist.get_rank()
    assert (state["seen"].value, state["log"].value) == (seed + rank, [seed] * seed)
    assert state["buffer"].value.tolist() == [seed] * (rank + 1)
    assert state["nested"][0].value["name"] == f"{seed} {rank}"


def _warns_on(rank, message):
    return pytest.warns(RuntimeWarning, match=message) if dist.get_rank() == rank else nullcontext()


class ObjectChecks:
    def objects_under_ddp_and_fsdp(self):
        for name, mesh in ("job-ddp", None), ("job-fsdp", self.line):
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                (job := Job(0, mesh)).train(2)
                statistics = job.model.state_dict()[f"{'' if mesh else 'module.'}1.running_mean"]
                statistics = statistics.clone()
                future = save_async(self.folder / name, job.state)
                expected = job.train(3)
                fresh = Job(1, mesh)
                assert restore(future.result(), fresh.state).ok
                assert fresh.train(3) == expected
            saved = ckpt.load(self.folder / name)["model/1.running_mean"]
            assert (saved == statistics.numpy()).all() == (self.rank == 0 or bool(mesh))
        wrapped, fresh = Job(2).model, Job(3).model
        restore(save(self.folder / "wrapped", wrapped.state_dict()), fresh)
        assert torch.equal(fresh.module[0].weight, wrapped.module[0].weight)

    def optimizers_that_ranks_share_out(self):
        def build(seed, kind):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 2))
            if kind == "zero":
                optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
                return {"model": DistributedDataParallel(model), "optimizer": optimizer}
            parameters = [*fully_shard(model, mesh=self.line).parameters()]
            optimizer = getattr(torch.optim, kind)(parameters[:: -1 if seed else 1])
            return {"model": model, "optimizer": optimizer}

        def train(state):
            state["optimizer"].zero_grad()
            (loss := state["model"](torch.ones(2, 5) * self.rank).sin().sum()).backward()
            state["optimizer"].step()
            return loss.item()

        def by_dcp(path, state):
            model, optimizer = get_state_dict(state["model"], state["optimizer"])
            dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=path)
            return path

        cases = ("zero", save, "cpu"), ("NAdam", save, "cpu"), ("AdamW", by_dcp, "meta")
        for kind, write, device in cases:
            train(old := build(0, kind))
            path = write(self.folder / f"shared-out-{kind}", old)
            with torch.device(device):
                new = build(1, kind)
            assert restore(path, new).ok
            assert [train(new) for _ in range(3)] == [train(old) for _ in range(3)], kind
        with pytest.raises(ckpt.InvalidArgumentError, match="other ranks hold"):
            ckpt.save(self.folder / "a-part", build(0, "zero"))

    def values_per_rank(self):
        random.seed(self.rank)
        path, expected = save(self.folder / "own", _own(3)), random.random()
        buffer = (state := _own(1))["buffer"].value
        assert restore(path, state).ok and random.random() == expected
        _assert_own(state, 3)
        assert state["buffer"].value is buffer
        assert ckpt.load_tree(path)["seen"] == {f"rank_{rank}": 3 + rank for rank in range(4)}
        restore(path, state := _own(1), exclude="seen/*")
        assert (state["seen"].value, len(state["log"].value)) == (1 + self.rank, 3)

    def unequal_replicas(self):
        is_last, folder = self.rank == 3, self.folder / "unequal"
        table = torch.zeros(5_000_000)
        table[-1] = is_last
        rows = DTensor.from_local(torch.ones(2) * is_last, self.grid, [Replicate(), Shard(0)])
        unequal = {"table": table, "turned": table.view(1000, -1).T, "rows": rows}
        unequal |= {"loss": is_last / 2, "late": [0] * 50_000 + [int(is_last)]}
        unequal |= {"name": f"{is_last}", "best": 0.5 if is_last else None}
        unequal |= {"log": [1] * is_last, "counts": Counter([f"{is_last}"])}
        unequal |= {"running_mean": torch.ones(2) * is_last}
        for name, value in unequal.items():
            for call in save, lambda *arguments: save_async(*arguments).result():
                with pytest.raises(ckpt.InvalidArgumentError, match=f"differ in '{name}'.*PerRank"):
                    call(folder / "m", {"same": torch.ones(3), name: value})
        assert not folder.exists()
        stages = [torch.ones(1) if rank == self.rank else None for rank in range(4)]
        same = {"nan": torch.tensor(torch.nan), "empty": torch.ones(0, 2), "stages": stages}
        path = save(folder / "m", same | {"by_rank": {self.rank: self.rank}})
        assert ckpt.load_tree(path)["by_rank"] == {rank: rank for rank in range(4)}

    def buffers_that_ddp_broadcasts(self):
        def trained(wrap):
            torch.manual_seed(0)
            wrapped = wrap(model := _Averaging())
            wrapped(torch.rand(4, 2) + self.rank).sum().backward()
            return model, wrapped

        model, wrapped = trained(DistributedDataParallel)
        own = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        for state in wrapped, model, wrapped.state_dict(), {"part": model.norm}:
            if state is model:  # as if this were the first save of the process
                ddp._wrappers.cache_clear()
            saved = ckpt.load(save(self.folder / "buffers", state))
            means = [mean for key, mean in saved.items() if key.endswith("running_mean")]
            assert (means[0] == own["norm.running_mean"].numpy()).all() == (self.rank == 0)
        manager = ckpt.CheckpointManager(self.folder / "assigned")
        for step in range(3):  # the loop replaces a buffer while the save compares it
            save_step_async(manager, step, {"model": model})
            wrapped(torch.rand(4, 2) + self.rank).sum().backward()
        del wrapped
        manager.wait()
        apart = partial(DistributedDataParallel, broadcast_buffers=False)
        for wrap in apart, partial(fully_shard, mesh=self.line):
            model, wrapped = trained(wrap)
            with pytest.raises(ckpt.InvalidArgumentError, match=r"'average', 'norm\.running_mean'"):
                save(self.folder / "apart", wrapped)
            buffers, state = dict(model.named_buffers()), model.state_dict()
            state |= {name: PerRank(buffer) for name, buffer in buffers.items()}
            path, average = save(self.folder / "apart", state), model.average.clone()
            model.average.zero_()
            assert restore(path, state).ok and model.average.equal(average)


class ResizedChecks:
    def a_tie_on_one_rank_stops_all(self):
        path = save(self.folder / "untied", {"a": torch.ones(2), "b": torch.full((2,), 2.0)})
        state = {"a": torch.zeros(2), "b": torch.zeros(2)}
        if dist.get_rank() == 1:
            state["b"] = state["a"]
        with pytest.raises(ckpt.InvalidArgumentError, match="share memory"):
            restore(path, state)
        assert not state["a"].any()

    def objects_that_four_saved(self):
        for name, mesh in ("job-ddp", self.line), ("job-fsdp", self.line), ("job-fsdp", None):
            job = Job(1, mesh)
            with pytest.raises(ckpt.InvalidArgumentError, match="saved 'loader'\\. "):
                restore(self.folder / name, job.state)
            assert restore(self.folder / name, job.state, exclude="loader/rank_3/*").ok
            moment = job.optimizer.state_dict()["state"][0]["exp_avg"]
            moment = moment.full_tensor() if mesh else moment
            saved = ckpt.load(self.folder / name)["optimizer/state/0/exp_avg"]
            assert (moment.numpy() == saved).all() and job.scheduler.last_epoch == 2
            job.train(1)

    def values_of_more_and_fewer_ranks(self):
        rank, pair = dist.get_rank(), dist.new_group([0, 1])
        state = _own(1)
        with pytest.raises(ckpt.InvalidArgumentError, match="seen/rank_3"):
            restore(self.folder / "own", state)
        _assert_own(state, 1)
        left = restore(self.folder / "own", state, strict=False).unexpected
        assert left and all("/rank_3" in name for name in left)
        _assert_own(state, 3)
        if rank < 2:
            save(self.folder / "own-2", _own(5), pair)
        dist.barrier()
        state = _own(1)
        with pytest.raises(ckpt.InvalidArgumentError, match="seen/rank_2"):
            restore(self.folder / "own-2", state)
        _assert_own(state, 1)
        assert "seen/rank_2" in restore(self.folder / "own-2", state, strict=False).missing
        _assert_own(state, 5 if rank < 2 else 1)
        report = restore(self.folder / "own-2", state, exclude="*/rank_2*")
        assert ("seen/rank_2" in report.skipped) == (rank == 2)

        random.seed(rank)
        if rank == 0:
            ckpt.save(self.folder / "own-1", {"rng": ckpt.RandomState()})
        dist.barrier()
        first, second = random.random(), random.Random(rank)
        assert restore(self.folder / "own-1", {"rng": ckpt.RandomState()}).ok
        assert random.random() == (first if rank == 0 else [second.random(), second.random()][1])
