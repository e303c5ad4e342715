"""Reads JAX's device memory profile: the buffers that were live at one moment, in pprof's form."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from streamprof.base.errors import InputError
from streamprof.base.units import format_size
from streamprof.base.version import LOG_VERSION
from streamprof.events import DeviceInfo, Event, Frame, Header, Note, Stack, TensorProduce
from streamprof.readers.io.source import ReadOptions, Source

MAX_BYTES = 32 * 2**20
MAX_BUFFERS = 1_000_000
MAX_DEPTH = 512
MAX_TEXT = 1000

_OPENING = bytes.fromhex("0a04 0801 1002 0a04 0803 1004")  # its two kinds of value


def recognise(head: bytes) -> bool:
    return head.startswith(_OPENING)


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    from google.protobuf.message import DecodeError

    from streamprof.base.protos import message_class

    try:
        profile = message_class("pprof.Profile").FromString(source.read_all(MAX_BYTES))
        yield from _events(profile, source.name)
    except (DecodeError, LookupError, ValueError) as error:
        raise InputError(
            f"{source.name} is a cut or damaged pprof profile; copy it again, or save it again"
        ) from error


def _events(profile: Any, name: str) -> Iterator[list[Event]]:
    texts = [text[:MAX_TEXT].decode(errors="replace") for text in profile.string_table]
    if [texts[each.type] for each in profile.sample_type] != ["allocations", "space"]:
        raise InputError(
            f"{name} is a pprof profile, but not of JAX's device memory; "
            "save one with jax.profiler.save_device_memory_profile"
        )
    functions = {each.id: (texts[each.name], texts[each.filename]) for each in profile.function}
    frames = {
        place.id: Frame(*functions[place.line[0].function_id], place.line[0].line)
        for place in profile.location
    }
    yield [
        Header(LOG_VERSION, source="jax-memory", measure="the bytes of live device buffers"),
        Note("This profile shows one moment, not a peak, and no memory inside a compiled call."),
    ]
    ids, buffers, code = count(1), 0, 0
    for number, sample in enumerate(profile.sample):
        labels = {texts[label.key]: texts[label.str] for label in sample.label}
        copies, size = sample.value
        if copies < 1 or size < 0:
            raise ValueError("no buffer has such a count or size")
        if labels.get("kind") != "buffer":
            code += size
            continue
        if (buffers := buffers + copies) > MAX_BUFFERS:
            raise InputError(f"{name} is over this format's limit of {MAX_BUFFERS:,} buffers")
        device = labels.get("device", "device")
        stack = Stack(number, tuple(frames[place] for place in sample.location_id[:MAX_DEPTH]))
        yield [DeviceInfo(device, coverage="moment"), stack]
        each, rest = divmod(size, copies)
        yield [
            TensorProduce(0, next(ids), each + (copy < rest), device=device, stack=number)
            for copy in range(copies)
        ]
    if code:
        yield [Note(f"Compiled programs take a further {format_size(code)}.")]
