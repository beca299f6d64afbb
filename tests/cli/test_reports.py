"""Reports claim no more than was done, and advise only what helps."""

import os

import numpy as np
import pytest

import ckpt

DATA = ".data-00000-of-00001"


@pytest.fixture
def steps(run):
    manager = ckpt.CheckpointManager("run", durable=False)
    for step in (1, 2, 3):
        manager.save(step, {name: np.full(10, float(step)) for name in "abcd"})


def test_every_command_says_which_step_it_chose(run, steps):
    for words in (["convert", "run", "m.npz"], ["diff", "run", "m.npz"], ["inspect", "run", "a"]):
        assert "run/ckpt-3: the latest" in run(*words).err
    assert run("inspect", "run/ckpt-3").err == ""


def test_verify_says_what_it_left_unchecked(run, steps):
    os.truncate(f"run/ckpt-1{DATA}", 100)
    result = run("verify", "run", "--exclude", "a")
    assert result.code == 0 and "all checksums" not in result.out
    assert "left 1 tensor unchecked" in result.out and "3 steps (1, 2, 3)" in result.out
    result = run("verify", "run", "--all-steps")
    assert result.code == 1 and "1 of 3 checkpoints FAILED" in result.out
    assert "ckpt verify" not in result.out and result.out.count("cut short") == 1


def test_verify_goes_on_after_a_path_that_is_absent(run, steps):
    result = run("verify", "none", "run/ckpt-1", "--json")
    assert (result.code, [each["ok"] for each in result.json]) == (1, [False, True])


@pytest.mark.parametrize("suffix", ["", ".npz", ".h5"])
def test_checksums_that_were_switched_off_are_not_claimed(tmp_path, suffix):
    path = ckpt.save(tmp_path / f"m{suffix}", {"w": np.ones(3)})
    assert ckpt.verify(path).checksummed
    assert not ckpt.verify(ckpt.open(path, verify=False)).checksummed


def test_files_of_two_saves(run, steps):
    os.replace(f"run/ckpt-2{DATA}", f"run/ckpt-3{DATA}")
    assert "does not match its checksum" in run("verify", "run").out


@pytest.mark.parametrize(("name", "ending"), [("m", DATA), ("m.safetensors", "")])
def test_inspect_tells_of_a_cut_file(run, name, ending):
    ckpt.save(name, {"a": np.ones(100), "b": np.ones(100)})
    assert ckpt.inspect(name).faults == ()
    os.truncate(name + ending, 900)
    result = run("inspect", name)
    assert "b float64 [100] 800 B" in result.rows and "cut short" in result.err
    assert "cut short" in run("inspect", name, "--json").json["faults"][0]


def test_what_ckpt_cannot_decode_is_not_damage(run):
    np.savez("m.npz", w=np.ones(2), odd=np.zeros(1, "M8[s]"))
    listing = run("inspect", "m.npz")
    assert [row.split()[0] for row in listing.rows if row.endswith("unreadable")] == ["odd"]
    assert "ckpt cannot read 'odd'" in listing.out
    report = ckpt.verify("m.npz")
    assert report.ok and not report.checksummed and report.unchecked[0].key == "odd"
    result = run("verify", "m.npz")
    assert result.code == 0 and "1 tensor went unchecked" in result.out
    assert "all checksums" not in result.out
