"""Checkpoints on every backend, what they cost in requests, and outages."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

import ckpt
from ckpt import errors, fs
from tests.fs.backends import READ_ONLY, WRITABLE, each, empty_folder, published
from tests.fs.proxy import Proxy
from tests.servers import azure_connection

heavy = pytest.mark.heavy

TENSORS = {
    "dense/bias": np.arange(5, dtype=np.int64),
    "dense/kernel": np.random.default_rng(0).random((2400, 1000), np.float32),  # two parts
    "names": np.array([b"a", b"bc"], object),
}


def check_reading(prefix, options):
    loaded = ckpt.load(prefix, include="dense/*", exclude="*/bias", storage_options=options)
    assert list(loaded) == ["dense/kernel"]
    assert np.array_equal(loaded["dense/kernel"], TENSORS["dense/kernel"])
    for verify in [True, False]:
        with ckpt.open(prefix, verify=verify, storage_options=options) as checkpoint:
            assert list(checkpoint) == list(TENSORS)
            assert list(checkpoint["names"]) == [b"a", b"bc"]
            region = np.s_[2000:2003, 5:9]
            piece = checkpoint.read("dense/kernel", region)
        assert np.array_equal(piece, TENSORS["dense/kernel"][region])


def check_saving(url, options):
    prefix = f"{url}/run [1]/model"
    ckpt.save(prefix, {"old": np.zeros(3)}, storage_options=options)
    with pytest.raises(errors.AlreadyExistsError):
        ckpt.save(prefix, TENSORS, overwrite=False, storage_options=options)
    ckpt.save(prefix, TENSORS, storage_options=options)
    check_reading(prefix, options)
    files = fs.children(f"{url}/run [1]", storage_options=options)
    [count] = {int(name[-5:]) for name in files if name != "model.index"}
    assert len(files) == count + 1
    with pytest.raises(errors.PathNotFoundError):
        ckpt.open(f"{url}/nothing", storage_options=options)
    with pytest.raises(errors.FailedPreconditionError):
        ckpt.save(f"{prefix}.index/below", TENSORS, storage_options=options)


@pytest.mark.parametrize("name", each(WRITABLE))
def test_save_overwrite_and_read(name, request):
    folder = empty_folder(name, request)
    check_saving(folder.url, folder.options)


@pytest.mark.parametrize("name", each(READ_ONLY))
def test_read(name, request, tmp_path):
    ckpt.save(tmp_path / "saved/model", TENSORS)
    folder = published(name, tmp_path / "saved", request)
    head, chain, tail = folder.url.partition("::")
    check_reading(f"{head}/model{chain}{tail}", folder.options)


@heavy
def test_a_query_goes_with_every_file(http):
    ckpt.save(http.local / "model", TENSORS)
    with Proxy(http.url) as proxy:
        proxy.fail(403, lambda request: request.query != "sig=a%2Fb")
        check_reading(f"{proxy.url}/{http.local.name}/model?sig=a%2Fb", None)


@heavy
def test_requests_are_few(watched_s3):
    prefix, options, requests = f"{watched_s3.url}/m", watched_s3.options, watched_s3.proxy.requests
    tensors = {f"layer{number}/w": np.full(64, number, np.float32) for number in range(10_000)}
    ckpt.save(prefix, tensors, storage_options=options)

    requests.clear()
    with ckpt.open(prefix, storage_options=options) as checkpoint:
        assert {checkpoint.info(key).shape for key in checkpoint} == {(64,)}
        listing = len(requests)
        assert listing <= 4
        assert not any(".data-" in request.path for request in requests)
        assert checkpoint["layer77/w"][0] == 77
        assert len(requests) <= listing + 2
        assert sum(request.received for request in requests[listing:]) == 64 * 4

    requests.clear()
    loaded = ckpt.load(prefix, storage_options=options)
    assert len(requests) < 20
    assert all(np.array_equal(loaded[key], tensors[key]) for key in tensors)


@pytest.fixture
def _impatient_clients(monkeypatch):
    """The clients wait for up to 90 seconds in all before they give up on a 503."""
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds, *more: sleep(min(seconds, 0.001), *more))
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda seconds: None))


@pytest.fixture(params=each(["s3", "gcs", "azure", "http"]))
def behind_a_proxy(request):
    """A folder that holds the checkpoint `model`, the options to reach it, and the proxy."""
    name, folder = request.param, empty_folder(request.param, request)
    ckpt.save(
        f"{folder.local or folder.url}/model", {"w": np.ones(3)}, storage_options=folder.options
    )
    address = folder.options.get("connection_string", "").partition("BlobEndpoint=")[2]
    with Proxy(address or folder.options.get("endpoint_url", folder.url)) as proxy:
        if name == "http":
            yield f"{proxy.url}/{folder.local.name}", {}, proxy
        elif name == "azure":
            yield folder.url, {"connection_string": azure_connection(proxy.url)}, proxy
        else:
            yield folder.url, {**folder.options, "endpoint_url": proxy.url}, proxy


@pytest.mark.usefixtures("_impatient_clients")
@pytest.mark.parametrize(
    ("status", "error"), [(403, errors.PermissionDeniedError), (503, errors.UnavailableError)]
)
def test_a_refusal_or_an_outage_is_never_absence(behind_a_proxy, status, error):
    url, options, proxy = behind_a_proxy
    assert ckpt.load(f"{url}/model", storage_options=options)["w"].sum() == 3
    proxy.fail(status, lambda request: ".data-" in request.path)
    with pytest.raises(error, match=r"model\.data-"):
        ckpt.load(f"{url}/model", storage_options=options)
    proxy.fail(status)
    for function in [fs.exists, fs.is_dir, fs.children, fs.open, ckpt.open]:
        for path in [url, f"{url}/model"]:
            with pytest.raises(error):
                function(path, storage_options=options)
    with pytest.raises(error):
        fs.glob(f"{url}/*", storage_options=options)
    with pytest.raises(error):
        ckpt.CheckpointManager(url, storage_options=options).restore({"w": np.zeros(3)})
