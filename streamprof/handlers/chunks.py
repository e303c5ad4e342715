"""Turns lifetimes into chunks of address x time."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, cast

from streamprof.dtypes import canonical_dtype, contiguous_strides
from streamprof.handlers.extent import ADDRESS_LIMIT
from streamprof.handlers.index import LiveIndex
from streamprof.handlers.live import LiveState
from streamprof.handlers.packing import Packer
from streamprof.handlers.tensor import DeviceState, Tensor
from streamprof.snapshot.history import Chunk

_MEGENGINE_ONLY = re.compile(r"Byte|Quantized\w+|U?[Ii]ntB\d")


class Placed(NamedTuple):
    """Tensors with their addresses, which are real or, if `packed`, of our choosing."""

    tensors: list[Tensor]
    addresses: list[int]
    packed: bool


@lru_cache(maxsize=1024)
def layout_text(
    shape: tuple[int, ...] | None, strides: Sequence[int] | None, dtype: str | None
) -> str:
    """MegEngine's spelling: `{10(2048),2048(1) Float32}`."""
    if shape is None:
        return ""
    if strides is None or len(strides) != len(shape):
        strides = contiguous_strides(shape)
    dims = ",".join(map("{}({})".format, shape, strides))
    if not _MEGENGINE_ONLY.fullmatch(dtype or ""):
        dtype = canonical_dtype(dtype or "").capitalize().replace("Bfloat", "BFloat")
    return "{" + f"{dims} {dtype}".rstrip() + "}"


def make_chunk(tensor: Tensor, address: int, packed: bool, now: int) -> Chunk:
    event = tensor.event
    return Chunk(
        id=event.id,
        name=tensor.name,
        scope=tensor.scope,
        addr=address,
        size=tensor.size,
        start=event.t,
        end=now if tensor.ended is None else tensor.ended,
        layout=layout_text(event.shape, event.strides, event.dtype),
        category=tensor.category,
        stack=event.stack,
        live=tensor.ended is None,
        view=tensor.owner is not None,
        packed=packed,
    )


def _with_addresses(tensors: list[Tensor]) -> Placed:
    return Placed(tensors, cast(list[int], [tensor.address for tensor in tensors]), packed=False)


class ChunkFeed:
    """Gives `listeners` the finished lifetimes, and anyone who asks the live ones."""

    def __init__(self, live: LiveState, index: LiveIndex) -> None:
        self._index = index
        self._packers: dict[DeviceState, Packer] = defaultdict(Packer)
        self._offsets: dict[DeviceState, dict[Tensor, int]] = defaultdict(dict)
        self.listeners: list[Callable[[DeviceState, Placed], None]] = []
        live.batch_listeners.append(self._take_batch)

    def _take_batch(self, device: DeviceState) -> None:
        for placed in (_with_addresses(device.finished), self._pack(device)):
            if placed.tensors:
                for listener in self.listeners:
                    listener(device, placed)

    def _pack(self, device: DeviceState) -> Placed:
        packer, offsets = self._packers[device], self._offsets[device]
        finished = Placed([], [], packed=True)
        for tensor in device.unplaced:
            if tensor in offsets:
                offset = offsets.pop(tensor)
                packer.give_back(offset, tensor.size)
                finished.tensors.append(tensor)
                finished.addresses.append(offset % ADDRESS_LIMIT)
            elif tensor.size and tensor.event.only is None:
                offsets[tensor] = packer.take(tensor.size)
        return finished

    def still_live(self, device: DeviceState) -> list[Placed]:
        addressed = [t for t in self._index.by_birth(device) if t.address is not None]
        offsets = self._offsets[device]
        return [
            _with_addresses([*addressed, *device.views.values()]),
            Placed(list(offsets), [offset % ADDRESS_LIMIT for offset in offsets.values()], True),
        ]
