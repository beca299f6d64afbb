"""Where S3's imitations, and the real services, differ from the servers that tests can run."""

import base64
import hashlib
import json
import os
import re
import time
import zlib

import numpy as np
import pytest

import ckpt
from ckpt import errors, fs
from ckpt.formats.bundle.commit import BundleLayout
from ckpt.fs import WriteOptions
from ckpt.fs.backends.object_stores.uploads import MIB, part_size
from ckpt.fs.resolving.resolve import resolve
from ckpt.storage.commit.begin import begin_commit
from ckpt.storage.options import SaveOptions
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
def test_conditions_are_sent_or_the_write_is_refused(watched_s3, monkeypatch):
    assert re.search(r'"aiobotocore>=2\.19"', (ROOT / "pyproject.toml").read_text())
    top, requests = top_of(watched_s3), watched_s3.proxy.requests
    (top / "new").write_bytes(b"", WriteOptions(exclusive=True))
    assert is_conditional(requests[-1])
    monkeypatch.setattr("ckpt.fs.backends.object_stores.s3._arguments_of", lambda *_: ())
    with pytest.raises(errors.UnimplementedError, match=r"aiobotocore>=2\.19"):
        (top / "old").write_bytes(b"", WriteOptions(exclusive=True))
    assert top.children() == ["new"]


@heavy
def test_parts_carry_the_checksum_that_was_asked_for(minio):
    options = minio.options | {"s3_additional_kwargs": {"ChecksumAlgorithm": "SHA256"}}
    file = resolve(f"{minio.url}/file", options)
    file.write_bytes(LARGE)
    assert file.stat().size == len(LARGE)


@heavy
@pytest.mark.parametrize("signed", [True, False])
def test_each_part_has_its_crc_and_is_signed_unless_that_is_switched_off(minio, signed):
    data = np.random.default_rng(0).bytes(9 * MIB)
    unsigned = {} if signed else {"config_kwargs": {"s3": {"payload_signing_enabled": False}}}
    with proxied(minio) as folder:
        (file := resolve(f"{folder.url}/file", folder.options | unsigned)).write_bytes(data)
        sent = [each for each in folder.proxy.requests if "partNumber" in each.query]
        assert file.read_bytes() == data
    sent = [each.headers for each in sorted(sent, key=lambda each: -each.sent)]
    parts = data[: 8 * MIB], data[8 * MIB :]
    crcs = [base64.b64encode(zlib.crc32(part).to_bytes(4, "big")).decode() for part in parts]
    assert [headers["x-amz-checksum-crc32"] for headers in sent] == crcs
    hashes = [hashlib.sha256(part).hexdigest() if signed else "UNSIGNED-PAYLOAD" for part in parts]
    assert [headers["x-amz-content-sha256"] for headers in sent] == hashes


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


def is_copy(request):
    return "x-amz-copy-source" in request.headers


@heavy
@pytest.mark.parametrize("size", [9, 6 * MIB], ids=["whole", "parts"])
def test_a_copy_sends_the_customers_key_for_its_source(watched_s3, monkeypatch, size):
    monkeypatch.setattr("ckpt.fs.backends.object_stores.s3._COPY_PART_BYTES", 5 * MIB)
    key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    top = resolve(watched_s3.url, watched_s3.options | {"s3_additional_kwargs": key})
    (top / "a").write_bytes(bytes(size))
    (top / "a").copy_within(top / "b")
    copies = [request.headers for request in watched_s3.proxy.requests if is_copy(request)]
    assert copies
    for headers in copies:
        for part in ("algorithm", "key", "key-md5"):
            name = f"server-side-encryption-customer-{part}"
            assert headers[f"x-amz-copy-source-{name}"] == headers[f"x-amz-{name}"]


@heavy
@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (501, None, errors.UnimplementedError),
        (400, "NotImplemented", errors.UnimplementedError),
        (400, "InvalidRequest", errors.InvalidArgumentError),
        (403, None, errors.PermissionDeniedError),
    ],
)
def test_a_store_that_cannot_copy_says_so_at_once(watched_s3, status, code, kind):
    top, proxy = top_of(watched_s3), watched_s3.proxy
    (top / "a").write_bytes(b"data")
    proxy.fail(status, is_copy, code=code)
    with begin_commit(BundleLayout(top / "m"), SaveOptions(), 1) as commit, pytest.raises(kind):
        commit.share(top / "a")
    assert sum(map(is_copy, proxy.requests)) == 1
    if kind is errors.UnimplementedError:
        fs.copy(top / "a", top / "b")
        assert (top / "b").read_bytes() == b"data"


