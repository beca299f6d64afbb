"""S3 and the services like it, through the aiobotocore client that s3fs sets up."""

from __future__ import annotations

import asyncio
import io
import re
from typing import Any
from urllib.parse import unquote

import s3fs.core
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error

from ckpt.fs.backends.fsspec import nanoseconds
from ckpt.fs.backends.http_ranges import Fetched, content_range, range_header, receive
from ckpt.fs.backends.object_stores.base import ObjectStore, Upload
from ckpt.fs.contract import Stat, WriteOptions
from ckpt.fs.redact import LOGIN
from ckpt.fs.translate_errors import status_of
from ckpt.fs.urls import Url

if not s3fs.core.S3FileSystem.async_impl:
    raise ImportError("its client is not asynchronous")

_CONNECTIONS = 64
#: The answers that s3fs retries: throttling, as AWS and MinIO call it, and a garbled body.
_RETRIED_CODES = {
    "SlowDown",
    "SlowDownRead",
    "SlowDownWrite",
    "ServiceUnavailable",
    "XAmzContentSHA256Mismatch",
}


class S3(ObjectStore):
    @classmethod
    def options_in(cls, kind: Any, url: Url) -> dict[str, Any]:
        if not (login := re.match(LOGIN, url.authority)):
            return {}
        key, _, secret = login[0][:-1].partition(":")
        return {"key": unquote(key), "secret": unquote(secret)}

    @classmethod
    def connect(cls, kind: Any, options: dict[str, Any]) -> Any:
        config = {"max_pool_connections": _CONNECTIONS, **(options.get("config_kwargs") or {})}
        client = super().connect(kind, {**options, "config_kwargs": config})
        client.connect()  # sends nothing; left to the first request, threads would race to do it
        return client

    def _split(self, path: str) -> tuple[str, str]:
        if path.startswith("arn:"):  # an access point, with slashes of its own
            bucket, key, _ = self.client.split_path(path)
            return bucket, key
        return super()._split(path)

    async def _call(self, method: str, **arguments: Any) -> Any:
        """One request, with the arguments and the retries that s3fs gives its own."""
        client = self._client
        await client.set_session()
        s3 = await client.get_s3(arguments["Bucket"])
        operation = s3.meta.service_model.operation_model(s3.meta.method_to_api_mapping[method])
        for name, value in {**client.s3_additional_kwargs, **client.req_kw}.items():
            if name in operation.input_shape.members and value is not None:
                arguments.setdefault(name, value)
        try:
            return await _retrying(getattr(s3, method), arguments, client.retries)
        except ClientError as error:
            raise translate_boto_error(error) from error

    async def _head(self, bucket: str, key: str) -> Stat:
        return _describe(await self._call("head_object", Bucket=bucket, Key=key), "ContentLength")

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
        wanted = range_header(offset, len(buffer))
        answer = await self._call("get_object", Bucket=bucket, Key=key, Range=wanted)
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
        if "?versionId=" in source + target:  # s3fs would cut the name there
            super().copy(source, target)
        else:
            self.flush_caches()
            self.client.cp_file(source, target)


async def _retrying(request: Any, arguments: dict[str, Any], attempts: int) -> Any:
    for attempt in range(attempts - 1):
        try:
            return await request(**arguments)
        except Exception as error:
            if not _is_worth_retrying(error):
                raise
        await asyncio.sleep(min(0.1 * 1.7**attempt, 15))
        if isinstance(body := arguments.get("Body"), io.BytesIO):
            body.seek(0)
    return await request(**arguments)


def _is_worth_retrying(error: Exception) -> bool:
    if isinstance(error, ClientError) and error.response["Error"].get("Code") in _RETRIED_CODES:
        return True
    # Users extend these two with s3fs's `add_retryable_error` and `set_custom_error_handler`.
    custom = getattr(s3fs.core, "CUSTOM_ERROR_HANDLER", None)
    return isinstance(error, s3fs.core.S3_RETRYABLE_ERRORS) or bool(custom and custom(error))


def _describe(found: dict[str, Any], size: str) -> Stat:
    return Stat(found[size], False, nanoseconds(found.get("LastModified")), found.get("ETag", ""))


class _S3Upload:
    parallel = True

    def __init__(self, store: S3, bucket: str, key: str, options: WriteOptions) -> None:
        self._call = store._call
        self._target = {"Bucket": bucket, "Key": key}
        self._conditions = {"IfNoneMatch": "*"} if options.exclusive else {}
        if options.if_version:
            self._conditions["IfMatch"] = options.if_version

    async def _publish(self, method: str, **arguments: Any) -> None:
        try:
            await self._call(method, **self._target, **self._conditions, **arguments)
        except Exception as error:
            if not self._conditions or status_of(error) != 501:
                raise
            # This service has no conditional writes. They were checked a moment ago.
            await self._call(method, **self._target, **arguments)

    async def put(self, data: bytes) -> None:
        await self._publish("put_object", Body=data)

    async def begin(self) -> None:
        answer = await self._call("create_multipart_upload", **self._target)
        self._target["UploadId"] = answer["UploadId"]

    async def send(self, number: int, offset: int, part: io.BytesIO, last: bool) -> Any:
        part.seek(0)  # sent as a file, since botocore would copy a body of bytes
        answer = await self._call("upload_part", **self._target, PartNumber=number, Body=part)
        part.truncate(0)  # reference cycles in the request would keep its memory for a while
        return {"PartNumber": number, "ETag": answer["ETag"]}

    async def finish(self, receipts: list[Any]) -> None:
        await self._publish("complete_multipart_upload", MultipartUpload={"Parts": receipts})

    async def cancel(self) -> None:
        await self._call("abort_multipart_upload", **self._target)
