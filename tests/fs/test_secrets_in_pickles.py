"""An ordinary pickle holds no credential, and a pickle for workers does."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import ckpt
from ckpt import errors, fs
from ckpt.fs.backends.memory import MemoryFileSystem
from ckpt.fs.resolving.resolve import resolve
from tests.servers import AZURE_KEY, KEY, SECRET

heavy = pytest.mark.heavy
TENSORS = {"w": np.arange(3.0)}


@pytest.fixture
def elsewhere(monkeypatch):
    """Loads a pickle as a process does that did not make it."""

    def load(data):
        with monkeypatch.context() as other:
            other.setattr("ckpt.fs.withheld._originals", {})
            return pickle.loads(data)

    return load


@pytest.fixture
def plugin():
    store = MemoryFileSystem()
    fs.register("mine", lambda url, **options: store if options.get("db") else MemoryFileSystem())
    yield
    fs.unregister("mine")


class Login:
    def __init__(self):
        self.text = "hush-hush"


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("mine://host/run", {"api_key": "hush-hush"}),
        ("mine://host/run", {"client": {"password": b"hush-hush"}}),
        ("mine://host/run", {"headers": {"X-Team": "hush-hush"}}),
        ("mine://host/run", {"dsn": "db://me:hush-hush@host"}),
        ("mine://host/run", {"dsn": "pwd=hush-hush host=h"}),
        ("mine://host/run", {"login": Login()}),
        ("mine://me:hush-hush@host/run", {}),
        ("mine://host/run?token=hush-hush", {}),
    ],
)
def test_a_copy_works_here_and_refuses_elsewhere(plugin, elsewhere, url, options):
    options = {"db": "one", **options}
    manager = ckpt.CheckpointManager(url, storage_options=options)
    manager.save(1, TENSORS)
    opened = ckpt.open(url, storage_options=options)
    with pytest.raises(errors.NotFoundError) as missing:
        ckpt.load(f"{url}/none", storage_options=options)
    things = manager, opened.cast("float32"), resolve(url, options)
    reports = [call(url, storage_options=options) for call in (ckpt.verify, ckpt.inspect)]
    data = pickle.dumps(things)
    assert b"hush" not in data + pickle.dumps([missing.value, reports, manager.restore(TENSORS)])
    for again, view, place in (pickle.loads(data), copy.deepcopy(things)):
        assert (again.steps, view["w"][2], place.url) == ([1], 2, things[2].url)
    again, view, place = elsewhere(pickle.dumps(elsewhere(data)))
    for use in (lambda: again.latest, lambda: again.save(2, TENSORS), view.values, place.exists):
        with pytest.raises(errors.PermissionDeniedError, match=r"from a pickle.*storage_options"):
            list(use())


def test_options_without_a_secret_travel(plugin, elsewhere):
    path = ckpt.save("mine://host/m", TENSORS, storage_options={"db": "one"})
    assert elsewhere(pickle.dumps(ckpt.open(path, storage_options={"db": "one"})))["w"][2] == 2


@heavy
@pytest.mark.parametrize(
    "login",
    [
        {"key": KEY, "secret": SECRET},
        {"username": KEY, "password": SECRET},
        {"client_kwargs": {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}},
    ],
)
def test_another_process_logs_in_by_itself_at_the_same_endpoint(minio, login):
    options = {"endpoint_url": minio.options["endpoint_url"], **login}
    manager = ckpt.CheckpointManager(minio.url, storage_options=options)
    manager.save(7, TENSORS)
    data = pickle.dumps(manager)
    assert SECRET.encode() not in data
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).steps)"

    def run(secret):
        environment = os.environ | {"AWS_SECRET_ACCESS_KEY": secret}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, input=data, env=environment, capture_output=True)

    assert run(SECRET).stdout.strip() == b"[7]"
    assert b"PermissionDeniedError" in run("another").stderr


@heavy
def test_a_copy_is_never_aimed_at_another_store(s3, azure, elsewhere, monkeypatch):
    encrypted = {"s3_additional_kwargs": {"SSECustomerKey": "hush" * 8}}
    with monkeypatch.context() as environment:
        environment.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
        by_environment = resolve(s3.url)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "BlobEndpoint=http://127.0.0.1:9/a")
    for place, reason in [
        (by_environment, "leads to http://127.0.0.1:9 here"),
        (resolve(azure.url, azure.options), "leads to http://127.0.0.1:9/a here"),
        (resolve(s3.url, s3.options | encrypted), "s3_additional_kwargs"),
        (resolve(s3.url, {"fs": resolve(s3.url, s3.options).fs.backend.client}), "its fs"),
        (resolve("http://127.0.0.1:9/m?id=hush"), "query"),
    ]:
        data = pickle.dumps(place)
        assert not any(secret.encode() in data for secret in (SECRET, AZURE_KEY, "hush"))
        with pytest.raises(errors.PermissionDeniedError, match=reason):
            elsewhere(data).exists()


@heavy
@pytest.mark.parametrize("login", ["options", "url"])
def test_workers_get_the_credentials(minio, elsewhere, monkeypatch, login):
    class Far(Executor):
        def submit(self, call):
            done = Future()
            done.set_result(elsewhere(pickle.dumps(elsewhere(pickle.dumps(call))))())
            return done

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    url, options = minio.url, minio.options
    if login == "url":
        url = url.replace("//", f"//{KEY}:{SECRET}@")
        options = {"endpoint_url": options["endpoint_url"]}
    ckpt.save(f"{url}/a", TENSORS, storage_options=options)
    ckpt.convert(f"{url}/a", f"{url}/b", executor=Far(), storage_options=options)
    opened = ckpt.open(f"{url}/b", storage_options=options)
    assert ckpt.verify(opened, executor=Far()).ok
    assert SECRET.encode() not in pickle.dumps(opened)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert pool.submit(ckpt.load, opened).result()["w"][2] == 2
    pytest.importorskip("dask")
    from ckpt.distributed import dask

    assert elsewhere(pickle.dumps(dask.open(opened)["w"])).compute()[2] == 2


def test_tensorflows_manager_holds_no_secret(plugin):
    from ckpt.compat import train

    url, options = "mine://me:hush-hush@host/run", {"db": "one", "token": "hush-hush"}
    state = train.Checkpoint(w=ckpt.Variable(1.0))
    manager = train.CheckpointManager(state, url, 1, storage_options=options)
    manager.save()
    assert b"hush" not in pickle.dumps(manager)
    assert copy.deepcopy(manager).restore_or_initialize().endswith("/run/ckpt-1")


@pytest.mark.parametrize("where", ["text", "request"])
def test_an_error_keeps_no_cause_that_holds_a_secret(where):
    def refuse(url, token):
        error = PermissionError(f"{token if where == 'text' else 'it'} has expired")
        error.request = Login() if where == "request" else None
        raise error

    fs.register("mine", refuse)
    try:
        with pytest.raises(errors.PermissionDeniedError, match="has expired") as caught:
            fs.exists("mine://host", storage_options={"token": "hush-hush"})
    finally:
        fs.unregister("mine")
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
