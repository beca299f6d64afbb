"""S3 and the services like it, through the aiobotocore client that s3fs sets up.

Cloudflare R2 takes only parts of one size. A file whose size is not known in advance can then reach
335 GB, unless `part_bytes` is raised above 32 MiB.
"""

from __future__ import annotations

import io
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import s3fs.core
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.exceptions import ClientError
from botocore.session import Session
from s3fs.errors import translate_boto_error

from ckpt.errors import (
    AbortedError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnimplementedError,
)
from ckpt.fs.backends.fsspec import nanoseconds
from ckpt.fs.backends.http_ranges import Fetched, content_range, range_header, receive
from ckpt.fs.backends.object_stores.base import ObjectStore
from ckpt.fs.backends.object_stores.uploads import MIB, PartWriter, Upload, part_size
from ckpt.fs.backends.retries import retried_like_s3fs
from ckpt.fs.contract import Stat, WriteOptions
from ckpt.fs.redact import LOGIN, redact_url
from ckpt.fs.translate_errors import status_of
from ckpt.fs.urls import Url

if not s3fs.core.S3FileSystem.async_impl:
    raise ImportError("its client is not asynchronous")

T = TypeVar("T")

_CONNECTIONS = 64
_COPY_PART_BYTES = 128 * MIB
_CONFLICT = "ConditionalRequestConflict"
_STALE_TOKEN_CODES = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired"}
#: The answers that s3fs retries: throttling, as AWS and MinIO call it, and a garbled body.
_RETRIED_CODES = {
    "SlowDown",
    "SlowDownRead",
    "SlowDownWrite",
    "ServiceUnavailable",
    "XAmzContentSHA256Mismatch",
}


