"""What the allocators tell: failed requests, capacity and reserved bytes."""

import re
from collections.abc import Iterator

import torch

from streamprof.base.text import shorten
from streamprof.events import DeviceInfo, OutOfMemory, ReservedTotal
from streamprof.recording.log.journal import UNSTAMPED

_FAILURE = re.compile(r"out of memory|DefaultCPUAllocator: |std::bad_alloc|_ALLOC_FAILED", re.I)
_SIZE = r"(\d+(?:\.\d+)?) (bytes|[KMGT]i?B)"
_REQUEST = re.compile(rf"tried to allocate {_SIZE}", re.I)
_FREE = re.compile(rf"of which {_SIZE} is free")
_GPU = re.compile(r"\bGPU (\d+)")
_BACKENDS = {"CUDA": "cuda", "HIP": "cuda", "XPU": "xpu", "MPS": "mps"}


def out_of_memory(error: BaseException | None, device: str) -> OutOfMemory | None:
    """The event for a failed allocation. `device` is the guess where the error names none."""
    if not isinstance(error, RuntimeError | MemoryError):
        return None
    text = str(error)
    if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not _FAILURE.search(text):
        return None
    backend, index = _BACKENDS.get(text.partition(" ")[0]), _GPU.search(text)
    if isinstance(error, MemoryError) or "CPUAllocator" in text or "bad_alloc" in text:
        device = "cpu"
    elif backend and (index or not device.startswith(backend)):
        device = f"{backend}:{index[1] if index else 0}"
    message = shorten(text.partition("\n")[0], 1000) or type(error).__name__
    return OutOfMemory(
        UNSTAMPED, device, _size(_REQUEST, text), _size(_FREE, text), message=message
    )


def _size(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    if match is None:
        return None
    number, unit = match.groups()
    if unit == "bytes":
        return min(int(number.partition(".")[0]), 2**63 - 1)
    # MPS writes GB for GiB.
    return round(float(number) * (1024 << 10 * "KMGT".index(unit[0].upper())))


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
