"""Steps with NaN or infinity, and metrics that come later."""

import math
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ckpt
from ckpt import CheckpointManager
from ckpt.core.computing.casts import is_finite
from ckpt.core.dtypes import BY_NAME
from tests.manager.helpers import files, listing, python, state
from tests.robustness.places import Model
from tests.support import FIXTURES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def manager_of(folder, keep=1, **options):
    return CheckpointManager(folder, keep, durable=False, **options)


def weights(value):
    return {"w": np.array([0, value], np.float32), "best_so_far": math.inf}


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_bad_steps_are_saved_and_marked_and_evict_no_finite_one(tmp_path, method, caplog):
    for step, (value, loss) in enumerate([(1, 1), (1, 1), (1, 1), (1, math.nan), (math.inf, 1)]):
        with manager_of(tmp_path, 2, keep_finite=2) as manager:
            getattr(manager, method)(step, weights(value), metrics={"loss": loss})
    assert (manager.steps, manager.bad_steps) == ([1, 2, 3, 4], [3, 4])
    assert manager.metrics(4) == {"loss": 1}
    assert caplog.messages == ["step 4 has NaN or infinity in 'w'"]
    with pytest.warns(RuntimeWarning, match="step 4 .* has NaN or infinity .* step 3 is used"):
        assert manager.load_tree()[0] == 3
    manager.save(5, weights(1))
    assert manager.steps == [2, 4, 5]
    assert all(step.metrics.keys() <= {"loss"} for step in ckpt.history(tmp_path).steps)


def test_a_step_whose_marks_are_damaged_does_not_pass_for_finite(tmp_path):
    manager = manager_of(tmp_path)
    manager.save(0, weights(1))
    manager.save(1, weights(math.nan))
    (tmp_path / "ckpt-1.metrics").write_text("{")
    with pytest.warns(RuntimeWarning, match="step 0 is used"):
        assert manager.load_tree()[0] == 0
    with pytest.warns(RuntimeWarning, match="its step stays"):
        manager.save(2, weights(math.nan))
    assert manager.steps == [0, 1, 2]


NAN, INF = math.nan, math.inf


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(
    ("run", "kept", "resumed"),
    [
        pytest.param([(1, 1, 1), *[(NAN, NAN, NAN)] * 3], [0, 3], 0, id="diverged"),
        pytest.param([(1, 1, None), *[(NAN, NAN, None)] * 3], [0, 3], 0, id="no metrics"),
        pytest.param([(1, 1, None), *[(1, NAN, None)] * 3], [0, 3], 0, id="one value"),
        pytest.param([(1, 1, 1), *[(NAN, NAN, 0)] * 3], [0, 3], 0, id="a loss of 0"),
        pytest.param([(1, 1, 1), (1, INF, 9), *[(1, NAN, NAN)] * 2], [0, 3], 0, id="in part"),
        pytest.param([(1, 1, 1), (1, INF, 9)], [0, 1], 0, id="before the loss shows it"),
        pytest.param([(1, 1, 1), *[(1, 1, NAN)] * 3], [3], 3, id="only a metric"),
        pytest.param([(1, 1, 1), *[(1, -INF, NAN)] * 3], [3], 3, id="a mask"),
        pytest.param([(NAN, NAN, 1)] * 4, [3], 3, id="a placeholder"),
        pytest.param([(1, NAN, NAN)] * 4, [3], 3, id="a placeholder and no score yet"),
        pytest.param([(1, 1, 1), *[(1, NAN, 1)] * 3], [0, 2, 3], 3, id="past losses"),
    ],
)
def test_by_default_a_run_resumes_from_before_it_diverged(tmp_path, staged, run, kept, resumed):
    staging = tmp_path / "staging" if staged else None
    with manager_of(tmp_path / "run", staging_dir=staging) as manager:
        for step, (*values, loss) in enumerate(run):
            metrics = None if loss is None else {"loss": loss}
            manager.save_async(step, {"w": np.float32(values)}, metrics=metrics)
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            assert manager.restore({"w": np.zeros(2, np.float32)}) == resumed
    assert (manager.steps, len(told)) == (kept, len(kept) > 1)
    assert manager.load_tree(kept[-1])[0] == kept[-1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "complex64"])
