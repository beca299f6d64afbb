"""The Trainer and accelerate in processes of their own: killed, on several ranks, and on S3."""

import os
from importlib.util import find_spec

import pytest

import ckpt
from tests.distributed.launching import torch_job
from tests.forking import forking
from tests.resuming import SAVE_EVERY, STEPS, Example, assert_resumes_to_the_same_bits
from tests.support import ROOT, assert_same

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def run():
    if not all(map(find_spec, ["transformers", "accelerate", "peft"])):
        pytest.skip("needs transformers, accelerate and peft")
    with forking("transformers.trainer", "transformers.models.llama.modeling_llama", "peft") as run:
        yield run


def launcher(run, ranks, **environment):
    if ranks > 1:
        return torch_job(ranks, run)
    return lambda *arguments: run(arguments, [os.environ | environment])


@pytest.mark.parametrize("name", ["trainer_full.py", "trainer_lora.py"])
def test_an_example_adds_three_lines(name):
    lines = (ROOT / "examples" / name).read_text().splitlines()
    assert sum("ckpt" in line or "manager" in line for line in lines) == 3


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["trainer_full.py", "trainer_lora.py", "accelerate_loop.py"])
def test_an_example_resumes(run, tmp_path, name, ranks):
    last = assert_resumes_to_the_same_bits(name, tmp_path, launcher(run, ranks))
    assert any(key.startswith(("trainer/ranks/1/", "rng/rank_1/")) for key in last) == (ranks == 2)


def test_a_run_goes_on_with_another_number_of_ranks(run, tmp_path):
    example = Example("trainer_lora.py", tmp_path)
    example.kill_while_saving(2 * SAVE_EVERY, launcher(run, 1))
    example.kill_while_saving(3 * SAVE_EVERY, launcher(run, 2))
    assert example.finish(launcher(run, 1))["scheduler/last_epoch"] == STEPS


@pytest.mark.parametrize("name", ["trainer_full.py", "trainer_lora.py"])
def test_an_example_resumes_on_s3(run, tmp_path, s3, name):
    launch = launcher(run, 1, AWS_ENDPOINT_URL=s3.options["endpoint_url"])
    expected = Example(name, tmp_path).finish(launch)
    broken = Example(name, s3.url, s3.options)
    broken.kill_while_saving(3 * SAVE_EVERY, launch)
    assert_same(broken.finish(launch), expected)


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_ranks_resume_to_the_bits_of_a_plain_trainer(run, tmp_path, how):
    launcher(run, 1)("-m", "tests.integrations.trainer_job", "alone", tmp_path)
    ranks = torch_job(2, run)("-m", "tests.integrations.trainer_job", how, tmp_path)
    assert [rank.returncode for rank in ranks] == [0, 0], "".join(rank.stderr for rank in ranks)
    assert ckpt.CheckpointManager(tmp_path / "best" / "run").steps == [6, 12]
    weights = [key for key in ckpt.load(tmp_path / "lora" / "run") if key.startswith("model/")]
    assert weights and all("lora_" in key or "lm_head" in key for key in weights)
