"""The internal names that tests need, so that moving one changes a single line."""

from ckpt.fs.resolving.resolve import inside_archive as inside_archive
from ckpt.fs.resolving.resolve import resolve as resolve
