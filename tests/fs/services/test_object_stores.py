"""Where S3's imitations, and the real services, differ from the servers that tests can run."""

import os
import re

import numpy as np
import pytest

import ckpt
from ckpt import errors, fs
from ckpt.fs import WriteOptions
from ckpt.fs.backends.object_stores.uploads import MIB, part_size
from ckpt.fs.resolving.resolve import resolve
from tests.fs.services.site import Answer, Site
from tests.fs.test_remote import LARGE, top_of, unfinished_uploads
from tests.servers import ROOT, proxied

heavy = pytest.mark.heavy


def is_conditional(request):
    return "if-none-match" in request.headers or "if-match" in request.headers


@heavy
def test_ceph_is_sent_etags_without_quotes(minio):
    with proxied(minio) as ceph:
        ceph.proxy.fail(412, lambda request: '"' in request.headers.get("if-match", ""))
        for value in (1, 2):
            ckpt.save(f"{ceph.url}/m", {"w": np.full(3, value)}, storage_options=ceph.options)
        assert ckpt.load(f"{ceph.url}/m", storage_options=ceph.options)["w"][0] == 2
        index = top_of(ceph) / "m.index"
        stale = WriteOptions(if_version=index.stat().version)
        index.write_bytes(LARGE, stale)
        with pytest.raises(errors.AbortedError):
            index.write_bytes(b"late", stale)
        assert index.stat().size == len(LARGE)


