"""The fields that we read from the profiler's JSON, and the rows that we sort."""

import math
from decimal import Decimal
from typing import Annotated, Generic, TypeVar

import numpy as np
from msgspec import Meta, Raw, Struct, field

ABSENT = -(2**62)

Whole = Annotated[int, Meta(gt=ABSENT, lt=-ABSENT)]
Small = Annotated[int, Meta(ge=-1, lt=2**15)]


class Args(Struct, frozen=True, gc=False):
    reserved: Whole = field(name="Total Reserved", default=ABSENT)
    total: Whole = field(name="Total Allocated", default=ABSENT)
    size: Whole = field(name="Bytes", default=ABSENT)
    device_id: Small = field(name="Device Id", default=-1)
    device_type: Small = field(name="Device Type", default=0)
    addr: int | str = field(name="Addr", default=0)
    call_stack: str = field(name="Call stack", default="")
    sequence: Whole = field(name="Sequence number", default=-1)  # while gradients are on
    device: int | str | None = None  # of a kernel


class CallArgs(Args, frozen=True, gc=False):
    """What only operator analysis needs."""

    external_id: Whole = field(name="External id", default=0)
    kernel_external_id: Whole = field(name="external id", default=0)  # its spelling in 2021
    correlation: Whole = 0
    dims: Raw = field(name="Input Dims", default=Raw(b"null"))
    types: Raw = field(name="Input type", default=Raw(b"null"))
    strides: Raw = field(name="Input Strides", default=Raw(b"null"))


TimeT = TypeVar("TimeT", float, Decimal)
ArgsT = TypeVar("ArgsT", bound=Args)


class TraceEvent(Struct, Generic[TimeT, ArgsT], gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    tid: int | str = 0
    ts: TimeT = math.nan  # type: ignore[assignment]
    dur: float = math.nan
    args: ArgsT = CallArgs()  # type: ignore[assignment]


class DeviceProperties(Struct, rename="camel"):
    id: int
    name: str | None = None
    total_global_mem: Annotated[int, Meta(ge=0, lt=-ABSENT)] | None = None


# Times in rows are nanoseconds after the file's base time, which may follow the events.
# Names, stacks and inputs are numbers in a `TextTable`.

# Kinds of span.
OPERATOR, ANNOTATION, RUNTIME_CALL, KERNEL, TRACKED_OPERATOR = range(5)

_SPAN_FIELDS = [
    ("t", "i8"),
    ("minus_end", "i8"),  # so that of two spans that begin together the longer sorts first
    ("tie", "i8"),  # and of two equal ones the outer
    ("tid", "i8"),
    ("name", "i8"),
    ("stack", "i8"),
    ("kind", "i1"),
]
SPAN = np.dtype(_SPAN_FIELDS)
SPAN_ORDER = ("t", "minus_end", "tie")

# A call and its kernels share a `link`, and the kernels sort first.
CALL = np.dtype(
    [*_SPAN_FIELDS, ("link", "i8"), ("on_host", "?"), ("device_ns", "i8"), ("inputs", "i8")]
)
LINK_ORDER = ("link", "on_host")

# Kinds of moment.
STEP, MEMORY, OUT_OF_MEMORY = range(3)

MOMENT = np.dtype(
    [
        ("t", "i8"),
        ("after_steps", "?"),  # memory at the very start of a step belongs to that step
        ("kind", "i1"),
        ("device", "i4"),
        ("tid", "i8"),
        ("size", "i8"),  # negative for a free; a step's number
        ("addr", "u8"),  # 0 if unknown
        ("total", "i8"),  # negative if unknown
        ("reserved", "i8"),
    ]
)
MOMENT_ORDER = ("t", "after_steps")
