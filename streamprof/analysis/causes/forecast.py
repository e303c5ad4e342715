"""How many more steps fit on a device that leaks."""

from streamprof.snapshot import Device, Snapshot
from streamprof.units import format_size, plural

_OPENING = "A step now peaks at "


def forecast(snapshot: Snapshot, capacity: int | None) -> None:
    """Gives each leak its forecast, for all the leaks on its device, in place of any earlier."""
    for name, device in snapshot.devices.items():
        leaks = [f for f in snapshot.findings if f.kind == "leak" and f.device == name]
        rate = sum(leak.bytes_per_step or 0 for leak in leaks)
        if not rate:
            continue
        steps, words = _steps_left(_step_peak(device, rate), capacity or device.capacity, rate)
        for leak in leaks:
            leak.steps_to_oom = steps
            leak.evidence = [*(e for e in leak.evidence if not e.startswith(_OPENING)), words]


def _step_peak(device: Device, rate: int) -> int:
    """The peak to forecast from. Spikes may come again, but those of the warm-up do not."""
    if not device.steps:
        highs = device.timeline.max
        return max(highs[len(highs) // 20 :], default=device.peak.bytes)
    rows = len(device.steps)
    peaks = [row.peak_bytes for row in device.steps[min(rows // 2, max(3, rows // 20)) :]]
    # The step under way may not have come to its peak yet.
    return max(peaks + [peak + rate for peak in peaks[-2:-1]])


def _steps_left(peak: int, capacity: int | None, rate: int) -> tuple[int | None, str]:
    now = _OPENING + format_size(peak)
    if capacity is None:
        return None, f"{now}; give --capacity to learn how many more steps will fit."
    if peak > capacity:
        return 0, f"{now}, which is already over {format_size(capacity)}."
    steps = (capacity - peak) // rate
    return (
        steps,
        f"{now}; {format_size(capacity)} is full after about {plural(steps, 'more step')}.",
    )
