"""What every road must do: a cell for each promise, and one for each option of any road.

All ranks of the road's group run a cell together, in one working folder.
"""

import os
import shutil
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ckpt
from ckpt.formats.bundle.reader import Bundle
from ckpt.fs.backends.local import LocalFileSystem, system
from ckpt.fs.resolving.resolve import resolve
from tests.saving.roads import NAME, ended, stored
from tests.support import FIXTURES, assert_same, assert_same_tree

PREFIX = f"run/{NAME}"
GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
W = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
STATE, OLD = {"w": W, "b": np.ones(3)}, {"w": np.zeros(2)}
PROMISES, OPTIONS = {}, {}


def promise(cell):
    PROMISES[cell.__name__] = cell
    return cell


def option(*names):
    return lambda cell: OPTIONS.update(dict.fromkeys(names or [cell.__name__], cell)) or cell


def cells_of(road):
    promises = PROMISES.keys() - road.lacks - ({"graph_of_run"} if not is_manager(road) else set())
    return sorted(promises | road.options)


def is_manager(road):
    return ckpt.CheckpointManager in road.calls


def run(road, name):
    """The cell holds, or its write is refused and changes no file of the destination."""
    trial, cell = Trial(road), PROMISES.get(name) or OPTIONS[name]
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # a warning is no way to keep a promise
        if name in road.refuses:
            with trial.refusal(ckpt.InvalidArgumentError, ckpt.UnimplementedError):
                cell(trial)
        else:
            cell(trial)


class Trial:
    def __init__(self, road):
        self.road, self.group = road, road.group

    def write(self, state=STATE, prefix=PREFIX, **options):
        self._before = self.first(files)
        return self.road.write(prefix, state, **options)

    def first(self, work):
        """Only the first rank works, while the others wait for its result."""
        return self.group.agree(lambda: None, lambda _: work())

    @contextmanager
    def refusal(self, *kinds, match=None):
        with pytest.raises(kinds, match=match):
            yield
        assert self.first(files) == self._before

    def steps(self, metrics, **options):
        """Save a step for each of the metrics, and give the manager."""
        with ckpt.CheckpointManager("run", durable=False, **options) as manager:
            for step, each in enumerate(metrics, 1):
                self.road.write(PREFIX, STATE, manager, step, metrics=each)
        return manager


def files():
    return {file: file.read_bytes() for file in Path("run").rglob("[!.]*") if file.is_file()}


def data_files():
    return list(Path("run").glob(f"{NAME}.data-*"))


@promise
def values(trial):
    assert trial.write() in (PREFIX, os.path.abspath(PREFIX), None)
    assert_same(ckpt.load(PREFIX), STATE)


@promise
def ties(trial):
    trial.write({"embed": W, "head": W, "copy": W.copy()})
    tree = ckpt.load_tree(PREFIX)
    assert tree["head"] is tree["embed"] is not tree["copy"]
    assert_same(tree["head"], W)
    assert sum(file.stat().st_size for file in data_files()) < 2.5 * W.nbytes


@promise
def tree(trial):
    state = {"net": {"w": W}, "betas": (0.9, 0.99), "names": ["a", None], "step": 7}
    trial.write(state)
    assert_same_tree(ckpt.load_tree(PREFIX), state)


@promise
def checkpoint(trial):
    """An open checkpoint brings its tree, its ties and its metadata."""
    state = {"net": {"w": W}, "tied": W, "betas": (0.9, 0.99)}
    trial.first(lambda: ckpt.save("source", state, metadata={"by": "me"}))
    with ckpt.open("source") as source:
        trial.write(source)
    assert_same_tree(tree := ckpt.load_tree(PREFIX), state)
    assert tree["tied"] is tree["net"]["w"] and ckpt.inspect(PREFIX).metadata == {"by": "me"}


@promise
def carried_graph(trial):
    with ckpt.open(FIXTURES / "tf/objects") as source:
        trial.write(source)
        assert GRAPH in source
        assert_same(ckpt.load(PREFIX), dict(source))


@promise
def graph_of_run(trial):
    trial.first(lambda: ckpt.CheckpointManager("run", object_graph=True).save(0, STATE))
    trial.write()
    assert GRAPH in ckpt.load(PREFIX)


def has_block_checksums(trial, **options):
    trial.write({"w": np.ones((4096, 1100), np.float32)}, **options)
    bundle = Bundle(resolve(PREFIX))
    found = {bool(sums.block_crcs) for _, sums in bundle.index.stored("w")}
    bundle.close()
    return found


@promise
def checksums_by_block(trial):
    assert has_block_checksums(trial) == {True}


