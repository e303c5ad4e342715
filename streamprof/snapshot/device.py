"""One device's part of a snapshot."""

from msgspec import Struct, field

from streamprof.snapshot.allocator import FailedRequest, Reserved
from streamprof.snapshot.history import Flow, StepRow, Timeline
from streamprof.snapshot.holdings import Peak, PhasePeak, ScopePeak, TensorInfo
from streamprof.snapshot.options import Option


class Device(Struct):
    """One device's memory."""

    live_bytes: int = 0
    live_count: int = 0
    peak: Peak = field(default_factory=Peak)
    capacity: int | None = None
    model: str | None = None
    largest: list[TensorInfo] = []
    oldest: list[TensorInfo] = []
    scopes: list[ScopePeak] = []
    steps: list[StepRow] = []
    reserved: Reserved | None = None
    oom_count: int = 0
    ooms: list[FailedRequest] = []
    timeline: Timeline = field(default_factory=Timeline)
    flow: Flow = field(default_factory=Flow)
    options: list[Option] = []  # the lowest peak first
    phases: list[PhasePeak] = []  # empty if the input marks none
    coverage: str | None = None  # "none" or "moment", where its peak was not recorded
