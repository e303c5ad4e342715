"""The short answer that `replay` prints."""

from streamprof.base.text import shorten
from streamprof.base.units import format_size, format_time, plural
from streamprof.render.text.custom import custom_lines
from streamprof.snapshot import Device, Snapshot
from streamprof.snapshot.allocator import FailedRequest, Reserved
from streamprof.snapshot.holdings import ATTRIBUTIONS, Holdings

INCOMPLETE = "INCOMPLETE: part of the input was lost, so the figures may be too low."
HOLDERS = 5
_LABEL_WIDTH = 84


def devices_by_peak(snapshot: Snapshot) -> list[tuple[str, Device]]:
    """The devices that had any memory, those that ran out first, then the largest."""
    used = [
        (name, device)
        for name, device in snapshot.devices.items()
        if device.peak.count or device.reserved or device.oom_count
    ]
    return sorted(used, key=lambda item: (not item[1].oom_count, -item[1].peak.bytes))


def overview(snapshot: Snapshot) -> str:
    """How much was read, and what its bytes mean."""
    span = format_time(snapshot.t - snapshot.start, snapshot.clock)
    facts = [f"{plural(snapshot.events, 'event')} over {span}"]
    if snapshot.rank is not None:
        facts.append(f"rank {snapshot.rank}")
    if snapshot.session and snapshot.session.status != "unknown":
        facts.append(f"ended in {snapshot.session.status}")
    return ", ".join(facts) + (f"; sizes are {snapshot.measure}" if snapshot.measure else "")


def place(snapshot: Snapshot, t: int, step: int | None, scope: str, width: int = 200) -> str:
    """When and where something happened."""
    words = f"at {snapshot.moment(t)}" + ("" if step is None else f", step {step}")
    return words + (f", in {shorten(scope, width)}" if scope else "")


def holder_lines(held: Holdings, rows: int = HOLDERS) -> list[str]:
    """The top holders, in each attribution that says something."""
    lines = []
    for field, title, unnamed in ATTRIBUTIONS:
        table: dict[str, int] = getattr(held, field)
        if not any(table) or (title == "category" and set(table) <= {"", "preexisting"}):
            continue
        lines.append(f"  held by {title}:")
        for key, size in list(table.items())[:rows]:
            share = size / held.bytes if held.bytes else 0
            label = shorten(key, _LABEL_WIDTH) or unnamed
            lines.append(f"  {format_size(size):>10} {share:4.0%}  {label}")
    return lines


def _reserved_line(reserved: Reserved) -> str:
    words = f"  reserved: {format_size(reserved.peak_bytes)} at most, {format_size(reserved.bytes)}"
    if reserved.largest_free_block is None:
        return f"{words} at the end"
    return f"{words} at the end, largest free block {format_size(reserved.largest_free_block)}"


def oom_line(snapshot: Snapshot, oom: FailedRequest) -> str:
    request = "a request" if oom.size is None else f"a request for {format_size(oom.size)}"
    where = place(snapshot, oom.t, oom.step, oom.scope)
    return f"OUT OF MEMORY {where}: {request} failed with {format_size(oom.live.bytes)} live"


def _device_lines(snapshot: Snapshot, name: str, device: Device, rows: int) -> list[str]:
    peak = device.peak
    lines = [
        "",
        f"{name}: peak {format_size(peak.bytes)} ({peak.bytes:,} bytes in "
        f"{plural(peak.count, 'tensor')}) {place(snapshot, peak.t, peak.step, peak.scope)}",
    ]
    lines += [f"  {oom_line(snapshot, oom)}" for oom in device.ooms[-1:]]
    if device.oom_count > 1:
        first = snapshot.moment(device.ooms[0].t)
        lines.append(
            f"  that is the last of {device.oom_count:,} failures; the first was at {first}"
        )
    if peak.preexisting_bytes:
        lines.append(f"  {format_size(peak.preexisting_bytes)} of it is older than the recording")
    if rows:
        lines += holder_lines(peak, rows)
    lines.append(
        f"  at the end: {format_size(device.live_bytes)} in {plural(device.live_count, 'tensor')}"
    )
    return lines + ([_reserved_line(device.reserved)] if device.reserved else [])


def caveats(snapshot: Snapshot) -> list[str]:
    """What was repaired, for any output to show."""
    lines = [f"Repaired: {warning}" for warning in snapshot.warnings]
    if not snapshot.complete:
        lines.insert(0, INCOMPLETE)
    return lines


def summary_lines(snapshot: Snapshot, rows: int = HOLDERS) -> list[str]:
    lines = [f"{snapshot.name or 'trace'}: {overview(snapshot)}"]
    devices = devices_by_peak(snapshot)
    largest = max((device.peak.bytes for _, device in devices), default=0)
    for position, (name, device) in enumerate(devices):
        minor = position and (position >= 2 or device.peak.bytes * 20 < largest)
        lines += _device_lines(snapshot, name, device, 0 if minor else rows)
    if not devices:
        lines += ["", "No tensor held memory."]
    lines += custom_lines(snapshot)
    remarks = [f"Finding: {finding.title}" for finding in snapshot.findings[:3]]
    remarks += caveats(snapshot) + [f"Note: {note}" for note in snapshot.notes]
    return lines + (["", *remarks] if remarks else [])
