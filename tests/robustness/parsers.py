"""For each of ckpt's parsers: sound input, and how to put any bytes where that parser meets them.

The property tests and the fuzzer both go through `exercise`.
"""

import json
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import ckpt
from ckpt.core.crc32c import crc32c, mask
from ckpt.core.dtypes import BY_NAME
from ckpt.formats.bundle.strings import encode_objects
from ckpt.tensorflow.object_graph import build_graph
from ckpt.tensorflow.slice_keys import slice_key
from tests.robustness import forging as f
from tests.robustness.jax_parsers import JAX_PARSERS
from tests.robustness.model_parsers import MODEL_PARSERS
from tests.robustness.torch_parsers import TORCH_PARSERS
from tests.robustness.trainer_parsers import TRAINER_PARSERS
from tests.support import assert_same

GRAPH = b"_CHECKPOINTABLE_OBJECT_GRAPH"
VARIABLES = [f"{path}/.ATTRIBUTES/VARIABLE_VALUE" for path in ("a/w", "a/w/.OPTIMIZER_SLOT/o/m")]
FOUR = np.float32(np.inf).tobytes()
_HALVES = [((0, 1), (0, -1)), ((1, 1), (0, -1))]
_SMALL_ELEMENTS = 1 << 16


def _unless_refused(job, *arguments):
    try:
        return job(*arguments)
    except ckpt.Error:
        return None


def exercise(path):
    """Read in every way. Only a `ckpt.Error` may come of it, and the ways must agree."""
    loaded = _unless_refused(ckpt.load, path)
    report = _unless_refused(ckpt.verify, path)
    is_sound = report is not None and report.ok and not report.unchecked
    if not is_sound and loaded is not None:  # verify also reads the parts beside the model
        assert _unless_refused(partial(ckpt.load, parts=True), path) is None
        return None
    assert is_sound == (loaded is not None)
    if report is not None and not report.tensors and not report.ok:
        return None
    if loaded is None:
        _unless_refused(_read_what_is_left, path)
    else:
        _compare_parts(path, loaded)
    for job in ckpt.load_tree, ckpt.inspect, _edit, _dequantize:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _unless_refused(job, path)
    return loaded


def _read_what_is_left(path):
    with ckpt.open(path) as checkpoint:
        for key in list(checkpoint)[:8]:
            _unless_refused(_read_in_parts, checkpoint, key)


def _compare_parts(path, loaded):
    """What loaded whole must also read in parts, with no error."""
    with ckpt.open(path) as checkpoint:
        for key in list(checkpoint)[:8]:
            corner, chunks = _read_in_parts(checkpoint, key)
            assert_same(corner, loaded[key][(*_corner_of(loaded[key].shape), ...)])
            if chunks is not None:
                assert_same(np.concatenate(chunks), loaded[key].ravel())


def _corner_of(shape):
    return tuple(slice(-1, None) for _ in shape)


def _read_in_parts(checkpoint, key):
    """The last element, and the chunks of a tensor that is small."""
    info = checkpoint.info(key)
    _unless_refused(lambda: next(checkpoint.chunks(key, 8)))
    corner = checkpoint.read(key, _corner_of(info.shape))
    if info.size > _SMALL_ELEMENTS:
        return corner, None
    return corner, [chunk.ravel() for _, chunk in checkpoint.chunks(key, max(8, info.size))]


def _edit(path):
    """Which walks the object graph and the nesting."""
    options = {"rename": lambda key: f"new/{key}", "salvage": True, "skip_unsupported": True}
    ckpt.convert(path, "memory://parsers/m", overwrite=True, **options)
    with ckpt.open(path) as checkpoint:
        ckpt.save("memory://parsers/m", checkpoint, object_graph=True)


def _dequantize(path):
    if str(path).endswith((".onnx", ".tflite")):
        ckpt.load(path, dequantize=True)


def _scalar():
    return f.entry(f.FLOAT32, (), 4, crc=mask(crc32c(FOUR)))


def _items():
    half = f.entry(f.UINT8, (1, 4), 4, crc=mask(crc32c(FOUR)))
    parent = f.entry(f.UINT8, (2, 4), slices=_HALVES)
    slices = {slice_key(b"w", extents): half for extents in _HALVES}
    return {b"": f.header(), **slices, b"s": _scalar(), b"w": parent}


def _as_value(key):
    return lambda folder, data: f.bundle(folder, _items() | {key: data}, FOUR)


def _as_slice_key(folder, data):
    items = _items()
    value = items.pop(slice_key(b"w", _HALVES[0]))
    return f.bundle(folder, items | {b"\0" + data: value}, FOUR)


def _as_block(kind):
    return lambda folder, data: f.bundle(folder, f.table_of([(b"\xff", data + kind)]), FOUR)


def _as_list_of_blocks(folder, data):
    return f.bundle(folder, f.with_footer(f.sealed(_BLOCK + f.PLAIN), data), FOUR)


def _as_objects(code, dtype, sound):
    """The checksum is that of the sound value: the layout is parsed before it is compared."""
    stored, crc = encode_objects(np.array(sound, object), BY_NAME[dtype])

    def place(folder, data):
        return f.bundle(folder, {b"x": f.entry(code, (len(sound),), len(data), crc=crc)}, data)

    return Parser(stored, place)


