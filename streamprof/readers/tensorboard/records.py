"""The framing of an event file: length, checksum, payload, checksum."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from streamprof.base.paths import display_name
from streamprof.readers.tensorboard.messages import Event
from streamprof.snapshot.anomalies import Anomalies

MAX_RECORD_BYTES = 32 * 2**20  # larger ones are graphs or videos, never scalars
_HEAD, _CHECKSUM = struct.Struct("<8sI"), struct.Struct("<I")


def masked_checksum(content: bytes) -> int:
    checksum: int = google_crc32c.value(content)
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(*events: Any) -> bytes:
    parts = []
    for event in events:
        payload = event.SerializeToString()
        length = len(payload).to_bytes(8, "little")
        head = _HEAD.pack(length, masked_checksum(length))
        parts += [head, payload, _CHECKSUM.pack(masked_checksum(payload))]
    return b"".join(parts)


def read_records(path: Path, anomalies: Anomalies) -> Iterator[Any]:
    """The file's events. A damaged one is counted and passed over, if its length can be trusted."""

    def lost(name: str, how: str) -> None:
        anomalies.repaired(name, f"{display_name(path)} {how}", incomplete=True)

    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while (left := size - file.tell() - _HEAD.size) > -_HEAD.size:
            head = file.read(_HEAD.size)
            if left < 0 or len(head) < _HEAD.size:
                return lost("cut_record", "ends inside a record")
            length_bytes, checksum = _HEAD.unpack(head)
            if masked_checksum(length_bytes) != checksum:
                return lost("bad_checksum", "has a damaged record length; the rest was not read")
            length = int.from_bytes(length_bytes, "little")
            if length + _CHECKSUM.size > left:
                return lost("cut_record", "ends inside a record")
            if length > MAX_RECORD_BYTES:
                file.seek(length + _CHECKSUM.size, os.SEEK_CUR)
                continue
            payload = file.read(length)
            if file.read(_CHECKSUM.size) != _CHECKSUM.pack(masked_checksum(payload)):
                lost("bad_checksum", "has a damaged record, which was skipped")
                continue
            try:
                yield Event.FromString(payload)
            except DecodeError:
                lost("bad_record", "has a record that is no event, which was skipped")
    return None