class S3(ObjectStore):
    #: The arguments of botocore's session.
    passed_on = "profile|session_vars|event_hooks|include_builtin_handlers"
    _logins = (
        *("key", "secret", "token", "username", "password"),
        *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
    )

    @classmethod
    def options_in(cls, kind: Any, url: Url) -> dict[str, Any]:
        if not (login := re.match(LOGIN, url.authority)):
            return {}
        key, _, secret = login[0][:-1].partition(":")
        return {"key": unquote(key), "secret": unquote(secret)}

    @classmethod
    def endpoint_in(cls, options: dict[str, Any]) -> str:
        given = options.get("endpoint_url") or (options.get("client_kwargs") or {}).get(
            "endpoint_url"
        )
        if not given:  # the environment or the profile may name one
            session = options.get("session") or Session(profile=options.get("profile"))
            files = session.full_config, session.get_scoped_config()
            given = ConfiguredEndpointProvider(*files, "s3").provide()
        return redact_url(given or "").rstrip("/")

    @classmethod
    def connect(cls, kind: Any, options: dict[str, Any]) -> Any:
        config = {"max_pool_connections": _CONNECTIONS, **(options.get("config_kwargs") or {})}
        client = super().connect(kind, {**options, "config_kwargs": config})
        client.connect()  # sends nothing; left to the first request, threads would race to do it
        unknown = set(client.s3_additional_kwargs)
        for method in client.s3.meta.method_to_api_mapping if unknown else ():
            unknown -= _arguments_of(client.s3, method)
        if unknown:
            raise InvalidArgumentError(
                f"no request of S3 takes {sorted(map(str, unknown))}, from s3_additional_kwargs"
            )
        return client

    def _split(self, path: str) -> tuple[str, str]:
        if path.startswith("arn:"):  # an access point, with slashes of its own
            bucket, key, _ = self.client.split_path(path)
            return bucket, key
        return super()._split(path)

    async def _call(self, method: str, **arguments: Any) -> Any:
        return await self._retried(partial(self._call_once, method, **arguments))

    async def _retried(self, request: Callable[[], Awaitable[T]]) -> T:
        """One request, with the retries and the errors that s3fs gives its own."""
        try:
            return await retried_like_s3fs(request, _may_pass, self._client.retries)
        except ClientError as error:
            if _code_of(error) in _STALE_TOKEN_CODES:
                message = error.response["Error"].get("Message", "")
                raise PermissionDeniedError(
                    f"the session token was refused ({_code_of(error)}: {message}); "
                    "renew the credentials"
                ) from error
            raise translate_boto_error(error) from error

    async def _call_once(self, method: str, **arguments: Any) -> Any:
        """One request, with the arguments that s3fs gives its own."""
        client = self._client
        await client.set_session()
        s3 = await client.get_s3(arguments["Bucket"])
        accepted = _arguments_of(s3, method)
        for name, value in {**client.s3_additional_kwargs, **client.req_kw}.items():
            # A copy needs a customer's key twice: to read its source, and to write.
            for each in (name, f"CopySource{name}") if name.startswith("SSECustomer") else [name]:
                if each in accepted and value is not None:
                    arguments.setdefault(each, value)
        if isinstance(body := arguments.get("Body"), io.BytesIO):
            body.seek(0)
        return await getattr(s3, method)(**arguments)

    async def _head(self, bucket: str, key: str) -> Stat:
        try:
            found = await self._call("head_object", Bucket=bucket, Key=key)
        except OSError as error:
            if status_of(error) == 400:  # the answer to a HEAD has no body to say why
                await self._get(bucket, key, 0, memoryview(bytearray(1)))
            raise
        return _describe(found, "ContentLength")

    async def _list(self, bucket: str, prefix: str, *, everything: bool) -> dict[str, Stat]:
        keys: dict[str, Stat] = {}
        query: dict[str, Any] = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        while True:
            page = await self._call("list_objects_v2", **query, MaxKeys=1000 if everything else 2)
            keys |= {item["Key"]: _describe(item, "Size") for item in page.get("Contents", [])}
            keys |= {item["Prefix"]: Stat() for item in page.get("CommonPrefixes", [])}
            if not page.get("IsTruncated") or (keys and not everything):
                return keys
            query["ContinuationToken"] = page["NextContinuationToken"]

    async def _get(self, bucket: str, key: str, offset: int, buffer: memoryview) -> Fetched:
        return await self._retried(partial(self._get_once, bucket, key, offset, buffer))

    async def _get_once(self, bucket: str, key: str, offset: int, buffer: memoryview) -> Fetched:
        wanted = range_header(offset, len(buffer))
        answer = await self._call_once("get_object", Bucket=bucket, Key=key, Range=wanted)
        try:
            start, size = content_range(answer["ResponseMetadata"]["HTTPHeaders"])
            count = await receive(answer["Body"].read, offset - start, buffer)
        finally:
            answer["Body"].close()
        return Fetched(count, answer.get("ETag", ""), size)

    async def _remove(self, bucket: str, key: str) -> None:
        await self._call("delete_object", Bucket=bucket, Key=key)

    def _upload(self, bucket: str, key: str, options: WriteOptions) -> Upload:
        return _S3Upload(self, bucket, key, options)

    def copy(self, source: str, target: str) -> None:
        try:
            self._copy(source, target)
        except OSError as error:
            if _is_unimplemented(error):
                raise UnimplementedError("this store cannot copy a file by itself") from error
            raise

    def _copy(self, source: str, target: str) -> None:
        """Copy on the server. s3fs's copy runs out of parts, and leaves a failed upload open."""
        found = self._stat_file(source)
        origin = dict(zip(("Bucket", "Key"), self._object(source), strict=True))
        bucket, key = self._object(target)
        if found.size <= _COPY_PART_BYTES:
            self.run(self._call("copy_object", Bucket=bucket, Key=key, CopySource=origin))
            return
        upload = _S3Upload(self, bucket, key, WriteOptions())
        writer = PartWriter(self, target, upload, WriteOptions())
        size = part_size(_COPY_PART_BYTES, found.size, 0)
        try:
            for offset in range(0, found.size, size):
                wanted = range_header(offset, min(size, found.size - offset))
                writer.add_part(partial(upload.copy_part, origin, wanted), self.concurrency)
            receipts = writer.receipts()
            if self._stat_file(source).version != found.version:
                raise AbortedError("the file was replaced while it was being copied")
            self.run(upload.finish(receipts))
        except BaseException:
            with suppress(Exception):
                writer.abort()
            raise


def _arguments_of(s3: Any, method: str) -> set[str]:
    operation = s3.meta.service_model.operation_model(s3.meta.method_to_api_mapping[method])
    return set(operation.input_shape.members if operation.input_shape else ())


