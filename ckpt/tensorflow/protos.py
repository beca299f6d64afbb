"""Protocol buffer classes, built from a short schema in a private pool.

Generated code would be tied to one generator version, and would clash with TensorFlow's own.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

#: For each message, its fields by name: (number, type). "type[]" repeats; "type?" has presence.
Schema = Mapping[str, Mapping[str, tuple[int, str]]]


def define(schema: Schema) -> Any:
    """The schema's proto3 message classes, as attributes."""
    file = descriptor_pb2.FileDescriptorProto(name="ckpt.proto", package="ckpt", syntax="proto3")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for field_name, (number, spec) in fields.items():
            label = _Field.LABEL_REPEATED if spec.endswith("[]") else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if (kind := spec.rstrip("[]?")) in schema:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".ckpt.{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
            if spec.endswith("?"):
                field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{field_name}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    classes = {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"ckpt.{name}"))
        for name in schema
    }
    return SimpleNamespace(**classes)


#: The messages that bundles and V1 files share.
COMMON: Schema = {
    "Version": {
        "producer": (1, "int32"),
        "min_consumer": (2, "int32"),
        "bad_consumers": (3, "int32[]"),
    },
    "Dim": {"size": (1, "int64")},
    "Shape": {"dim": (2, "Dim[]"), "unknown_rank": (3, "bool")},
    "Extent": {"start": (1, "int64"), "length": (2, "int64?")},
    "Slice": {"extent": (1, "Extent[]")},
}
