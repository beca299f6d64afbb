"""Telling whether tensors are equal without holding them side by side."""

from __future__ import annotations

import xxhash

from ckpt.core.dtypes import bytes_of
from ckpt.core.source import CHUNK_BYTES, Source
from ckpt.fs.abandoning import stop_if_abandoned


def digest_of(source: Source, key: str) -> bytes:
    """A digest of a tensor's values, without its dtype and shape. It is never stored."""
    digest, is_numeric = xxhash.xxh3_128(), source.infos()[key].dtype.is_numeric
    for _, array in source.chunks(key, CHUNK_BYTES // 4):
        stop_if_abandoned()
        digest.update(bytes_of(array) if is_numeric else ascii(array.ravel().tolist()).encode())
    return digest.digest()
