"""Turns lifetimes into chunks of address x time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple

from streamprof.base.dtypes import canonical_dtype, contiguous_strides
from streamprof.handlers.packing import Packer
from streamprof.ledger.extent import ADDRESS_LIMIT
from streamprof.ledger.index import LiveIndex
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState, Tensor
from streamprof.snapshot.history import Chunk

_LIVE_AT_ONCE = 16384
_MEGENGINE_ONLY = re.compile(r"Byte|Quantized\w+|U?[Ii]ntB\d")

_Layout = tuple[tuple[int, ...] | None, tuple[int, ...] | None, str | None]
# What a chunk is made from. Most are dropped again, and this is much quicker to make.
Facts = tuple[int, str, str, list[int], _Layout, str | None, int | None, tuple[bool, bool, bool]]


class Placed(NamedTuple):
    """Tensors with their chunks. The addresses are real or, if `packed`, of our choosing."""

    tensors: list[Tensor]
    boxes: list[int]  # address, size, start and end of each in turn
    packed: bool
    live: bool = False

    def facts(self, row: int) -> Facts:
        tensor = self.tensors[row]
        event = tensor.event
        return (
            event.id,
            tensor.name,
            tensor.scope,
            self.boxes[4 * row : 4 * row + 4],
            (event.shape, event.strides, event.dtype),
            tensor.category if tensor.category_code else None,
            event.stack,
            (self.live, tensor.owner is not None, self.packed),
        )

    def chunk(self, row: int) -> Chunk:
        return chunk_of(self.facts(row))


def chunk_of(facts: Facts) -> Chunk:
    id, name, scope, (address, size, start, end), layout, category, stack, flags = facts
    return Chunk(
        id=id,
        name=name,
        scope=scope,
        addr=address,
        size=size,
        start=start,
        end=end,
        layout=layout_text(*layout),
        category=category,
        stack=stack,
        live=flags[0],
        view=flags[1],
        packed=flags[2],
    )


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


class ChunkFeed:
    """Gives `listeners` the finished lifetimes, and anyone who asks the live ones."""

    def __init__(self, live: LiveState, index: LiveIndex) -> None:
        self._clock = live.clock
        self._index = index
        self._packers: dict[DeviceState, Packer] = defaultdict(Packer)
        self.listeners: list[Callable[[DeviceState, Placed], None]] = []
        live.batch_listeners.append(self._take_batch)

    def _take_batch(self, device: DeviceState) -> None:
        if device.finished:
            self._hand_on(device, Placed(device.finished, device.boxes, False))
        if device.unplaced and (placed := self._pack(device)).tensors:
            self._hand_on(device, placed)

    def _hand_on(self, device: DeviceState, placed: Placed) -> None:
        for listener in self.listeners:
            listener(device, placed)

    def _pack(self, device: DeviceState) -> Placed:
        packer = self._packers[device]
        tensors, boxes = [], list[int]()
        for tensor in device.unplaced:
            if (offset := tensor.offset) is not None:
                packer.give_back(offset, tensor.size)
                tensors.append(tensor)
                boxes += (offset % ADDRESS_LIMIT, tensor.size, tensor.event.t, tensor.ended or 0)
            elif tensor.size and tensor.event.only is None:
                tensor.offset = packer.take(tensor.size)
        return Placed(tensors, boxes, packed=True)

    def still_live(self, device: DeviceState, packed: bool) -> Iterator[Placed]:
        """In batches. They end at the present time."""
        if packed and device not in self._packers:
            return
        now, everyone = self._clock.now, chain(self._index.by_birth(device), device.views.values())
        while batch := list(islice(everyone, _LIVE_AT_ONCE)):
            tensors, boxes = [], list[int]()
            for tensor in batch:
                address = tensor.offset if packed else tensor.address
                if address is not None:
                    tensors.append(tensor)
                    boxes += (address % ADDRESS_LIMIT, tensor.size, tensor.event.t, now)
            if tensors:
                yield Placed(tensors, boxes, packed, live=True)
