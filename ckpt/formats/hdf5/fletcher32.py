"""Fletcher-32 as HDF5's filter computes it, which neither h5py nor another library exposes.

With it, chunks are written and checked outside h5py, which allows one thread at a time.
"""

from __future__ import annotations

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.storage.reading.checksums import Algorithm

SIZE = 4

_MODULUS = 65535
_ROW = 257  # which divides the modulus
_FEW_WORDS = 8192
_WEIGHTS = np.stack([np.ones(_FEW_WORDS, np.uint64), np.arange(_FEW_WORDS, dtype=np.uint64)])


def checksum(data: bytes | memoryview) -> bytes:
    """The bytes that follow a chunk, which must be shorter than 4 GiB.

    Over big-endian 16-bit words w[0..n), the last one padded with a zero:

        u16 sum(w[i]) | u16 sum((n - i) * w[i])

    Both are modulo 65535, in which 0 is written as 65535 unless every word is 0.
    """
    words = np.frombuffer(data, "<u2", len(data) // 2)
    count = (len(data) + 1) // 2
    if len(data) % 2 or len(words) > _FEW_WORDS:
        plain, by_position = _sums_of_many(words, data[-1] if len(data) % 2 else 0)
    else:
        plain, by_position = (_WEIGHTS[:, : len(words)] @ words).tolist()
    if not plain:
        return bytes(SIZE)
    weighted = count * plain - by_position
    # The words were read little-endian. Swapping two bytes multiplies by 256.
    low, high = (total * 256 % _MODULUS or _MODULUS for total in (plain, weighted))
    return (high << 16 | low).to_bytes(SIZE, "little")


def _sums_of_many(words: Array, last: int) -> tuple[int, int]:
    """The sum of the words, and modulo 65535 that of each times its position."""
    # Words that lie 65535 apart have the same weight, so they are added up first.
    rows, rest = divmod(len(words), _MODULUS)
    width = _MODULUS if rows else (rest // _ROW + 1) * _ROW
    columns = words[: rows * _MODULUS].reshape(rows, width).sum(axis=0, dtype=np.uint32)
    columns[:rest] += words[rows * _MODULUS :]
    columns[rest] += last
    table, wide = columns.reshape(-1, _ROW), np.uint32 if rows < 254 else np.uint64
    plain, by_row = (_WEIGHTS[:, : len(table)] @ table.sum(axis=1, dtype=wide)).tolist()
    return plain, _ROW * by_row + int(_WEIGHTS[1, :_ROW] @ table.sum(axis=0, dtype=wide))


FLETCHER32 = Algorithm(lambda data, _: int.from_bytes(checksum(data), "little"))
