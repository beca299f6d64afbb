"""Writing a folder for `dcp.load`, as drawn in `metadata.py`: one data file, and its metadata.

A rank loads the whole of each chunk that it needs a part of, so large tensors are cut.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from ckpt.core.collector import collector_paused
from ckpt.core.dtypes import DType, bytes_of
from ckpt.core.geometry import Shape
from ckpt.core.source import Chunk, Source, TensorInfo, stream
from ckpt.formats.common.spelled import Spelled, require_distinct_when_dotted, unspellable
from ckpt.formats.dcp import METADATA, SHARD_ENDING
from ckpt.formats.dcp.values import PickledClasses, deques, numpy_values, tensors_in
from ckpt.formats.torch import writer as torch_writer
from ckpt.formats.torch.named_optimizers import with_named_parameters
from ckpt.formats.torch.pickler import Call, Instance, Placeholder, TorchName, pickled
from ckpt.formats.torch.values import NOTES
from ckpt.fs.location import Location, NewFile
from ckpt.storage.block_sums import SummedCopier, copier_for
from ckpt.storage.commit.single_file import new_file
from ckpt.storage.options import SaveOptions
from ckpt.storage.zip_writer import ZipWriter

_SHARD = f"__0_0{SHARD_ENDING}"
_MODULE = "torch.distributed.checkpoint.metadata"

_Route = tuple[str | int, ...]


def unsupported(source: Source) -> dict[str, str]:
    return unspellable(source, "DCP") | torch_writer.unsupported(source) | deques(source)


def check(source: Source, folder: Location) -> None:
    with_named_parameters(source)


def write_dcp(source: Source, draft: Location, options: SaveOptions) -> None:
    spelled = Spelled(with_named_parameters(source))
    source, infos = spelled.source, spelled.source.infos()
    keys = list(infos)
    leaves: dict[str, Any] = {key: Placeholder(infos[key], str(n)) for n, key in enumerate(keys)}
    settings = list(source.about.tree.settings(source.name))
    leaves.update(zip(settings, source.borrow(settings), strict=True))
    leaves.update(numpy_values(source))
    state = source.about.tree.unflatten(leaves, source.name, PickledClasses())
    items = dict(_items(state if isinstance(state, dict) else dict(enumerate(state)), ()))
    names = {route: ".".join(map(str, route)) for route in items}
    require_distinct_when_dotted({"/".join(map(str, r)): names[r] for r in names}, draft.parent)
    tensors = {keys[int(v.storage)]: names[r] for r, v in items.items() if type(v) is Placeholder}
    size_hint = sum(info.nbytes + 1024 for info in infos.values())
    with new_file(draft / _SHARD, options, size_hint) as file:
        shard = _Shard(file, copier_for(source))
        for route, value in items.items():
            if type(value) is not Placeholder:
                shard.add_value(names[route], value, source, keys)
        for key, info, chunks in stream(source, filter(tensors.__contains__, source.order())):
            shard.add_tensor(tensors[key], info, chunks)
        if not items:  # the metadata would not name it
            file.abort()
    about_save = {"save_id": str(uuid.uuid4()), "modules": []}
    fields = {
        NOTES: spelled.notes.encode(),
        "state_dict_metadata": {name: shard.records[name] for name in names.values()},
        "planner_data": {name: route for route, name in names.items()},
        "storage_data": shard.pieces,
        # A store may know a file by its content, and a reader must notice another save.
        "storage_meta": Instance(_MODULE, "StorageMeta", about_save),
    }
    with collector_paused():
        metadata = pickled(Instance(_MODULE, "Metadata", fields))
    with new_file(draft / METADATA, options, len(metadata)) as file:
        file.write(metadata)


def _items(value: Any, route: _Route) -> Iterator[tuple[_Route, Any]]:
    """The values that DCP stores one by one."""
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _items(child, (*route, str(name)))
    elif _is_opened(value):
        for position, child in enumerate(value):
            yield from _items(child, (*route, position))
    else:
        yield route, value


def _is_opened(value: Any) -> bool:
    """DCP goes into a list that has tensors or dicts, and never into a tuple."""
    return type(value) is list and any(
        isinstance(item, dict | Placeholder) or _is_opened(item) for item in value
    )


class _Shard:
    """Writes `torch.save` files end to end, and lists them for the metadata."""

    def __init__(self, file: NewFile, copier: SummedCopier) -> None:
        self._copier = copier
        file.seekable = False  # or a zip would seek back as if it began the file
        self._file, self._position = file, 0
        self.records: dict[str, Instance] = {}
        self.pieces: dict[Instance, Instance] = {}

    def add_value(self, name: str, value: Any, source: Source, keys: list[str]) -> None:
        numbers = {keys[int(each.storage)]: each.storage for each in tensors_in(value)}
        self._add({"fqn": name}, pickled(value), torch_writer.storages_of(source, numbers))
        self.records[name] = Instance(_MODULE, "BytesStorageMetadata", {})

    def add_tensor(self, name: str, info: TensorInfo, chunks: Iterable[Chunk]) -> None:
        boxes = []
        for start, array in chunks:
            storage = "0", array.nbytes, [bytes_of(array)]
            index = {"fqn": name, "offset": _size(start)}
            self._add(index, _chunk_pickle(info.dtype, array.shape), [storage])
            boxes.append((start, array.shape))
        self.records[name] = _tensor_record(info.dtype, info.shape, tuple(boxes))

    def _add(
        self, index: dict[str, Any], pickle: bytes, storages: Iterable[torch_writer.Storage]
    ) -> None:
        archive = ZipWriter(self._file, self._copier)
        torch_writer.write_archive(archive, pickle, storages)
        place = {"relative_path": _SHARD, "offset": self._position, "length": archive.position}
        piece = Instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", place)
        self.pieces[Instance(_MODULE, "MetadataIndex", index)] = piece
        self._position += archive.position


@lru_cache(1024)
def _chunk_pickle(dtype: DType, shape: Shape) -> bytes:
    return pickled(Placeholder(TensorInfo(dtype, shape), "0"))


@lru_cache(1024)
def _tensor_record(dtype: DType, shape: Shape, boxes: tuple[tuple[Shape, Shape], ...]) -> Instance:
    contiguous = Call(_MODULE, "_MEM_FORMAT_ENCODING", (0,))
    properties = TorchName(f"torch.{dtype}"), TorchName("torch.strided"), False, contiguous, False
    chunks = [
        Instance(_MODULE, "ChunkStorageMetadata", {"offsets": _size(at), "sizes": _size(sizes)})
        for at, sizes in boxes
    ]
    described = Instance(_MODULE, "TensorProperties", properties)
    fields = {"properties": described, "size": _size(shape), "chunks": chunks}
    return Instance(_MODULE, "TensorStorageMetadata", fields)


@lru_cache(1024)
def _size(shape: Shape) -> Call:
    return Call("torch", "Size", (tuple(map(int, shape)),))
