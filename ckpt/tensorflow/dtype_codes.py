"""The numbers by which TensorFlow's files name the dtypes."""

from ckpt.core.dtypes import BY_NAME

#: Number 20 is a resource handle, which cannot be saved.
CODES = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 5,
    "int8": 6,
    "string": 7,
    "complex64": 8,
    "int64": 9,
    "bool": 10,
    "qint8": 11,
    "quint8": 12,
    "qint32": 13,
    "bfloat16": 14,
    "qint16": 15,
    "quint16": 16,
    "uint16": 17,
    "complex128": 18,
    "float16": 19,
    "variant": 21,
    "uint32": 22,
    "uint64": 23,
    "float8_e5m2": 24,
    "float8_e4m3fn": 25,
    "float8_e4m3fnuz": 26,
    "float8_e4m3b11fnuz": 27,
    "float8_e5m2fnuz": 28,
    "int4": 29,
    "uint4": 30,
    "int2": 31,
    "uint2": 32,
    "float4_e2m1fn": 33,
}
BY_CODE = {code: BY_NAME[name] for name, code in CODES.items()}

#: TensorFlow reads a sliced tensor of any other type only one stored slice at a time.
TENSORFLOW_JOINS = frozenset(BY_CODE[code] for code in (*range(1, 7), *range(8, 15), 18, 29, 30))
