"""Protobuf message classes for the files in schemas/, from the descriptor set beside this module.

They have a descriptor pool of their own, so they cannot clash with the copies that TensorFlow,
TensorBoard or XProf register, and no generated code ties them to one version of protobuf.
"""

from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

DESCRIPTOR_SET = files("streamprof.base") / "messages.binpb"


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTOR_SET.read_bytes()).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool


@cache
def message_class(name: str) -> Any:
    """For a name such as `xla.HloProto`."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"streamprof.{name}"))