@promise
def saved_model(trial):
    trial.first(lambda: shutil.copytree(FIXTURES / "models/saved_model", "run"))
    prefix = "run/variables/variables"
    trial.first(lambda: os.symlink("run/variables", "link"))
    for spelling in prefix, "link/variables":
        with trial.refusal(ckpt.InvalidArgumentError, match="could no longer load"):
            trial.write(prefix=spelling)
    if "format" in trial.road.options:
        with trial.refusal(ckpt.InvalidArgumentError, match="move saved_model.pb away"):
            trial.write(prefix=prefix, format="bundle")


@promise
def foreign_index(trial):
    trial.first(lambda: os.mkdir("run") or Path(f"{PREFIX}.index").write_text("a search index"))
    with trial.refusal(ckpt.FailedPreconditionError, match="not a checkpoint's index"):
        trial.write()


@promise
def part_of_bundle(trial):
    trial.first(lambda: ckpt.save(PREFIX, OLD))
    with trial.refusal(ckpt.InvalidArgumentError, match="one file of the bundle"):
        trial.write(prefix=f"{PREFIX}.data-00000-of-00001")


@promise
def suffix(trial):
    trial.write(prefix="run/m.npz")
    with np.load("run/m.npz") as saved:
        assert_same(dict(saved), STATE)


@promise
def file_of_that_name(trial):
    trial.first(lambda: ckpt.save(PREFIX, OLD, format="npz"))
    trial.write()
    with np.load(PREFIX) as saved:
        assert_same(dict(saved), STATE)


@promise
def dtype_that_a_bundle_lacks(trial):
    trial.first(lambda: ckpt.save(PREFIX, OLD))
    with trial.refusal(ckpt.InvalidArgumentError, match="float8_e8m0fnu"):
        trial.write(STATE | {"unheld": np.ones(4, ml_dtypes.float8_e8m0fnu)})


@promise
def call_order(trial):
    """An earlier background save that is slow still lands first."""
    earlier = []
    trial.first(lambda: earlier.append(ckpt.save_async(PREFIX, OLD, progress=dawdle)))
    trial.write()
    trial.first(lambda: earlier[0].result())
    assert_same(ckpt.load(PREFIX), STATE)


def dawdle(done, total):
    time.sleep(0.1)


@option()
def format(trial):
    trial.write(format="npz")
    assert ckpt.inspect(PREFIX).format == "npz"


@option()
def overwrite(trial):
    trial.first(lambda: ckpt.save(PREFIX, OLD))
    with trial.refusal(ckpt.AlreadyExistsError):
        trial.write(overwrite=False)
    trial.write(overwrite=True)
    assert_same(ckpt.load(PREFIX), STATE)


@option()
def durable(trial):
    for is_durable in False, True:
        synced = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(system, "fsync", synced.append)
            trial.write(durable=is_durable)
        assert bool(synced) == is_durable


@option()
def object_graph(trial):
    trial.write(object_graph=True)
    assert {GRAPH, "w/.ATTRIBUTES/VARIABLE_VALUE"} <= ckpt.load(PREFIX).keys()


