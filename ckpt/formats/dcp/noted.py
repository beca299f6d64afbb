"""Opening a folder with the notes that ckpt's writer made the first attribute of its metadata."""

import re
from dataclasses import replace

from ckpt.core.source import Source
from ckpt.formats.common.notes import Notes
from ckpt.formats.common.spelled import unspelled
from ckpt.formats.dcp.reader import open_dcp
from ckpt.formats.torch.values import NOTES
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile

#: The attribute's name, and the length of its text.
_ATTRIBUTE = re.compile(rb"\x80\x02.{1,80}?\}\(X.\0{3}%bq.X(....)" % NOTES.encode(), re.DOTALL)


def open_noted(manifest: VersionedFile, options: ReadOptions) -> Source:
    source = open_dcp(manifest, options)
    if not (found := _ATTRIBUTE.match(manifest.head)):
        source.about = replace(source.about, simplified={"all that DCP pickled"})
        return source
    with manifest.reading():
        text = manifest.file.read(found.end(), int.from_bytes(found[1], "little"))
    return unspelled(source, Notes.decode(text, manifest.location))
