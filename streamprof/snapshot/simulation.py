"""What the model of the CUDA caching allocator says about a trace."""

from msgspec import Struct

from streamprof.snapshot.holdings import TensorInfo


class Shortage(Struct):
    """A request that cannot be served. Without a size, it is unknown or older than the trace."""

    t: int
    size: int | None
    scope: str = ""
    step: int | None = None


class StrandedSegment(Struct):
    """A segment whose live tensors keep its free bytes from going back to the device."""

    size: int
    stranded_bytes: int
    stream: int
    live_count: int
    largest: TensorInfo


class Outcome(Struct, kw_only=True):
    """One choice of settings. `fits` is null where the size of the device is unknown."""

    conf: str  # a value for PYTORCH_CUDA_ALLOC_CONF
    predicted: bool  # no recording confirms these figures
    reserved_bytes: int
    peak_reserved_bytes: int
    stranded_bytes: int
    peak_stranded_bytes: int
    retries: int  # how often the cache had to be emptied to make room
    fits: bool | None
    out_of_memory: Shortage | None
    stranded_segments: list[StrandedSegment]


class Validation(Struct):
    """The model under the recorded settings, held against the recording."""

    matches: bool
    recorded_reserved_bytes: int
    recorded_peak_reserved_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    addresses: int  # of the allocations in the trace; 0 unless it lists segments
    addresses_matched: int


class DeviceSimulation(Outcome, kw_only=True):
    """The outcome of the settings that were asked for, or else of the recorded ones."""

    peak_live_bytes: int
    capacity: int | None
    recorded_conf: str | None
    validation: Validation | None
    baseline: Outcome  # the recorded settings, under the same conditions as any prediction
    alternatives: list[Outcome]  # best first
    advice: str | None
    notes: list[str]
