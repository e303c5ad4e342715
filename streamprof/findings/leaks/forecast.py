"""How many more steps fit on a device that leaks."""

from collections.abc import Sequence

from streamprof.base.units import format_size, plural
from streamprof.findings.leaks.evidence import REGROWN
from streamprof.snapshot import Device, Snapshot
from streamprof.snapshot.findings import Finding

_OPENING = "Steps have peaked at "


def forecast(snapshot: Snapshot, capacity: int | None) -> None:
    """Gives each leak its forecast, for all the leaks on its device, in place of any earlier."""
    for name, device in snapshot.devices.items():
        leaks = [f for f in snapshot.findings if f.kind == "leak" and f.device == name]
        if not leaks:
            continue
        peak, limit = _step_peak(device), capacity or device.capacity
        words = _OPENING + format_size(peak)
        steps = None if limit is None else _steps_left(device, leaks, peak, limit)
        if limit is None or steps is None:
            words += "; give --capacity to learn how many more steps will fit."
        elif peak > limit:
            words += f", which is already over {format_size(limit)}."
        else:
            words += f"; {format_size(limit)} is full after about {plural(steps, 'more step')}."
        for leak in leaks:
            leak.steps_to_oom = steps
            leak.evidence = [*(e for e in leak.evidence if not e.startswith(_OPENING)), words]


def _step_peak(device: Device) -> int:
    """The peak to forecast from. Spikes may come again, but those of the warm-up do not."""
    if not device.steps:
        highs = device.timeline.max
        return max(highs[len(highs) // 20 :], default=device.peak.bytes)
    rows = len(device.steps)
    return max(row.peak_bytes for row in device.steps[min(rows // 2, max(3, rows // 20)) :])


def _steps_left(device: Device, leaks: Sequence[Finding], peak: int, capacity: int) -> int:
    rate = _rate(leaks)
    finished = device.steps[-2:-1]
    # The step under way may not have come to its peak yet.
    highest = max([peak, *(row.peak_bytes + rate for row in finished)])
    steps = (capacity - highest) // rate
    if copied := [leak for leak in leaks if _is_held_twice(device, leak)]:
        resting = max([device.live_bytes, *(row.end_bytes for row in finished)])
        twice = max(leak.bytes for leak in copied)
        while_copying = min(peak, max(resting, twice) + twice)
        steps = min(steps, (capacity - while_copying) // (rate + _rate(copied) // len(copied)))
    return max(steps, 0)


def _rate(leaks: Sequence[Finding]) -> int:
    return sum(leak.bytes_per_step or 1 for leak in leaks)


def _is_held_twice(device: Device, leak: Finding) -> bool:
    """`torch.cat` needs the old tensor beside the new, so that moment grows twice as fast."""
    both = 2 * leak.bytes - _rate([leak])
    return leak.advice == REGROWN and any(
        row.scope == leak.scope and 10 * row.peak_bytes >= 9 * both for row in device.scopes
    )
