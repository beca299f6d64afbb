"""What a checkpoint has and another format has no place for, kept as one JSON object.

{"ckpt": 1,                              the version; every other field is optional
 "crcs": "07d1...",                      CRC-32Cs: see `sealed`, and safetensors/header.py
 "metadata": {"author": "me"},
 "adds_format": true,                    the metadata entry `format` is only there for other loaders
 "structure": "[\\"dict\\", ...]",         the nesting, for `load_tree`
 "keys": {"%2Fabs": "/abs"},             the true key of a tensor stored under another name
 "dtypes": {"w": "qint8"},               the true dtype of a tensor stored as another
 "lists": {"losses": 2000},              the length of a list that is stored item by item
 "object_graph": "CgQ...",               base64
 "block_bytes": 524288,                  the size of every block of a tensor but its last
 "checksums": {"w": "9ac3..."},          what ckpt 0.2 wrote in place of `crcs`
 "texts": {"version": "2.4.0"},          settings, where the format has no strings
 "ties": {"head": "embedding"},          tensors that are stored twice: see `believed_ties`
 "shard_of": "model.safetensors",        marks a shard as one that ckpt may clear away
 "shard": [2, 3],                        its number, and how many there are
 "follows": "5be0c1d4"}                  the CRC of the header of the shard before it

safetensors has it as the metadata entry `__ckpt__`, npz as the zip's comment, and a PyTorch file as
the attribute `_ckpt` of its `OrderedDict`. A flat dict of ordinary arrays needs none. DCP and Orbax
have it as `_ckpt` in their metadata, and flax/writer.py says where a Flax file has it.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from ckpt.core.composite import Composite
from ckpt.core.crc32c import crc32c
from ckpt.core.dtypes import BY_NAME, STRING
from ckpt.core.keys import OBJECT_GRAPH_KEY, decode_key, encode_key
from ckpt.core.parsing import dump_json, parse_json
from ckpt.core.source import Source, has_object_graph, ties_among
from ckpt.errors import DataLossError, UnimplementedError

#: What precedes the digits of `crcs`, and what holds the place of one CRC among them.
BEFORE_CRCS = '{"ckpt":1,"crcs":"'
BLANK_CRC = "0" * 8
_VERSION = 1
_CHECKSUMS = re.compile("(?:[0-9a-f]{8})*")
_LONGEST_STAND_IN = 200
#: In JSON a byte may take seven, and a safetensors header ends at 100 MB.
_MAX_TEXT_BYTES = 4 << 20


@dataclass
class Notes:
    crcs: str = field(default="", kw_only=True)  # first, so that its digits have a known place
    follows: str = field(default="", kw_only=True)  # before any text of the user's
    metadata: dict[str, str] = field(default_factory=dict)
    structure: str | None = None
    keys: dict[str, str] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    object_graph: bytes | None = None
    shard_of: str | None = None
    block_bytes: int = 0
    checksums: dict[str, str] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    adds_format: bool = False
    ties: dict[str, str] = field(default_factory=dict)
    shard: tuple[int, int] | None = None
    lists: dict[str, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self != Notes()

    def encode(self) -> str:
        """ASCII, without control characters."""
        fields = {name: value for name, value in vars(self).items() if value}
        if self.object_graph is not None:
            fields["object_graph"] = base64.b64encode(self.object_graph).decode()
        return dump_json({"ckpt": _VERSION, **fields}, "the metadata and nesting")

    @classmethod
    def decode(cls, text: Any, where: object) -> Notes:
        try:
            fields = parse_json(text)
            if fields["ckpt"] != _VERSION:
                raise UnimplementedError(f"{where} was written by a later ckpt; upgrade to read it")
            notes = cls(**{name: fields[name] for name in vars(cls()) if name in fields})
            if notes.object_graph is not None:
                notes.object_graph = base64.b64decode(notes.object_graph, validate=True)
            texts = [*notes.metadata.values(), *notes.keys.values(), *notes.dtypes.values()]
            texts += notes.ties.values()
            texts += [text for text in (notes.structure, notes.shard_of) if text is not None]
            if not all(isinstance(text, str) for text in [*texts, notes.crcs, notes.follows]):
                raise ValueError("a field is not text")
            if notes.shard is not None and [*map(type, notes.shard)] != [int, int]:
                raise ValueError("the shard has no proper number")
            if any(type(length) is not int for length in notes.lists.values()):
                raise ValueError("a list has no proper length")
            if notes.checksums != {} or notes.block_bytes != 0:
                if type(notes.block_bytes) is not int or not 0 < notes.block_bytes < 1 << 62:
                    raise ValueError("the checksums have no proper block size")
                if not all(map(_CHECKSUMS.fullmatch, notes.checksums.values())):
                    raise ValueError("a checksum is not in hex")
            for text in notes.texts.values():
                _as_bytes(text)
            if unknown := set(notes.dtypes.values()) - BY_NAME.keys():
                raise ValueError(f"there is no dtype {min(unknown)!r}")
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise DataLossError(
                f"{where}: the notes that ckpt keeps in it are damaged ({str(error)[:200]}); "
                "the format's own library can still read the tensors"
            ) from None
        return notes


def sealed(text: bytes, at: int) -> bytes:
    """The text with the CRC of all its other bytes in the digits at `at`.

    So a text that was sealed is intact if sealing it again changes nothing.
    """
    before, after = text[:at], text[at + len(BLANK_CRC) :]
    crc = crc32c(after, crc32c(before))
    return before + crc.to_bytes(4, "little").hex().encode() + after


def believed_ties(
    source: Source, noted: Mapping[str, str], checksum_of: Callable[[str], Hashable]
) -> dict[str, str]:
    """The noted ties that still hold: another tool may have changed a tensor and kept the notes.

    `checksum_of` tells a key's values as they are now. Nothing is tied to a key that has none.
    """
    tied, infos = {*noted, *noted.values()}, source.infos()
    return ties_among(
        (key, (noted.get(key, key), infos[key], checksum))
        for key in filter(tied.__contains__, infos if tied else ())
        if (checksum := checksum_of(key))
    )


def stand_ins(keys: Collection[str], fits: Callable[[str], bool]) -> dict[str, str]:
    """A plain, unused name for each key that a format cannot use as a name."""
    names: dict[str, str] = {}
    taken = set(keys)
    for key in keys:
        encoded = encode_key(key)
        if not fits(key):
            stem = name = quote(encoded, safe="")[:_LONGEST_STAND_IN]
            attempt = len(names)
            while name in taken:
                name, attempt = f"{stem}~{attempt}", attempt + 1
            names[key] = name
            taken.add(name)
    return names


def split_object_graph(source: Source) -> tuple[list[str], bytes | None]:
    """All keys but the object graph's, in the order of their data, and the graph for the notes."""
    if not has_object_graph(source):
        return source.order(), None
    keys = [key for key in source.order() if key != OBJECT_GRAPH_KEY]
    return keys, source.borrow([OBJECT_GRAPH_KEY])[0].item()


