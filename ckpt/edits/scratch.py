"""The temporary file of an edit that reorders a tensor too large for memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from ckpt.core.source import Source
from ckpt.errors import Error, ResourceExhaustedError


@contextmanager
def scratch_file(source: Source, action: str, key: str) -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except Error:
        raise
    except OSError as error:
        raise ResourceExhaustedError(
            f"{source.name}: {action} {key!r} needs room for a copy of it in the temporary "
            f"folder ({error.strerror}); set TMPDIR to a larger disk"
        ) from error
