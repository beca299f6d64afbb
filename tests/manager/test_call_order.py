"""A later write to a checkpoint is never undone by an earlier one that runs in the background."""

import os
import threading
from pathlib import Path

import pytest

import ckpt
import ckpt.distributed
from tests.manager.helpers import Gate, state
from tests.support import assert_same

LATER = state(2)


def fill(writer):
    with writer:
        for key, value in LATER.items():
            writer.add(key, value)


def merge(path):
    fill(ckpt.Writer("part", partial=True))
    ckpt.merge(["part"], path)


def by_plan(plan):
    fill(plan.writer(0))
    plan.commit()


WRITES = {
    "save": lambda path: ckpt.save(path, LATER),
    "save_async": lambda path: ckpt.save_async(path, LATER).result(),
    "convert": lambda path: ckpt.convert(ckpt.save("source", LATER), path, overwrite=True),
    "Writer": lambda path: fill(ckpt.Writer(path)),
    "merge": merge,
    "plan": lambda path: by_plan(ckpt.distributed.begin(path, num_shards=1)),
    "op": lambda path: ckpt.ops.save_v2(path, list(LATER), ["", ""], list(LATER.values())),
    "manager": lambda path: ckpt.CheckpointManager(Path(path).parent).save(1, LATER),
    "async manager": lambda path: (
        ckpt.CheckpointManager(Path(path).parent).save_async(1, LATER).result()
    ),
}


@pytest.fixture(autouse=True)
def _linked_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("run")
    os.symlink("run", "link")


def check_order(begin_earlier, later):
    gate = Gate()
    earlier = begin_earlier(gate)
    assert gate.reached.wait(30)
    threading.Timer(0.04, gate.open).start()
    later()
    assert earlier.done()
    assert_same(ckpt.load(earlier.result()), LATER)


def plain(path):
    return lambda gate: ckpt.save_async(path, state(1), progress=gate)


def step(gate):
    return ckpt.CheckpointManager("run").save_async(1, state(1), progress=gate)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("earlier", [plain("run/ckpt-1"), step], ids=["save", "step"])
def test_through_every_function(earlier, write):
    check_order(earlier, lambda: WRITES[write]("link/ckpt-1"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("run/m", "{cwd}/run/m"),
        ("run/m", "file://{cwd}/link/./m"),
        ("run/m", "run/../run//m"),
        ("m.safetensors", "m.safetensors.index.json"),
        ("memory://order/m", "memory:///order/m"),
    ],
)
def test_through_every_spelling(first, second):
    check_order(plain(first), lambda: ckpt.save(second.format(cwd=os.getcwd()), LATER))


def test_a_write_that_was_opened_first_and_committed_last():
    writer = ckpt.Writer("m")
    check_order(plain("m"), lambda: fill(writer))
    plan = ckpt.distributed.begin("m", num_shards=1)
    check_order(plain("m"), lambda: by_plan(plan))


def test_managers_that_spell_their_folder_differently():
    gate = Gate()
    ckpt.CheckpointManager("run").save_async(1, state(1), progress=gate)
    threading.Timer(0.04, gate.open).start()
    ckpt.CheckpointManager("link").save(2, LATER)
    assert ckpt.CheckpointManager("run").latest == 2
