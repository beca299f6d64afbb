"""fsspec's real clients against models of HDFS, whose rename replaces nothing."""

import itertools
import os
import time
from contextlib import suppress

import numpy as np
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper

import ckpt
from ckpt import errors, fs
from ckpt.fs.resolving.resolve import resolve
from tests.fs.backends import empty_folder
from tests.fs.services.hdfs import WebHdfs
from tests.fs.services.site import Answer

pytestmark = pytest.mark.heavy


@pytest.fixture(params=["hdfs", "webhdfs", "webhdfs_gateway"])
def folder(request):
    return empty_folder(request.param, request)


@pytest.fixture
def site(tmp_path):
    pytest.importorskip("requests", reason="needs pip install requests")
    with WebHdfs(tmp_path) as site:
        yield site


def save(folder, name, value):
    ckpt.save(f"{folder.url}/{name}", {"w": np.full(3, value)}, storage_options=folder.options)


def value_in(folder, name):
    return ckpt.load(f"{folder.url}/{name}", storage_options=folder.options)["w"][0]


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_what_a_save_stores_is_what_other_programs_find(folder, name):
    for value in (1, 2, 3):
        save(folder, name, value)
        assert value_in(folder, name) == ckpt.load(folder.local / name)["w"][0] == value
    assert not list(folder.local.glob(".*"))


def test_times_and_versions_are_known(folder):
    file = resolve(f"{folder.url}/file", folder.options)
    file.write_bytes(b"old")
    os.utime(folder.local / "file", (1000, 1000))
    old = file.stat()
    file.write_bytes(b"new")
    assert (old.mtime_ns, old.version != file.stat().version) == (10**12, True)
    assert abs(file.stat().mtime_ns / 1e9 - time.time()) < 600


def test_webhdfs_replaces_in_one_step_and_reads_no_error_page(site):
    file = resolve(f"webhdfs://127.0.0.1:{site.port}/file")
    for data in (b"the old bytes", b"the new bytes"):
        file.write_bytes(data)
    assert sum(request.query["op"] == "RENAME" for request in site.requests) == 2
    serve = site.answer
    site.answer = lambda got: Answer(503, b"busy") if got.path.startswith("/data/") else serve(got)
    with pytest.raises(errors.UnavailableError):
        file.read_bytes()


def test_an_outage_is_not_absence(hdfs, monkeypatch):
    save(hdfs, "m", 1)

    def unreachable(action):
        raise OSError("Connection refused")

    monkeypatch.setattr(hdfs.options["fs"].fs, "before", unreachable)
    with pytest.raises(errors.UnavailableError):
        fs.exists(f"{hdfs.url}/m.index", storage_options=hdfs.options)


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
@pytest.mark.parametrize("lasting", [True, False], ids=["killed", "one failure"])
def test_a_writer_that_stops_in_a_replacement_loses_nothing(hdfs, name, lasting):
    arrow, found = hdfs.options["fs"].fs, set()
    for last in itertools.count():
        changes = []

        def stop(action, changes=changes, last=last):
            if action in ("move", "delete_file"):
                changes.append(action)
                if len(changes) == last + 1 or (lasting and len(changes) > last):
                    raise OSError("Connection refused")

        save(hdfs, name, 1)
        arrow.before = stop
        with suppress(errors.Error):
            save(hdfs, name, 2)
            found.add("returned")
        arrow.before = lambda action: None
        found.add(value_in(hdfs, name))
        assert value_in(hdfs, "") == value_in(hdfs, name)
        fs.delete_tree(hdfs.url, storage_options=hdfs.options)
        assert not hdfs.local.exists()
        if len(changes) <= last:
            break
    assert found == {1, 2, "returned"}


def test_pyarrows_other_filesystems_are_read(tmp_path):
    arrow = pytest.importorskip("pyarrow.fs", reason="needs pip install pyarrow")
    options = {"fs": ArrowFSWrapper(arrow.LocalFileSystem())}
    for value in (1, 2):
        ckpt.save(str(tmp_path / "m"), {"w": np.full(3, value)}, storage_options=options)
        assert ckpt.load(str(tmp_path / "m"), storage_options=options)["w"][0] == value
