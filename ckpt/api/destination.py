"""What the jobs that go from one place to another share."""

from __future__ import annotations

import os
from contextlib import suppress

from ckpt.api.load import Readable
from ckpt.api.save import Destination
from ckpt.core.source import Source
from ckpt.edits.rekey import without
from ckpt.errors import FailedPreconditionError, InvalidArgumentError, PermissionDeniedError
from ckpt.formats.folders import is_prefix
from ckpt.formats.writing import check_target, refusal, unsupported
from ckpt.fs import urls
from ckpt.fs.location import Location
from ckpt.fs.resolve import StorageOptions


def options_for(
    dst: Readable, dst_options: StorageOptions, src: Readable, src_options: StorageOptions
) -> StorageOptions:
    """A destination's own options, or else the source's unless that is another kind of store."""
    if dst_options is not None or _scheme(src) not in (None, _scheme(dst)):
        return dst_options
    return src_options


def _scheme(path: Readable) -> str | None:
    url = urls.parse(os.fsdecode(path)) if isinstance(path, str | os.PathLike) else None
    return url.scheme if url and url.scheme != "file" else None


def refuse_early(target: Destination) -> None:
    """An answer before a long read, or in a dry run. The writer checks again."""
    place = target.location
    if target.path == "-":
        raise InvalidArgumentError("a checkpoint cannot be written to stdout; name a file")
    if target.format.name == "bundle" and _is_only_a_folder(place):
        raise FailedPreconditionError(
            f"{place} is a folder, which a bundle with that prefix would hide; "
            f"add a name, such as {place / 'model.ckpt'}"
        )
    check_target(place, target.format, target.options)


def _is_only_a_folder(place: Location) -> bool:
    with suppress(PermissionDeniedError):  # a grant to write need not allow looking
        found = place.find()
        return found is not None and found.is_dir and not is_prefix(place)
    return False


def refuse_if_emptied(source: Source, result: Source) -> None:
    """With `overwrite`, writing nothing would destroy the destination."""
    if source.infos() and not result.infos():
        raise InvalidArgumentError(f"{source.name}: every tensor is left out; loosen the filters")


def fitted(
    source: Source, target: Destination, skip_unsupported: bool
) -> tuple[Source, dict[str, str]]:
    """The source less what the target's format cannot hold, and why each was left out."""
    misfits = unsupported(source, target.format)
    if misfits and not skip_unsupported:
        raise refusal(misfits, target.format, target.location)
    return without(source, misfits), misfits
