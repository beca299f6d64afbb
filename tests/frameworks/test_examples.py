import pytest

import ckpt
from tests.frameworks.launching import jax_job
from tests.resuming import Example, assert_resumes_to_the_same_bits
from tests.support import assert_same

pytestmark = pytest.mark.heavy


def test_the_language_model_resumes(torch, tmp_path):
    last = assert_resumes_to_the_same_bits("language_model.py", tmp_path)
    assert_same(last["model/lm_head.weight"], last["model/transformer.wte.weight"])
    assert last["losses/11"] < last["losses/0"] and last["optimizer/state/0/step"] == 12


def test_the_flax_example_resumes_on_other_meshes(tmp_path):
    pytest.importorskip("flax")
    expected = Example("flax_regression.py", tmp_path / "unbroken").finish(jax_job(1, 4))
    broken = Example("flax_regression.py", tmp_path / "broken")
    broken.kill_while_saving(6, jax_job(1, 4))
    broken.kill_while_saving(12, jax_job(2, 1))
    assert_same(broken.finish(jax_job(2, 4)), expected)
    assert len(ckpt.open(broken.folder).info("params/params/Dense_0/kernel").slices) == 8