@option()
def max_shard_size(trial):
    trial.write(max_shard_size=W.nbytes // 4)
    assert max(file.stat().st_size for file in data_files()) < W.nbytes // 2
    assert_same(ckpt.load(PREFIX), STATE)


@option()
def block_checksums(trial):
    assert has_block_checksums(trial, block_checksums=False) == {False}


@option()
def metadata(trial):
    trial.write(metadata={"by": "me"})
    assert ckpt.inspect(PREFIX).metadata == {"by": "me"}


@option()
def progress(trial):
    reports = []
    trial.write(progress=lambda done, total: reports.append((done, total)))
    assert reports[-1][0] == reports[-1][1] > 0


class Guarded(LocalFileSystem):
    def __init__(self, url, token):
        assert token == "dummy"

    def stat(self, path):
        return super().stat(path or ".")

    def sync(self, path):
        super().sync(path or ".")


@option("storage_options", "dst_storage_options")
def storage_options(trial):
    ckpt.fs.register("guarded", Guarded, replace=True)
    for name in sorted(trial.road.options & {"storage_options", "dst_storage_options"}):
        trial.write(prefix=f"guarded://{name}/{NAME}", **{name: {"token": "dummy"}})
        assert_same(ckpt.load(f"{name}/{NAME}"), STATE)


LARGE = {"frozen": np.ones((1024, 1024), np.float32), "w": W}


@option()
def base(trial):
    base = trial.write(LARGE, "run/base")
    trial.write(LARGE | {"w": W + 1}, base=base)
    assert ckpt.inspect(PREFIX).shared_bytes >= LARGE["frozen"].nbytes
    assert_same(ckpt.load(PREFIX), LARGE | {"w": W + 1})


@option()
def incremental(trial):
    if is_manager(trial.road):
        full_every(trial)
    else:
        trial.write(ckpt.save("source", LARGE), incremental=True)
    assert ckpt.inspect(PREFIX).shared_bytes >= LARGE["frozen"].nbytes


@option()
def full_every(trial):
    with ckpt.CheckpointManager("run", incremental=True, full_every=2) as manager:
        for step in range(3):
            trial.road.write(PREFIX, LARGE | {"w": W + step}, manager, step)
    shared = [ckpt.inspect(manager.path(step)).shared_bytes > 0 for step in range(3)]
    assert shared == [False, True, False]
    assert_same(ckpt.load(manager.path(1)), LARGE | {"w": W + 1})


@option()
def staging_dir(trial):
    """The step is safe in the staging folder, while the manager's own cannot be written."""
    trial.first(lambda: Path("away").touch())
    with (
        pytest.raises(ckpt.FailedPreconditionError),
        ckpt.CheckpointManager("away/run", staging_dir="stage") as manager,
    ):
        manager._store.writes_graph = False  # as after a first save, which looks at the folder
        trial.write(manager=manager)
    os.remove("away")
    assert manager.peek().staged == [1]
    assert_same(manager.load_tree()[1], STATE)
    manager.wait()


@option()
def if_busy(trial):
    """The save in flight is held up on the last rank alone."""
    is_background = trial.road.calls[1].__name__.endswith("async")
    for choice, kept in {"wait": [1, 2], "replace": [2], "skip": [1]}.items():
        with ckpt.CheckpointManager(choice) as manager, held_up(trial) as (stall, release):
            first = trial.road.behind(manager, 1, STATE, progress=stall)
            assert not first.done()
            if choice == "wait" or not is_background:
                threading.Timer(0.3, release).start()
            if choice == "skip" and not is_background:
                with pytest.raises(ckpt.InvalidArgumentError, match="blocking"):
                    trial.write(manager=manager, step=2, if_busy=choice)
            else:
                second = trial.write(manager=manager, step=2, if_busy=choice)
                assert (second is None) == (choice == "skip")
        assert manager.steps == kept
        assert isinstance(first.exception(), ckpt.AbortedError) == (choice == "replace")


@contextmanager
def held_up(trial):
    go = threading.Event()
    try:
        yield (lambda *_: trial.group.rank < trial.group.size - 1 or go.wait(60)), go.set
    finally:
        go.set()


@option("metrics", "keep_best", "best_metric", "best_mode")
def keep_best(trial):
    scores = [{"score": each} for each in (1, 5, 2, 3)]
    manager = trial.steps(scores, max_to_keep=1, keep_best=1, best_metric="score", best_mode="max")
    assert (manager.steps, manager.best, manager.metrics(2)) == ([2, 4], 2, {"score": 5})


@option("max_to_keep", "keep_every_n_steps", "name")
def keep_every_n_steps(trial):
    assert trial.steps([None] * 5, max_to_keep=2, keep_every_n_steps=2, name="s").steps == [2, 4, 5]
    assert Path("run/s-2.index").exists()


@option()
def keep_every_n_hours(trial):
    assert trial.steps([None] * 3, max_to_keep=1, keep_every_n_hours=1e-12).steps == [1, 2, 3]


@option()
def keep_finite(trial):
    bad = W.copy()
    bad[-1, -1] = np.nan  # on the last rank alone
    with ckpt.CheckpointManager("run", 1, keep_finite=1) as manager:
        for step, w in enumerate([W, bad, bad], 1):
            ended(trial.write({"w": w}, manager=manager, step=step))
    assert (manager.steps, manager.bad_steps) == ([1, 3], [3])


@option()
def group(trial):
    """Each rank saves in a group of its own, and so needs no other."""
    import torch.distributed as dist

    own = [dist.new_group([rank]) for rank in range(trial.group.size)][rank := trial.group.rank]
    trial.road.write(f"{rank}/{NAME}", {"n": ckpt.distributed.PerRank(rank)}, group=own)
    assert ckpt.load_tree(f"{rank}/{NAME}") == {"n": {"rank_0": rank}}


@option()
def partial(trial):
    with ckpt.Writer(PREFIX, partial=True) as writer:
        writer.add_slice("w", W[:8], full_shape=W.shape, start=(0, 0))
    with ckpt.open(PREFIX) as part:
        assert_same(part.read("w", np.s_[:8]), W[:8])


@option()
def num_shards(trial):
    trial.write(num_shards=2, max_shard_size=W.nbytes)
    assert len(data_files()) == 2


@option()
def executor(trial):
    class Counting(ThreadPoolExecutor):
        def submit(self, task):
            tasks.append(task)
            return super().submit(task)

    tasks = []
    with Counting() as pool:
        trial.write(executor=pool)
    assert tasks and ckpt.diff(PREFIX, stored(STATE)).equal


@option("dry_run", "on_plan")
def dry_run(trial):
    trial.write(dry_run=True, on_plan=(plans := []).append)
    assert not files() and {each.key for each in plans[0].tensors} == STATE.keys()


@option()
def like(trial):
    with trial.refusal(ckpt.FailedPreconditionError, match="would not be like"):
        trial.write(like=OLD)
    trial.write(like=STATE)


@option()
def allow_overflow(trial):
    with trial.refusal(ckpt.OutOfRangeError):
        trial.write({"w": W * 100}, cast="float16")
    with pytest.warns(RuntimeWarning):
        trial.write({"w": W * 100}, cast="float16", allow_overflow=True)
    assert np.isinf(ckpt.load(PREFIX)["w"][-1, -1])


@option()
def salvage(trial):
    source = ckpt.save("source", STATE, max_shard_size=W.nbytes)
    os.remove("source.data-00001-of-00002")
    with pytest.warns(UserWarning, match="lost 'b'"):
        trial.write(source, salvage=True)
    assert_same(ckpt.load(PREFIX), {"w": W})


@option()
def partition(trial):
    trial.write(partition={"w": 4})
    assert [len(each.info.slices) for each in ckpt.inspect(PREFIX).tensors] == [0, 4]


@option()
def unpartition(trial):
    trial.write(str(FIXTURES / "tf/sliced"), unpartition=True)
    assert not any(each.info.slices for each in ckpt.inspect(PREFIX).tensors)


@option()
def rename_map(trial):
    Path("names.json").write_text('{"w": "v"}')
    trial.write(rename_map="names.json")
    assert_same(ckpt.load(PREFIX), {"v": W, "b": STATE["b"]})


@option()
def overlay(trial):
    trial.write(overlay=stored({"w": W + 1}))
    assert_same(ckpt.load(PREFIX), STATE | {"w": W + 1})


@option()
def allow_new(trial):
    with trial.refusal(ckpt.InvalidArgumentError, match="replaces nothing"):
        trial.write(overlay=stored({"v": W + 1}))
    trial.write(overlay=stored({"v": W + 1}), allow_new=True)
    assert_same(ckpt.load(PREFIX), STATE | {"v": W + 1})


@option("ties")
def overlay_ties(trial):
    trial.write({"w": W, "v": W}, overlay=stored({"w": W + 1}), ties="keep")
    assert_same(ckpt.load(PREFIX), {"w": W + 1, "v": W + 1})


def _edit(name, value, state, expected):
    def cell(trial):
        trial.write(state, **{name: value})
        assert_same(ckpt.load(PREFIX), expected)

    OPTIONS[name] = cell


_edit("subtree", "net", {"net": STATE, "step": 1}, STATE)
_edit("include", "w", STATE, {"w": W})
_edit("exclude", "b", STATE, {"w": W})
_edit("rename", {"w": "v"}, {"w": W}, {"v": W})
_edit("cast", "float64", {"w": W}, {"w": W.astype(np.float64)})
_edit("transpose", {"w": (1, 0)}, {"w": W}, {"w": W.T})
_edit("strip_optimizer", True, {"w": W, "w/Adam": W + 1, "w/Adam_1": W + 2}, {"w": W})
_edit("use_ema", True, {"w": W, "w/ExponentialMovingAverage": W + 1}, {"w": W + 1})
_edit("strip_suffixes", True, {"w/.ATTRIBUTES/VARIABLE_VALUE": W}, {"w": W})
_edit("skip_unsupported", True, {"w": W, "unheld": np.ones(4, ml_dtypes.float8_e8m0fnu)}, {"w": W})


def _as_when_opened(name, source):
    def cell(trial):
        trial.write(str(source), **{name: True})
        assert_same(written := ckpt.load(PREFIX), ckpt.load(source, **{name: True}))
        with pytest.raises(AssertionError):
            assert_same(written, ckpt.load(source))

    OPTIONS[name] = cell


_as_when_opened("dequantize", FIXTURES / "models/m.tflite")
_as_when_opened("constants", FIXTURES / "models/saved_model")
_as_when_opened("parts", FIXTURES / "models/saved_model")


@option()
def lora(trial):
    factors = {"fc.lora_A.weight": np.ones((1, 3), "f4"), "fc.lora_B.weight": np.ones((2, 1), "f4")}
    ckpt.save("adapter/adapter_model.safetensors", factors)
    Path("adapter/adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 2}')
    trial.write(ckpt.save("source", {"fc.weight": np.ones((2, 3), "f4")}), lora="adapter")
    assert_same(ckpt.load(PREFIX), {"fc.weight": np.full((2, 3), 3, "f4")})


@option()
def real_names(trial):
    source = FIXTURES / "models/saved_model"
    names = {each.real_name or each.name for each in ckpt.inspect(source).tensors} - {GRAPH}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of its constants and its graph, which are left out
        trial.write(str(source), real_names=True, strip_suffixes=True)
    assert ckpt.load(PREFIX).keys() == names
