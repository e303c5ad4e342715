"""The little that is kept of each trace when many are compared."""

import gc
import hashlib
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from streamprof.collector import Collector
from streamprof.errors import InputError, StreamprofError
from streamprof.events.base import INT64_MAX
from streamprof.many.inputs import Inputs
from streamprof.pipeline import analyse
from streamprof.readers.source import display_name
from streamprof.snapshot import Device, Session, Snapshot
from streamprof.snapshot.history import Timeline
from streamprof.snapshot.holdings import Peak
from streamprof.text import shorten
from streamprof.units import SECOND

CURVE_POINTS = 256
_TEXT_LIMIT = 300
_YEAR_2001 = 10**18  # no clock that counts from a boot or a start gets this far


class Failure(Struct):
    """The first request that ran out of memory."""

    t: int
    device: str
    size: int | None
    step: int | None
    scope: str


class Digest(Struct):
    """One trace. The peak and the curve are those of `device`."""

    fingerprint: str
    source: str | None
    measure: str | None
    rank: int | None
    world_size: int | None
    session: Session | None
    clock: str
    origin: int
    start: int
    end: int
    events: int
    complete: bool
    anomalies: dict[str, int]
    warnings: list[str]
    device_peaks: dict[str, int]
    device: str | None
    peak_bytes: int
    peak_t: int
    peak_step: int | None
    peak_scope: str
    live_bytes: int
    reserved_bytes: int | None  # at most
    last_step: int | None
    oom_count: int
    first_oom: Failure | None
    curve: Timeline  # only `max` is filled
    packed_peak: bytes  # compressed, since of a thousand ranks only two are ever opened

    def holdings(self) -> Peak:
        return msgspec.json.decode(zlib.decompress(self.packed_peak), type=Peak)


class Unreadable(Struct):
    file: str
    error: str


def unreadable_file(inputs: Inputs, path: Path, error: str) -> Unreadable:
    """The error always names the file, and by its path below the inputs' root."""
    name = inputs.name(path)
    whole = display_name(path)
    return Unreadable(name, error.replace(whole, name) if whole in error else f"{name}: {error}")


def is_host(device: str) -> bool:
    return any(word in device.lower() for word in ("cpu", "host"))


def main_device(peaks: Mapping[str, int]) -> str | None:
    """The accelerator with the highest peak; the host only where no accelerator held anything."""
    return max(peaks, key=lambda n: (peaks[n] > 0 and not is_host(n), peaks[n]), default=None)


def wall_time(first_t: int, start_time_secs: float | None) -> int | None:
    """When a trace's first event happened, in nanoseconds since 1970, if it tells."""
    if first_t >= _YEAR_2001:
        return first_t
    if start_time_secs is not None and 0 < start_time_secs < INT64_MAX / SECOND:
        return round(start_time_secs * SECOND)
    return None


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]


def trace_fingerprint(path: str | Path, snapshot: Snapshot) -> str:
    """Tells that a log and an exported session are the same run, read equally far."""
    return fingerprint(os.path.realpath(path), snapshot.start, snapshot.t, snapshot.events)


def _coarse(timeline: Timeline) -> Timeline:
    merged = max(-(-len(timeline.max) // CURVE_POINTS), 1)
    highs = [max(timeline.max[i : i + merged]) for i in range(0, len(timeline.max), merged)]
    return Timeline(timeline.start, timeline.bucket * merged, max=highs)


def is_device(name: str, wanted: str) -> bool:
    """`cuda` stands for any of `cuda:0`, `cuda:1` and so on."""
    return wanted in (name, name.partition(":")[0])


def _chosen(peaks: Mapping[str, int], wanted: str | None) -> str | None:
    if wanted is None:
        return main_device(peaks)
    matching = {n: peak for n, peak in peaks.items() if is_device(n, wanted)}
    if not matching:
        known = ", ".join(peaks) or "none"
        raise InputError(f"it has no device {wanted}; give --device one of its own ({known})")
    return main_device(matching)


def digest_of(path: str | Path, snapshot: Snapshot, wanted_device: str | None = None) -> Digest:
    devices = snapshot.devices
    peaks = {name: device.peak.bytes for name, device in devices.items()}
    name = _chosen(peaks, wanted_device)
    device = Device() if name is None else devices[name]
    failures = [
        Failure(oom.t, where, oom.size, oom.step, shorten(oom.scope, _TEXT_LIMIT))
        for where, each in devices.items()
        for oom in each.ooms
    ]
    return Digest(
        fingerprint=trace_fingerprint(path, snapshot),
        source=snapshot.source,
        measure=snapshot.measure,
        rank=snapshot.rank,
        world_size=snapshot.world_size,
        session=snapshot.session,
        clock=snapshot.clock,
        origin=snapshot.origin,
        start=snapshot.start,
        end=snapshot.t,
        events=snapshot.events,
        complete=snapshot.complete,
        anomalies=snapshot.anomalies,
        warnings=snapshot.warnings,
        device_peaks=peaks,
        device=name,
        peak_bytes=device.peak.bytes,
        peak_t=max(device.peak.t, snapshot.start) if device.peak.count else snapshot.start,
        peak_step=device.peak.step,
        peak_scope=shorten(device.peak.scope, _TEXT_LIMIT),
        live_bytes=device.live_bytes,
        reserved_bytes=device.reserved.peak_bytes if device.reserved else None,
        last_step=device.steps[-1].last_step if device.steps else None,
        oom_count=sum(each.oom_count for each in devices.values()),
        first_oom=min(failures, key=lambda failure: failure.t, default=None),
        curve=_coarse(device.timeline),
        packed_peak=zlib.compress(msgspec.json.encode(device.peak), 1),
    )


def _replay(parts: Sequence[Path]) -> Snapshot:
    """The parts of a rotated log, as one. The newest may still be empty."""
    collector = Collector()
    snapshot = analyse(parts[0], collector, accept_saved=True)
    for part in parts[1:]:
        if part.stat().st_size:
            snapshot = analyse(part, collector)
    return snapshot


def digest_file(
    path: str, wanted_device: str | None, earlier_parts: Mapping[Path, Sequence[Path]]
) -> Digest | Unreadable:
    """A worker's task. Whatever goes wrong with one file is an answer, so the others count."""
    try:
        snapshot = _replay([*earlier_parts.get(Path(path), ()), Path(path)])
        return digest_of(path, snapshot, wanted_device)
    except StreamprofError as error:
        return Unreadable(path, str(error))
    except Exception as error:
        return Unreadable(path, f"reading it failed with {error!r}")
    finally:
        gc.collect(1)  # a collector is a cycle, and would hold its live set through the next file
