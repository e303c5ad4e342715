"""Parses the messages of schemas/xla.proto."""

from typing import Any

from streamprof.base.errors import InputError

MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's own limit
VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"  # as a pattern, to recognise a file by its first bytes


def xla_class(kind: str) -> Any:
    from streamprof.base.protos import message_class

    return message_class(f"xla.{kind}")


def parse(kind: str, content: bytes, name: str) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return xla_class(kind).FromString(content)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        what = "XLA capture" if kind.startswith("X") else "XLA module"
        raise InputError(
            f"{name} is a cut or damaged {what}, or another kind of protobuf; "
            "copy the whole file again, or make it again"
        ) from error


def parse_if_whole(kind: str, head: bytes) -> Any:
    """The message, or None. It recognises a small file whose fields are in an unusual order."""
    if b"\x12" not in head[:4096]:  # the tag of a field 2, which no text has
        return None
    try:
        return parse(kind, head, "")
    except InputError:
        return None
