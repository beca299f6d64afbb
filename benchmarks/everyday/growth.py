"""Each public call at a usual size and at ten times that, which may take 15 times as long.

A job takes an empty folder and a size, prepares, and returns what to time.
"""

import contextlib
import io
import pickle
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import ckpt
from benchmarks.harness import OURS, Race, Target

_FORMATS = ["m", "m.safetensors", "m.npz", "m.pt", "m.h5", "m.msgpack"]


def _keys(count, form="layers.{}.w"):
    return [form.format(number) for number in range(count)]


def _tensors(count, form="layers.{}.w", shape=(4, 4)):
    return {key: np.ones(shape, np.float32) for key in _keys(count, form)}


def _saved(path, tensors, **options):
    ckpt.save(path, tensors, durable=False, **options)
    return path


def _refused(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except (ckpt.Error, AssertionError):
        return
    raise AssertionError("the call was to fail")


def _command(*arguments):
    from ckpt_cli.main import main

    with (
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        main(list(map(str, arguments)))


def _on_file(call, folder, count, name="m", **options):
    """`call` gets a saved checkpoint's path, a path to write, and the keys."""
    path = _saved(
        folder / name, {"model": _tensors(count)} if options else _tensors(count), **options
    )
    keys = _keys(count, "model/layers.{}.w" if options else "layers.{}.w")
    return partial(call, path, folder / "out", keys)


def _edited(edit, path, out, keys):
    with ckpt.open(path) as checkpoint:
        _saved(out, edit(checkpoint, keys), format="bundle")


def _each(keys, setting):
    return dict.fromkeys(keys, setting)


def _others(keys):
    return [key.replace("layers", "blocks") for key in keys]


def _renames(keys):
    return dict(zip(keys, _others(keys), strict=True))


def _state(keys, shape=(4, 4)):
    return {key: np.ones(shape, np.float32) for key in keys}


_convert = partial(ckpt.convert, durable=False)

_EDITS = {
    "select by keys": lambda c, keys: c.select(keys),
    "select by a glob each": lambda c, keys: c.select([key[:-1] + "*" for key in keys]),
    "exclude by keys": lambda c, keys: c.select(exclude=keys[1:]),
    "exclude absent keys": lambda c, keys: c.select(exclude=_keys(len(keys), "head.{}.bias")),
    "rename": lambda c, keys: c.rename(_renames(keys)),
    "cast": lambda c, keys: c.cast(_each(keys, "float16")),
    "transpose": lambda c, keys: c.transpose(_each(keys, (1, 0))),
    "partition": lambda c, keys: c.partition(_each(keys, 2)),
    "replace by arrays": lambda c, keys: c.replace(_state(keys)),
    "replace by functions": lambda c, keys: c.replace(_each(keys, np.negative)),
    "overlay": lambda c, keys: c | _state(_others(keys)),
    "reshape": lambda c, keys: c.reshape(_each(keys, -1)),
    "concat": lambda c, keys: c.concat(keys, "all", axis=1),
    "stack, unstack": lambda c, keys: c.stack(keys, "all", 1).unstack("all", _others(keys), 1),
    "take": lambda c, keys: c.take(keys, [1, 0, -1]),
    "pickle": lambda c, keys: pickle.loads(pickle.dumps(c.rename(_renames(keys)))),
    "read each": lambda c, keys: {key: c.read(key, 0) for key in keys if key in c},
    "get absent keys": lambda c, keys: c if not any(map(c.get, _others(keys))) else None,
}

_CALLS = {
    "load with keys": lambda path, out, keys: ckpt.load(path, include=keys, rename=_renames(keys)),
    "load with casts": lambda path, out, keys: ckpt.load(path, cast=_each(keys, "float16")),
    "load_tree": lambda path, out, keys: ckpt.load_tree(path, exclude=keys[1:]),
    "load an absent key": lambda path, out, keys: _refused(ckpt.load, path, include="layer.7.x"),
    "inspect": lambda path, out, keys: ckpt.inspect(path, include=keys, stats=True),
    "verify": lambda path, out, keys: ckpt.verify(path, include=keys, finite=True),
    "diff": lambda path, out, keys: str(ckpt.diff(path, path, include=keys)),
    "diff other keys": lambda path, out, keys: str(
        ckpt.diff(path, _saved(out, _state(_others(keys))))
    ),
    "average": lambda path, out, keys: ckpt.average([path, path], out, include=keys, durable=False),
    "join": lambda path, out, keys: _saved(out, ckpt.join([path, path], _each(keys, (1, 2)))),
    "convert with rules": lambda path, out, keys: _convert(
        path,
        out,
        rename=_renames(keys),
        cast=_each(_others(keys), "float16"),
        transpose=_each(keys, (1, 0)),
        partition=_each(keys, 2),
    ),
    "convert with excludes": lambda path, out, keys: _convert(path, out, exclude=keys[1:]),
    "convert with an overlay": lambda path, out, keys: _convert(
        path,
        out,
        overlay=_saved(
            out.with_name("over"),
            _state([*keys[:1], *(f"heads.{n}.bias_of_a_new_kind" for n in range(len(keys)))]),
        ),
    ),
    "convert, colliding": lambda path, out, keys: _refused(
        _convert, path, out, rename=lambda key: "x"
    ),
    "command inspect": lambda path, out, keys: _command("inspect", path, "--stats"),
    "command diff": lambda path, out, keys: _command(
        "diff", path, _saved(out, _state(_others(keys)))
    ),
    "command convert": lambda path, out, keys: _command("convert", path, out, "--dry-run"),
    "compat list": lambda path, out, keys: ckpt.compat.train.list_variables(path),
    "compat get_tensor": lambda path, out, keys: list(
        map(ckpt.compat.train.load_checkpoint(path).get_tensor, keys)
    ),
    "restore_v2": lambda path, out, keys: ckpt.ops.restore_v2(
        str(path), keys, [""] * len(keys), ["float32"] * len(keys)
    ),
}

_RESTORES = {
    "restore": lambda path, out, keys: ckpt.restore(path, _state(keys), include=keys),
    "restore renamed": lambda path, out, keys: ckpt.restore(
        path, _state(_others(keys)), rename=_renames(keys)
    ),
    "restore other keys": lambda path, out, keys: _refused(
        ckpt.restore, path, _state(_others(keys))
    ),
    "restore other keys, lenient": lambda path, out, keys: str(
        ckpt.restore(path, _state([keys[0], *_others(keys)]), strict=False)
    ),
    "restore other shapes": lambda path, out, keys: _refused(ckpt.restore, path, _state(keys, 3)),
}


def _chain(edit, folder, count):
    """As many edits as `count`, among a fixed number of tensors."""
    path = _saved(folder / "m", _tensors(300))

    def work():
        checkpoint = ckpt.open(path)
        for number in range(count):
            checkpoint = edit(checkpoint, f"layers.{number % 300}.w")
        with pickle.loads(pickle.dumps(checkpoint)) as copy:
            _saved(folder / "out", copy)

    return work


_LINKS = {
    "rename": lambda c, key: c.rename({key: "x"}).rename({"x": key}),
    "cast": lambda c, key: c.cast({key: "float64"}),
    "transpose": lambda c, key: c.transpose({key: (1, 0)}),
    "replace": lambda c, key: c.replace({key: np.negative}),
    "regroup one": lambda c, key: (
        c.split("layers.0.w", ["a", "b"])
        .concat(["a", "b"], "layers.0.w")
        .transpose({"layers.0.w": (1, 0)})
    ),
}


def _cut(edit, name, folder, count):
    """As many parts as `count`, of a tensor of 80 MB."""
    path = _saved(folder / "m", {"w": np.ones((20_000_000 // count, count), np.float32)})

    def work():
        with ckpt.open(path) as checkpoint:
            view = edit(checkpoint, count)
            return _saved(folder / name, view) if name else [view[key] for key in view]

    return work


def _unstack(checkpoint, count):
    return checkpoint.unstack("w", "part_{}", axis=1)


def _run(call, folder, count):
    """`call` gets a manager that has kept `count` steps."""
    manager = ckpt.CheckpointManager(folder, None, durable=False)
    for step in range(count):
        manager.save(step, _tensors(2), metrics={"loss": 1 / (1 + step)})
    return partial(call, manager, folder)


_QUERIES = {
    "open and restore": lambda manager, folder: ckpt.CheckpointManager(folder, None).restore(
        _tensors(2)
    ),
    "metrics of each step": lambda manager, folder: [
        manager.metrics(step) for step in manager.steps
    ],
    "path of each step": lambda manager, folder: [manager.path(step) for step in manager.steps],
    "best": lambda manager, folder: (manager.best, manager.bad_steps),
    "add metrics to each step": lambda manager, folder: [
        manager.add_metrics(step, {"score": 1}) for step in manager.steps
    ],
    "one more save": lambda manager, folder: manager.save(10**6, _tensors(2), metrics={"loss": 0}),
    "drop all but two": lambda manager, folder: ckpt.CheckpointManager(
        folder, 1, keep_best=1, durable=False
    ).save(10**6, _tensors(2), metrics={"loss": 2}),
    "history": lambda manager, folder: ckpt.history(folder).to_html(),
    "verify": lambda manager, folder: ckpt.verify(folder),
    "command inspect": lambda manager, folder: _command("inspect", folder),
}


def _training(call, folder, count):
    """`call` gets a path and a PyTorch model with its optimizer, both saved there."""
    import torch

    # PyTorch's own `load_state_dict` is quadratic in the children of one module.
    model = torch.nn.ModuleList(
        torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(40)))
        for _ in range(count // 40)
    )
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    state["optimizer"].step()
    return partial(call, _saved(folder / "m", state), state)


_TRAINING = {
    "save": lambda path, state: _saved(path, state),
    "restore": ckpt.restore,
    "restore a part": lambda path, state: ckpt.restore(path, state, exclude="model/*1.weight"),
    "restore by keys": lambda path, state: ckpt.restore(
        path, state, exclude=[f"model/{key}" for key in state["model"].state_dict()][1:]
    ),
    "convert to DCP": lambda path, state: _convert(path, path.with_name("out"), format="dcp"),
    "convert with renames": lambda path, state: _convert(
        path, path.with_name("out.pt"), rename=[("weight", "w")]
    ),
    "strip": lambda path, state: _convert(path, path.with_name("out"), strip_optimizer=True),
}


def _objects(folder, count):
    train = ckpt.compat.train
    root = train.Checkpoint(layers=[ckpt.Variable(np.ones(2)) for _ in range(count)])
    return lambda: root.read(root.write(str(folder / "m"))).assert_consumed()


def _slices(folder, count):
    variable = ckpt.PartitionedVariable(np.ones((count, 4), np.float32), count)
    return lambda: ckpt.restore(_saved(folder / "m", {"w": variable}), {"w": variable})


def _writer(folder, count):
    def work():
        with ckpt.Writer(folder / "m", durable=False) as writer:
            for key, array in _tensors(count).items():
                writer.add(key, array)

    return work


def _shards(name, folder, count):
    """A tensor in each shard."""
    return lambda: ckpt.load(_saved(folder / name, _tensors(count), max_shard_size=64))


def _merged(folder, count):
    parts = [_saved(folder / f"part{n}", _state([f"w{n}"])) for n in range(count)]
    return partial(ckpt.merge, parts, folder / "m", durable=False)


def _averaged(folder, count):
    parts = [_saved(folder / f"part{n}", _tensors(2)) for n in range(count)]
    return partial(ckpt.average, parts, folder / "m", durable=False)


def _nested(name, folder, count):
    """Many containers, with an optimizer's state and an averaged copy, through one format."""
    model = {f"block_{n}": {"w": np.ones(2), "sizes": [1, None]} for n in range(count)}
    state = {"model": model, "ema": model, "opt_state": {"mu": model, "nu": model, "count": 1}}

    def work():
        path = _saved(folder / name, state)
        ckpt.inspect(path)
        ckpt.load_tree(path)
        ckpt.restore(path, state, exclude=[f"model/{block}/w" for block in model], strict=False)

    return work


def _jobs():
    """Each job's title, its usual size, and the job."""
    for title, edit in _EDITS.items():
        yield f"Edit: {title}", 1000, partial(_on_file, partial(_edited, edit))
        yield (
            f"Edit with an object graph: {title}",
            600,
            partial(_on_file, partial(_edited, edit), object_graph=True),
        )
    for title, call in (_CALLS | _RESTORES).items():
        yield f"Call: {title}", 500, partial(_on_file, call)
    for title, edit in _LINKS.items():
        yield f"Chain: {title}", 30, partial(_chain, edit)
    for name in ["", *_FORMATS]:
        yield f"Cut: unstack to {name or 'arrays'}", 100, partial(_cut, _unstack, name)
    yield "Cut: partition", 100, partial(_cut, lambda c, n: c.partition({"w": (n, 1)}), "out")
    for title, call in _QUERIES.items():
        yield f"Manager: {title}", 50, partial(_run, call)
    for title, call in _TRAINING.items():
        yield f"PyTorch: {title}", 200, partial(_training, call)
    for name in _FORMATS:
        yield f"Nested state: {name}", 50, partial(_nested, name)
    for name in _FORMATS[:2]:
        yield f"Files: shards of {name}", 50, partial(_shards, name)
    yield "Files: merge", 50, _merged
    yield "Files: average", 50, _averaged
    yield "Call: Writer", 1000, _writer
    yield "Variables: tf.train.Checkpoint", 500, _objects
    yield "Variables: slices", 500, _slices


def _prepared(title, folder, scale):
    """The contender's own process looks the job up, as a lambda does not pickle."""
    warnings.simplefilter("ignore")
    size, job = next((size, job) for each, size, job in _jobs() if each == title)
    return job(Path(tempfile.mkdtemp(dir=folder)), size * scale)


def growth(folder, options):
    for title, size, _ in _jobs():
        prepare = partial(_prepared, title, folder)
        contenders = {OURS: partial(prepare, 10), "a tenth": partial(prepare, 1)}
        yield Race(f"{title}, {10 * size:,}", contenders, [Target(["a tenth"], 15)], megabytes=300)


BENCHMARKS = {"growth": growth}
