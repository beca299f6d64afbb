"""Whole training states: JAX's sharded arrays beside Orbax, long lists, and many small tensors."""

import math
import os
import shutil
from functools import partial
from multiprocessing import get_context

import numpy as np

import ckpt
from benchmarks import peers, workloads
from benchmarks.harness import OURS, Race, Target

_SHAPE = (2048, 4096)  # 32 MiB


def _sharding(*axes):
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("devices",))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))


def _by_rows(count):
    rows, random = _sharding("devices"), np.random.default_rng(0)
    import jax

    tree = {f"w{n}": jax.device_put(random.random(_SHAPE, "f4"), rows) for n in range(count)}
    return jax.block_until_ready(tree)


def _by_columns(count):
    columns = _sharding(None, "devices")
    import jax

    return {f"w{n}": jax.ShapeDtypeStruct(_SHAPE, "f4", sharding=columns) for n in range(count)}


def _save_ours(folder, count):
    tree = _by_rows(count)
    ckpt.save(folder / "warm", {"w": tree["w0"][:4]}, durable=False)
    return partial(ckpt.save, folder / "m", tree, durable=False)


def _orbax():
    import orbax.checkpoint as ocp

    return ocp.StandardCheckpointer()


def _save_orbax(folder, count):
    tree, checkpointer = _by_rows(count), _orbax()

    def save(name="orbax", tree=tree):
        checkpointer.save(folder / name, tree)
        checkpointer.wait_until_finished()

    save("warm-orbax", {"w": tree["w0"][:4]})
    return save


def _write_both(folder, count):
    _save_ours(folder, count)()
    _save_orbax(folder, count)()


def _restore(name, folder, count):
    like = _by_columns(count)
    import jax

    if name == OURS:
        peers.import_ckpt()
        return lambda: jax.block_until_ready(ckpt.load_tree(folder / "m", like=like))
    checkpointer = _orbax()
    return lambda: jax.block_until_ready(checkpointer.restore(folder / "orbax", like))


def _clear(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def jax_states(folder, options):
    count = math.ceil(32 * options.scale)
    size, targets, folder = f"{count * 32} MiB", [Target(["Orbax"], 1 / 1.5)], folder / "jax"
    savers = {
        OURS: partial(_save_ours, folder, count),
        "Orbax": partial(_save_orbax, folder, count),
    }
    title = f"Save {size} from 4 JAX devices, durable=False"
    yield Race(title, savers, targets, partial(_clear, folder), megabytes=count * 70)
    _clear(folder)
    with get_context("spawn").Pool(1) as pool:  # JAX's threads would not survive a later fork
        pool.apply(_write_both, (folder, count))
    loaders = {name: partial(_restore, name, folder, count) for name in savers}
    yield Race(f"Restore {size} saved by rows onto columns", loaders, targets, megabytes=count * 70)


def _round_trip(folder, kind):
    state = {"order": kind(range(50_000)), "step": 1}

    def work():
        ckpt.restore(ckpt.save(folder / "m", state), state)

    work()
    return work


def long_list(folder, options):
    kinds = {OURS: list, "as an array": np.array}
    contenders = {name: partial(_round_trip, folder, kind) for name, kind in kinds.items()}
    title = "Save and restore a list of 50,000 ints"
    yield Race(title, contenders, [Target(["as an array"], 2)], megabytes=10)


def _restore_small(folder):
    return peers.restore_ckpt(folder, workloads.many(50_000))


def restore_small(folder, options):
    ckpt.save(folder / "m", workloads.many(50_000), durable=False)
    contenders = {OURS: partial(_restore_small, folder), "load": partial(peers.load_ckpt, folder)}
    yield Race("Restore 50,000 tensors of 1 KB", contenders, [Target(["load"], 2)], megabytes=200)
