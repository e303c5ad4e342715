"""Memory that the allocator reserved, and no tensor could use."""

from streamprof.base.units import format_size
from streamprof.events.devices import is_accelerator
from streamprof.findings.diagnosis import Rule, Words, wording
from streamprof.snapshot import Snapshot
from streamprof.snapshot.findings import Check, Finding

LEAST_GAP = 256 * 2**20
LEAST_GAP_SHARE = 0.25  # of the most reserved bytes


class UnusedCache(Rule):
    kinds = ("fragmentation",)

    def report(self, snapshot: Snapshot) -> None:
        devices = snapshot.devices
        for name, device in devices.items():
            reserved, capacity = device.reserved, snapshot.capacity_of(name)
            # What was reserved before the recording may have served a higher peak.
            if device.oom_count or reserved is None or reserved.peak_t <= snapshot.start:
                continue
            if capacity is not None and 2 * reserved.peak_bytes < capacity:
                continue
            gap = reserved.peak_bytes - device.peak.bytes
            if gap >= max(LEAST_GAP, LEAST_GAP_SHARE * reserved.peak_bytes):
                expandable = any(pool.expandable for pool in reserved.pools)
                finding = Finding("fragmentation", name, gap, t=reserved.peak_t)
                finding.cause = "expandable" if expandable else "fixed_segments"
                finding.figures = {"reserved": reserved.peak_bytes, "peak": device.peak.bytes}
                snapshot.findings.append(finding)
        if any(device.reserved for device in devices.values()):
            snapshot.checks.append(Check("fragmentation", "Fragmentation"))
        elif any(map(is_accelerator, devices)) and snapshot.clock != "point":
            gap_in_words = (
                "the input does not say what the allocator reserved. Record a CUDA memory "
                "snapshot, or write `segment_alloc` or `reserved` events."
            )
            snapshot.checks.append(Check("fragmentation", "Fragmentation", "none", gap_in_words))


@wording("fragmentation")
def _words(finding: Finding, snapshot: Snapshot) -> Words:
    reserved, peak = finding.figures["reserved"], finding.figures["peak"]
    return Words(
        f"The allocator on {finding.device} reserved {format_size(finding.bytes)} more than was "
        "ever live",
        [
            f"Reserved memory grew to {format_size(reserved)} at "
            f"{snapshot.moment(finding.t or 0)}, though live bytes never passed "
            f"{format_size(peak)}: the cached blocks did not fit the requests.",
            "The allocator gives wholly free segments back before it fails, so a part of this is "
            "only cache.",
        ],
        "Allocate on fewer streams, or in fewer different sizes."
        if finding.cause == "expandable"
        else "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True; streamprof simulate predicts "
        "its effect.",
    )
