"""The few keys beside the events that we read. The others can hold secrets, and stay unread."""

from decimal import Decimal
from typing import Any

import msgspec

from streamprof.events import DeviceInfo, Header
from streamprof.readers.torch_trace.records import DeviceProperties
from streamprof.readers.torch_trace.scan import Scan

MEASURE = "allocated bytes, as the allocator counts them (on a GPU, whole blocks)"

# c10::DeviceType. PyTorch's users know ROCm's devices (6) as "cuda" too.
_DEVICE_TYPES = (
    *("cpu", "cuda", "mkldnn", "opengl", "opencl", "ideep", "cuda", "fpga", "maia", "xla"),
    *("vulkan", "metal", "xpu", "mps", "meta", "hpu", "ve", "lazy", "ipu", "mtia", "privateuseone"),
)


class _Distributed(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None


def device_name(device_type: int, index: int) -> str:
    known = 0 <= device_type < len(_DEVICE_TYPES)
    name = _DEVICE_TYPES[device_type] if known else f"type{device_type}"
    return name if index < 0 or name == "cpu" or (name, index) == ("mps", 0) else f"{name}:{index}"


def base_time(scan: Scan) -> int:
    base = scan.stream.field("baseTimeNanoseconds", Decimal)  # it may be written with a point
    usable = base is not None and base.is_finite() and 0 <= base < 2**63 - max(scan.end, 0)
    return int(base) if base and usable else 0


def header(scan: Scan) -> Header:
    field = scan.stream.field
    # A broken description of the process groups still leaves these two to be found.
    job = field("distributedInfo", _Distributed) or _Distributed(
        field("rank", int), field("world_size", int)
    )
    return Header(
        1, rank=job.rank, world_size=job.world_size, source="pytorch-trace", measure=MEASURE
    )


def device_infos(scan: Scan) -> list[DeviceInfo]:
    """The file lists every accelerator of the machine; only those that were used matter."""
    kind: Any = list[DeviceProperties]
    listed = {entry.id: entry for entry in scan.stream.field("deviceProperties", kind) or ()}
    recorded = {index: device_name(kind, index) for kind, index in scan.devices.values() if kind}
    infos = []
    for index in sorted(recorded.keys() & listed.keys() | scan.busy_devices - recorded.keys()):
        entry = listed.get(index) or DeviceProperties(index)
        name = recorded.get(index) or f"{scan.runtime}:{index}"
        coverage: Any = None if index in recorded else "none"
        infos.append(DeviceInfo(name, entry.total_global_mem, entry.name, coverage=coverage))
    return infos