@pytest.mark.parametrize("size", [1, 300, 1_500_000])
def test_one_nan_is_found_among_tensors_of_any_size(tmp_path, dtype, size):
    tensors = {f"w{at}": np.ones(at, ["float16", "float64"][at % 2]) for at in range(50)}
    manager, tensors["w20"] = manager_of(tmp_path, 2), np.ones(size, BY_NAME[dtype].dtype)
    manager.save(1, tensors)
    tensors["w20"][-1] = NAN
    manager.save(2, tensors)
    assert manager.bad_steps == [2]


def test_an_incremental_step_knows_the_flaws_of_what_it_shares(tmp_path):
    manager = manager_of(tmp_path, None, incremental=True)
    a, b = np.ones(1000), np.ones(3 << 20)
    values = [(1, 1), (NAN, 1), (NAN, 1), (1, 1), (1, NAN), (2, NAN), (2, 2), (2, NAN)]
    for step, (a[-1], b[-1]) in enumerate(values):
        manager.save(min(step, 6), {"a": a, "b": b})
        if step == 4:
            manager = manager_of(tmp_path, None, incremental=True)
    assert manager.bad_steps == [1, 2, 4, 5, 6]


def test_a_run_that_has_only_diverged_steps_is_not_resumed_unasked(tmp_path):
    manager = manager_of(tmp_path, 2)
    for step in [1, 2]:
        manager.save(step, {"w": np.full(2, NAN)}, metrics={"loss": NAN})
    with pytest.raises(ckpt.FailedPreconditionError, match="pass step=2"):
        manager.load_tree()


def test_a_step_with_a_nan_in_part_of_a_tensor_stays_if_it_scores_best(tmp_path):
    manager = manager_of(tmp_path, keep_best=1)
    for step, (value, loss) in enumerate(
        [(1, 5), (NAN, 4), (NAN, 1), (NAN, 2), (NAN, 3), (NAN, 4)]
    ):
        manager.save(step, weights(value), metrics={"loss": loss})
    assert (manager.steps, manager.best) == ([0, 2, 4, 5], 0)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("spoil", "resumed"),
    [
        (lambda job: job["losses"].fill_(NAN), 3),
        (lambda job: job["model"].running_mean.fill_(INF), 1),
        (lambda job: job["model"].weight.data[:1].fill_(-INF), 1),
        (lambda job: job["critic"]["w"].fill_(NAN), 1),
    ],
    ids=["beside the module", "a buffer", "a weight", "another model"],
)
def test_a_live_module_says_which_tensors_matter(torch, tmp_path, spoil, resumed):
    job = {
        "model": torch.nn.BatchNorm1d(4),
        "losses": torch.ones(9),
        "critic": {"w": torch.ones(2)},
    }
    manager = manager_of(tmp_path)
    manager.save(1, job, metrics={"val": 1})
    spoil(job)
    for step in [2, 3]:
        manager.save(step, job, metrics={"val": NAN})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert manager.restore(job) == resumed


@pytest.mark.heavy
def test_a_pytorch_job_that_explodes_resumes_with_finite_weights(torch, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    job = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 30, momentum=0.9)}
    finite = []
    with manager_of(tmp_path) as manager:
        for step in range(20):
            loss = (model(torch.randn(16, 8)) - 1).square().mean()
            model.zero_grad()
            loss.backward()
            job["optimizer"].step()
            manager.save_async(step, job, metrics={"loss": loss.item()})
            finite += [step] * all(each.isfinite().all() for each in model.parameters())
    with pytest.warns(RuntimeWarning, match="NaN or infinity"):
        assert manager.restore(job) == finite[-1] < 15


def test_a_step_that_was_never_checked_takes_no_finite_ones_place(tmp_path):
    for step, value in enumerate([1, math.nan]):
        with manager_of(tmp_path, 5).writing(step) as path:
            ckpt.save(path, weights(value))
    manager = manager_of(tmp_path, keep_finite=1)
    manager.save(2, weights(math.nan))
    assert manager.steps == [0, 1, 2]
    manager.save(3, weights(1))
    assert manager.steps == [3]


def test_a_step_that_others_write_is_checked_too(tmp_path):
    manager = manager_of(tmp_path, keep_finite=1)
    for step, value in [(0, 1), (1, 1), (1, math.nan), (2, math.nan)]:
        with manager.writing(step) as path:
            ckpt.save(path, weights(value))
        if (step, value) == (1, 1):
            assert manager.steps == [1]
            manager.save(0, weights(1))
    assert (manager.steps, manager.bad_steps) == ([0, 2], [2])


