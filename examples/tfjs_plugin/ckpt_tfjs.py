"""TensorFlow.js models: `model.json`, and the weight files that it lists.

    {"modelTopology": {...},
     "weightsManifest": [{"paths": ["a.bin", "b.bin"],
                          "weights": [{"name": "w", "shape": [2, 3], "dtype": "float32"}]}]}

The weights of a group lie end to end in its files, which may be cut anywhere.
"""

import json
import math
from functools import partial

import numpy as np

from ckpt.formats import Contents, Format, Sharded, StoredTensor

#: The metadata entry that carries the topology and the like, so that an edit keeps the model.
MODEL = "tfjs"
#: Where other metadata goes in `model.json`.
USER, OURS = "userDefinedMetadata", "ckpt"


def detect(file):
    # The list of weights may come after a topology of any length.
    is_json = file.read(0, 64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    return is_json and file.size < 1 << 28 and b'"weightsManifest"' in file.read()


def open_model(file):
    model, tensors = json.loads(file.read()), {}
    for group in model.pop("weightsManifest"):
        data, offset = file.beside(*group["paths"]), 0
        for weight in group["weights"]:
            stored = tensors[weight["name"]] = locate(weight, data, offset)
            offset += stored.size
    metadata = (model.get(USER) or {}).pop(OURS, {})
    if model := {name: value for name, value in model.items() if value not in ({}, None)}:
        metadata[MODEL] = json.dumps(model)
    return Contents(tensors, metadata)


def locate(weight, data, offset):
    dtype, shape, count = weight["dtype"], weight["shape"], math.prod(weight["shape"])
    stored = partial(StoredTensor, data, offset, dtype, shape)
    if dtype == "string":
        size = sum(4 + len(item) for item in strings(data.read, offset, count))
        return stored(size=size, decode=partial(decode_strings, count))
    if packing := weight.get("quantization"):
        size = count * np.dtype(packing["dtype"]).itemsize
        return stored(size=size, decode=partial(dequantize, packing, dtype))
    return stored(size=count * np.dtype(dtype).itemsize)


def strings(read, offset, count):
    """Each is a u32 length and then its bytes."""
    for _ in range(count):
        [size] = np.frombuffer(read(offset, 4), "<u4").tolist()
        yield read(offset + 4, size)
        offset += 4 + size


def decode_strings(count, data):
    return np.array([*strings(lambda at, size: data[at : at + size], 0, count)], object)


def dequantize(packing, dtype, data):
    values = np.frombuffer(data, packing["dtype"])
    if packing["dtype"] != "float16":
        values = values * float(packing["scale"]) + packing["min"]
    return (np.floor(values + 0.5) if dtype == "int32" else values).astype(dtype)


def write(tensors):
    metadata = dict(tensors.metadata)
    model = json.loads(metadata.pop(MODEL, "{}"))
    if metadata:
        model[USER] = {**model.get(USER, {}), OURS: metadata}
    weights = [
        {"name": key, "shape": info.shape, "dtype": info.dtype.name}
        for key, info in tensors.infos.items()
    ]

    def manifest(paths):
        groups = [{"paths": paths, "weights": weights}]
        return json.dumps({**model, "weightsManifest": groups}).encode()

    return Sharded([tensors.chunks(tensors.infos)], manifest)


FORMAT = Format(
    name="tfjs",
    description="TensorFlow.js: model.json and its weight files",
    suffixes=["model.json"],
    detect=detect,
    open=open_model,
    write=write,
    dtypes=["float32", "int32", "bool", "complex64"],
)
