"""What PyTorch's out-of-memory messages say, in each wording from 0.4 on and for each backend."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from streamprof.events.base import INT64_MAX

MAX_LENGTH = 4000  # of one message

_SIZE = r"(\d{1,24}(?:\.\d{1,6})?) ?(bytes|[KMGTPE]i?B)"
_OPENING = re.compile(
    r"\b(?P<backend>[A-Z]{3,4})(?: backend| error:)? out of memory"
    r"|Allocation on device(?= ?.{0,3} would exceed| ?\x00?\r?$)"  # cudaMallocAsync
    r"|cuda runtime error \(2\) : out of memory|\bCU[A-Z]{2,8}_STATUS_ALLOC_FAILED"
    r"|(?P<host>DefaultCPUAllocator: |\$ Torch: not enough memory|std::bad_alloc)",
    re.MULTILINE,
)
# Release 2.3 wrote the number as a character, and a zero ended the text.
_INDEX = re.compile(
    r"(?:\. |\()(?:GPU|NPU|MLU) (\d{1,3}|[\x01-\x07])|on device (\d{1,3}|[\x01-\x07])"
)
_CONTINUED = re.compile(
    r"Currently allocated +:|Requested +:|Device limit +:|Free \(according|PyTorch limit| {8}: \d"
)
_FIGURES = {  # compiled when needed, since every command imports this module
    "size": "tried to allocate #|Requested +: #",
    "capacity": "total capaci?ty of #|# total capacity|Device limit +: #",
    "device_free": r"of which # ?is free|# free[;)]|Free \(according to \w+\): #",
    "allocated": "# is allocated by PyTorch|# already allocated|Currently allocated +: #",
    "reserved": "# reserved in total|MPS allocated: #",
    "cached": r"# is reserved by PyTorch but unallocated|# cached\)",
    "private": "# allocated in private pools",
    "limit": r"# allowed;|max allowed: #|memory fraction\).{0,200}?  : #",
    "process": "this process has #",
}
_PROCESS = re.compile(rf"Process \d+ has {_SIZE}")
_DEVICES = {"CUDA": "cuda", "HIP": "cuda"}  # PyTorch's users know ROCm's devices as cuda too


class OomMessage(NamedTuple):
    """The figures are bytes, as exact as their two decimals, and None where it does not say."""

    text: str
    backend: str  # cuda, xpu, mps, cpu and so on
    number: int | None  # of the device
    size: int | None = None
    capacity: int | None = None
    device_free: int | None = None
    allocated: int | None = None  # by the allocator's own count
    reserved: int | None = None
    private: int | None = None  # of the allocated bytes, those that private pools hold
    limit: int | None = None  # a cap below the capacity, such as a memory fraction
    process: int | None = None  # all that this process holds on the device
    processes: tuple[int, ...] = ()  # the others, or in a container all of them

    @property
    def device(self) -> str:
        return (
            self.backend if self.backend in ("cpu", "mps") else f"{self.backend}:{self.number or 0}"
        )


def parse_oom(text: str) -> OomMessage | None:
    """The first message in the text of an error, if it has one."""
    return next((message for _, message in find_ooms(text)), None)


def find_ooms(text: str) -> Iterator[tuple[int, OomMessage]]:
    """Each message among any other output, with its offset. Lines may have prefixes."""
    position = 0
    while opening := _OPENING.search(text, position):
        start = opening.start()
        first, *rest = text[start : start + MAX_LENGTH].split("\n", 8)
        lines = [first]
        while rest and opening[0].startswith("Allocation") and _CONTINUED.search(rest[0]):
            lines.append(rest.pop(0))
        body = "\n".join(lines)
        # Ranks that fail together may write into one line.
        if opening["backend"] and (following := _OPENING.search(body, len(opening[0]))):
            body = body[: following.start()]
        position = start + len(body)
        backend = "cpu" if opening["host"] else opening["backend"] or "CUDA"
        yield start, _message(body.rstrip(), _DEVICES.get(backend, backend.lower()))


def _message(text: str, backend: str) -> OomMessage:
    figures = {
        name: _bytes(re.search(wordings.replace("#", _SIZE), text, re.IGNORECASE | re.DOTALL))
        for name, wordings in _FIGURES.items()
    }
    cached, allocated = figures.pop("cached"), figures["allocated"]
    if cached is not None and allocated is not None:
        figures["reserved"] = min(allocated + cached, INT64_MAX)
    if (figures["limit"] or 0) >= (figures["capacity"] or INT64_MAX):
        figures["limit"] = None
    if "allocate more than 1EB" in text:
        figures["size"] = 2**60
    found = _INDEX.search(text)
    number = found and (found[1] or found[2])
    index = None if not number else int(number) if number.isdigit() else ord(number)
    processes = tuple(_bytes(each) or 0 for each in _PROCESS.finditer(text))
    return OomMessage(text, backend, index, **figures, processes=processes)


def _bytes(found: re.Match[str] | None) -> int | None:
    if found is None:
        return None
    number, unit = filter(None, found.groups())
    power = "BKMGTPE".index(unit[0].upper())  # MPS writes GB for GiB
    return min(round(Decimal(number) * 1024**power), INT64_MAX)