@heavy
def test_r2_gets_parts_of_one_size(watched_s3, monkeypatch):
    from ckpt.fs.backends.object_stores import uploads

    # Parts grow with each one, as they otherwise do past 14 GB.
    monkeypatch.setattr(uploads, "part_size", lambda least, hint, written: 5 * MIB + written // 5)

    def sizes(**options):
        watched_s3.proxy.reset()
        resolve(f"{watched_s3.url}/f", watched_s3.options | options).write_bytes(bytes(12 * MIB))
        sent = [request for request in watched_s3.proxy.requests if "partNumber" in request.query]
        return sorted(request.sent // MIB for request in sent)

    assert (sizes(), sizes(fixed_upload_size=True)) == ([1, 5, 6], [2, 5, 5])
    monkeypatch.setattr(uploads, "_MOST_PARTS", 1)
    with pytest.raises(errors.ResourceExhaustedError, match="part_bytes"):
        sizes(fixed_upload_size=True)
    assert unfinished_uploads(watched_s3) == []


@heavy
def test_r2_is_known_by_its_address(s3):
    from ckpt.fs.backends.object_stores.s3 import is_r2

    assert is_r2("https://account.eu.r2.cloudflarestorage.com/")
    assert not is_r2(s3.options["endpoint_url"])


def test_the_copy_of_the_largest_object_fits_s3s_parts():
    assert (5 << 40) / part_size(128 * MIB, 5 << 40, 0) < 10_000


@heavy
@pytest.mark.parametrize("ending", ["success", "refused part", "replaced source"])
def test_a_large_copy_is_made_in_parts_on_the_server(minio, monkeypatch, ending):
    monkeypatch.setattr("ckpt.fs.backends.object_stores.s3._COPY_PART_BYTES", 5 * MIB)
    data, name = os.urandom(11 * MIB), "a b+?versionId=1"
    (top_of(minio) / name).write_bytes(data)

    def interfere(request):
        if "partNumber=2" in request.query and ending == "replaced source":
            (top_of(minio) / name).write_bytes(data[::-1])
        return "partNumber=2" in request.query and ending == "refused part"

    with proxied(minio) as folder:
        top = resolve(folder.url, folder.options | {"requester_pays": True})
        folder.proxy.fail(403, interfere)
        if ending == "success":
            (top / name).copy(top / "copy")
            requests = folder.proxy.requests
            assert sum("x-amz-copy-source-range" in request.headers for request in requests) == 3
            assert all("x-amz-request-payer" in request.headers for request in requests)
            same = (top / "copy").read_bytes() == data
            assert same
        else:
            error = (
                errors.PermissionDeniedError if ending == "refused part" else errors.AbortedError
            )
            with pytest.raises(error):
                (top / name).copy(top / "copy")
            assert not (top / "copy").exists()
    assert unfinished_uploads(minio) == []


@heavy
@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidToken"])
def test_a_stale_token_is_a_refusal(watched_s3, code):
    watched_s3.proxy.fail(400, code=code)
    url, options = f"{watched_s3.url}/m", watched_s3.options
    for function, *more in [[fs.exists], [ckpt.load], [ckpt.save, {"w": np.ones(3)}]]:
        with pytest.raises(errors.PermissionDeniedError, match="renew the credentials"):
            function(url, *more, storage_options=options)


@heavy
def test_a_conflict_is_tried_again_and_never_taken_for_a_file(watched_s3):
    top, proxy, only_new = top_of(watched_s3), watched_s3.proxy, WriteOptions(exclusive=True)
    proxy.fail(409, is_conditional, code="ConditionalRequestConflict", times=2)
    (top / "first").write_bytes(b"data", only_new)
    proxy.fail(409, is_conditional, code="ConditionalRequestConflict")
    for data in [b"data", LARGE]:
        with pytest.raises(errors.AbortedError, match="another request"):
            (top / "second").write_bytes(data, only_new)
    assert top.children() == ["first"]


@heavy
def test_conditions_may_be_declined_with_a_400(watched_s3):
    watched_s3.proxy.fail(400, is_conditional, code="NotImplemented")
    ckpt.save(f"{watched_s3.url}/m", {"w": np.ones(3)}, storage_options=watched_s3.options)
    assert ckpt.load(f"{watched_s3.url}/m", storage_options=watched_s3.options)["w"].sum() == 3


@heavy
def test_conditions_are_sent_or_their_loss_is_told(watched_s3, monkeypatch):
    assert re.search(r'"aiobotocore>=2\.19"', (ROOT / "pyproject.toml").read_text())
    top, requests = top_of(watched_s3), watched_s3.proxy.requests
    (top / "new").write_bytes(b"", WriteOptions(exclusive=True))
    assert is_conditional(requests[-1])
    monkeypatch.setattr("ckpt.fs.backends.object_stores.s3._arguments_of", lambda *_: ())
    with pytest.warns(RuntimeWarning, match="aiobotocore>=2.19"):
        (top / "old").write_bytes(b"", WriteOptions(exclusive=True))
    assert not is_conditional(requests[-1])


@heavy
def test_parts_carry_the_checksum_that_was_asked_for(minio):
    options = minio.options | {"s3_additional_kwargs": {"ChecksumAlgorithm": "SHA256"}}
    file = resolve(f"{minio.url}/file", options)
    file.write_bytes(LARGE)
    assert file.stat().size == len(LARGE)


@heavy
def test_a_part_cannot_be_set_larger_than_the_store_takes(s3):
    with pytest.raises(errors.InvalidArgumentError, match="at most 5120 MiB"):
        fs.set_options(s3.url, part_bytes=6 << 30, storage_options=s3.options)


@heavy
def test_gcs_refuses_an_object_that_is_stored_compressed(gcs):
    inflated = Answer(200, b"text" * 99, {"x-goog-stored-content-encoding": "gzip"})
    with Site(lambda request: inflated) as site:
        file = resolve("gs://bucket/file", gcs.options | {"endpoint_url": site.url})
        with pytest.raises(errors.UnimplementedError, match="gzip"):
            file.open().read(0, 30)


@heavy
def test_azure_tells_the_loser_of_two_writers_and_keeps_to_timeouts(azure):
    with proxied(azure) as folder:
        top = resolve(folder.url, folder.options | {"timeout": 77})
        slow = (top / "file").create()
        slow.write(LARGE)
        (top / "file").write_bytes(b"quick")
        # Azurite keeps the blocks that the service drops.
        folder.proxy.fail(400, lambda got: "comp=blocklist" in got.query, code="InvalidBlockList")
        with pytest.raises(errors.AbortedError, match="another writer"):
            slow.commit()
        assert (top.children(), (top / "file").read_bytes()) == (["file"], b"quick")
        (top / "file").delete()
        assert all("timeout=77" in request.query for request in folder.proxy.requests)
