"""The example plugin as its users meet it: installed with pip, and beside TensorFlow.js itself."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ckpt
from tests.installing import install, python
from tests.support import ROOT, assert_same

pytestmark = pytest.mark.heavy

EXAMPLE = ROOT / "examples/tfjs_plugin"
MODULES = ROOT / ".tools/tfjs/node_modules"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install(EXAMPLE, tmp_path_factory)


@pytest.fixture
def command(site):
    def run(*words, code=0):
        result = python("-m", "ckpt_cli", *words, site=site)
        assert result.returncode == code, result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def tfjs():
    if not (shutil.which("node") and MODULES.exists()):
        pytest.skip("needs TensorFlow.js: run .ci/install-servers")

    def run(action, folder):
        words = ["node", Path(__file__).with_name("tfjs.js"), action, folder]
        environment = {**os.environ, "NODE_PATH": str(MODULES)}
        result = subprocess.run(words, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def test_it_passes_the_kit_locally_and_on_s3(site, s3):
    (site / "test_kit.py").write_text(f"""{(EXAMPLE / "test_ckpt_tfjs.py").read_text()}
import pytest

class TestOnS3(TestTensorFlowJs):
    @pytest.fixture
    def url(self, tmp_path): return {s3.url!r} + "/" + tmp_path.name
    @pytest.fixture
    def storage_options(self): return {s3.options!r}
""")
    result = python("-m", "pytest", "-q", "test_kit.py", site=site)
    assert re.search(r"^[56]\d passed in", result.stdout, re.M), result.stdout


@pytest.mark.parametrize("store", ["local", "s3"])
def test_it_works_in_every_command(command, store, tmp_path, request):
    url, options = tmp_path, []
    if store == "s3":
        s3 = request.getfixturevalue("s3")
        url, options = s3.url, [f"--storage-option={k}={v}" for k, v in s3.options.items()]
    for step in (1, 3):
        source = ckpt.save(tmp_path / f"{step}.npz", {"w": np.full((2, 2), step, "f4")})
        command("convert", source, f"{url}/run/{step}/model.json", *options)
    assert re.search(r"tfjs +read, write +model.json +plugin", command("formats"))
    assert "3/model.json (tfjs)" in command("inspect", f"{url}/run", *options)
    assert "OK" in command("verify", f"{url}/run/1/model.json", *options)
    command("diff", f"{url}/run/1", f"{url}/run/3", *options, code=1)
    command("average", f"{url}/run", f"-o{url}/mean/m.json", "--last=2", "--format=tfjs", *options)
    command("fs", "cp", "-r", f"{url}/mean", f"{url}/copy", *options)
    command("convert", f"{url}/copy/m.json", tmp_path / "mean.npz", *options)
    with np.load(tmp_path / "mean.npz") as mean:
        assert_same(mean, {"w": np.full((2, 2), 2, "f4")})


def test_tensorflow_js_runs_a_model_that_went_through_another_format(command, tfjs, tmp_path):
    (web := tmp_path / "web").mkdir()
    written = tfjs("write", web)
    command("convert", web, tmp_path / "m.safetensors")
    weights = {key: np.array(values, "f4") for key, values in written["weights"].items()}
    assert_same(ckpt.load(tmp_path / "m.safetensors"), weights)
    command("convert", tmp_path / "m.safetensors", web / "model.json", "--force")
    assert len(os.listdir(web)) == 2
    assert tfjs("predict", web) == written["prediction"]


def test_packed_weights_read_as_in_tensorflow_js(command, tfjs, tmp_path):
    packed = {"dtype": "uint8", "scale": 0.25, "min": -1.5}
    weights = [
        {"name": "words", "shape": [2], "dtype": "string"},
        {"name": "eight", "shape": [3], "dtype": "float32", "quantization": packed},
        {"name": "whole", "shape": [3], "dtype": "int32", "quantization": packed},
        {"name": "half", "shape": [1], "dtype": "float32", "quantization": {"dtype": "float16"}},
    ]
    groups = [{"paths": ["w.bin"], "weights": weights}]
    (tmp_path / "model.json").write_text(json.dumps({"weightsManifest": groups}))
    (tmp_path / "w.bin").write_bytes(b"\2\0\0\0hi\0\0\0\0" + b"\0\x08\xff" * 2 + b"\0\x3e")
    command("convert", tmp_path / "model.json", tmp_path / "m.npz")
    found = {key: array.tolist() for key, array in ckpt.load(tmp_path / "m.npz").items()}
    assert found | {"words": list(map(bytes.decode, found["words"]))} == tfjs("decode", tmp_path)


def test_faulty_plugins_are_named_and_keep_nothing_else_from_working(site, tmp_path):
    (info := tmp_path / "faulty-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    points = "gone = missing:FORMAT\nodd = json:loads\nmisnamed = ckpt_tfjs:FORMAT\n"
    (info / "entry_points.txt").write_text(f"[ckpt.formats]\n{points}")
    code = f"""
import sys, numpy, ckpt
sys.path.append({str(tmp_path)!r})
for name in ["m.ckpt", "m.safetensors", "m-7"]:
    ckpt.load(ckpt.save(name, {{"w": numpy.ones(2, "f4")}}))
assert "ckpt_tfjs" not in sys.modules
assert ckpt.open(ckpt.save("model.json", ckpt.open("m-7"))).format == "tfjs"
ckpt.open("model.json", format="gone")
"""
    messages = python("-c", code, site=site).stderr
    assert re.findall(r"the format plugin (\w+) is left out", messages) == [
        "gone",
        "odd",
        "misnamed",
    ]
    assert re.match(r"ckpt.errors.FailedPre.*missing:FORMAT", messages.splitlines()[-1])