def test_a_step_with_bad_tensors_is_the_best_only_for_want_of_another(tmp_path):
    manager = manager_of(tmp_path, 5, keep_finite=1)
    manager.save(1, weights(math.nan), metrics={"loss": 0})
    assert manager.best == 1
    manager.save(2, weights(1), metrics={"loss": 5})
    assert manager.best == 2


@pytest.mark.parametrize("name", [n for n, t in BY_NAME.items() if t.kind in ("float", "complex")])
def test_is_finite_agrees_with_float64(name):
    dtype = BY_NAME[name].dtype
    with np.errstate(all="ignore"):
        for value in [0, -1, 6e4, 1e-7, math.nan, -math.nan, math.inf, -math.inf]:
            array = np.array([[1, 1, value]] * 2).astype(dtype)
            for view in (array, array.T[::2], array[0, 2, ...], array[:0]):
                wide = view.astype(complex if dtype.kind == "c" else float)
                assert is_finite(view) == np.isfinite(wide).all()


def test_an_evaluator_in_another_process_feeds_keep_best(tmp_path):
    manager = manager_of(tmp_path, keep_best=1, best_metric="accuracy", best_mode="max")
    for step in [1, 2, 3]:
        manager.save(step, state(step), metrics={"loss": step, "accuracy": None})
    assert (manager.steps, manager.best, manager.metrics(1)) == ([1, 2, 3], None, {"loss": 1})
    evaluator = """
        import sys, ckpt
        manager = ckpt.CheckpointManager(sys.argv[1])
        for step, accuracy in zip(manager.steps, [0.5, 0.9, 0.6]):
            manager.add_metrics(step, {"accuracy": accuracy})
    """
    assert python(evaluator, tmp_path).stderr == ""
    manager.save(4, state(4))
    assert (manager.steps, manager.best) == ([2, 4], 2)
    assert manager.metrics(2) == {"loss": 2, "accuracy": 0.9}


def test_metrics_for_no_step_or_of_no_kind_are_refused(tmp_path):
    manager = manager_of(tmp_path / "run")
    with pytest.raises(ckpt.PathNotFoundError, match="no step 1"):
        manager.add_metrics(1, {"loss": 1})
    assert not listing(tmp_path)
    manager.save_async(1, state(1))
    for metrics in [{"loss": None}, {"ckpt.bad_tensors": 0}, [1]]:
        with pytest.raises(ckpt.InvalidArgumentError):
            manager.add_metrics(1, metrics)
    manager.add_metrics(1, {"loss": math.nan})
    assert manager.bad_steps == [1]
    manager.save(2, state(2))
    assert listing(tmp_path / "run") == files(2)


def test_evaluators_side_by_side_lose_no_metric(tmp_path):
    manager_of(tmp_path).save(1, state(1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: manager_of(tmp_path).add_metrics(1, {name: 1}), "abcdefgh"))
    assert manager_of(tmp_path).metrics(1) == dict.fromkeys("abcdefgh", 1)


def test_without_locks_an_evaluator_that_is_overtaken_tries_again():
    place, rivals = Model(), [{"b": 2}]
    manager = manager_of(place.url, storage_options=place.options)
    manager.save(1, state(1), metrics={"a": 1})

    def overtake(step):
        if step.changes and rivals:
            manager.add_metrics(1, rivals.pop())
        return step.run()

    with place.intercepted(overtake):
        manager.add_metrics(1, {"c": 3})
    assert manager.metrics(1) == {"a": 1, "b": 2, "c": 3}


def test_a_released_folder_takes_the_new_settings(tmp_path):
    shutil.copytree(FIXTURES / "frozen/0.1/run", tmp_path / "run")
    manager = manager_of(tmp_path / "run", keep_best=1, keep_finite=1)
    manager.add_metrics(2, {"loss": 0})
    manager.save(3, weights(1))
    assert (manager.steps, manager.best) == ([2, 3], 2)


@pytest.mark.heavy
def test_a_pytorch_job_is_checked_by_its_tensors_and_not_its_settings(torch, tmp_path):
    model = torch.nn.Linear(300, 300, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)  # its best is infinity
    job = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with manager_of(tmp_path / "run", keep_finite=1, staging_dir=tmp_path / "staging") as manager:
        manager.save_async(1, job)
        model.weight.data[-1, -1] = math.nan
        manager.save_async(2, job)
        manager.save_async(3, job)
    assert (manager.steps, manager.bad_steps) == ([1, 3], [3])
    manager.restore(job, 1)
    assert model.weight.isfinite().all()