def _code_of(error: BaseException) -> str | None:
    """S3's name for the failure, from botocore's error or from the one that s3fs makes of it."""
    for link in (error, error.__cause__):
        if isinstance(link, ClientError):
            return str(link.response["Error"].get("Code"))
    return None


def _is_unimplemented(error: BaseException) -> bool:
    return status_of(error) == 501 or _code_of(error) == "NotImplemented"


def _may_pass(error: Exception) -> bool:
    if _code_of(error) == _CONFLICT:  # AWS wants an upload in parts to be made anew
        return getattr(error, "operation_name", None) == "PutObject"
    if _code_of(error) in _RETRIED_CODES:
        return True
    # Users extend these two with s3fs's `add_retryable_error` and `set_custom_error_handler`.
    custom = getattr(s3fs.core, "CUSTOM_ERROR_HANDLER", None)
    return isinstance(error, s3fs.core.S3_RETRYABLE_ERRORS) or bool(custom and custom(error))


def _describe(found: dict[str, Any], size: str) -> Stat:
    return Stat(found[size], False, nanoseconds(found.get("LastModified")), found.get("ETag", ""))


def is_r2(endpoint: str) -> bool:
    return (urlsplit(endpoint).hostname or "").endswith(".r2.cloudflarestorage.com")


def _receipt(number: int, answer: dict[str, Any], algorithm: str | None) -> dict[str, Any]:
    """An upload that was begun with a checksum algorithm needs each part's checksum again."""
    names = ["ETag", f"Checksum{algorithm.upper()}"] if algorithm else ["ETag"]
    return {"PartNumber": number} | {name: answer[name] for name in names if name in answer}


class _S3Upload:
    parallel = True

    def __init__(self, store: S3, bucket: str, key: str, options: WriteOptions) -> None:
        client = store.client
        self._call, self._head = store._call, partial(store._head, bucket, key)
        self._target = {"Bucket": bucket, "Key": key}
        self._algorithm = client.s3_additional_kwargs.get("ChecksumAlgorithm")
        self.equal_parts = client.fixed_upload_size or is_r2(client.s3.meta.endpoint_url)
        self._conditions = {"IfNoneMatch": "*"} if options.exclusive else {}
        if options.if_version:
            self._conditions["IfMatch"] = options.if_version
        if any(name not in _arguments_of(client.s3, "put_object") for name in self._conditions):
            raise UnimplementedError(
                "this botocore cannot write on a condition, so two writers of one name on S3 could "
                "spoil each other's files: pip install --upgrade 'aiobotocore>=2.19'"
            )

    async def _publish(self, method: str, **arguments: Any) -> None:
        request = partial(self._call, method, **self._target, **arguments)
        try:
            await request(**self._conditions)
        except OSError as error:
            status, code, etag = status_of(error), _code_of(error), self._conditions.get("IfMatch")
            if code == _CONFLICT:
                raise AbortedError("another request on the file got in the way") from error
            if self._conditions and _is_unimplemented(error):
                await request()  # the store takes no conditions; they were checked a moment ago
            elif status == 412 and etag and (await self._head()).version == etag:
                await request(IfMatch=etag.strip('"'))  # Ceph compares the ETag without quotes
            else:
                raise

    async def put(self, data: bytes) -> None:
        await self._publish("put_object", Body=data)

    async def begin(self) -> None:
        answer = await self._call("create_multipart_upload", **self._target)
        self._target["UploadId"] = answer["UploadId"]

    async def send(self, number: int, offset: int, part: io.BytesIO, last: bool) -> Any:
        # Sent as a file, since botocore would copy a body of bytes.
        answer = await self._call("upload_part", **self._target, PartNumber=number, Body=part)
        part.truncate(0)  # reference cycles in the request would keep its memory for a while
        return _receipt(number, answer, self._algorithm)

    async def copy_part(self, origin: dict[str, str], wanted: str, number: int) -> Any:
        source = {"CopySource": origin, "CopySourceRange": wanted}
        answer = await self._call("upload_part_copy", **self._target, **source, PartNumber=number)
        return _receipt(number, answer["CopyPartResult"], self._algorithm)

    async def finish(self, receipts: list[Any]) -> None:
        await self._publish("complete_multipart_upload", MultipartUpload={"Parts": receipts})

    async def cancel(self) -> None:
        await self._call("abort_multipart_upload", **self._target)
