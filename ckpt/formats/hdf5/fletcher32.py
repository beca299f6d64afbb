"""Fletcher-32 as HDF5's filter computes it, which neither h5py nor another library exposes.

With it, chunks are written and checked outside h5py, which allows one thread at a time.
"""

from __future__ import annotations

import numpy as np

from ckpt.storage.reading.checksums import Algorithm

SIZE = 4

_MODULUS = 65535
_POSITIONS = np.arange(_MODULUS, dtype=np.uint64)


def checksum(data: bytes | memoryview) -> bytes:
    """The bytes that follow a chunk, which must be shorter than 4 GiB.

    Over big-endian 16-bit words w[0..n), the last one padded with a zero:

        u16 sum(w[i]) | u16 sum((n - i) * w[i])

    Both are modulo 65535, in which 0 is written as 65535 unless every word is 0.
    """
    words = np.frombuffer(data, "<u2", len(data) // 2)
    count = (len(data) + 1) // 2
    # Words that lie 65535 apart have the same weight, so they are added up first.
    rows, rest = divmod(len(words), _MODULUS)
    table = words[: rows * _MODULUS].reshape(rows, min(count, _MODULUS))
    columns = table.sum(axis=0, dtype=np.uint32)
    columns[:rest] += words[rows * _MODULUS :]
    if len(data) % 2:
        columns[rest] += data[-1]
    plain = int(columns.sum(dtype=np.uint64))
    if not plain:
        return bytes(SIZE)
    weighted = count * plain - int(np.einsum("i,i", _POSITIONS[: len(columns)], columns))
    # The words were read little-endian. Swapping two bytes multiplies by 256.
    low, high = (total * 256 % _MODULUS or _MODULUS for total in (plain, weighted))
    return (high << 16 | low).to_bytes(SIZE, "little")


FLETCHER32 = Algorithm(lambda data, _: int.from_bytes(checksum(data), "little"))