def as_graph(folder, data):
    stored, crc = f.stored_string(data)
    items = dict.fromkeys(map(str.encode, VARIABLES), _scalar())
    items[GRAPH] = f.entry(f.STRING, (), len(stored), 4, crc)
    return f.bundle(folder, items, FOUR + stored)


def as_nesting(folder, data):
    count = (1 << 40).to_bytes(8, "little")
    number = f.entry(9, (), 8, 4, mask(crc32c(count)))
    return f.bundle(folder, _items() | {b"": f.header(nesting=data), b"n": number}, FOUR + count)


def as_state(folder, data):
    f.bundle(folder, _items(), FOUR)
    return f.written(folder / "checkpoint", data).parent


_V1_TYPES = {b"f": f.FLOAT32, b"i": f.UINT8, b"s": f.STRING}
_V1_LISTING = b"".join(f.v1_tensor(*tensor, (2, 1), _HALVES) for tensor in _V1_TYPES.items())
_V1_VALUE = f.field(5, FOUR) + f.field(7, b"\x81\x01") + f.field(8, b"text")


def _v1(folder, listing=_V1_LISTING, value=_V1_VALUE):
    keys = [slice_key(name, extents) for name in _V1_TYPES for extents in _HALVES]
    return f.v1(folder, listing, dict.fromkeys(keys, value))


_NOTES = {"ckpt": 1, "keys": {"x": "/x"}, "dtypes": {"/x": "quint8"}, "metadata": {"a": "b"}}
_TENSOR = {"x": {"dtype": "U8", "shape": [2, 2], "data_offsets": [0, 4]}}


def _as_notes(folder, data):
    metadata = {"__metadata__": {"__ckpt__": data.decode("latin-1")}}
    return f.safetensors(folder, _TENSOR | metadata, FOUR)


def as_shard_list(folder, data):
    f.safetensors(folder, _TENSOR, FOUR, "m-00001-of-00001.safetensors")
    return f.written(folder / "m.safetensors.index.json", data)


_ARRAY = f.npy({"descr": "<u2", "fortran_order": False, "shape": (1, 2)}, FOUR)


def as_array(folder, data):
    return f.written(folder / "m.npz", f.zipped({"x.npy": data}))


class Parser(NamedTuple):
    sound: bytes
    #: Given a folder and the bytes, writes the files and returns the path to open.
    place: Callable


_BLOCK = f.block(sorted(_items().items()))

PARSERS = {
    "block": Parser(_BLOCK, _as_block(f.PLAIN)),
    "snappy": Parser(f.snappy(_BLOCK)[:-1], _as_block(f.SNAPPY)),
    "block_list": Parser(f.block([(b"x", b"\0" + f.varint(len(_BLOCK)))]), _as_list_of_blocks),
    "header": Parser(f.header() + f.field(1000, f.field(1, b"a")), _as_value(b"")),
    "entry": Parser(_scalar(), _as_value(b"s")),
    "sliced_entry": Parser(_items()[b"w"], _as_value(b"w")),
    "slice_key": Parser(slice_key(b"w", _HALVES[0])[1:], _as_slice_key),
    "strings": _as_objects(f.STRING, "string", [b"ab", b"", b"c" * 130]),
    "variants": _as_objects(f.VARIANT, "variant", [ckpt.Variant(b"ab"), ckpt.Variant(b"")]),
    "object_graph": Parser(build_graph(VARIABLES), as_graph),
    "nesting": Parser(
        b'["dict",[["a",["list",[["float","s"],["none",null]]]],[1,["int","n"]]]]', as_nesting
    ),
    "state": Parser(
        b'model_checkpoint_path: "\\155"\nall_model_checkpoint_paths: ["/a/m"]\n'
        b"all_model_checkpoint_timestamps: 1.5 # note\n",
        as_state,
    ),
    "v1_listing": Parser(_V1_LISTING, lambda folder, data: _v1(folder, listing=data)),
    "v1_values": Parser(_V1_VALUE, lambda folder, data: _v1(folder, value=data)),
    "safetensors": Parser(
        json.dumps(_TENSOR).encode(), lambda folder, data: f.safetensors(folder, data, FOUR)
    ),
    "notes": Parser(json.dumps(_NOTES).encode(), _as_notes),
    **{name: Parser(*parser) for name, parser in JAX_PARSERS.items()},
    **{name: Parser(*parser) for name, parser in TORCH_PARSERS.items()},
    **{name: Parser(*parser) for name, parser in MODEL_PARSERS.items()},
    **{name: Parser(*parser) for name, parser in TRAINER_PARSERS.items()},
    "shard_list": Parser(b'{"weight_map": {"x": "m-00001-of-00001.safetensors"}}', as_shard_list),
    "npy": Parser(_ARRAY, as_array),
    "npy_file": Parser(_ARRAY * 2, lambda folder, data: f.written(folder / "m.npy", data)),
    "zip": Parser(
        f.zipped({"x.npy": _ARRAY, "y.npy": _ARRAY}, zipfile.ZIP_DEFLATED),
        lambda folder, data: f.written(folder / "m.npz", data),
    ),
}
