"""The long strings of bytes in a pickle, which stay in the file until they are wanted.

Before protocol 3, Python 3 writes bytes as text: `_codecs.encode(UTF-8, "latin1")`.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckpt.storage.ranges import Read

_STEP_BYTES = 1 << 20


@dataclass(frozen=True, eq=False, slots=True)
class Span:
    read: Read
    offset: int
    size: int
    #: The opcode, which says what the bytes stand for.
    opcode: str

    @property
    def is_text(self) -> bool:
        return "UNICODE" in self.opcode

    def value(self) -> str | bytes:
        return string_of(self.opcode, self.read(self.offset, self.size))

    def start(self, size: int) -> bytes:
        """The bytes that its first `size` stand for."""
        data = self.read(self.offset, min(size, self.size))
        return codecs.utf_8_decode(data)[0].encode("latin-1") if self.is_text else data

    def after(self, start: bytes) -> Span:
        size = len(start.decode("latin-1").encode() if self.is_text else start)
        return Span(self.read, self.offset + size, self.size - size, self.opcode)

    def may_hold(self, size: int) -> bool:
        return size <= self.size <= size * (2 if self.is_text else 1)


def string_of(opcode: str, data: bytes) -> str | bytes:
    if "STRING" in opcode:  # Python 2's, which may be text or bytes
        return data.decode("utf-8", "surrogateescape")
    return data.decode("utf-8", "surrogatepass") if "UNICODE" in opcode else data


class SpanStream:
    """The `size` bytes that some spans stand for, end to end. Damage raises ValueError.

    `read` counts from the offset `start` of the file. A short part is in memory already.
    """

    def __init__(self, parts: Sequence[Span | bytes], size: int, read: Read, start: int) -> None:
        self._chunks = (chunk for part in parts for chunk in _chunks(part, read, start) if chunk)
        self._held, self._left = memoryview(b""), size

    def read_into(self, buffer: memoryview) -> None:
        for chunk in self._take(len(buffer)):
            buffer[: len(chunk)] = chunk
            buffer = buffer[len(chunk) :]

    def skip(self, size: int) -> None:
        for _ in self._take(size):
            pass

    def finish(self) -> None:
        if not self._left and (self._held or next(self._chunks, None)):
            raise ValueError("it has more bytes than its shape takes")

    def _take(self, size: int) -> Iterator[memoryview]:
        self._left -= size
        while size:
            if not (held := self._held or memoryview(next(self._chunks, b""))):
                raise ValueError("it has fewer bytes than its shape takes")
            taken, self._held = held[:size], held[size:]
            size -= len(taken)
            yield taken


def _chunks(part: Span | bytes, read: Read, start: int) -> Iterator[bytes]:
    if isinstance(part, bytes):
        yield part
        return
    decode = codecs.getincrementaldecoder("utf-8")().decode
    for at in range(0, part.size, _STEP_BYTES):
        data = read(part.offset - start + at, min(_STEP_BYTES, part.size - at))
        yield decode(data, at + len(data) == part.size).encode("latin-1") if part.is_text else data
