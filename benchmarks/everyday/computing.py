"""Mapping, casting, averaging, comparing and measuring, beside safetensors and PyTorch."""

import os
from functools import partial

import ml_dtypes
import numpy as np

import ckpt
from benchmarks import workloads
from benchmarks.harness import OURS, Race, Target

PEER = "safetensors and PyTorch"


def _write(path, tensors, dtype="float32", step=0, checksums=True):
    """A later `step` moves every value a little, as training does."""
    noise = np.random.default_rng(step)
    moved = {
        key: (value - 0.5 + 0.01 * noise.random(value.shape, np.float32)).astype(dtype)
        for key, value in tensors.items()
    }
    ckpt.save(path, moved, durable=False, block_checksums=checksums)
    os.sync()
    return path


def _load_file(path):
    from safetensors.torch import load_file

    return load_file(path)


def _ready(job, *arguments, **named):
    import torch  # noqa: F401

    return partial(job, *arguments, **named)


def _race(title, ours, theirs, times, before_each=None, peer=PEER):
    contenders = {OURS: partial(_ready, *ours), peer: partial(_ready, *theirs)}
    return Race(title, contenders, [Target([peer], 1 / times)], before_each)


def _as_torch(path, mmap=True):
    return ckpt.as_torch(ckpt.load(path, mmap=mmap))


def mapping(folder, options):
    tensors = workloads.large()
    plain = _write(folder / "plain.safetensors", tensors, checksums=False)
    yield _race("Map a large file as torch tensors", (_as_torch, plain), (_load_file, plain), 0.8)
    summed = _write(folder / "summed.safetensors", tensors)
    copying = _as_torch, summed, False
    yield _race(
        "Map it with checksums", (_as_torch, summed), copying, 4, peer="ckpt's copying load"
    )


def _restore(path, state):
    ckpt.restore(path, state, cast=True)


def _copy_in(path, state):
    for key, tensor in _load_file(path).items():
        state[key].copy_(tensor)


def _into_float32(job, path):
    return partial(job, path, {key: each.float() for key, each in _load_file(path).items()})


def restoring(folder, options):
    for size, tensors, times in ("large", workloads.large, 0.8), ("many", workloads.small, 1.5):
        path = _write(folder / f"{size}.safetensors", tensors(), ml_dtypes.bfloat16)
        jobs = {OURS: _restore, PEER: _copy_in}
        contenders = {name: partial(_into_float32, job, path) for name, job in jobs.items()}
        yield Race(f"Restore {size} bfloat16 into float32", contenders, [Target([PEER], 1 / times)])


def _convert(src, dst, dtype):
    ckpt.convert(src, dst, cast=dtype, durable=False)


def _convert_by_hand(src, dst, dtype):
    import torch
    from safetensors.torch import save_file

    save_file({key: each.to(getattr(torch, dtype)) for key, each in _load_file(src).items()}, dst)


def _delete(path):
    path.unlink(missing_ok=True)
    os.sync()


def converting(folder, options):
    paths = _write(folder / "m.safetensors", workloads.large()), folder / "out.safetensors"
    for dtype in "float16", "bfloat16":
        ours, theirs = (_convert, *paths, dtype), (_convert_by_hand, *paths, dtype)
        yield _race(f"Convert large to {dtype}", ours, theirs, 1.2, partial(_delete, paths[1]))


def _average(srcs, dst):
    ckpt.average(srcs, dst, durable=False)


def _average_by_hand(srcs, dst):
    from safetensors.torch import save_file

    first, *others = map(_load_file, srcs)
    means = {}
    for key, tensor in first.items():
        total = tensor.float()
        for other in others:
            total += other[key]
        means[key] = total.div_(len(srcs)).to(tensor.dtype)
    save_file(means, dst)


def _diff_by_hand(a, b):
    """The figures of a `Difference`, in float32."""
    theirs, found = _load_file(b), {}
    for key, tensor in _load_file(a).items():
        x, y = tensor.float(), theirs[key].float()
        norms = x.norm(), y.norm()
        gap = x.sub_(y).abs_()
        found[key] = *norms, gap.count_nonzero(), gap.max(), gap.norm(), gap.div_(y.abs_()).max()
    return found


def _statistics(path):
    return ckpt.inspect(path, stats=True)


def _statistics_by_hand(path):
    """The figures of `Statistics` in float32, but for the histogram."""
    found = {}
    for key, tensor in _load_file(path).items():
        x = tensor.float()
        found[key] = x.aminmax(), x.mean(), x.std(), x.count_nonzero(), x.isfinite().all()
    return found


def measuring(folder, options):
    tensors, out = workloads.large(), folder / "out.safetensors"
    steps = [
        _write(folder / f"{step}.safetensors", tensors, ml_dtypes.bfloat16, step)
        for step in range(3)
    ]
    for srcs in steps[:2], steps:
        ours, theirs = (_average, srcs, out), (_average_by_hand, srcs, out)
        title = f"Average {len(srcs)} large bfloat16"
        yield _race(title, ours, theirs, 2, partial(_delete, out))
    yield _race("Diff large bfloat16", (ckpt.diff, *steps[:2]), (_diff_by_hand, *steps[:2]), 4)
    many = _write(folder / "many.safetensors", workloads.small())
    for size, path, times in ("large bfloat16", steps[0], 4), ("many", many, 1.5):
        yield _race(
            f"Statistics of {size}", (_statistics, path), (_statistics_by_hand, path), times
        )


def small_calls(folder, options):
    """What each call costs beside its work."""
    tensors, out = workloads.many(16, 1 << 14), folder / "out.safetensors"
    a, b = (_write(folder / f"{step}.safetensors", tensors, step=step) for step in range(2))
    narrow = _write(folder / "narrow.safetensors", tensors, ml_dtypes.bfloat16)
    jobs = {
        "Map": ((_ready, _as_torch, a), (_ready, _load_file, a)),
        "Restore and cast": ((_into_float32, _restore, narrow), (_into_float32, _copy_in, narrow)),
        "Convert": [(_ready, job, a, out, "bfloat16") for job in (_convert, _convert_by_hand)],
        "Average": [(_ready, job, [a, b], out) for job in (_average, _average_by_hand)],
        "Diff": [(_ready, job, a, b) for job in (ckpt.diff, _diff_by_hand)],
        "Statistics of": [(_ready, job, a) for job in (_statistics, _statistics_by_hand)],
    }
    for title, (ours, theirs) in jobs.items():
        contenders = {OURS: partial(*ours), PEER: partial(*theirs)}
        target = Target([PEER], 1, extra=0.002)
        yield Race(f"{title} 1 MB", contenders, [target], partial(out.unlink, missing_ok=True))


BENCHMARKS = {
    "mapping": mapping,
    "restoring": restoring,
    "converting": converting,
    "measuring": measuring,
    "small_computations": small_calls,
}
