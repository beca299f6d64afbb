"""The writers for other frameworks pass the kit that plugins use."""

from ckpt.testing import FormatConformance

PLAIN = ("float32", "bfloat16", "int64", "bool", "complex64", "float8_e4m3fn")


class TestDcpWriter(FormatConformance):
    format, file_name, dtypes = "dcp", "step", PLAIN


class TestOrbaxWriter(FormatConformance):
    format, file_name, dtypes = "orbax", "step", (*PLAIN, "int4")


class TestFlaxWriter(FormatConformance):
    format, file_name, dtypes = "flax", "model.msgpack", (*PLAIN, "int4")