def text_settings(source: Source) -> list[str]:
    """The keys of the Python strings in a nested state, if the notes have room for them."""
    infos = source.infos()
    keys = [key for key, info in infos.items() if info.dtype is STRING and not info.shape]
    try:
        settings = source.about.tree.settings(source.name) if keys else {}
    except DataLossError:
        return []
    keys = [key for key in keys if key in settings and not infos[key].unreadable]
    return keys if sum(infos[key].nbytes for key in keys) <= _MAX_TEXT_BYTES else []


def tensor_keys(source: Source) -> list[str]:
    """The keys that a format without strings stores as tensors, in the order of their data."""
    noted = {*text_settings(source), *[OBJECT_GRAPH_KEY] * has_object_graph(source)}
    return [key for key in source.order() if key not in noted]


def noted_values(source: Source) -> Notes:
    """The notes that hold the nesting, and all that `tensor_keys` leaves out."""
    keys = text_settings(source)
    texts = (decode_key(array.item()) for array in source.borrow(keys))
    return Notes(
        structure=source.about.tree.to_json(),
        object_graph=split_object_graph(source)[1],
        texts=dict(zip(keys, texts, strict=True)),
    )


def with_noted_values(source: Source, notes: Iterable[Notes]) -> Source:
    """A file's tensors, and the object graph and the texts from its notes under unused keys."""
    values: dict[str, bytes] = {}
    for each in notes:
        values |= {key: _as_bytes(text) for key, text in each.texts.items()}
        if each.object_graph is not None:
            values[OBJECT_GRAPH_KEY] = each.object_graph
    values = {key: value for key, value in values.items() if not source.info(key)}
    if not values:
        return source
    from ckpt.frameworks.in_memory import InMemory  # slow to import

    return Composite.joining(source.about, [source, InMemory(values)])


def _as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
