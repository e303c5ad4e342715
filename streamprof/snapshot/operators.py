"""The answer to a question about operators."""

from typing import Any

import msgspec
from msgspec import Struct

from streamprof.base.files import dump_json

Shapes = tuple[tuple[int, ...], ...]
Layouts = tuple[tuple[int, ...] | None, ...]  # strides; None where contiguous or unknown


class OperatorRow(Struct):
    """One operator, call or group. Times are in seconds, and None is a figure that is unknown."""

    name: str | None
    type: str | None
    id: str | None
    scope: str | None
    count: int
    time: float
    self_time: float | None  # every "self" figure leaves out the operators that it called
    start: float | None  # the earliest
    end: float | None  # the latest
    computation: float | None  # arithmetic operations
    memory: float | None  # bytes read and written
    flops: float | None
    bandwidth: float | None
    allocated_bytes: int | None
    self_allocated_bytes: int | None
    held_at_peak_bytes: int | None
    self_held_at_peak_bytes: int | None
    net_bytes: int | None  # allocated less freed
    self_net_bytes: int | None
    in_shapes: Shapes | None
    in_layouts: Layouts | None
    out_shapes: Shapes | None
    out_layouts: Layouts | None


class CopyTime(Struct):
    """The device time of the `Copy` operators, and their wait before the kernel."""

    total: float | None = None
    mean: float | None = None
    wait_total: float | None = None
    wait_mean: float | None = None


class OperatorTable(Struct, kw_only=True):
    """The rows by device time and by host time. The totals ignore every filter."""

    device: list[OperatorRow]
    host: list[OperatorRow]
    total_device_time: float | None
    total_host_time: float | None
    calls: int  # in the input
    device_row_count: int  # before the cut to the top ones
    host_row_count: int
    copy_time: CopyTime
    peak_device: str | None  # whose peak `held_at_peak_bytes` is part of
    peak_bytes: int | None
    notes: list[str]
    complete: bool
    anomalies: dict[str, int]

    def to_json(self) -> str:
        return dump_json(self).decode()

    def to_dict(self) -> dict[str, Any]:
        """The JSON document as Python data."""
        document: dict[str, Any] = msgspec.json.decode(dump_json(self))
        return document
