"""CRC-32C (Castagnoli): computing, masking, and joining the checksums of neighbouring ranges."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol, TypeVar

# Reflected: the top bit is the coefficient of x^0.
_POLYNOMIAL = 0x82F63B78
CRC32_POLYNOMIAL = 0xEDB88320  # that of zip and zlib, whose checksums are joined in the same way
_Crc = TypeVar("_Crc", int, Any)


class _Checksum(Protocol):
    def __call__(self, data: Any, previous: int = 0, /) -> int:
        """The CRC of a contiguous buffer, carrying on from that of the bytes before it."""


def portable() -> _Checksum:
    """The implementation for platforms that fastcrc does not support: about 40 times slower."""
    import crcmod.predefined

    update: Callable[[bytes, int], int] = crcmod.predefined.mkCrcFun("crc-32c")
    return lambda data, previous=0: update(b"".join([data]), previous)


def _fastest() -> tuple[_Checksum, _Checksum]:
    try:
        from fastcrc.crc32 import iscsi, iso_hdlc
    except ImportError:
        return portable(), zlib.crc32
    return iscsi, iso_hdlc


#: `crc32` is zip's checksum, which zlib computes several times more slowly.
crc32c, crc32 = _fastest()


def mask(crc: _Crc) -> _Crc:
    """The form in which checksums are stored. Takes an int or an array of them."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def combine(first: int, second: int, second_size: int, polynomial: int = _POLYNOMIAL) -> int:
    """The CRC of two ranges joined, from the CRC of each. Neither library offers this."""
    return _multiply(first, _shift(second_size, polynomial), polynomial) ^ second


def combine_blocks(crcs: Sequence[int], block_bytes: int, size: int) -> int:
    """The CRC of `size` bytes from those of their blocks. Only the last block may be short."""
    if len(crcs) < 2:
        return crcs[0] if crcs else 0
    crc, (low, second, third, high) = 0, _shift_tables(block_bytes)
    for each in crcs[:-1]:
        shifted = low[crc & 255] ^ second[crc >> 8 & 255] ^ third[crc >> 16 & 255] ^ high[crc >> 24]
        crc = shifted ^ each
    return combine(crc, crcs[-1], size - block_bytes * (len(crcs) - 1))


@lru_cache(maxsize=4)
def _shift_tables(size: int) -> list[list[int]]:
    """For each byte of a CRC, what appending `size` zero bytes makes of each of its values."""
    tables = [[0] for _ in range(4)]
    for bit in range(32):
        product, table = combine(1 << bit, 0, size), tables[bit // 8]
        table += [value ^ product for value in table]
    return tables


def _multiply(a: int, b: int, polynomial: int) -> int:
    product = 0
    while a:
        if a & 0x80000000:
            product ^= b
        a = (a << 1) & 0xFFFFFFFF
        b = (b >> 1) ^ polynomial if b & 1 else b >> 1
    return product


@lru_cache(maxsize=1024)
def _shift(size: int, polynomial: int) -> int:
    """x^(8 * size) modulo the polynomial: what appending `size` zero bytes multiplies a CRC by."""
    if size <= 1:
        return 0x80000000 >> (8 * size)
    half = _shift(size // 2, polynomial)
    return _multiply(_shift(size % 2, polynomial), _multiply(half, half, polynomial), polynomial)
