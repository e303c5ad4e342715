"""The plain, versioned result that every output is made from."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from streamprof.base.errors import InputError
from streamprof.base.files import dump_json
from streamprof.base.units import SECOND, format_moment
from streamprof.base.version import GENERATOR, SNAPSHOT_VERSION
from streamprof.events import Frame
from streamprof.events.devices import is_accelerator
from streamprof.events.frames import is_in_a_cell
from streamprof.snapshot.device import Device
from streamprof.snapshot.findings import Check, Finding
from streamprof.snapshot.first_release import add_causes, checks_of
from streamprof.snapshot.history import SampleSpan
from streamprof.snapshot.host import Host
from streamprof.snapshot.status import Activity, State
from streamprof.snapshot.unstated import with_nulls, with_zeros

__all__ = ["Device", "Session", "Snapshot", "decode_snapshot"]


class Session(Struct):
    """What the run is. Its status is unknown until it has ended."""

    hparams: dict[str, Any] = {}
    model_uri: str | None = None
    monitor_url: str | None = None
    group_name: str = ""
    start_time_secs: float | None = None
    end_time_secs: float | None = None
    status: Literal["unknown", "success", "failure"] = "unknown"


class Snapshot(Struct):
    """Everything known after `events` events, which run from `start` to `t`."""

    version: int = SNAPSHOT_VERSION
    generator: str = GENERATOR
    events: int = 0
    complete: bool = True
    anomalies: dict[str, int] = {}
    warnings: list[str] = []  # the anomalies in words
    notes: list[str] = []
    name: str | None = None
    source: str | None = None
    measure: str | None = None
    rank: int | None = None
    world_size: int | None = None
    clock: Literal["ns", "point"] = "ns"
    origin: int = 0  # what shown and typed times count from
    start: int = 0
    t: int = 0
    session: Session | None = None
    findings: list[Finding] = []
    unchecked: list[str] = []  # the gaps of `checks`, in words
    devices: dict[str, Device] = {}
    stacks: dict[str, tuple[Frame, ...]] = {}  # those that the snapshot cites, by id
    custom: dict[str, Any] = {}
    sampled: bool = False  # only some steps were recorded in full
    checks: list[Check] = []
    given_capacity: int | None = None  # by the user
    status: State | None = None  # known once the session has ended, and always under `tail`
    activity: Activity | None = None
    samples: list[SampleSpan] = []  # the latest
    host: Host | None = None

    @property
    def is_plan(self) -> bool:
        """Whether it is a compiled program, which runs once, and not a run without times."""
        is_run = any(d.reserved or d.steps for d in self.devices.values())
        return self.clock == "point" and not is_run

    @property
    def is_message(self) -> bool:
        """Whether all that it knows is what error messages said."""
        devices = self.devices.values()
        return (
            any(d.ooms for d in devices) and all(d.totals for d in devices) and self.t == self.start
        )

    @property
    def is_of_a_notebook(self) -> bool:
        return any(is_in_a_cell(frame) for stack in self.stacks.values() for frame in stack)

    def is_scarce(self, device: str) -> bool:
        """Whether it is an accelerator, or the host where no accelerator holds tensors."""
        accelerators = (d for name, d in self.devices.items() if is_accelerator(name))
        return is_accelerator(device) or not any(d.peak.bytes or d.coverage for d in accelerators)

    @property
    def has_succeeded(self) -> bool:
        return self.session is not None and self.session.status == "success"

    def capacity_of(self, device: str) -> int | None:
        """The bytes that a device is held to: those that the user gave, or else its own."""
        given = self.given_capacity if self.is_scarce(device) else None
        return given or self.devices[device].capacity

    def steps_to_oom(self, device: str | None = None) -> int | None:
        """The fewest steps that any leak leaves."""
        leaks = (each for each in self.findings if device in (None, each.device))
        return min((f.steps_to_oom for f in leaks if f.steps_to_oom is not None), default=None)

    def step_time(self, finding: Finding | None = None) -> float | None:
        """The nanoseconds that a step has lately taken, or one of those that a finding counts."""
        growth = finding.growth if finding else None
        if self.clock != "ns":
            return None
        if growth and growth.per == "second":
            return SECOND
        if finding and finding.steps_inferred:
            return growth.period if growth else None
        rows = max((device.steps for device in self.devices.values()), key=len, default=[])
        rows = rows[len(rows) // 2 :]
        steps = rows[-1].step - rows[0].step if rows else 0
        return (rows[-1].t - rows[0].t) / steps if steps > 0 else None

    def moment(self, t: int) -> str:
        """A time of this trace in words."""
        return format_moment(t, self.origin, self.clock)

    def published(self) -> "Snapshot | dict[str, Any]":
        """What to write as JSON."""
        return self.to_dict() if self.is_message else self

    def to_json(self) -> str:
        return dump_json(self.published()).decode()

    def to_dict(self) -> dict[str, Any]:
        """The JSON document as Python data."""
        document: dict[str, Any] = msgspec.json.decode(dump_json(self))
        return with_nulls(document) if self.is_message else document

    def __repr__(self) -> str:
        peaks = {name: device.peak.bytes for name, device in self.devices.items()}
        return f"<Snapshot events={self.events} complete={self.complete} peaks={peaks}>"


class _Versioned(Struct):
    version: int


def _check_curves(snapshot: Snapshot) -> None:
    for device in snapshot.devices.values():
        reserved = device.reserved.timeline if device.reserved else None
        for each in filter(None, (device.timeline, reserved)):
            if len({*map(len, (each.min, each.max, each.last, *each.by_category.values()))}) > 1:
                raise msgspec.ValidationError("the curves of a timeline differ in length")


def decode_snapshot(document: bytes, name: str) -> Snapshot:
    try:
        version = msgspec.json.decode(document, type=_Versioned).version
        if version > SNAPSHOT_VERSION:
            raise InputError(
                f"{name} is a version {version} snapshot, but {GENERATOR} reads up to version "
                f"{SNAPSHOT_VERSION}; upgrade streamprof"
            )
        try:
            snapshot = msgspec.json.decode(document, type=Snapshot)
        except msgspec.ValidationError:
            filled = dump_json(with_zeros(msgspec.json.decode(document)))
            snapshot = msgspec.json.decode(filled, type=Snapshot)
        _check_curves(snapshot)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f"{name} is a damaged snapshot ({error}); make it again with streamprof replay"
        ) from error
    if not snapshot.checks:
        snapshot.checks = checks_of(snapshot.unchecked)
        add_causes(snapshot.findings)
    return snapshot
