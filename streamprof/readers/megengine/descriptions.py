"""Joins the timeline's late descriptions to the tensors that they describe."""

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

from streamprof.base.dtypes import dtype_bits, whole_bytes
from streamprof.events import TensorProduce
from streamprof.events.base import INT64_MAX
from streamprof.readers.megengine.names import device_name

_SHAPE = re.compile(r"\{((?:\d{1,18},)*\d{1,18})?\}")


class Description(NamedTuple):
    name: str | None
    device: str
    dtype: str
    shape: tuple[int, ...]
    size: int


def description_in(args: dict[str, Any]) -> Description | None:
    match args:
        case {"shape": str(shape), "dtype": str(dtype)}:
            if layout := _layout(shape, dtype):
                name, device = args.get("name"), args.get("device")
                return Description(
                    name if name and isinstance(name, str) else None,
                    device_name(device) if isinstance(device, str) else "",
                    dtype,
                    *layout,
                )
    return None


@lru_cache(maxsize=4096)
def _layout(shape_text: str, dtype: str) -> tuple[tuple[int, ...], int] | None:
    match, bits = _SHAPE.fullmatch(shape_text), dtype_bits(dtype)
    if match is None or bits is None:
        return None
    shape = tuple(map(int, match[1].split(","))) if match[1] else (0,)  # `{}` has no elements
    size = whole_bytes(bits * math.prod(shape))
    return (shape, size) if size <= INT64_MAX else None


def _apply(description: Description, event: TensorProduce) -> None:
    event.name, event.device, event.dtype, event.shape, event.size = description


class Descriptions:
    """Fills a produce in where it still is in memory, or else when it is read back."""

    def __init__(self) -> None:
        self._in_memory: dict[int, list[TensorProduce]] = {}  # undescribed, by id
        self._written: set[int] = set()  # ids that were written undescribed
        self._late: dict[int, Description] = {}
        self._first_device = ""
        self.never_described = 0

    def expect(self, event: TensorProduce) -> None:
        self._in_memory.setdefault(event.id, []).append(event)

    def wanted(self, tensor_id: int) -> bool:
        return tensor_id in self._in_memory or tensor_id in self._written

    def learn(self, tensor_id: int, description: Description) -> None:
        self._first_device = self._first_device or description.device
        for event in self._in_memory.pop(tensor_id, ()):
            _apply(description, event)
        if tensor_id in self._written:
            self._written.remove(tensor_id)
            self._late[tensor_id] = description

    def written(self) -> None:
        """The events so far can no longer be changed in place."""
        self._written.update(self._in_memory)
        self._in_memory.clear()

    def complete(self, event: TensorProduce) -> None:
        if event.size is None:
            if event.id in self._late:
                _apply(self._late[event.id], event)
            else:
                event.size = 0
                self.never_described += 1
        event.device = event.device or self._first_device or "device"
