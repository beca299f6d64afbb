"""`convert(metadata=...)`: adding entries, and removing them from every part that has them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from ckpt.core.keys import missing_key, some
from ckpt.core.source import Source
from ckpt.edits.view import View
from ckpt.errors import InvalidArgumentError
from ckpt.formats.finding.joined import joined_under
from ckpt.formats.finding.locate import open_source
from ckpt.formats.finding.parts import Kind


def with_metadata(source: Source, changes: Mapping[str, str | None]) -> Source:
    """None removes an entry, which must exist: a slip would leave in what was to go."""
    old, joined = source.about.metadata, joined_under(source)
    starts = {"", *(map(joined.start_of, joined.sources) if joined else ())}
    gone: set[str] = set()
    for entry in (entry for entry, text in changes.items() if text is None):
        if not (found := old.keys() & {start + entry for start in starts}):
            raise missing_key(f"{source.name} has no metadata {entry!r} to remove", entry, old)
        gone |= found
    new = {entry: text for entry, text in old.items() if entry not in gone}
    new |= {entry: text for entry, text in changes.items() if text is not None}
    return View(source, replace(source.about, metadata=new))


def refuse_partial_removal(stored: Source, changes: Mapping[str, str | None]) -> None:
    """A folder's other weights go along as they are, and so would the entry."""
    removed, joined = {entry for entry in changes if changes[entry] is None}, joined_under(stored)
    for part in joined.parts.all if joined and removed else ():
        if joined and part.kind is not Kind.STATE and part not in joined.sources:
            with closing(open_source(joined.parts.folder / part.manifest)) as other:
                if held := removed.intersection(other.about.metadata):
                    raise InvalidArgumentError(
                        f"{other.name} has the metadata {some(held)} too; remove it from every "
                        "part with parts=True (--parts)"
                    )
