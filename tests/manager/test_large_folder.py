"""In a large folder a manager goes by what it remembers, and must still delete the right steps."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt import CheckpointManager
from ckpt.fs.location import Location
from ckpt.tensorflow import plain_state
from ckpt.tensorflow.state_file import State, encode_state, parse_state
from tests.manager.helpers import files, listing, state
from tests.robustness.places import Disk, Model

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def every_folder_is_large(monkeypatch):
    monkeypatch.setattr("ckpt.manager.recorded_steps._FEW_FILES", 0)
    monkeypatch.setattr("ckpt.manager.recorded_steps._FILES_PER_SAVE", 1)


@pytest.mark.parametrize("kind", ["disk", "object store"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_to_keep": None, "keep_best": 1},
        {"max_to_keep": 2, "keep_every_n_steps": 2},
        {"max_to_keep": 3, "keep_best": 2, "keep_finite": 1},
    ],
)
def test_a_save_lists_nothing_and_opens_few_files(tmp_path, kind, options, monkeypatch):
    place, steps = Disk(tmp_path) if kind == "disk" else Model(), []
    place.plant({f"sample-{number}.png": b"" for number in range(600)})
    manager = CheckpointManager(place.url, durable=False, storage_options=place.options, **options)
    for step in range(7):
        manager.save(step, state(step), metrics={"loss": step})
    for name in ["children", "scan"]:
        monkeypatch.setattr(Location, name, lambda folder: pytest.fail(f"{folder} was listed"))
    with place.intercepted(lambda step: steps.append(step) or step.run()):
        manager.save(7, state(7), metrics={"loss": 7})
    assert 10 < len(steps) < 200


@pytest.mark.parametrize("seed", range(3))
def test_memory_gives_the_verdicts_that_listing_gives(tmp_path, every_folder_is_large, seed):
    choose = random.Random(seed)
    options = {"keep_best": 2, "keep_finite": 2, "keep_every_n_steps": 7, "durable": False}
    remembering = CheckpointManager(tmp_path / "a", 2, **options)
    for step in range(1, 20):
        number = step if choose.random() < 0.9 else choose.randrange(step)
        tensors = {"w": np.array(choose.choice([1, math.nan]))}
        metrics = {"loss": choose.random()}
        fresh = CheckpointManager(tmp_path / "b", 2, **options)
        for manager in (remembering, fresh):
            manager.save(number, tensors, metrics=metrics)
        assert listing(tmp_path / "a") == listing(tmp_path / "b")


@pytest.mark.parametrize("change", ["rescored", "worsened", "deleted"])
def test_no_step_is_deleted_on_the_word_of_memory(tmp_path, every_folder_is_large, change):
    manager = CheckpointManager(tmp_path, 1, keep_best=1, durable=False)
    for step in [1, 2]:
        manager.save(step, state(step), metrics={"loss": step})
    if change == "deleted":
        for file in tmp_path.glob("ckpt-1.*"):
            file.unlink()
    else:
        step, loss = (2, 0) if change == "rescored" else (1, 9)
        CheckpointManager(tmp_path).add_metrics(step, {"loss": loss})
    manager.save(3, state(3), metrics={"loss": 3})
    assert manager.steps == [2, 3]


def test_another_managers_step_is_noticed_and_litter_goes_in_time(tmp_path, every_folder_is_large):
    manager = CheckpointManager(tmp_path, 2, durable=False)
    manager.save(1, state(1))
    CheckpointManager(tmp_path, 2).save(2, state(2))
    manager.save(3, state(3))
    assert manager.steps == [2, 3]
    for name in ["ckpt-99.pending", "ckpt-99.data-00000-of-00001", ".ckpt-0123abcd-0"]:
        (tmp_path / name).touch()
    for step in range(4, 20):
        manager.save(step, state(step))
    assert listing(tmp_path) == files(18, 19)


NAMES = st.sampled_from(["ckpt-1", "a b/c-2", "it's", 'a"b', "é", "a\\b", "#", "~[]"])
TIMES = st.sampled_from([0.0, 1.5, 1700000000.123456, 1e22, 1e-7, -2.5, math.inf, 7])


@given(NAMES, st.lists(NAMES, max_size=3), st.lists(TIMES, max_size=3), TIMES)
def test_the_quick_coding_of_the_state_file_is_protobufs(latest, paths, times, preserved):
    value = State(latest, tuple(paths), tuple(times), preserved)
    data = encode_state(value)
    variants = [data, data[:-1], data + b"# note\n", data + data, data.replace(b"\n", b"\r\n")]
    quick = [parse_state(each, "file") for each in variants]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_state, "encode", lambda *fields: None)
        patch.setattr(plain_state, "parse", lambda text: None)
        assert data == encode_state(value)
        assert quick == [parse_state(each, "file") for each in variants]


def test_one_steps_metrics_need_no_listing(tmp_path, monkeypatch):
    manager = CheckpointManager(tmp_path, durable=False)
    manager.save(1, state(1), metrics={"loss": 2})
    monkeypatch.setattr(Location, "children", lambda folder: pytest.fail(f"{folder} was listed"))
    manager.add_metrics(1, {"score": 3})
    assert manager.metrics(1) == {"loss": 2, "score": 3}
