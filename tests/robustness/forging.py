"""Files with valid checksums around any contents, made without ckpt's writers."""

import io
import json
import zipfile

import cramjam

from ckpt.core.crc32c import crc32c, mask
from ckpt.tensorflow.varint import encode_varint

DATA = ".data-00000-of-00001"
FLOAT32, UINT8, STRING, VARIANT = 1, 4, 7, 21
PLAIN, SNAPPY = b"\0", b"\1"


def varint(value):
    return encode_varint(value % 2**64)


def u32(value):
    return value.to_bytes(4, "little")


def field(number, value):
    """Of a protocol buffer: an integer, or bytes."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def shape_message(shape):
    return b"".join(field(2, field(1, size)) for size in shape)


def slice_message(extents):
    return b"".join(field(1, field(1, at) + field(2, n) if n != -1 else b"") for at, n in extents)


def header(shards=1, nesting=b""):
    return field(1, shards) + field(3, field(1, 1)) + (field(1001, nesting) if nesting else b"")


def entry(dtype, shape, size=0, offset=0, crc=0, shard=0, slices=()):
    form = field(1, dtype) + field(2, shape_message(shape))
    if slices:
        return form + b"".join(field(7, slice_message(one)) for one in slices)
    place = (
        field(number, value) for number, value in [(3, shard), (4, offset), (5, size)] if value
    )
    return form + b"".join(place) + b"\x35" + u32(crc)


def block(items, interval=16):
    """With no key sharing a prefix."""
    data, restarts = bytearray(), []
    for number, (key, value) in enumerate(items):
        restarts += [len(data)] * (number % interval == 0)
        data += b"\0" + varint(len(key)) + varint(len(value)) + key + value
    return bytes(data) + b"".join(map(u32, [*restarts, len(restarts)]))


def snappy(contents):
    return bytes(cramjam.snappy.compress_raw(contents)) + SNAPPY


def sealed(stored):
    """`stored` ends with the block's type."""
    return stored + u32(mask(crc32c(stored)))


def with_footer(data, listing):
    """`listing` is the contents of the block that lists the others."""
    footer = b"\0\0" + varint(len(data)) + varint(len(listing))
    return data + sealed(listing + PLAIN) + footer.ljust(40, b"\0") + b"W\xfb\x80\x8b$uG\xdb"


def table_of(blocks):
    """From (a key not below its last, stored bytes with their type) for each block."""
    data, handles = bytearray(), []
    for bound, stored in blocks:
        handles.append((bound, varint(len(data)) + varint(len(stored) - 1)))
        data += sealed(stored)
    return with_footer(bytes(data), block(handles, 1))


def table(items, compressed=False, per_block=1 << 30):
    items = sorted(items.items())
    groups = [items[at : at + per_block] for at in range(0, len(items), per_block)]
    pack = snappy if compressed else lambda contents: contents + PLAIN
    return table_of((group[-1][0], pack(block(group))) for group in groups)


def bundle(folder, index, data=b""):
    """`index` is the file, or the entries by key."""
    if isinstance(index, dict):
        index = table({b"": header(), **index})
    (folder / "m.index").write_bytes(index)
    (folder / f"m{DATA}").write_bytes(data)
    return folder / "m"


def stored_string(value):
    """The bytes of a scalar string, and the checksum for its entry."""
    check = u32(mask(crc32c(u32(len(value)))))
    return varint(len(value)) + check + value, mask(crc32c(u32(len(value)) + check + value))


def v1_tensor(name, dtype, shape, slices):
    described = field(1, name) + field(2, shape_message(shape)) + field(3, dtype)
    return field(1, described + b"".join(field(4, slice_message(one)) for one in slices))


def v1(folder, tensors, values=None, **options):
    """`values` has a TensorProto for each slice key."""
    items = {key: field(2, field(3, value)) for key, value in (values or {}).items()}
    return written(folder / "v1.ckpt", table({b"": field(1, tensors), **items}, **options))


def safetensors(folder, text, data=b"", name="m.safetensors"):
    text = text if isinstance(text, bytes) else json.dumps(text).encode()
    return written(folder / name, len(text).to_bytes(8, "little") + text + data)


def npy(described, data=b""):
    text = repr(described).encode()
    return b"\x93NUMPY\x02\0" + u32(len(text)) + text + data


def zipped(members, method=zipfile.ZIP_STORED, comment=b""):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.comment = comment
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def written(file, data):
    file.write_bytes(data)
    return file
