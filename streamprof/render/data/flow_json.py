"""Chunks as a JSON array. Numbers are decimal strings, which stay exact above 2^53."""

from collections.abc import Iterable, Iterator

import orjson

from streamprof.snapshot.history import Chunk


def flow_json_parts(chunks: Iterable[tuple[str, Chunk]]) -> Iterator[bytes]:
    """Takes pairs of device and chunk."""
    yield b"["
    separator = b"\n"
    for device, chunk in chunks:
        entry = {
            "address": [str(chunk.addr), str(chunk.addr + chunk.size)],
            "time": [str(chunk.start), str(chunk.end)],
            "name": chunk.name,
            "layout": chunk.layout,
            "device": device,
            "scope": chunk.scope,
            "packed": chunk.packed,
        }
        yield separator + orjson.dumps(entry)
        separator = b",\n"
    yield b"\n]\n"
