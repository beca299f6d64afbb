"""The ways in which remote storage and its clients go wrong, against real servers."""

import logging
import os
import signal
import subprocess
import sys
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckpt import errors, fs
from ckpt.fs import WriteOptions
from ckpt.fs.backends.object_stores.base import ObjectStore
from ckpt.fs.backends.object_stores.uploads import MIB, part_size
from ckpt.fs.resolving.resolve import resolve
from tests.fs.backends import OBJECT_STORES, each, empty_folder
from tests.fs.proxy import Proxy
from tests.servers import SECRET, SFTP_PASSWORD, SFTP_USER, proxied

heavy = pytest.mark.heavy
LARGE = bytes(9 * MIB)  # two parts


def top_of(folder):
    return resolve(folder.url, folder.options)


def unfinished_uploads(folder):
    bucket, _, prefix = top_of(folder).path.partition("/")
    client = top_of(folder).fs.backend.client
    uploads = client.list_multipart_uploads(bucket)
    return [upload for upload in uploads if upload["Key"].startswith(prefix)]


@pytest.mark.parametrize("size_hint", [None, 10**12, 10**12 - 10**9, 1])
def test_the_parts_of_a_terabyte_fit_s3s_limits(size_hint):
    sizes, written = [], 0
    while written < 10**12:
        sizes.append(part_size(8 * MIB, size_hint, written))
        written += sizes[-1]
    assert len(sizes) <= 10_000
    assert 5 * MIB <= min(sizes) <= max(sizes) <= 5 << 30


_WRITER = """
import os, signal, sys, time
from ckpt import fs
folders = {folders!r}
files = [fs.open(url + "/file", "wb", storage_options=options) for url, options in folders]
for file in files:
    file.write(bytes(9 << 20))
print("writing", flush=True)
if sys.argv[1] == "interrupt":
    with files[0], files[1]:
        while True:
            files[1].write(bytes(1 << 20))
"""


