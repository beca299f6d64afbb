"""A look into a file or a folder, shared by all who ask what it is."""

from __future__ import annotations

from collections.abc import Iterable

from ckpt.caching import cached_property
from ckpt.errors import DataLossError, InvalidArgumentError
from ckpt.fs.location import Location
from ckpt.storage.bad_downloads import HEAD_BYTES, what_is
from ckpt.storage.inner_names import file_inside
from ckpt.storage.versioned_files import VersionedFile

#: Added to a checkpoint's name, it names the list of its shards.
LIST_ENDING = ".index.json"

_PEEK_BYTES = 8192
_SMALL_FILE_BYTES = 1 << 20


def is_file(location: Location) -> bool:
    try:
        stat = location.find()
    except InvalidArgumentError:  # a name with an added ending may be too long to exist
        return False
    return stat is not None and not stat.is_dir


class Probe:
    """Whatever costs a read is read on first use, and only once."""

    def __init__(self, file: VersionedFile) -> None:
        self.file = file
        self.name = file.location.name.lower()
        self.head = file.head[:_PEEK_BYTES]

    def __str__(self) -> str:
        return str(self.file.location)

    @cached_property
    def text(self) -> bytes:
        """The head without NULs, in which ASCII words are found in UTF-16 files too."""
        return self.head.replace(b"\0", b"")

    @cached_property
    def impostor(self) -> str | None:
        """What the file is, if a failed download left it."""
        return what_is(self.head[:HEAD_BYTES])

    @property
    def is_zip(self) -> bool:
        return self.head.startswith((b"PK\x03\x04", b"PK\x05\x06"))

    @cached_property
    def zip_names(self) -> list[str]:
        """The names of a zip's members. Any other file has none."""
        if not self.is_zip:
            return []
        from ckpt.storage.zip import member_names

        try:
            return member_names(self.file)
        except DataLossError:
            # The reader of an npz can salvage one that has lost its directory.
            first = self.head[30 : 30 + int.from_bytes(self.head[26:28], "little")]
            if first.endswith(b".npy"):
                return [first.decode(errors="replace")]
            raise

    def has_at(self, offset: int, magic: bytes) -> bool:
        if not 0 <= offset <= self.file.size - len(magic):
            return False
        if offset + len(magic) <= len(self.file.head):
            return self.file.head.startswith(magic, offset)
        return self.file.file.read(offset, len(magic)) == magic

    def ends_with(self, magic: bytes) -> bool:
        return self.has_at(self.file.size - len(magic), magic)


class FolderProbe:
    """A folder and its listing. Plugins see it as the published `Folder`."""

    def __init__(self, location: Location, names: Iterable[str] | None = None) -> None:
        self.location = location
        self.names = list(location.children() if names is None else names)

    def __str__(self) -> str:
        return str(self.location)

    @cached_property
    def subfolders(self) -> list[str]:
        return sorted(name for name, stat in self.location.scan().items() if stat.is_dir)

    def below(self, name: str) -> FolderProbe:
        return FolderProbe(file_inside(self.location, name))

    def read(self, name: str) -> bytes:
        return file_inside(self.location, name).read_bytes(_SMALL_FILE_BYTES)
