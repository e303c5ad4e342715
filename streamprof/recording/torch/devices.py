"""What the allocators tell: failed requests, capacity and reserved bytes."""

from collections.abc import Iterator

import torch

from streamprof.base.text import shorten
from streamprof.events import DeviceInfo, OutOfMemory, ReservedTotal
from streamprof.events.oom_message import parse_oom
from streamprof.recording.log.journal import UNSTAMPED


def out_of_memory(error: BaseException | None, device: str) -> OutOfMemory | None:
    """The event for a failed allocation. `device` is the guess where the error names none."""
    if not isinstance(error, RuntimeError | MemoryError):
        return None
    told = parse_oom(str(error))
    if told is None:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError):
            return None
        text = shorten(str(error).partition("\n")[0], 1000) or type(error).__name__
        return OutOfMemory(
            UNSTAMPED, "cpu" if isinstance(error, MemoryError) else device, message=text
        )
    if told.number is not None or not device.startswith(told.backend):
        device = told.device
    return OutOfMemory(UNSTAMPED, device, told.size, told.device_free, message=told.text)


class Gpus:
    """The CUDA devices that the program has used. No other one is touched, or it would wake."""

    def __init__(self) -> None:
        self._reserved: dict[torch.device, int] = {}

    def found(self, device: torch.device) -> Iterator[DeviceInfo]:
        if device.type == "cuda":
            self._reserved[device] = 0
            properties = torch.cuda.get_device_properties(device)
            yield DeviceInfo(str(device), properties.total_memory, properties.name)

    def changes(self) -> Iterator[ReservedTotal]:
        for device, before in self._reserved.items():
            reserved = self._reserved[device] = torch.cuda.memory_reserved(device)
            if reserved != before:
                yield ReservedTotal(UNSTAMPED, str(device), reserved)