@heavy
@pytest.mark.parametrize("ending", ["exit", "interrupt"])
def test_the_end_of_a_process_publishes_nothing(ending, request):
    names = ["sftp", "minio", "s3", "gcs", "azure"]
    folders = [request.getfixturevalue(name) for name in names]
    for folder in folders:
        (top_of(folder) / "file").write_bytes(b"old")
    code = _WRITER.format(folders=[(folder.url, folder.options) for folder in folders])
    with subprocess.Popen([sys.executable, "-c", code, ending], stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline() == b"writing\n"
            if ending == "interrupt":
                writer.send_signal(signal.SIGINT)
            assert writer.wait(60) == {"exit": 0, "interrupt": -signal.SIGINT}[ending]
        finally:
            writer.kill()
    for top in map(top_of, folders):
        assert (top.children(), (top / "file").read_bytes()) == (["file"], b"old")
    assert unfinished_uploads(folders[1]) == unfinished_uploads(folders[2]) == []


@heavy
@pytest.mark.parametrize("ending", ["exception", "drop", "refused part"])
def test_an_upload_that_ends_badly_is_cancelled(watched_s3, ending):
    file = (top_of(watched_s3) / "file").create()
    file.write(LARGE)
    assert len(unfinished_uploads(watched_s3)) == 1
    if ending == "exception":
        with pytest.raises(ZeroDivisionError), file:
            file.write(1 / 0)
    elif ending == "refused part":
        watched_s3.proxy.fail(403, lambda request: "partNumber=2" in request.query)
        with pytest.raises(errors.PermissionDeniedError):
            file.commit()
    del file
    assert (top_of(watched_s3).exists(), unfinished_uploads(watched_s3)) == (False, [])


@heavy
def test_a_part_that_is_sent_again_is_sent_whole(watched_s3):
    options = {**watched_s3.options, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
    file, data = resolve(f"{watched_s3.url}/file", options), os.urandom(len(LARGE))
    watched_s3.proxy.fail(429, lambda request: "partNumber=1" in request.query, times=1)
    file.write_bytes(data)
    same = file.read_bytes() == data
    assert same


@heavy
def test_s3_requests_carry_the_options_that_they_accept(watched_s3):
    extra = {"s3_additional_kwargs": {"StorageClass": "STANDARD_IA"}, "requester_pays": True}
    top = resolve(watched_s3.url, watched_s3.options | extra)
    for name, data in [("small", b"1"), ("large", LARGE)]:
        (top / name).write_bytes(data)
        assert (top / name).read_bytes(1) == data[:1]
    (top / "small").delete()
    assert top.children() == ["large"]
    requests = watched_s3.proxy.requests
    assert {request.headers.get("x-amz-request-payer") for request in requests} == {"requester"}
    classed = [r.method for r in requests if r.headers.get("x-amz-storage-class") == "STANDARD_IA"]
    assert classed == ["PUT", "POST"]  # the small file, and the start of the large one


@heavy
def test_s3_retries_as_s3fs_is_set_to(watched_s3, monkeypatch):
    import s3fs.core

    options = {**watched_s3.options, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
    file, proxy = resolve(f"{watched_s3.url}/file", options), watched_s3.proxy
    monkeypatch.setattr(s3fs.core.S3FileSystem, "retries", 3)

    def attempts(status, error):
        proxy.reset()
        proxy.fail(status)
        with pytest.raises(error):
            file.write_bytes(b"data")
        return len(proxy.requests)

    assert attempts(429, errors.UnavailableError) == 3
    assert attempts(403, errors.PermissionDeniedError) == 1
    monkeypatch.setattr(s3fs.core, "CUSTOM_ERROR_HANDLER", None)  # so that it is put back
    s3fs.core.set_custom_error_handler(lambda error: True)
    assert attempts(403, errors.PermissionDeniedError) == 3


@heavy
def test_an_upload_stays_within_its_memory(minio):
    options = {**minio.options, "default_block_size": MIB}  # a filesystem of its own to tune
    fs.set_options(minio.url, upload_bytes=24 * MIB, storage_options=options)
    with fs.open(f"{minio.url}/f", "wb", storage_options=options) as file:
        tracemalloc.start()
        try:
            for _ in range(16):
                file.write(LARGE)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 32 * MIB
    assert fs.size(f"{minio.url}/f", storage_options=options) == 16 * len(LARGE)


@pytest.mark.parametrize("name", each(["s3", "minio", "azure"]))
@pytest.mark.parametrize("data", [b"", LARGE], ids=["empty", "parts"])
def test_the_service_itself_checks_conditions(name, data, request, monkeypatch):
    monkeypatch.setattr(ObjectStore, "check_conditions", lambda *arguments: None)
    file = top_of(empty_folder(name, request)) / "file"
    file.write_bytes(b"first", WriteOptions(exclusive=True))
    stale = file.stat().version
    file.write_bytes(b"second", WriteOptions(if_version=stale))
    with pytest.raises(errors.AlreadyExistsError):
        file.write_bytes(data, WriteOptions(exclusive=True))
    if name != "s3" or not data:  # moto ignores If-Match at the end of a multipart upload
        with pytest.raises(errors.AbortedError):
            file.write_bytes(data, WriteOptions(if_version=stale))
    assert file.read_bytes() == b"second"


@heavy
def test_gcs_is_sent_the_conditions_that_its_emulator_ignores(gcs):
    with proxied(gcs) as folder:
        file = top_of(folder) / "file"
        file.write_bytes(b"", WriteOptions(exclusive=True))
        version = file.stat().version
        folder.proxy.fail(412, lambda request: f"ifGenerationMatch={version}" in request.query)
        for data in [b"", LARGE]:
            with pytest.raises(errors.AbortedError):
                file.write_bytes(data, WriteOptions(if_version=version))
        assert any("ifGenerationMatch=0" in request.query for request in folder.proxy.requests)


@heavy
def test_a_service_without_conditional_writes_still_works(watched_s3):
    watched_s3.proxy.fail(501, lambda request: "if-none-match" in request.headers)
    file = top_of(watched_s3) / "file"
    file.write_bytes(b"first", WriteOptions(exclusive=True))
    with pytest.raises(errors.AlreadyExistsError):
        file.write_bytes(b"second", WriteOptions(exclusive=True))
    assert file.read_bytes() == b"first"


@pytest.mark.parametrize("name", each([*OBJECT_STORES, "http"]))
def test_a_reader_never_mixes_two_versions(name, request):
    folder = empty_folder(name, request)
    file = top_of(folder) / "file"
    put = (folder.local / "file").write_bytes if name == "http" else file.write_bytes
    put(b"old bytes")
    with file.open() as reader:
        assert reader.read(0, 3) == b"old"
        put(b"new BYTES" + b"!" * (name == "gcs"))  # whose emulator tells only the size
        if folder.local:
            os.utime(folder.local / "file", (1, 1))
        with pytest.raises(errors.AbortedError, match="replaced"):
            reader.read(4, 5)


@heavy
def test_a_stat_and_a_read_are_one_request_each(watched_s3):
    file = top_of(watched_s3) / "file"
    file.write_bytes(b"0123456789")
    assert (file.stat().size, file.open().read(8, 100)) == (10, b"89")
    assert [request.method for request in watched_s3.proxy.requests] == ["PUT", "HEAD", "GET"]


@heavy
def test_a_broken_download_goes_on_where_it_stopped(watched_s3):
    file, data = top_of(watched_s3) / "file", os.urandom(4 * MIB)
    file.write_bytes(data)
    watched_s3.proxy.fail(None, lambda request: request.method == "GET", times=1)
    same = file.read_bytes() == data
    assert same
    assert not watched_s3.proxy.requests[-1].headers["range"].startswith("bytes=0-")


@pytest.mark.parametrize("name", each(["s3", "minio", "azure"]))
def test_folder_markers_and_names_that_are_both(name, request):
    top = top_of(empty_folder(name, request))
    for key in ["marked/", "both/child", "both"]:
        top.with_ending("/" + key).write_bytes(b"")
    assert ((top / "marked").stat().is_dir, (top / "marked").children()) == (True, [])
    fs.delete_tree(top)
    assert not top.exists()


@heavy
def test_a_move_onto_itself_by_another_client_is_refused(s3):
    file = top_of(s3) / "file"
    file.write_bytes(b"kept")
    twin = {"storage_options": s3.options, "dst_storage_options": {**s3.options, "anon": False}}
    with pytest.raises(errors.FailedPreconditionError, match="same file"):
        fs.rename(file.url, file.url.replace("s3:", "s3a:"), **twin)
    assert file.read_bytes() == b"kept"


@heavy
def test_files_move_between_stores(s3, sftp):
    (top_of(s3) / "file").write_bytes(b"moved")
    options = {"storage_options": s3.options, "dst_storage_options": sftp.options}
    fs.rename(f"{s3.url}/file", f"{sftp.url}/file", **options)
    assert ((sftp.local / "file").read_bytes(), top_of(s3).exists()) == (b"moved", False)


@heavy
def test_a_missing_bucket_is_named_as_such(s3):
    assert not fs.exists("s3://nowhere/file", storage_options=s3.options)
    with pytest.raises(errors.InvalidArgumentError, match="bucket does not exist"):
        fs.open("s3://nowhere/file", "w", storage_options=s3.options).close()


@heavy
def test_a_users_client_is_not_trusted_to_be_fresh(s3):
    import s3fs

    client = s3fs.S3FileSystem(**s3.options, skip_instance_cache=True)
    client.pipe(f"{s3.url}/file", b"1")
    client.ls(s3.url)
    (top_of(s3) / "file").write_bytes(b"123")
    assert fs.open(f"{s3.url}/file", storage_options={"fs": client}).read() == "123"


@heavy
def test_sftp_connects_again(sftp):
    file = top_of(sftp) / "file"
    file.write_bytes(b"data")
    with file.open() as reader:
        file.fs.backend.client.client.close()
        assert reader.read(0, 4) == b"data"


@heavy
def test_a_server_without_ranges_sends_a_file_once(http_without_ranges):
    folder, data = http_without_ranges, os.urandom(8 * MIB)
    (folder.local / "file").write_bytes(data)
    with Proxy(folder.url) as proxy:
        with resolve(f"{proxy.url}/{folder.local.name}/file").open() as file:
            pieces = [file.read(7 * MIB, MIB)]
            with ThreadPoolExecutor(4) as pool:
                pieces[:0] = pool.map(lambda number: file.read(number * MIB, MIB), range(7))
        assert (b"".join(pieces) == data, len(proxy.requests)) == (True, 1)


@heavy
def test_web_names_are_escaped_once(http):
    for name in ["a b#é", "50%25", "page.html"]:
        (http.local / name).write_text(f"<html>{name}")
    assert fs.open(f"{http.url}/a%20b%23%C3%A9").read() == "<html>a b#é"
    texts = [fs.open(url).read() for url in fs.glob(f"{http.url}/*")]
    assert texts == ["<html>50%25", "<html>a b#é", "<html>page.html"]


@heavy
def test_a_presigned_url_is_read(minio):
    import s3fs

    (top_of(minio) / "a b").write_bytes(b"signed")
    client = s3fs.S3FileSystem(**minio.options, config_kwargs={"signature_version": "s3v4"})
    url = client.url(f"{minio.url}/a b")
    assert fs.open(url).read() == "signed"
    assert resolve(url).with_ending(".index").url == url.replace("?", ".index?")
    with pytest.raises(errors.PermissionDeniedError) as caught:
        fs.exists(url.replace("?", "x?"))
    assert url.rpartition("=")[2] not in "".join(traceback.format_exception(caught.value))


@heavy
def test_a_login_in_the_url_is_used(sftp, minio):
    sftp_options = {"look_for_keys": False, "allow_agent": False, "host_key_policy": "auto_add"}
    assert fs.is_dir(
        sftp.url.replace("//", f"//{SFTP_USER}:{SFTP_PASSWORD}@"), storage_options=sftp_options
    )
    endpoint = {"endpoint_url": minio.options["endpoint_url"]}
    assert fs.is_dir(f"s3://{minio.options['key']}:{SECRET}@bkt", storage_options=endpoint)
    for url, options in [(sftp.url, sftp_options), (minio.url, endpoint)]:
        with pytest.raises(errors.PermissionDeniedError):
            fs.exists(url.replace("//", "//test:wrong-one@"), storage_options=options)


@heavy
@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("http://me:hunter22@127.0.0.1:9/a", {}),
        ("http://hunter22@127.0.0.1:9/a", {}),
        ("http://127.0.0.1:9/a?x=hunter22", {}),
        ("zip://a::http://127.0.0.1:9/a.zip?token=hunter22", {}),
        ("sftp://me:hunter22/p@ss@127.0.0.1:9/a", {}),
        ("nothing://me:hunter22@host/a", {}),
        ("leaky://me:hunter22@host/a", {}),
        ("leaky://host/a", {"headers": {"Authorization": "Bearer hunter22"}}),
        ("leaky://host/a", {"connection_string": "AccountName=a;AccountKey=hunter22;"}),
    ],
)
def test_credentials_reach_no_message_log_or_repr(url, options, caplog):
    class Leaky(fs.FileSystem):
        children = read_into = None

        def stat(self, path):
            raise RuntimeError(f"hunter22 was refused, at {url} with {options}")

    pytest.importorskip("paramiko")
    pytest.importorskip("aiohttp")
    caplog.set_level(logging.DEBUG)
    fs.register("leaky", Leaky())
    shown = []
    try:
        with pytest.raises(errors.Error) as caught:
            shown.append(place := resolve(url, options))
            shown += [str(place), place.fs]
            place.stat()
    finally:
        fs.unregister("leaky")
    assert "hunter22" not in f"{shown} {traceback.format_exception(caught.value)} {caplog.text}"
