"""The real huggingface_hub against a Hub of our own."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import ckpt
from ckpt import errors, fs
from ckpt.testing import SAMPLE_FILES, ReadOnlyConformance
from tests.fs.services.hub import TOKEN, running_hub
from tests.fs.services.site import Answer

pytestmark = pytest.mark.heavy

URL = "hf://org/model"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    constants = pytest.importorskip("huggingface_hub.constants", reason="needs huggingface_hub")
    with running_hub() as hub:
        # The library has read its variables already, and this machine's login is not for tests.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_TOKEN_PATH": str(tmp_path / "no token"),
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        ckpt.fs.flush_caches(URL)  # an earlier test's hub may have had this port
        yield hub


@pytest.fixture
def model(tmp_path_factory):
    """`model(value)` gives the files of a repository whose weights are all `value`."""

    def files(value, size=1000, count=1, **options):
        folder = tmp_path_factory.mktemp("model")
        tensors = {f"w{number}": np.full(size, value, np.uint8) for number in range(count)}
        ckpt.save(folder / "model.safetensors", tensors, **options)
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    return files


def value_at(url, **options):
    return ckpt.load(url, storage_options=options)["w0"][0]


class TestConformance(ReadOnlyConformance):
    @pytest.fixture
    def url(self, hub):
        hub.add("org/model", SAMPLE_FILES)
        return URL


def test_a_load_makes_one_api_call_and_fetches_each_byte_once(hub, model):
    hub.add("org/model", model(1, 8 << 20, 4) | {"config.json": b"{}"})
    assert [int(array.min()) for array in ckpt.load(URL).values()] == [1] * 4
    assert len(hub.api_calls()) == 1
    spans = [request.headers["Range"][6:].split("-") for request in hub.store.requests]
    assert sum(int(last) + 1 - int(first) for first, last in spans) < 33 << 20
    # The others are one redirect, and the config, which may name other weights.
    assert sum(request.method == "GET" for request in hub.requests) == 3


def test_reading_tensors_one_by_one_seldom_asks_the_hub(hub, model):
    hub.add("org/model", model(1, count=100))
    with ckpt.open(URL) as checkpoint:
        assert sum(int(checkpoint[key][0]) for key in checkpoint) == 100
    assert len(hub.requests) < 50


def test_revisions_and_kinds_of_repository(hub, model):
    repository = hub.add("org/model", model(1))
    first = repository.branches["main"]
    repository.commit(model(2))
    repository.commit(model(3), "refs/pr/7")
    hub.add("org/model", model(4), type="dataset")
    urls = [f"{URL}@{first}", URL, f"{URL}@refs%2Fpr%2F7", "hf://datasets/org/model/"]
    assert list(map(value_at, urls)) == [1, 2, 3, 4]
    assert value_at(f"{URL}@refs/pr/7/model.safetensors") == 3
    with pytest.raises(errors.InvalidArgumentError, match="no branch, tag or commit 'v9'"):
        ckpt.load(f"{URL}@v9")
    with pytest.raises(errors.InvalidArgumentError, match="hf://org/name"):
        ckpt.load("hf://model")
    with pytest.raises(errors.PathNotFoundError):
        ckpt.load(f"{URL}/other.safetensors")


def test_a_mirror_that_names_no_commit_is_read(hub, model):
    hub.add("org/model", model(1))
    serve = hub.answer
    hub.answer = lambda request: Answer(404) if request.method == "HEAD" else serve(request)
    assert value_at(URL) == 1


def test_a_users_own_client_asks_as_little(hub, model):
    from huggingface_hub import HfFileSystem

    hub.add("org/model", model(1), "private")
    hub.add("org/other", model(2))
    client = HfFileSystem(token=TOKEN)
    assert [value_at(URL, fs=client), value_at("hf://org/other", fs=client)] == [1, 2]
    assert len(hub.api_calls()) == 2


def test_a_new_commit_is_seen_at_once_and_never_mixed_in(hub, model):
    repository = hub.add("org/model", model(1, 100_000, 2))
    with ckpt.open(URL) as checkpoint:
        repository.commit(model(2, 100_000, 2))
        assert value_at(f"{URL}/model.safetensors") == 2
        assert (checkpoint["w1"] == 1).all()  # its checksums show that it is the old commit's


@pytest.mark.parametrize("token", [None, "hf_another"])
@pytest.mark.parametrize("access", ["private", "gated"])
def test_a_closed_repository_says_so(hub, model, access, token):
    hub.add("org/model", model(1), access)
    for function in [ckpt.load, fs.exists]:
        for url in [URL, f"{URL}/model.safetensors"]:
            with pytest.raises(errors.PermissionDeniedError, match=f"is {access}.*HF_TOKEN"):
                function(url, storage_options={"token": token})
    assert value_at(URL, token=TOKEN) == 1
    assert not any("Authorization" in request.headers for request in hub.store.requests)


def test_rate_limits_cuts_and_expired_signatures_are_waited_out(hub, model, waits):
    hub.add("org/model", model(1, 100_000, 2))
    hub.interruptions.append(Answer(429, headers={"RateLimit": '"resolvers";r=0;t=55'}))
    hub.store.interruptions += [Answer(503), Answer(206, bytes(99), cut=5)]
    with ckpt.open(URL) as checkpoint:
        hub.signature = "renewed"
        assert checkpoint["w1"].min() == 1
    assert (len(waits), int(waits[0])) == (3, 55)


def test_a_file_is_written_in_one_commit(hub):
    repository = hub.add("org/model", {})
    for value in (1, 2):
        ckpt.save(f"{URL}/m.safetensors", {"w0": np.full(3, value)})
        assert (value_at(URL), len(repository.commits)) == (value, 1 + value)
    for value in (3, 4):
        ckpt.save(f"{URL}/run/m", {"w0": np.full(3, value)})
        assert value_at(f"{URL}/run/m") == value
    fs.delete_tree(f"{URL}/run")
    assert list(repository.files) == ["m.safetensors"]


_COMMANDS = """
import json, sys
from ckpt_cli.main import main

for words in json.loads(sys.argv[1]):
    sys.argv[1:] = words
    try:
        main()
    except SystemExit as end:
        assert not end.code, words
"""


def test_every_command_works_and_asks_about_no_other_repository(hub, model, tmp_path):
    files = model(1, count=3, max_shard_size=1000) | {"config.json": b"{}"}
    steps = {f"step-{step}.safetensors": model(step)["model.safetensors"] for step in (1, 2)}
    hub.add("org/model", files).commit(steps, "run")
    commands = [
        ["inspect", URL, "--stats"],
        ["verify", URL],
        ["convert", URL, "converted.npz"],
        ["history", f"{URL}@run"],
        ["diff", URL, "converted.npz"],
        ["average", URL, f"{URL}@main", "-o", "mean.npz"],
        ["fs", "ls", "-l", "-r", URL],
        ["fs", "cp", "-r", URL, "copy"],
        ["fs", "cp", f"{URL}/config.json", "."],
    ]
    settings = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    result = subprocess.run(
        [sys.executable, "-c", _COMMANDS, json.dumps(commands)],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert {file.name: file.read_bytes() for file in (tmp_path / "copy").iterdir()} == files
    assert ckpt.load(tmp_path / "mean.npz")["w2"].min() == 1
    assert all("/org/model/" in request.path for request in hub.requests)
    assert len(hub.api_calls()) == 3  # the listings of two commits, one of them in two pages
