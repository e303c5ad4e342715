"""Protobuf message classes from our own minimal descriptions, with no `protoc`.

Each description gets a descriptor pool of its own, so it cannot clash with the copies that
TensorFlow, TensorBoard or XProf register. Fields that it leaves out are skipped when parsing.

    messages = message_classes("example", {
        "Plot": ["string title = 1", "repeated Point points = 2", "map<string, Point> marks = 3"],
        "Point": ["optional double x = 1", "oneof colour: int32 number = 2", "Kind kind = 3"],
    }, enums={"Kind": ["PLAIN", "BOLD"]})
    plot = messages["Plot"].FromString(content)
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_DECLARATION = re.compile(
    r"(?:oneof (?P<oneof>\w+): |(?P<label>repeated|optional) )?"
    r"(?:map<(?P<key>\w+), (?P<value>\w+)>|(?P<type>\w+)) (?P<name>\w+) = (?P<number>\d+)"
)


def message_classes(
    package: str,
    messages: Mapping[str, Sequence[str]],
    enums: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, Any]:
    """A class for each proto3 message. An enum's values are numbered from 0.

    Within a message, declare the fields of a `oneof` before any `optional` field.
    """
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{package}.proto", package=package, syntax="proto3"
    )
    for name, values in (enums or {}).items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values):
            enum.value.add(name=value, number=number)
    for name, declarations in messages.items():
        message = file.message_type.add(name=name)
        for declaration in declarations:
            _declare(message, declaration)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}"))
        for name in messages
    }


def _declare(message: descriptor_pb2.DescriptorProto, declaration: str) -> None:
    parts = _DECLARATION.fullmatch(declaration)
    if parts is None:
        raise ValueError(f"{declaration!r} is not a field declaration")
    name, kind = parts["name"], parts["type"]
    if parts["key"]:
        kind = f"{name.title().replace('_', '')}Entry"
        entry = message.nested_type.add(name=kind)
        entry.options.map_entry = True
        _declare(entry, f"{parts['key']} key = 1")
        _declare(entry, f"{parts['value']} value = 2")

    field = message.field.add(name=name, number=int(parts["number"]))
    repeated = parts["key"] or parts["label"] == "repeated"
    field.label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
    if kind.islower():
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type_name = kind

    oneof = parts["oneof"]
    if parts["label"] == "optional":
        field.proto3_optional, oneof = True, f"_{name}"
    if oneof:
        if all(known.name != oneof for known in message.oneof_decl):
            message.oneof_decl.add(name=oneof)
        field.oneof_index = [known.name for known in message.oneof_decl].index(oneof)
