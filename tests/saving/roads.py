"""Every way to write a checkpoint, each as one function of a prefix, a state and its options."""

import inspect
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import ckpt
from ckpt.core.group import Group
from ckpt.frameworks.state import flatten_state

#: A manager names its own steps, so every road writes to the prefix that its step 1 has.
NAME = "ckpt-1"
BUNDLE_ONLY = {"suffix", "file_of_that_name", "format"}
ONE_PROCESS_ONLY = BUNDLE_ONLY | {"max_shard_size", "object_graph", "graph_of_run", "staging_dir"}
_SOURCES = itertools.count()


@dataclass
class Road:
    write: Callable
    #: The public calls whose keyword arguments are the road's options.
    calls: list
    #: The cells that must raise. Any other must hold.
    refuses: set = field(default_factory=set)
    #: The promises that its input cannot ask for, such as a tree, of a call that takes no tree.
    lacks: set = field(default_factory=set)
    group: Group = field(default_factory=Group)
    #: For a manager's road: starts a background save by the same ranks.
    behind: Callable | None = None

    @property
    def options(self):
        return {name for call in self.calls for name in keywords(call)}


def keywords(call):
    parameters = inspect.signature(call).parameters.values()
    return {each.name for each in parameters if each.default is not each.empty}


def ended(result):
    return result if isinstance(result, str | None) else result.result()


def by_path(save, share=lambda state: state, **fields):
    def write(prefix, state, **options):
        return ended(save(prefix, share(state), **options))

    return Road(write, [save], **fields)


def by_manager(save, save_async, share=lambda state: state, **fields):
    """`manager` and `step` are for the cells that save several steps, and wait for none."""

    def write(prefix, state, manager=None, step=1, **options):
        if manager:
            return save(manager, step, share(state), **options)
        own = {name: options.pop(name) for name in keywords(save) & options.keys()}
        with ckpt.CheckpointManager(prefix.rpartition("/")[0], **options) as manager:
            return ended(save(manager, step, share(state), **own))

    def behind(manager, step, state, **options):
        return save_async(manager, step, share(state), **options)

    lacks = {"saved_model", "foreign_index", "part_of_bundle", "suffix", "file_of_that_name"}
    return Road(write, [ckpt.CheckpointManager, save], lacks=lacks, behind=behind, **fields)


def stored(state):
    """The state as a checkpoint, for the roads that take one."""
    if isinstance(state, ckpt.Checkpoint | str):
        return state
    format = "safetensors" if "unheld" in state else "bundle"
    return ckpt.save(f"source-{next(_SOURCES)}", state, format=format, durable=False)


def by_convert(prefix, state, **options):
    return ckpt.convert(stored(state), prefix, **{"overwrite": True} | options)


def by_executor(prefix, state, **options):
    with ThreadPoolExecutor(2) as pool:
        return by_convert(prefix, state, **{"executor": pool} | options)


def add_all(writer, state):
    leaves = state if isinstance(state, ckpt.Checkpoint) else flatten_state(state)[0]
    for key, value in leaves.items():
        writer.add(key, value)


def by_writer(prefix, state, **options):
    with ckpt.Writer(prefix, **options) as writer:
        add_all(writer, state)


def by_plan(prefix, state, **options):
    with ckpt.distributed.begin(prefix, 1, **options) as plan:
        with plan.writer(0) as writer:
            add_all(writer, state)
        return plan.commit()


def by_merge(prefix, state, **options):
    where = {"storage_options": options.get("storage_options")}
    scheme = "".join(prefix.partition("://")[:2]) if "://" in prefix else ""
    part = ckpt.save(f"{scheme}parts/{NAME}", state, format="bundle", durable=False, **where)
    return ckpt.merge([part], prefix, **options)


def with_leaves(change):
    """The state with its float32 matrices changed, and tied ones still tied."""

    def share(state, made=None):
        made = {} if made is None else made
        if type(state) is dict:
            return {name: share(value, made) for name, value in state.items()}
        if isinstance(state, np.ndarray) and state.ndim == 2 and state.dtype == np.float32:
            return (
                made[id(state)] if id(state) in made else made.setdefault(id(state), change(state))
            )
        return state

    return share


def one_process():
    manager, by_tensor = ckpt.CheckpointManager, {"ties", "tree", "checkpoint"}
    return {
        "save": by_path(ckpt.save),
        "save_async": by_path(ckpt.save_async),
        "manager.save": by_manager(manager.save, manager.save_async),
        "manager.save_async": by_manager(manager.save_async, manager.save_async),
        "convert": Road(by_convert, [ckpt.convert]),
        "convert(executor)": Road(by_executor, [ckpt.convert], {"incremental", *BUNDLE_ONLY}),
        "Writer": Road(by_writer, [ckpt.Writer], BUNDLE_ONLY, by_tensor),
        "begin": Road(by_plan, [ckpt.distributed.begin], BUNDLE_ONLY, by_tensor),
        "merge": Road(by_merge, [ckpt.merge], BUNDLE_ONLY),
    }


def dask():
    import dask.array as da

    share = with_leaves(partial(da.from_array, chunks=(2048, -1), name=False))
    return {"dask.save": by_path(ckpt.distributed.dask.save, share, refuses=BUNDLE_ONLY)}


def torch_ranks():
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    from ckpt.frameworks.groups.torch import TorchGroup

    mesh, calls = init_device_mesh("cpu", (dist.get_world_size(),)), ckpt.distributed.torch
    share = with_leaves(
        lambda array: distribute_tensor(torch.tensor(array), mesh, [Shard(0)], src_data_rank=None)
    )
    many = {"group": (group := TorchGroup(None))}
    many["refuses"] = ONE_PROCESS_ONLY if group.size > 1 else set()
    return {
        "save": by_path(calls.save, share, **many),
        "save_async": by_path(calls.save_async, share, **many),
        "save_step": by_manager(calls.save_step, calls.save_step_async, share, **many),
        "save_step_async": by_manager(calls.save_step_async, calls.save_step_async, share, **many),
    }


def jax_processes():
    import jax

    from ckpt.frameworks.groups.jax import JaxGroup

    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    split = with_leaves(lambda x: jax.make_array_from_callback(x.shape, rows, x.__getitem__))
    calls, manager = ckpt.distributed.jax, ckpt.CheckpointManager
    many = {"group": JaxGroup(), "refuses": ONE_PROCESS_ONLY}
    roads = {
        "split: save": by_path(ckpt.save, split, **many),
        "split: save_async": by_path(ckpt.save_async, split, **many),
        "split: manager.save": by_manager(manager.save, manager.save_async, split, **many),
        "split: manager.save_async": by_manager(
            manager.save_async, manager.save_async, split, **many
        ),
    }
    for road in roads.values():  # an open checkpoint is not split
        road.lacks = road.lacks | {"checkpoint", "carried_graph"}
    return roads | {
        "save": by_path(calls.save, **many),
        "save_step": by_manager(calls.save_step, calls.save_step_async, **many),
        "save_step_async": by_manager(calls.save_step_async, calls.save_step_async, **many),
    }
