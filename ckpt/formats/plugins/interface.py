"""The published interface for formats. All of it is a promise, so it is kept small."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Protocol

from ckpt.core.dtypes import Array
from ckpt.core.source import TensorInfo
from ckpt.formats.driver import FolderClaim as FolderClaim

#: The bytes of a file, a run at a time. An array stands for its elements in C order.
Data = Iterable[bytes | memoryview | Array]


class File(Protocol):
    """A file on any storage, as a format reads it."""

    @property
    def name(self) -> str:
        """The file's name, without its folder."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Up to `size` bytes, or all to the end. The first 64 KiB cost no further request."""

    def beside(self, *names: str) -> File:
        """Another file of the checkpoint, in this one's folder or below. Nothing is opened yet.

        Several names stand for those files joined end to end.
        """


class Folder(Protocol):
    """A folder on any storage, as `Format.claim` sees it. `str` gives its path, for messages."""

    @property
    def names(self) -> Sequence[str]:
        """Its files and subfolders, in no order. They cost no further request."""

    def below(self, name: str) -> Folder:
        """List a subfolder."""

    def read(self, name: str) -> bytes:
        """The first MiB of a file in it or below it."""


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies: by default as its elements in C order, little-endian.

    If it is stored in any other way, `decode` makes the array from `size` bytes. A tensor with a
    `dtype` that ckpt does not know is listed, and raises when it is read.
    """

    file: File
    offset: int
    dtype: str
    shape: Sequence[int]
    _: KW_ONLY
    size: int | None = None
    decode: Callable[[bytes], Array] | None = None


@dataclass(frozen=True)
class Contents:
    """What `Format.open` finds."""

    tensors: Mapping[str, StoredTensor]
    metadata: Mapping[str, str] = field(default_factory=dict)


class Tensors(Protocol):
    """What `Format.write` is given."""

    @property
    def infos(self) -> Mapping[str, TensorInfo]:
        """The tensors by key, in the order in which they read fastest."""

    @property
    def metadata(self) -> Mapping[str, str]:
        """The user's metadata, and one entry of ckpt's for any tree or object graph."""

    def chunks(self, keys: Iterable[str]) -> Iterator[Array]:
        """The values of these tensors, one after another in C order, in bounded memory."""


@dataclass(frozen=True)
class Sharded:
    """What `Format.write` returns for a checkpoint of several files. ckpt names the shards."""

    shards: Sequence[Data]
    #: Makes the file that users open, from the names of the shards, once those are written.
    manifest: Callable[[list[str]], bytes]


@dataclass(frozen=True, kw_only=True)
class Format:
    """A file format, for `ckpt.formats.register` or the entry point group `ckpt.formats`."""

    name: str
    description: str = ""
    #: How the names of its files end, in lower case. They choose it when saving.
    suffixes: Sequence[str] = ()
    #: Whether a file has this format, told from its content.
    detect: Callable[[File], bool]
    #: Lists a file's tensors without reading them. It may raise anything for a malformed file.
    open: Callable[[File], Contents]
    #: Gives the bytes to store. ckpt writes them, and commits them whole or not at all.
    write: Callable[[Tensors], Data | Sharded] | None = None
    #: Says whether a folder has this format, and which file in it to `open`.
    claim: Callable[[Folder], FolderClaim | None] | None = None
    #: Gives a folder's files by name, in place of `write`. They are written in that order.
    write_folder: Callable[[Tensors], Mapping[str, Data]] | None = None
    #: The names of the dtypes that it writes. The default is all but strings and variants.
    dtypes: Collection[str] | None = None