@heavy
def test_a_role_that_may_only_create_is_told_what_it_can_save(watched_s3):
    written, url, options = set(), watched_s3.url, watched_s3.options

    def replaces(request):
        is_taken = request.path in written
        if request.method == "PUT":
            written.add(request.path)
        return is_taken and request.method in ("PUT", "DELETE")

    watched_s3.proxy.fail(403, replaces)
    with pytest.raises(errors.PermissionDeniedError, match=r"may only create.*safetensors"):
        ckpt.save(f"{url}/m", {"w": np.ones(3)}, storage_options=options)
    ckpt.save(f"{url}/n.safetensors", {"w": np.ones(3)}, storage_options=options)


@heavy
def test_a_save_fails_if_the_file_that_hides_its_shards_stays(watched_s3):
    url, options = f"{watched_s3.url}/m.safetensors", watched_s3.options
    ckpt.save(url, {"a": np.zeros(9), "b": np.zeros(9)}, storage_options=options)
    watched_s3.proxy.fail(403, lambda request: request.method == "DELETE")
    with pytest.raises(errors.PermissionDeniedError, match=r"m\.safetensors"):
        tensors = {"a": np.ones(9), "b": np.ones(9)}
        ckpt.save(url, tensors, max_shard_size=80, storage_options=options)


@heavy
@pytest.mark.parametrize("left", ["block-001", "x" * 36, "1"])
def test_azure_takes_a_file_after_another_programs_broken_upload(azure, left):
    from azure.storage.blob import BlobClient

    file = top_of(azure) / "file"
    connection = azure.options["connection_string"]
    with BlobClient.from_connection_string(connection, *file.path.split("/", 1)) as other:
        other.stage_block(left, b"left behind")
    if len(left) > 1:
        file.write_bytes(LARGE)
        same = file.read_bytes() == LARGE
        assert same
    else:
        with pytest.raises(errors.FailedPreconditionError, match="another program left blocks"):
            file.write_bytes(LARGE)


@heavy
def test_google_gets_one_change_a_second_to_a_name(gcs, monkeypatch):
    from ckpt.fs.backends.object_stores import gcs as backend

    assert backend.is_google("https://storage.googleapis.com/storage/v1/")
    assert not backend.is_google(gcs.options["endpoint_url"])
    monkeypatch.setattr(backend, "is_google", lambda address: True)
    moments = []

    def note(request):
        if request.method != "GET":
            moments.append(time.monotonic())

    with proxied(gcs) as folder:
        folder.proxy.fail(429, note)
        file = top_of(folder) / "file"
        file.write_bytes(b"first")
        file.write_bytes(b"second")
        file.delete()
    assert len(moments) == 3
    assert min(np.diff(moments)) >= 1


@heavy
@pytest.mark.parametrize(
    "message",
    ["This bucket requires appendable objects.", "Zonal buckets do not support resumable upload."],
)
def test_a_zonal_bucket_is_refused_by_name(gcs, message):
    with Site(
        lambda got: Answer(400, json.dumps({"error": {"message": message}}).encode())
    ) as site:
        file = resolve("gs://bucket/file", gcs.options | {"endpoint_url": site.url})
        with pytest.raises(errors.UnimplementedError, match=r"zonal \(Rapid\) bucket"):
            file.write_bytes(b"data")


class HierarchicalBucket(Site):
    """A GCS bucket with folders and no objects, for a role that may not read the bucket itself."""

    def answer(self, request):
        kind, _, name = request.path.removeprefix("/storage/v1/b/bucket").lstrip("/").partition("/")
        prefix = request.query.get("prefix", name)
        inside = [each for each in self.folders if re.fullmatch(f"{prefix}[^/]+/", each)]
        if kind == "storageLayout":
            found = {"hierarchicalNamespace": {"enabled": True}}
        elif kind == "o" and not name:
            found = {"prefixes": inside if "includeFoldersAsPrefixes" in request.query else []}
        elif kind == "folders" and name in self.folders:
            found = {"name": name}
            if request.method == "DELETE" and not inside:
                self.folders.remove(name)
        else:
            return Answer(404 if kind else 403)
        return Answer(200, json.dumps(found).encode())


@heavy
def test_empty_folders_of_a_hierarchical_bucket_are_seen_and_deleted(gcs, monkeypatch):
    monkeypatch.setattr("ckpt.fs.backends.object_stores.gcs.is_google", lambda address: True)
    with HierarchicalBucket() as site:
        site.folders = {"run/", "run/a/", "run/a/b/", "other/"}
        top = resolve("gs://bucket", gcs.options | {"endpoint_url": site.url})
        assert fs.children(top / "run") == ["a"]
        assert (fs.is_dir(top / "run/a/b"), fs.exists(top / "run/none")) == (True, False)
        fs.delete_tree(top / "run")
        assert site.folders == {"other/"}
